//! Keeps the helper's tables in the kernel.

use std::io::{self, ErrorKind, Read};

use anyhow::Context;
use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::Socket;
use tracing::{info, warn};

use super::chains::Layout;
use super::command::{TimedOut, run_line};
use super::netlink;
use super::plan::{Changes, NodePlan};
use super::ruleset::Ruleset;
use super::script::{self, TABLE_NAME};
use crate::base::metrics::Metrics;

/// The tables as they were written, unless they may be anything.
#[derive(Default)]
pub struct Nftables(Option<(Ruleset, Monitor)>);

impl Nftables {
    /// Applies `changes`, and undoes anyone else's. Returns whether the tables were replaced.
    pub async fn reconcile(
        &mut self,
        layout: Layout,
        plan: &NodePlan,
        changes: &Changes,
        metrics: &Metrics,
    ) -> anyhow::Result<bool> {
        if let Some((mut ruleset, monitor)) = self.0.take().filter(|(it, _)| it.layout == layout) {
            let script = ruleset.update(plan, changes);
            metrics.host_rule_bytes.inc_by(script.len() as u64);
            let own = usize::from(!script.is_empty());
            let applied = if own == 0 { Ok(()) } else { apply(&script).await };
            match (applied, monitor.transactions()) {
                (Ok(()), Ok(seen)) if seen <= own => {
                    self.0 = Some((ruleset, monitor));
                    return Ok(false);
                }
                (Err(error), _) if error.is::<TimedOut>() => return Err(error),
                (Err(error), Ok(0)) => {
                    warn!("cannot update the nftables rules in place: {error:#}")
                }
                _ => info!("restoring the nftables rules, which something else may have changed"),
            }
        }
        let (ruleset, script) = Ruleset::new(layout, plan);
        metrics.host_rule_bytes.inc_by(script.len() as u64);
        apply(&script).await?;
        let monitor = Monitor::open().context("cannot monitor nftables")?;
        // The tables may have been flushed before the monitor was there.
        run_line(&format!("nft list chain inet {TABLE_NAME} refuse"), "").await?;
        self.0 = Some((ruleset, monitor));
        Ok(true)
    }
}

pub async fn remove_tables() -> anyhow::Result<()> {
    apply(&script::removal()).await
}

async fn apply(script: &str) -> anyhow::Result<()> {
    run_line("nft -f -", script).await.map(drop)
}

/// The kernel's notifications of changes. Listing the tables would cost as much as writing them,
/// and so would `nft monitor`, which keeps a copy.
struct Monitor(Socket);

impl Monitor {
    fn open() -> io::Result<Self> {
        const BUFFER: usize = 8 << 20;
        let socket = netlink::subscribe(libc::NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?;
        // Only the first passes net.core.rmem_max, and it is refused in a user namespace.
        setsockopt(&socket, sockopt::RcvBufForce, &BUFFER)
            .or_else(|_| socket.set_recv_buffer_size(BUFFER))?;
        Ok(Self(socket))
    }

    /// How many transactions have changed the helper's tables since the last call. Fails if
    /// notifications were lost.
    fn transactions(&self) -> io::Result<usize> {
        const END: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;
        let (mut count, mut is_counted, mut datagram) = (0, false, [0; 8192]);
        loop {
            let size = match (&self.0).read(&mut datagram) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(count),
                size => size?,
            };
            if datagram[4..6] == END.to_ne_bytes() {
                is_counted = false;
            } else if !is_counted
                && memchr::memmem::find(&datagram[..size], TABLE_NAME.as_bytes()).is_some()
            {
                (count, is_counted) = (count + 1, true);
            }
        }
    }
}
