//! A Service's egress host and its pool.

use std::collections::BTreeMap;
use std::net::IpAddr;

use itertools::Itertools;
use serde::Serialize;

use crate::agent::{View, Work};
use crate::cluster::Name;
use crate::egress::Egress;
use crate::egress::reachability::Reachability;
use crate::election::{Demand, Duty, elect};
use crate::ipam;

/// Who holds a duty. Nothing is probed, so every Ready node counts as reachable here.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    pub recorded: Option<String>,
    pub elected: Option<String>,
    /// Nodes by the reason.
    pub passed_over: BTreeMap<String, Vec<String>>,
}

impl Holder {
    fn of(View { state, settings, .. }: View, name: &Name, duty: Duty) -> Option<Self> {
        let reachability = Reachability::default();
        let outcomes = elect(Demand::all(state, settings), state, &reachability);
        let outcome = outcomes
            .iter()
            .find(|outcome| (outcome.demand.name, outcome.demand.duty) == (name, duty))?;
        let ruled_out = outcome.ruled_out(state, &reachability).0.into_iter();
        Some(Self {
            recorded: outcome.demand.current.map(String::from),
            elected: outcome.host.map(String::from),
            passed_over: ruled_out
                .map(|(why, nodes)| {
                    (why.to_string(), nodes.into_iter().map(String::from).collect())
                })
                .collect(),
        })
    }
}

#[derive(Debug, Serialize)]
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
        let egress = Egress::of(name, view.state, view.settings)?;
        let (host, step) =
            (Holder::of(view, name, Duty::Egress), view.step(&Work::Egress(name.clone())));
        let idle = match egress.leaves_from_every_node() {
            true => "sourceIPBy is Network, so each pod leaves through its own node",
            false => {
                "it needs no host until it has an ingress IP and \
                 an endpoint that a Pod of its namespace holds"
            }
        };
        let invalid = egress
            .error
            .iter()
            .filter(|_| egress.request.is_some())
            .map(|why| format!("{why}; its last good request is in force"));
        Some(Self {
            sources: egress.sources().collect(),
            pods: egress.pods(view.state, view.settings).into_keys().collect(),
            notes: invalid
                .chain(step.notes)
                .chain((host.is_none() && egress.request.is_some()).then(|| idle.into()))
                .collect(),
            host,
            nb_agrees: (!egress.is_in_doubt(view.state)).then(|| step.changes.is_empty()),
            command: format!("ovn-nbctl lr-policy-list {}", view.settings.names.cluster_router),
        })
    }
}

#[derive(Debug, Serialize)]
pub struct PoolAnswer {
    pub addresses: Vec<Held>,
    pub refusals: Vec<String>,
    pub announcer: Option<Holder>,
}

#[derive(Debug, Serialize)]
pub struct Held {
    pub address: IpAddr,
    pub pool: Option<Name>,
    pub sharers: Vec<Name>,
    /// Whether the Service's status has it already.
    pub written: bool,
}

impl PoolAnswer {
    pub fn of(view: View, name: &Name) -> Option<Self> {
        let verdicts = ipam::allocate(view.state, &[], view.settings).verdicts;
        let verdict = verdicts.iter().find(|verdict| verdict.name == name)?;
        let held = |address| {
            let holders = verdicts.iter().filter(|other| {
                other.ingress.iter().flatten().any(|ingress| ingress.address == address)
            });
            Held {
                address,
                pool: ipam::pool_of(address, view.state).map(|(pool, _)| pool.clone()),
                sharers: holders
                    .map(|holder| holder.name)
                    .filter(|&holder| holder != name)
                    .cloned()
                    .collect(),
                written: verdict.service.addresses().contains(&address),
            }
        };
        Some(Self {
            addresses: verdict
                .ingress
                .iter()
                .flatten()
                .map(|ingress| held(ingress.address))
                .collect(),
            refusals: verdict.refusals.iter().map(ToString::to_string).collect(),
            announcer: Holder::of(view, name, Duty::Announce),
        })
    }
}
