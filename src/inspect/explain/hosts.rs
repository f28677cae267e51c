//! A Service's egress host and its pool.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::egress::{self, Resolved};
use crate::failover::election::reachability::Reachability;
use crate::failover::election::{Request, Role, elect};
use crate::inspect::announcement::Announcement;
use crate::pools::allocator;
use crate::pools::api::PoolApi;
use crate::pools::api::metallb::Component;
use crate::pools::bgp::Bgp;
use crate::util::net::Family;
use crate::util::{Name, Text};
use crate::writer::rows::{ReconcileKey, View};

/// The node that is the egress host or the announcer. Nothing is probed, so every Ready node counts as reachable here.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    pub recorded: Option<String>,
    pub elected: Option<String>,
    /// The recorded standbys, in the order in which they would take over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub standbys: Vec<Text>,
    /// The nodes that are not eligible, or that give way to a better one, grouped by the reason.
    pub passed_over: BTreeMap<String, Vec<String>>,
}

impl Holder {
    fn new(view: View, name: &Name, role: Role) -> Option<Self> {
        let View { state, egress, settings, .. } = view;
        let reachability = Reachability::default();
        let outcomes = elect(Request::all(state, egress, settings), state, &reachability);
        let outcome = outcomes
            .iter()
            .find(|outcome| outcome.request.name == name && outcome.request.role == role)?;
        Some(Self {
            recorded: outcome.request.current.map(String::from),
            elected: outcome.host.map(String::from),
            standbys: outcome.request.failover_order.iter().skip(1).cloned().collect(),
            passed_over: outcome.rejected(state, &reachability).by_reason(),
        })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EgressAnswer {
    pub sources: Vec<IpAddr>,
    pub pods: Vec<IpAddr>,
    /// What becomes of the pods' outside traffic, in each family. An older agent's answer lacks this.
    #[serde(default)]
    pub departures: Vec<Departure>,
    pub host: Option<Holder>,
    pub notes: Vec<String>,
    /// Whether NB has the desired rows, or `None` if too little is known to compare.
    pub nb_agrees: Option<bool>,
    pub command: String,
}

/// What becomes of the outside traffic of an egress service's pods in one family.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Departure {
    pub pods: Vec<IpAddr>,
    pub fate: Fate,
    /// Why the pods do not leave with an ingress IP, or `None` if they do.
    pub reason: Option<String>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Fate {
    LeavesAs(IpAddr),
    LeavesAsNode,
    Dropped,
}

impl Departure {
    /// Returns `None` if the egress service steers no pod in this family.
    fn new(view: View, model: &egress::Model, family: Family) -> Option<Self> {
        let pods: Vec<IpAddr> = model.pods.keys().copied().filter(|&pod| family.has(pod)).collect();
        if pods.is_empty() || model.leaves_from_every_node() {
            return None;
        }
        let reason = match model.source_in(family) {
            Some(source) if egress::has_host(model, view.state, view.topology) => {
                return Some(Self { pods, fate: Fate::LeavesAs(source), reason: None });
            }
            Some(_) => "there is no host".to_owned(),
            None => format!("there is no {family} ingress IP to leave as"),
        };
        let fate = if model.spec.fail_closed { Fate::Dropped } else { Fate::LeavesAsNode };
        Some(Self { pods, fate, reason: Some(reason) })
    }
}

impl EgressAnswer {
    pub fn new(view: View, name: &Name) -> Option<Self> {
        let request = view.egress.request(name)?;
        let model = match view.egress.resolve(name, view.state) {
            Resolved::Served(model) => Some(model),
            Resolved::Absent | Resolved::Frozen(_) => None,
        };
        let host = Holder::new(view, name, Role::EgressHost);
        let step = view.step(&ReconcileKey::Egress(name.clone()));
        let mut notes = Vec::new();
        if let Some(why) = &request.error
            && request.spec.is_some()
        {
            notes.push(format!("{why}; its last good request is in force"));
        }
        notes.extend(step.notes);
        if let Some(model) = model
            && host.is_none()
        {
            let why = if model.leaves_from_every_node() {
                "sourceIPBy is Network, so each pod leaves through its own node"
            } else {
                "it needs no host until it has an ingress IP and \
                 an endpoint that a Pod of its namespace holds"
            };
            notes.push(why.to_owned());
        }
        let mut departures = Vec::new();
        if let Some(model) = model {
            notes.extend(model.ineffective_reason(view.state).map(String::from));
            for family in Family::BOTH {
                departures.extend(Departure::new(view, model, family));
            }
        }
        Some(Self {
            sources: model.iter().flat_map(|model| &model.sources).copied().collect(),
            pods: model.iter().flat_map(|model| model.pods.keys()).copied().collect(),
            departures,
            notes,
            host,
            nb_agrees: model.map(|_| step.changes.is_empty()),
            command: format!("ovn-nbctl lr-policy-list {}", view.settings.names.cluster_router),
        })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PoolAnswer {
    pub addresses: Vec<Held>,
    pub refusals: Vec<String>,
    pub announcer: Option<Holder>,
    /// Only addresses from an `IPAddressPool` have an announcement.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub announcement: Option<Announcement>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Held {
    pub address: IpAddr,
    pub pool: Option<Name>,
    pub sharers: Vec<Name>,
    /// Whether the Service's status has it already.
    pub written: bool,
}

impl PoolAnswer {
    pub fn new(view: View, name: &Name) -> Option<Self> {
        let assignments =
            allocator::allocate(view.state, Default::default(), view.settings).assignments;
        let assignment = assignments.iter().find(|assignment| assignment.name == name)?;
        let mut refusals: Vec<String> =
            assignment.refusals.iter().map(ToString::to_string).collect();
        if assignment.api == Some(PoolApi::MetalLb)
            && let Some(pod) = view.state.metallb.pod(Component::Controller)
        {
            refusals
                .push(format!("the agent allocates nothing while MetalLB's controller {pod} runs"));
        }
        let mut addresses = Vec::new();
        for ingress in assignment.ingress.iter().flatten() {
            let address = ingress.address;
            let sharers = assignments.iter().filter(|other| {
                let mut entries = other.ingress.iter().flatten();
                other.name != name && entries.any(|entry| entry.address == address)
            });
            addresses.push(Held {
                address,
                pool: view.state.pools.containing(address).map(|(pool, _)| pool.clone()),
                sharers: sharers.map(|sharer| sharer.name.clone()).collect(),
                written: assignment.service.shown_ingress_ips().contains(&address),
            });
        }
        let announcement = Bgp::as_recorded(view.state, view.settings, view.egress)
            .and_then(|mut bgp| Announcement::new(name, &mut bgp, view.state, view.settings));
        let announcer = Holder::new(view, name, Role::Announcer);
        Some(Self { addresses, refusals, announcer, announcement })
    }
}
