//! Notices when something else changes the node agent's tables.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use anyhow::Context;
use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use super::script::Table;
use crate::node::netlink;
use crate::util::command::run_line;
use crate::util::metrics::Metrics;

/// Two programs that keep undoing each other's work must leave the node some time.
const MIN_RESTORATION_GAP: Duration = Duration::from_millis(250);

/// The kernel's notifications of changes. Listing the tables would cost as much as writing them,
/// and so would `nft monitor`, which keeps a copy.
pub struct Monitor {
    /// This is a netlink socket, which is read like any datagram socket.
    socket: tokio::net::UdpSocket,
    /// What the names of the monitored tables start with.
    table_name: &'static str,
    opened: Instant,
}

impl Monitor {
    /// Monitors a table, and those whose names start alike. Fails if the table has lost its `chain`.
    pub async fn open(table: Table, chain: &str) -> anyhow::Result<Self> {
        let socket = Self::subscribe().context("cannot monitor nftables")?;
        // The tables may have been flushed before the monitor was there.
        run_line(&format!("nft list chain {table} {chain}"), "").await?;
        Ok(Self { socket, table_name: table.base_name(), opened: Instant::now() })
    }

    /// Waits until something else may have changed the tables. Safe to cancel.
    pub async fn wait_for_damage(&self, metrics: &Metrics) {
        // `async_io` goes on waiting for as long as this returns `WouldBlock`.
        let check = || {
            if self.is_quiet(metrics) { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
        };
        sleep_until(self.opened + MIN_RESTORATION_GAP).await;
        self.socket.async_io(Interest::READABLE, check).await.ok();
    }

    fn subscribe() -> io::Result<tokio::net::UdpSocket> {
        const BUFFER: usize = 8 << 20;
        let socket = netlink::subscribe(libc::NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?;
        // Only `SO_RCVBUFFORCE` can exceed net.core.rmem_max, but it is refused in a user namespace.
        setsockopt(&socket, sockopt::RcvBufForce, &BUFFER)
            .or_else(|_| socket.set_recv_buffer_size(BUFFER))?;
        tokio::net::UdpSocket::from_std(socket.into())
    }

    /// Whether no transaction has changed the tables since the last look.
    pub fn is_quiet(&self, metrics: &Metrics) -> bool {
        self.has_seen_only(0, metrics)
    }

    /// Whether the tables have had no more than our `own` transactions since the last call.
    pub fn has_seen_only(&self, own: usize, metrics: &Metrics) -> bool {
        match self.transactions() {
            Ok(seen) if seen <= own => return true,
            Ok(_) => {
                metrics.host_restorations.inc();
                warn!("restoring the nftables rules, which something else has changed");
            }
            Err(_) => info!("restoring the nftables rules, which something else may have changed"),
        }
        false
    }

    /// How many transactions have changed the tables since the last call. Fails if
    /// notifications were lost.
    fn transactions(&self) -> io::Result<usize> {
        /// The type of the message that ends a transaction.
        const END: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;
        /// Where `struct nlmsghdr` has `nlmsg_type`.
        const MESSAGE_TYPE: std::ops::Range<usize> = 4..6;
        let mut count = 0;
        let mut is_counted = false;
        let mut datagram = [0; 8192];
        loop {
            let size = match (&*SockRef::from(&self.socket)).read(&mut datagram) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(count),
                size => size?,
            };
            if datagram[MESSAGE_TYPE] == END.to_ne_bytes() {
                is_counted = false;
            } else if !is_counted
                && memchr::memmem::find(&datagram[..size], self.table_name.as_bytes()).is_some()
            {
                count += 1;
                is_counted = true;
            }
        }
    }
}
