//! Gives each counter's increment to a Service's port and, where it can, to a backend. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::flows::{Action, Filter, Flow, FlowKey};
use super::readings::{Readings, is_in_doubt};
use super::totals::Totals;
use crate::cluster::Node;
use crate::node::nft::CLOSED_PORT;
use crate::node::nft::counters::{Counted, Counter, CounterKey};
use crate::ovnkube::is_masquerade_address;
use crate::rpc::traffic::{CountedPort, Counts};
use crate::services::lookup::{self, PortAt};
use crate::services::path::{self, NodeFacts};
use crate::services::{Inputs, MAX_SLOTS};
use crate::util::Name;
use crate::util::net::Protocol;

/// All that a node has counted. It is saved, so that the sums go on after a restart.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ledger {
    pub readings: Readings,
    pub totals: Totals,
    groups: BTreeMap<u32, Group>,
}

/// What is known of an OpenFlow group that a used flow leads to.
#[derive(Debug, Serialize, Deserialize)]
struct Group {
    service: Name,
    backends: Backends,
    /// The packets of each bucket at the last read.
    buckets: Option<Vec<u64>>,
    /// The connections of the group's flows since it was first seen.
    connections: u64,
}

impl Group {
    fn new(service: &Name) -> Self {
        Self {
            service: service.clone(),
            backends: Backends::Unknown,
            buckets: None,
            connections: 0,
        }
    }

    /// Notes that a flow of `service` has led connections here. `backends` is asked while the group's are unknown.
    fn note_use(&mut self, service: &Name, connections: u64, backends: impl FnOnce() -> Backends) {
        self.connections += connections;
        if self.service != *service && self.backends != Backends::TooMany {
            self.backends = Backends::Shared;
        }
        if self.backends == Backends::Unknown {
            self.backends = backends();
        }
    }
}

/// What one flow has counted since the last read.
struct Increment {
    key: FlowKey,
    counts: Counts,
    /// The group whose buckets tell the flow's backends apart.
    group: Option<u32>,
}

/// The backend of each of a group's buckets.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Backends {
    /// The group may be from before the Service's last change, or the Service is frozen.
    Unknown,
    Known(Vec<IpAddr>),
    /// The group serves another Service too, as it does when two have the same backends.
    Shared,
    /// The group's statistics might not fit a message, so they are never asked for.
    TooMany,
}

/// Where and when counters were read.
#[derive(Clone, Copy)]
pub struct Scene<'a> {
    pub name: &'a str,
    pub node: &'a Node,
    pub inputs: Inputs<'a>,
    pub now: Timestamp,
}

/// What one read has found.
pub struct Found<'a> {
    pub filters: &'a [Filter],
    pub flows: &'a BTreeMap<FlowKey, Flow>,
    /// The buckets of the groups that [`Ledger::groups_in_doubt`] has named.
    pub buckets: &'a BTreeMap<u32, Vec<u64>>,
}

impl Ledger {
    /// The groups that tell whether the counts of these flows have started again.
    pub fn groups_in_doubt(&self, flows: &BTreeMap<FlowKey, Flow>, scene: Scene) -> Vec<u32> {
        let in_doubt = flows.iter().filter(|&(key, flow)| {
            self.readings.flows.get(key).is_some_and(|earlier| is_in_doubt(earlier, flow))
        });
        let located = in_doubt.map(|(key, flow)| (key.destination, (key, flow)));
        let mut groups = Vec::new();
        lookup::for_each_port(located, scene.node, scene.inputs, |at, (key, flow)| {
            let fits_message = match Backends::new(&at, flow, scene) {
                Backends::Known(_) => true,
                // A frozen Service only loses backends.
                Backends::Unknown => self.has_known_backends(&self.readings.flows[key]),
                Backends::Shared | Backends::TooMany => false,
            };
            if let Action::Group(id) = flow.action
                && fits_message
            {
                groups.push(id);
            }
        });
        groups
    }

    fn has_known_backends(&self, flow: &Flow) -> bool {
        let Action::Group(id) = flow.action else { return false };
        self.groups.get(&id).is_some_and(|group| matches!(group.backends, Backends::Known(_)))
    }

    /// Takes in what a read has found, and returns the groups whose buckets to read next.
    /// While a Service changes, its model is ahead of its flows. `expected` then says which backends a flow has.
    pub fn take_flows(
        &mut self,
        Found { filters, flows: found, buckets }: Found,
        expected: impl Fn(&Name, &FlowKey, &Flow) -> Option<Backends>,
        scene: Scene,
    ) -> Vec<u32> {
        self.forget(self.readings.gone(filters, found), found);
        let mut increments = Vec::new();
        for (key, counts) in self.readings.update_flows(found, buckets) {
            let group_id = match found[&key].action {
                Action::Group(id) if !self.readings.has_affinity(&key) => Some(id),
                Action::Group(_) | Action::Reject | Action::Other => None,
            };
            let needs_backends =
                |id| self.groups.get(&id).is_none_or(|group| group.backends == Backends::Unknown);
            if counts != Counts::default() || group_id.is_some_and(needs_backends) {
                increments.push((key.destination, Increment { key, counts, group: group_id }));
            }
        }

        let mut used_groups = BTreeSet::new();
        let Scene { node, inputs, now, .. } = scene;
        let credit = |at: PortAt, Increment { key, counts, group }| {
            self.totals.add(counted_port(&at), counts, now);
            let Some(id) = group else { return };
            let flow = &found[&key];
            let backends =
                || expected(at.name, &key, flow).unwrap_or_else(|| Backends::new(&at, flow, scene));
            let group = self.groups.entry(id).or_insert_with(|| Group::new(at.name));
            group.note_use(at.name, counts.connections, backends);
            used_groups.insert(id);
        };
        lookup::for_each_port(increments, node, inputs, credit);
        used_groups.retain(|id| matches!(self.groups[id].backends, Backends::Known(_)));
        used_groups.into_iter().collect()
    }

    /// Forgets the flows that are gone, and the groups to which no unchanged flow leads. ovn-controller gives the
    /// numbers of those to other groups.
    fn forget(&mut self, gone: Vec<FlowKey>, found: &BTreeMap<FlowKey, Flow>) {
        let flows = &mut self.readings.flows;
        for key in &gone {
            flows.remove(key);
        }
        let is_replaced = |key: &FlowKey| match (flows.get(key), found.get(key)) {
            (Some(earlier), Some(flow)) => {
                flow.cookie != earlier.cookie
                    || flow.action != earlier.action
                    || flow.packets < earlier.packets
            }
            _ => false,
        };
        if gone.is_empty() && !found.keys().any(is_replaced) {
            return;
        }
        let mut kept = BTreeSet::new();
        for (key, flow) in flows.iter() {
            if let Action::Group(id) = flow.action
                && !is_replaced(key)
            {
                kept.insert(id);
            }
        }
        self.groups.retain(|id, _| kept.contains(id));
    }

    pub fn take_buckets(&mut self, found: BTreeMap<u32, Vec<u64>>, now: Timestamp) {
        // So many connections, and a tenth more, may begin between the reads of a flow and of its group.
        const SLACK: u64 = 10;
        for (id, buckets) in found {
            let Some(group) = self.groups.get_mut(&id) else { continue };
            let Backends::Known(backends) = &group.backends else { continue };
            if backends.len() != buckets.len() {
                continue;
            }
            let earlier = match group.buckets.replace(buckets.clone()) {
                Some(earlier) => earlier,
                // The group has counted for a flow that is gone, which may have been another Service's.
                None if buckets.iter().sum::<u64>()
                    > group.connections + group.connections / 10 + SLACK =>
                {
                    continue;
                }
                None => vec![0; buckets.len()],
            };
            for ((&backend, packets), earlier) in backends.iter().zip(buckets).zip(earlier) {
                self.totals.add_to_backend(
                    &group.service,
                    backend,
                    packets.saturating_sub(earlier),
                    now,
                );
            }
        }
    }

    pub fn take_host_counters(&mut self, found: BTreeMap<CounterKey, Counter>, scene: Scene) {
        let Scene { node, inputs, now, .. } = scene;
        let increments = self.readings.update_host(found).into_iter();
        let increments = increments.map(|(key, counter)| (key.destination, (key, counter)));
        lookup::for_each_port(increments, node, inputs, |at, (key, counter)| {
            let port = counted_port(&at);
            let Counter { packets, bytes } = counter;
            let sent = Counts { packets, bytes, ..Counts::default() };
            let rejected = Counts { connections: packets, rejected: packets, ..sent };
            let is_abort = |target: SocketAddr| {
                key.destination.protocol == Protocol::Sctp
                    && target.port() == CLOSED_PORT
                    && node.addresses.contains(&target.ip())
            };
            match key.counted {
                Counted::ToRouter | Counted::Steered => self.totals.add(port, sent, now),
                Counted::Rejected => self.totals.add(port, rejected, now),
                // The host rejects SCTP by sending it to a closed port of its own (see `rules/abort_sctp.nft`).
                Counted::NewlyTranslated(target) if is_abort(target) => {
                    self.totals.add(port, Counts { packets: 0, bytes: 0, ..rejected }, now)
                }
                // What the host sends on to the cluster IP is counted there.
                Counted::Translated(target) | Counted::NewlyTranslated(target)
                    if at.service.cluster_ips.contains(&target.ip()) => {}
                Counted::Translated(_) => self.totals.add(port, sent, now),
                Counted::NewlyTranslated(target) => {
                    self.totals.add(
                        port,
                        Counts { connections: packets, ..Counts::default() },
                        now,
                    );
                    // Such an address is the VIP through which a user-defined network's router picks the backend.
                    if !is_masquerade_address(&node.masquerade_subnets, target.ip()) {
                        self.totals.add_to_backend(at.name, target.ip(), packets, now);
                    }
                }
            }
        });
    }

    /// Whether a flow is known to lead to these backends.
    pub fn leads_to(&self, flow: &Flow, backends: &Backends) -> bool {
        match (flow.action, backends) {
            (Action::Group(id), Backends::Known(_)) => {
                self.groups.get(&id).is_some_and(|group| group.backends == *backends)
            }
            (Action::Reject, Backends::Known(backends)) => backends.is_empty(),
            _ => false,
        }
    }
}

impl Backends {
    /// The backends that the model has for a flow.
    pub fn new(at: &PortAt, flow: &Flow, scene: Scene) -> Self {
        let Some(served) = at.served else { return Self::Unknown };
        let slots = path::slots_in_row(served, flow.side, NodeFacts::new(scene.name, scene.node));
        if slots.len() > MAX_SLOTS {
            return Self::TooMany;
        }
        Self::Known(slots.iter().map(|backend| backend.address).collect())
    }
}

fn counted_port(at: &PortAt) -> CountedPort {
    CountedPort { service: at.name.clone(), port: at.port.map(|port| (port.protocol, port.port)) }
}
