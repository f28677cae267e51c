//! Keeps the helper's tables in the kernel.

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

use super::chains::Layout;
use super::dnat::ClientMap;
use super::netlink;
use super::plan::{Changes, NodePlan};
use super::ruleset::Ruleset;
use super::script::{BRIDGE, HOST, Script, TABLE_NAME, Table};
use crate::base::command::{TimedOut, run_line};
use crate::base::metrics::Metrics;
use crate::base::net::Destination;

/// The notifications of a longer script could overflow the monitor, so that is closed meanwhile.
const MAX_MONITORED_SCRIPT: usize = 100_000;
/// Two programs that keep undoing each other's work must leave the node some time.
const MIN_RESTORATION_GAP: Duration = Duration::from_millis(250);

/// The tables as they were written, unless they may be anything.
#[derive(Default)]
pub struct Nftables(Option<Written>);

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
        if let Some(written) = self.0.take().filter(|written| written.ruleset.layout == layout) {
            self.0 = written.update(plan, changes, metrics).await?;
        }
        if self.0.is_some() {
            return Ok(false);
        }
        self.0 = Some(Written::replace(layout, plan, metrics).await?);
        Ok(true)
    }

    pub fn has_backlog(&self) -> bool {
        self.0.as_ref().is_some_and(|written| written.ruleset.has_backlog())
    }

    /// Whether the rules of a frontend have yet to follow the plan.
    pub fn is_pending(&self, frontend: Destination) -> bool {
        self.0.as_ref().is_none_or(|written| written.ruleset.is_pending(frontend))
    }

    /// Waits until something else may have changed the tables. Safe to cancel.
    pub async fn wait_for_damage(&mut self, metrics: &Metrics) {
        let Some(Written { monitor, since, .. }) = &self.0 else {
            return std::future::pending().await;
        };
        sleep_until(*since + MIN_RESTORATION_GAP).await;
        let look = || {
            if monitor.has_seen_only(0, metrics) {
                Err(ErrorKind::WouldBlock.into())
            } else {
                Ok(())
            }
        };
        monitor.0.async_io(Interest::READABLE, look).await.ok();
        self.0 = None;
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

    /// Gives nothing if the tables must be replaced.
    async fn update(
        mut self,
        plan: &NodePlan,
        changes: &Changes,
        metrics: &Metrics,
    ) -> anyhow::Result<Option<Self>> {
        let script = self.ruleset.update(plan, changes);
        metrics.host_rule_bytes.inc_by(script.len() as u64);
        if !self.monitor.has_seen_only(0, metrics) {
            return Ok(None);
        }
        if script.is_empty() {
            return Ok(Some(self));
        }
        let Self { ruleset, monitor, since } = self;
        let monitor = (script.len() <= MAX_MONITORED_SCRIPT).then_some(monitor);
        if let Err(error) = apply(&script).await {
            if error.is::<TimedOut>() {
                return Err(error);
            }
            if monitor.is_none_or(|monitor| monitor.has_seen_only(0, metrics)) {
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
    apply(&script.0).await
}

async fn large_tables() -> anyhow::Result<Vec<Table>> {
    Ok(Table::large_ones_in(&run_line("nft list tables inet", "").await?))
}

/// The command that gives a new map the clients that the one before it has.
async fn remembered_clients(map: ClientMap, former_table: Option<Table>) -> Option<String> {
    let listing = run_line(&format!("nft list map {} {map}", former_table?), "").await.ok()?;
    let (elements, _) = listing.split_once("elements = {")?.1.split_once('}')?;
    Some(format!("add element {} {map} {{{elements}}}\n", map.table))
}

async fn apply(script: &str) -> anyhow::Result<()> {
    run_line("nft -f -", script).await.map(drop)
}

/// The kernel's notifications of changes. Listing the tables would cost as much as writing them,
/// and so would `nft monitor`, which keeps a copy.
///
/// A netlink socket is read like any datagram socket.
struct Monitor(tokio::net::UdpSocket);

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
        // Only the first passes net.core.rmem_max, and it is refused in a user namespace.
        setsockopt(&socket, sockopt::RcvBufForce, &BUFFER)
            .or_else(|_| socket.set_recv_buffer_size(BUFFER))?;
        tokio::net::UdpSocket::from_std(socket.into()).map(Self)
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

    /// How many transactions have changed the helper's tables since the last call. Fails if
    /// notifications were lost.
    fn transactions(&self) -> io::Result<usize> {
        const END: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;
        let (mut count, mut is_counted, mut datagram) = (0, false, [0; 8192]);
        loop {
            let size = match (&*SockRef::from(&self.0)).read(&mut datagram) {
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
