//! The helper's two loops. Announcing has its own, so that a hung `nft` cannot keep a node
//! announcing an address that has moved.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::anyhow;
use tokio::sync::watch;
use tokio::time::{Interval, MissedTickBehavior, interval, timeout};
use tracing::warn;

use super::announced::Announced;
use super::announcer::Announcer;
use super::hand_back::HandBack;
use super::health::{HealthPorts, Probe};
use super::host::{Host, HostOptions};
use super::interfaces::{Interfaces, host_subnets};
use super::plan::{Changes, NodePlan};
use crate::base::Deduper;
use crate::base::metrics::Metrics;
use crate::base::settings::Settings;
use crate::base::timing::sleep_until_some;
use crate::k8s::{Informer, Node};
use crate::liveness::Participant;
use crate::services::Inputs;
use crate::topology::ForeignVips;

/// How often to look whether someone has flushed or changed what the helper keeps.
const REPAIR_INTERVAL: Duration = Duration::from_secs(1);

/// How long the first rules wait for NB to tell of other owners' VIPs.
const NB_WAIT: Duration = Duration::from_secs(2);

pub struct Options {
    pub node: String,
    pub probe_port: u16,
    /// Where to announce addresses, if not on the gateway bridge.
    pub announce_interface: Option<String>,
    pub hand_back_timeout: Duration,
    pub host: HostOptions,
}

struct Helper<'a> {
    node: &'a str,
    informer: &'a Informer,
    settings: &'a Settings,
    metrics: &'a Metrics,
    probe: Probe,
    rules_work: Cell<bool>,
    announcing_works: Cell<bool>,
}

/// Runs until dropped. The rules stay behind, so that a restart disturbs no traffic.
pub async fn run(
    informer: &Informer,
    settings: &Settings,
    metrics: &Metrics,
    foreign: watch::Receiver<ForeignVips>,
    peers: Option<&Participant>,
    Options { node, probe_port, announce_interface, hand_back_timeout, host }: Options,
) -> anyhow::Result<Infallible> {
    metrics.set_ready("node", false);
    informer.watches().watch_for_announcing(settings);
    let (probe, rules_work, announcing_works) =
        (Probe::serve(probe_port).await?, false.into(), true.into());
    let helper =
        Helper { node: &node, informer, settings, metrics, probe, rules_work, announcing_works };
    let hand_back = HandBack::new(hand_back_timeout);
    tokio::select! {
        never = helper.reconcile_rules(Host::new(host), hand_back, foreign) => Ok(never),
        never = helper.announce(announce_interface.as_deref(), peers) => Ok(never),
    }
}

impl Helper<'_> {
    async fn reconcile_rules(
        &self,
        mut host: Host,
        mut hand_back: HandBack,
        mut foreign: watch::Receiver<ForeignVips>,
    ) -> Infallible {
        let (subscription, mut repair) = (self.informer.subscribe(), repairs());
        let (mut plan, mut health_ports) = (None::<NodePlan>, HealthPorts::default());
        let mut errors = Deduper::default();
        self.informer.until(|_| true).await;
        timeout(NB_WAIT, foreign.changed()).await.ok();
        loop {
            let (is_repair, has_new_vips) = tokio::select! {
                () = subscription.wait() => (false, false),
                Ok(()) = foreign.changed() => (false, true),
                _ = repair.tick() => (true, false),
                () = sleep_until_some(health_ports.next_try()) => (false, false),
            };
            let is_new = plan.is_none();
            {
                let (state, foreign) = (&*self.informer.state(), &*foreign.borrow());
                let (inputs, mut changed) =
                    (Inputs { state, settings: self.settings, foreign }, subscription.take());
                if has_new_vips {
                    changed.services.extend(state.with_external_ips().cloned());
                }
                match &mut plan {
                    Some(plan) => plan.update(&changed, inputs),
                    None if !self.informer.watches().have_loaded_followers() => continue,
                    None => plan = NodePlan::new(self.node, inputs),
                }
            }
            let Some(plan) = &mut plan else {
                let error =
                    anyhow!("there is no well-formed Node {:?}; check --node-name", self.node);
                self.log(&mut errors, "rules", [error]);
                continue;
            };

            if is_repair {
                hand_back.poll(&plan.handed_back).await.iter().for_each(|name| plan.release(name));
            }
            let ports = plan.health_ports.take_changes();
            // At a hand-back, ovnkube is about to open the port.
            ports
                .keys()
                .filter(|&&port| plan.health_ports.get(port).is_none())
                .for_each(|&it| health_ports.close(it));
            let changes = plan.take_changes();
            if is_new || is_repair || changes != Changes::default() {
                let outcome = host.reconcile(plan, &changes, is_repair, self.metrics).await;
                self.report(&self.rules_work, outcome.is_ok()).await;
                self.log(&mut errors, "rules", outcome.err());
            }
            let answers =
                ports.keys().filter_map(|&port| Some((port, plan.health_ports.get(port)?.clone())));
            self.log(&mut errors, "health", health_ports.update(answers, self.works()));
        }
    }

    async fn announce(&self, interface: Option<&str>, peers: Option<&Participant>) -> Infallible {
        let (subscription, mut repair) = (self.informer.subscribe(), repairs());
        let (mut announced, mut announcers) = (None::<Announced>, BTreeMap::<_, Announcer>::new());
        let (mut bridge, mut errors) =
            (Node::default().gateway_bridge().to_owned(), Deduper::default());
        loop {
            let mut is_due = tokio::select! {
                () = subscription.wait() => false,
                _ = repair.tick() => true,
            };
            if !self.informer.is_loaded() {
                continue;
            }
            let failures = {
                let (state, changed, is_new) =
                    (self.informer.state(), subscription.take(), announced.is_none());
                let all = state.pool_users().map(|(name, _)| name).take_while(|_| is_new);
                let announced = announced.get_or_insert_default();
                is_due |= announced.update(self.node, changed.services.iter().chain(all), &state);
                for notice in announced.notices.drain(..) {
                    if let Some(peers) = peers {
                        peers.notify(notice);
                    }
                }
                if !is_due && !changed.liveness {
                    continue;
                }
                let addresses = announced.addresses(self.node, &state);
                state.node(self.node).inspect(|node| node.gateway_bridge().clone_into(&mut bridge));
                self.metrics.announced.set(addresses.len() as i64);
                let has_use = self.settings.metallb.is_some() && !addresses.is_empty();
                let subnets = if has_use { host_subnets().unwrap_or_default() } else { Vec::new() };
                let interfaces =
                    Interfaces { node: self.node, usual: interface.unwrap_or(&bridge), subnets };
                let wanted = interfaces.share_out(&addresses, &state, self.settings);
                announcers.retain(|name, _| wanted.contains_key(name));
                let failures = wanted.into_iter().filter_map(|(name, addresses)| {
                    let outcome =
                        announcers.entry(name.clone()).or_default().reconcile(&name, &addresses);
                    Some((name, outcome.err()?))
                });
                failures.collect::<BTreeMap<_, _>>()
            };
            // An advertisement that names a wrong interface must not cost this node its other roles.
            let works = !failures.contains_key(interface.unwrap_or(&bridge));
            self.report(&self.announcing_works, works).await;
            self.log(&mut errors, "announcer", failures.into_values());
        }
    }

    fn works(&self) -> bool {
        self.rules_work.get() && self.announcing_works.get()
    }

    async fn report(&self, part: &Cell<bool>, works: bool) {
        if part.replace(works) != works {
            self.metrics.set_ready("node", self.works());
            self.probe.report(self.works()).await;
        }
    }

    /// Logs those of a part's errors that it did not have the last time.
    fn log(
        &self,
        known: &mut Deduper<&str, String>,
        part: &'static str,
        errors: impl IntoIterator<Item = anyhow::Error>,
    ) {
        for error in known.fresh(&part, errors.into_iter().map(|it| format!("{it:#}")).collect()) {
            warn!(node = %self.node, "{error}");
        }
    }
}

fn repairs() -> Interval {
    let mut repairs = interval(REPAIR_INTERVAL);
    repairs.set_missed_tick_behavior(MissedTickBehavior::Delay);
    repairs
}
