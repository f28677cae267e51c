//! The helper on each node: source NAT, the way in for outside traffic, announcing, and health.

mod announcer;
mod command;
mod conntrack;
mod egress;
mod frames;
mod frontends;
mod health;
mod host;
mod ip_rules;
mod nftables;
mod plan;
mod ruleset;
mod steering_port;

use std::time::Duration;

use tokio::time::{MissedTickBehavior, interval};
use tracing::warn;

use self::announcer::Announcer;
use self::health::{HealthPorts, Probe};
pub use self::host::{Host, HostOptions};
use self::plan::NodePlan;
use crate::cluster::{Client, Pod, State, Watches};
use crate::metrics::Metrics;
use crate::said::Said;
use crate::settings::Settings;
use crate::timing::sleep_until_some;

/// How often to look whether someone has flushed or changed what the helper keeps.
const REPAIR_INTERVAL: Duration = Duration::from_secs(1);

pub struct Options {
    pub node: String,
    pub probe_port: u16,
    /// Where to announce addresses, if not on the gateway bridge.
    pub announce_interface: Option<String>,
    pub host: HostOptions,
}

/// Runs until dropped. The rules stay behind, so that a restart disturbs no traffic.
pub async fn run(
    client: Client,
    settings: &Settings,
    options: Options,
    metrics: Metrics,
) -> anyhow::Result<()> {
    let mut watches = Watches::for_services(client, settings);
    let probe = Probe::serve(options.probe_port).await?;
    let (mut host, mut announcer, mut health_ports) =
        (Host::new(options.host), Announcer::default(), HealthPorts::default());
    let (mut state, mut plan, mut errors) = (State::default(), None::<NodePlan>, Said::default());
    let mut repair = interval(REPAIR_INTERVAL);
    repair.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let (news, is_repair) = tokio::select! {
            news = watches.next() => (Some(news), false),
            _ = repair.tick() => (None, true),
            () = sleep_until_some(health_ports.next_try()) => (None, false),
        };
        let changed = watches.drain(news, &mut state);
        match &mut plan {
            Some(plan) => plan.update(&changed, &state, settings),
            None if !watches.are_loaded() || !watches.have_loaded::<Pod>() => continue,
            None => plan = NodePlan::new(&options.node, &state, settings),
        }

        let mut problems = Vec::new();
        let ports = plan.as_ref().map(NodePlan::health_ports).unwrap_or_default();
        // At a hand-back, ovnkube is about to open the port.
        health_ports.close_all_but(&ports);
        if let Some(plan) = &mut plan {
            problems.extend(host.reconcile(plan, is_repair).await.err());
            let interface = options.announce_interface.as_deref().unwrap_or(plan.bridge());
            problems.extend(announcer.keep(interface, &plan.announced()).err());
        } else {
            problems.push(anyhow::anyhow!(
                "there is no well-formed Node {:?}; check --node-name",
                options.node
            ));
        }
        let works = problems.is_empty();
        probe.report(works).await;
        metrics.ready.set(works.into());
        problems.extend(health_ports.open(&ports, works));
        errors
            .news(&(), problems.iter().map(|error| format!("{error:#}")).collect())
            .iter()
            .for_each(|error| warn!("{error}"));
    }
}
