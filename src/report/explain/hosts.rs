//! A Service's egress host and its pool.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::base::{Name, Text};
use crate::egress::Resolved;
use crate::election::reachability::Reachability;
use crate::election::{Request, Role, elect};
use crate::ipam;
use crate::k8s::PoolApi;
use crate::k8s::metallb::Component;
use crate::report::announcement::{Announcement, recorded_bgp};
use crate::rows::{View, Work};

/// Who has a role. Nothing is probed, so every Ready node counts as reachable here.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    pub recorded: Option<String>,
    pub elected: Option<String>,
    /// As recorded, in their order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub standbys: Vec<Text>,
    /// Nodes by the reason.
    pub passed_over: BTreeMap<String, Vec<String>>,
}

impl Holder {
    fn of(View { state, egress, settings, .. }: View, name: &Name, role: Role) -> Option<Self> {
        let reachability = Reachability::default();
        let outcomes = elect(Request::all(state, egress, settings), state, &reachability);
        let outcome = outcomes
            .iter()
            .find(|outcome| (outcome.request.name, outcome.request.role) == (name, role))?;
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
    pub host: Option<Holder>,
    pub notes: Vec<String>,
    /// Nothing if too little is known to compare.
    pub nb_agrees: Option<bool>,
    pub command: String,
}

impl EgressAnswer {
    pub fn of(view: View, name: &Name) -> Option<Self> {
        let request = view.egress.request(name)?;
        let model = match view.egress.resolve(name, view.state) {
            Resolved::Served(model) => Some(model),
            Resolved::Absent | Resolved::Frozen(_) => None,
        };
        let (host, step) =
            (Holder::of(view, name, Role::EgressHost), view.step(&Work::Egress(name.clone())));
        let idle =
            model.filter(|_| host.is_none()).map(|model| match model.leaves_from_every_node() {
                true => "sourceIPBy is Network, so each pod leaves through its own node",
                false => {
                    "it needs no host until it has an ingress IP and \
                 an endpoint that a Pod of its namespace holds"
                }
            });
        let invalid = request.error.iter().filter(|_| request.spec.is_some());
        let invalid = invalid.map(|why| format!("{why}; its last good request is in force"));
        Some(Self {
            sources: model.iter().flat_map(|model| &model.sources).copied().collect(),
            pods: model.iter().flat_map(|model| model.pods.keys()).copied().collect(),
            notes: invalid.chain(step.notes).chain(idle.map(String::from)).collect(),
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
    /// For addresses from an `IPAddressPool`.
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
    pub fn of(view: View, name: &Name) -> Option<Self> {
        let assignments = ipam::allocate(view.state, Default::default(), view.settings).assignments;
        let assignment = assignments.iter().find(|assignment| assignment.name == name)?;
        let waiting = (view.state.metallb.pod(Component::Controller))
            .filter(|_| assignment.api == Some(PoolApi::MetalLb))
            .map(|pod| {
                format!("the agent allocates nothing while MetalLB's controller {pod} runs")
            });
        let held = |address| {
            let holders = assignments.iter().filter(|other| {
                other.ingress.iter().flatten().any(|ingress| ingress.address == address)
            });
            Held {
                address,
                pool: view.state.pool_of(address).map(|(pool, _)| pool.clone()),
                sharers: holders
                    .map(|holder| holder.name)
                    .filter(|&holder| holder != name)
                    .cloned()
                    .collect(),
                written: assignment.service.shown_ingress_ips().contains(&address),
            }
        };
        Some(Self {
            addresses: assignment
                .ingress
                .iter()
                .flatten()
                .map(|ingress| held(ingress.address))
                .collect(),
            refusals: assignment.refusals.iter().map(ToString::to_string).chain(waiting).collect(),
            announcement: recorded_bgp(view.state, view.settings, view.egress)
                .and_then(|mut bgp| Announcement::of(name, &mut bgp, view.state, view.settings)),
            announcer: Holder::of(view, name, Role::Announcer),
        })
    }
}
