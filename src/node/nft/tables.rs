//! Keeps the node agent's tables in the kernel.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use anyhow::Context;
use itertools::chain;
use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use super::dnat::ClientMap;
use super::fixed_rules::Layout;
use super::ruleset::Ruleset;
use super::script::{BRIDGE, HOST, Script, TABLE_NAME, Table};
use crate::node::netlink;
use crate::node::plan::{Changes, NodePlan};
use crate::util::command::{TimedOut, run_line};
use crate::util::metrics::Metrics;
use crate::util::net::Destination;

/// The notifications of a longer script could overflow the monitor, so that is closed meanwhile.
const MAX_MONITORED_SCRIPT: usize = 100_000;
/// Two programs that keep undoing each other's work must leave the node some time.
const MIN_RESTORATION_GAP: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Nftables {
    /// The tables as they were written. This is `None` while their contents are unknown and must be replaced.
    written: Option<Written>,
}

struct Written {
    ruleset: Ruleset,
    monitor: Monitor,
    since: Instant,
}

impl Nftables {
    /// Applies `changes`, and undoes anyone else's. Returns whether the tables were replaced.
    pub async fn reconcile(
        &mut self,
        layout: Layout,
        plan: &NodePlan,
        changes: &Changes,
        metrics: &Metrics,
    ) -> anyhow::Result<bool> {
        if let Some(written) =
            self.written.take().filter(|written| written.ruleset.layout == layout)
        {
            self.written = written.update(plan, changes, metrics).await?;
        }
        if self.written.is_some() {
            return Ok(false);
        }
        self.written = Some(Written::replace(layout, plan, metrics).await?);
        Ok(true)
    }

    pub fn has_backlog(&self) -> bool {
        self.written.as_ref().is_some_and(|written| written.ruleset.has_backlog())
    }

    /// Whether the rules of a frontend have yet to follow the plan.
    pub fn is_pending(&self, frontend: Destination) -> bool {
        self.written.as_ref().is_none_or(|written| written.ruleset.is_pending(frontend))
    }

    /// Waits until something else may have changed the tables. Safe to cancel.
    pub async fn wait_for_damage(&mut self, metrics: &Metrics) {
        let Some(Written { monitor, since, .. }) = &self.written else {
            return std::future::pending().await;
        };
        sleep_until(*since + MIN_RESTORATION_GAP).await;
        // `async_io` goes on waiting for as long as this returns `WouldBlock`.
        let check = || {
            if monitor.is_quiet(metrics) { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
        };
        monitor.socket.async_io(Interest::READABLE, check).await.ok();
        self.written = None;
    }
}

impl Written {
    async fn replace(layout: Layout, plan: &NodePlan, metrics: &Metrics) -> anyhow::Result<Self> {
        let outdated = large_tables().await?;
        let last_large = outdated.last().copied();
        let (ruleset, script) = Ruleset::new(layout, plan, outdated);
        metrics.host_rule_bytes.inc_by(script.len() as u64);
        let mut clients = String::new();
        for map in ruleset.client_maps() {
            let former_table = if map.table == HOST { Some(HOST) } else { last_large };
            clients += &remembered_clients(map, former_table).await.unwrap_or_default();
        }
        // A kernel before 5.3 takes no element with a time that is left.
        if clients.is_empty() || apply(&format!("{script}{clients}")).await.is_err() {
            apply(&script).await?;
        }
        Ok(Self { ruleset, monitor: Monitor::open().await?, since: Instant::now() })
    }

    /// Changes the tables in place. Returns `None` if they must be replaced instead.
    async fn update(
        mut self,
        plan: &NodePlan,
        changes: &Changes,
        metrics: &Metrics,
    ) -> anyhow::Result<Option<Self>> {
        let script = self.ruleset.update(plan, changes);
        metrics.host_rule_bytes.inc_by(script.len() as u64);
        if !self.monitor.is_quiet(metrics) {
            return Ok(None);
        }
        if script.is_empty() {
            return Ok(Some(self));
        }
        let Self { ruleset, monitor, since } = self;
        let monitor = if script.len() <= MAX_MONITORED_SCRIPT {
            Some(monitor)
        } else {
            // The socket must be closed now, and not only when this function returns.
            drop(monitor);
            None
        };
        if let Err(error) = apply(&script).await {
            if error.is::<TimedOut>() {
                return Err(error);
            }
            if monitor.is_none_or(|monitor| monitor.is_quiet(metrics)) {
                warn!("cannot update the nftables rules in place: {error:#}");
            }
            return Ok(None);
        }
        let monitor = match monitor {
            Some(monitor) if monitor.has_seen_only(1, metrics) => monitor,
            Some(_) => return Ok(None),
            None => Monitor::open().await?,
        };
        Ok(Some(Self { ruleset, monitor, since }))
    }
}

pub async fn remove_tables() -> anyhow::Result<()> {
    let mut script = Script::default();
    script.remove(chain([HOST, BRIDGE], large_tables().await?));
    apply(&script.text).await
}

async fn large_tables() -> anyhow::Result<Vec<Table>> {
    Ok(Table::large_ones_in(&run_line("nft list tables inet", "").await?))
}

/// The command that gives a new map the clients that the one before it has.
async fn remembered_clients(map: ClientMap, former_table: Option<Table>) -> Option<String> {
    let listing = run_line(&format!("nft list map {} {map}", former_table?), "").await.ok()?;
    let (_, rest) = listing.split_once("elements = {")?;
    let (elements, _) = rest.split_once('}')?;
    Some(format!("add element {} {map} {{{elements}}}\n", map.table))
}

async fn apply(script: &str) -> anyhow::Result<()> {
    run_line("nft -f -", script).await?;
    Ok(())
}

/// The kernel's notifications of changes. Listing the tables would cost as much as writing them,
/// and so would `nft monitor`, which keeps a copy.
struct Monitor {
    /// This is a netlink socket, which is read like any datagram socket.
    socket: tokio::net::UdpSocket,
}

impl Monitor {
    async fn open() -> anyhow::Result<Self> {
        let monitor = Self::subscribe().context("cannot monitor nftables")?;
        // The tables may have been flushed before the monitor was there.
        run_line(&format!("nft list chain {HOST} refuse"), "").await?;
        Ok(monitor)
    }

    fn subscribe() -> io::Result<Self> {
        const BUFFER: usize = 8 << 20;
        let socket = netlink::subscribe(libc::NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?;
        // Only `SO_RCVBUFFORCE` can exceed net.core.rmem_max, but it is refused in a user namespace.
        setsockopt(&socket, sockopt::RcvBufForce, &BUFFER)
            .or_else(|_| socket.set_recv_buffer_size(BUFFER))?;
        Ok(Self { socket: tokio::net::UdpSocket::from_std(socket.into())? })
    }

    /// Whether no transaction has changed the tables since the last look.
    fn is_quiet(&self, metrics: &Metrics) -> bool {
        self.has_seen_only(0, metrics)
    }

    /// Whether the tables have had no more than our `own` transactions since the last call.
    fn has_seen_only(&self, own: usize, metrics: &Metrics) -> bool {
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

    /// How many transactions have changed the node agent's tables since the last call. Fails if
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
                && memchr::memmem::find(&datagram[..size], TABLE_NAME.as_bytes()).is_some()
            {
                count += 1;
                is_counted = true;
            }
        }
    }
}
