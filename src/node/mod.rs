//! The helper on each node: source NAT, the way in for outside traffic, announcing, and health.

mod announcer;
mod duties;
mod frames;
mod health;
mod host;
mod ruleset;

use std::time::Duration;

use tokio::time::{MissedTickBehavior, interval};
use tracing::warn;

use self::announcer::Announcer;
use self::duties::Duties;
use self::health::{HealthPorts, Probe};
pub use self::host::{Host, HostOptions};
use crate::cluster::{Changed, Client, Pod, State, Watches};
use crate::metrics::Metrics;
use crate::said::Said;
use crate::settings::Settings;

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
    let (mut state, mut duties, mut errors) = (State::default(), None::<Duties>, Said::default());
    let mut repair = interval(REPAIR_INTERVAL);
    repair.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let (news, is_repair) = tokio::select! {
            news = watches.next() => (Some(news), false),
            _ = repair.tick() => (None, true),
        };
        let changed = watches.drain(news, &mut state);
        if !watches.are_loaded() || (duties.is_none() && !watches.have_loaded::<Pod>()) {
            continue;
        }
        if duties.is_none() || bears_on(&changed, &state) {
            duties = Duties::of(&options.node, &state, settings, duties);
        } else if !is_repair {
            continue;
        }

        let mut problems = Vec::new();
        if let Some(duties) = &duties {
            problems.extend(host.keep(duties, is_repair).await.err());
            let interface = options.announce_interface.as_deref().unwrap_or(&duties.bridge);
            problems.extend(announcer.keep(interface, &duties.announced).err());
        } else {
            problems.push(anyhow::anyhow!(
                "there is no well-formed Node {:?}; check --node-name",
                options.node
            ));
        }
        let works = problems.is_empty();
        probe.report(works).await;
        metrics.ready.set(works.into());
        if let Some(duties) = &duties {
            problems.extend(health_ports.keep(&duties.health_ports, works));
        }
        errors
            .news(&(), problems.iter().map(|error| format!("{error:#}")).collect())
            .iter()
            .for_each(|error| warn!("{error}"));
    }
}

/// Most endpoint changes are of Services that the host has nothing to do with.
fn bears_on(changed: &Changed, state: &State) -> bool {
    let is_exposed = |name| state.services.get(name).is_some_and(|service| service.is_exposed());
    !changed.services.is_empty()
        || changed.bears_on_hosts(state)
        || changed.endpoints.keys().any(is_exposed)
}
