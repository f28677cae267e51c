//! Keeps the node agent's tables in the kernel.

use itertools::chain;
use tracing::warn;

use super::counters::{copy_counts, hook_uplinks};
use super::dnat::ClientMap;
use super::fixed_rules::Layout;
use super::monitor::Monitor;
use super::ruleset::Ruleset;
use super::script::{BRIDGE, HOST, PASSING, Script, TRAFFIC, Table, apply};
use crate::node::plan::{Changes, NodePlan};
use crate::util::command::{TimedOut, run_line};
use crate::util::metrics::Metrics;
use crate::util::net::Destination;

/// The notifications of a longer script could overflow the monitor, so that is closed meanwhile.
const MAX_MONITORED_SCRIPT: usize = 100_000;

#[derive(Default)]
pub struct Nftables {
    /// The tables as they were written. This is `None` while their contents are unknown and must be replaced.
    written: Option<Written>,
}

struct Written {
    ruleset: Ruleset,
    monitor: Monitor,
    has_uplinks: bool,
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

    /// Whether the tables of this layout are yet to get the chains that count at the gateway bridge's uplinks.
    pub fn lacks_uplinks(&self, layout: &Layout) -> bool {
        let has_them = |written: &Written| written.has_uplinks && written.ruleset.layout == *layout;
        layout.counts_traffic
            && !layout.steering_ports.is_empty()
            && !self.written.as_ref().is_some_and(has_them)
    }

    /// This is a transaction of its own, because it fails if an uplink has just gone.
    pub async fn add_uplinks(
        &mut self,
        uplinks: &[String],
        metrics: &Metrics,
    ) -> anyhow::Result<()> {
        let Some(written) = &mut self.written else { return Ok(()) };
        if !uplinks.is_empty() {
            apply(&hook_uplinks(uplinks)).await?;
        }
        written.has_uplinks = true;
        if !written.monitor.has_seen_only(1, metrics) {
            self.written = None;
        }
        Ok(())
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
        let Some(written) = &self.written else { return std::future::pending().await };
        written.monitor.wait_for_damage(metrics).await;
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
        let counts = copy_counts(&ruleset.layout);
        // An old kernel takes no element with a counter, and an older one none with a time that is left.
        let mut attempts = vec![format!("{clients}{counts}"), clients, String::new()];
        attempts.dedup();
        let mut outcome = Ok(());
        for kept in attempts {
            outcome = apply(&format!("{script}{kept}")).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome?;
        Ok(Self { ruleset, monitor: open_monitor().await?, has_uplinks: false })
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
        let Self { ruleset, monitor, has_uplinks } = self;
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
            None => open_monitor().await?,
        };
        Ok(Some(Self { ruleset, monitor, has_uplinks }))
    }
}

pub async fn remove_tables() -> anyhow::Result<()> {
    let mut script = Script::default();
    script.remove(chain([HOST, BRIDGE, PASSING, TRAFFIC], large_tables().await?));
    apply(&script.text).await
}

async fn open_monitor() -> anyhow::Result<Monitor> {
    Monitor::open(HOST, "refuse").await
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
