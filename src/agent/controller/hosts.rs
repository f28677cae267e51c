//! Holds elections, and records their outcome on Services, `EgressService`s and Nodes.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use itertools::chain;
use tokio::time::Instant;
use tracing::info;

use super::marks::{self, Elected};
use crate::cluster::{Name, Outbox, Remark, State};
use crate::egress::reachability::Reachability;
use crate::egress::{EVERY_NODE, Egress};
use crate::election::{Demand, Duty, Objection, Outcome, elect};
use crate::metrics::Metrics;
use crate::nbdb::Text;
use crate::settings::Settings;

/// A host that has had to be written this often within the window is being overwritten by another
/// controller, and is left alone until the window has passed.
const CORRECTIONS: usize = 6;
const WINDOW: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Hosts {
    /// The last outcome, which the watch may not show yet, for the Service with each UID.
    elected: HashMap<(Name, Duty), (Text, Option<Text>)>,
    /// The Services on which the watch last showed the right host.
    confirmed: HashSet<Name>,
    corrections: HashMap<Name, Vec<Instant>>,
}

impl Hosts {
    pub fn are_needed(&self) -> bool {
        !self.elected.is_empty()
    }

    pub fn elected(&self) -> impl Iterator<Item = &str> {
        self.elected.values().filter_map(|(_, host)| host.as_deref())
    }

    pub fn is_pausing(&self) -> bool {
        self.corrections.values().any(|times| times.len() >= CORRECTIONS)
    }

    pub fn settle(
        &mut self,
        state: &State,
        settings: &Settings,
        reachability: &Reachability,
        outbox: &mut Outbox,
        metrics: &Metrics,
    ) -> Vec<Remark> {
        let mut remarks = self.elect(state, settings, reachability, metrics);
        self.confirmed.retain(|name| state.services.object(name).is_some());
        self.corrections.retain(|_, times| {
            times.retain(|time| time.elapsed() < WINDOW);
            !times.is_empty()
        });
        for name in chain(state.egress_names(), state.pool_users().map(|(name, _)| name))
            .collect::<BTreeSet<_>>()
        {
            let egress = Egress::of(name, state, settings);
            if let Some(Egress { error: Some(why), request, .. }) = &egress {
                let consequence = if request.is_some() {
                    "its last good request stays in force"
                } else {
                    "nothing is changed"
                };
                remarks.push(Remark::new(
                    name,
                    state,
                    "InvalidEgressRequest",
                    format_args!("{why}; {consequence}"),
                ));
            }
            if self.corrections.get(name).is_some_and(|times| times.len() >= CORRECTIONS) {
                let message = "something keeps overwriting its host; \
                               if that is ovnkube, run it without --enable-egress-service";
                remarks.push(Remark::new(name, state, "EgressHostContested", message));
            } else if state.doubt(name).is_none() {
                self.record(name, egress.as_ref(), state, settings, outbox);
            }
        }
        if settings.egress.is_some() {
            for write in
                marks::label_writes(state, settings, |egress| self.egress_host(egress, state))
            {
                outbox.send(write, state);
            }
        }
        remarks
    }

    fn elect(
        &mut self,
        state: &State,
        settings: &Settings,
        reachability: &Reachability,
        metrics: &Metrics,
    ) -> Vec<Remark> {
        let uid = |name: &Name| {
            state.services.object(name).map(|object| object.uid.clone()).unwrap_or_default()
        };
        let mut before = std::mem::take(&mut self.elected);
        before.retain(|(name, _), (known, _)| *known == uid(name));
        let mut demands = Demand::all(state, settings);
        for demand in &mut demands {
            if let Some((_, host)) = before.get(&(demand.name.clone(), demand.duty)) {
                demand.current = host.as_deref();
            }
        }
        let (mut remarks, mut vacancies) = (Vec::new(), 0);
        for outcome in elect(demands, state, reachability) {
            let Outcome { demand: Demand { name, duty, current, .. }, host } = outcome;
            let (role, reason) = match duty {
                Duty::Egress => ("egress host", "NoEgressHost"),
                Duty::Announce => ("announcer", "NoAnnouncer"),
            };
            if host != current {
                info!("Service {name}: the {role} is now {}", host.unwrap_or("nobody"));
                self.corrections.remove(name);
                metrics.failovers.inc_by(current.is_some().into());
            }
            vacancies += i64::from(host.is_none());
            let ruled_out = host.is_none().then(|| outcome.ruled_out(state, reachability));
            if let Some(ruled_out) = ruled_out.filter(|why| {
                reachability.has_settled() || !why.0.contains_key(&Objection::Unprobed)
            }) {
                remarks.push(Remark::new(
                    name,
                    state,
                    reason,
                    format_args!("no node can be its {role}: {ruled_out}"),
                ));
            }
            self.elected.insert((name.clone(), duty), (uid(name), host.map(Text::from)));
        }
        metrics.vacancies.set(vacancies);
        remarks
    }

    fn host(&self, name: &Name, duty: Duty) -> Option<&str> {
        self.elected.get(&(name.clone(), duty))?.1.as_deref()
    }

    fn egress_host<'a>(&'a self, egress: &Egress<'a>, state: &State) -> Option<&'a str> {
        match egress {
            _ if egress.is_in_doubt(state) => egress.host,
            _ if egress.leaves_from_every_node() => Some(EVERY_NODE),
            _ => self.host(egress.name, Duty::Egress),
        }
    }

    fn record(
        &mut self,
        name: &Name,
        egress: Option<&Egress>,
        state: &State,
        settings: &Settings,
        outbox: &mut Outbox,
    ) {
        let host = egress.and_then(|egress| self.egress_host(egress, state));
        let elected = Elected { egress, host, announcer: self.host(name, Duty::Announce) };
        elected.writes(name, state, settings).for_each(|write| outbox.send(write, state));
        if egress.is_some_and(|egress| egress.host == host) {
            self.confirmed.insert(name.clone());
        } else if self.confirmed.remove(name) && egress.is_some() {
            self.corrections.entry(name.clone()).or_default().push(Instant::now());
        }
    }
}
