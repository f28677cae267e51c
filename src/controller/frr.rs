//! Keeps the nodes' `FRRConfiguration`s, and the Secrets that those name.

use std::collections::BTreeMap;

use serde_json::json;

use super::decision::{Decision, DecisionInputs};
use super::hosts::Hosts;
use super::patcher::{Patch, PendingPatches, Target, Verb};
use crate::cluster::State;
use crate::egress::EgressServices;
use crate::kube::ObjectEvent;
use crate::pools::api::PasswordSecret;
use crate::pools::api::metallb::frr::FrrConfiguration;
use crate::pools::bgp::{self, Bgp};
use crate::util::Name;

/// The desired configuration of each node, and what it was made from.
pub struct Routes<'a> {
    pub bgp: Bgp<'a>,
    pub configurations: BTreeMap<Name, FrrConfiguration>,
}

impl<'a> Routes<'a> {
    /// Returns `None` if the leader leaves the nodes' configurations as they are.
    pub fn decide(
        inputs: DecisionInputs<'a>,
        hosts: &'a Hosts,
        egress: &'a EgressServices,
    ) -> Option<Self> {
        let DecisionInputs { state, settings, reachability, .. } = inputs;
        if !inputs.has_listed_bgp || state.lacks_bgp_kind() {
            return None;
        }
        let succession = |name| hosts.succession(name, egress, state);
        let mut bgp = Bgp::new(state, settings, egress, reachability, succession)?;
        bgp.held = hosts.held().iter().filter_map(|name| state.services.get(name)).collect();
        Some(Self { configurations: bgp::configurations(&mut bgp), bgp })
    }
}

pub fn configure(
    mut bgp: Bgp,
    desired: &BTreeMap<Name, FrrConfiguration>,
    state: &State,
    pending: &PendingPatches,
    decision: &mut Decision,
) {
    let present = &state.metallb.frr_configurations;
    let copies = bgp::secret_copies(&bgp);
    let mut puts = Vec::new();
    let mut refusal = None;
    for (name, &password) in &copies {
        match state.metallb.secrets.get(name) {
            Some(secret) if secret.password.as_ref() == Ok(password) => {}
            Some(secret) if !secret.is_copy => {
                refusal = Some(format!("the Secret {name} is not the agent's"))
            }
            _ => puts.push((Target::Secret(name.clone()), PasswordSecret::object(name, password))),
        }
    }
    for (name, configuration) in desired {
        if present.get(name) != Some(configuration) {
            puts.push((Target::FrrConfiguration(name.clone()), configuration.object(name)));
        }
    }
    let unwanted = bgp::obsolete(&bgp, desired).into_iter().cloned();
    let mut deletions: Vec<_> = unwanted.map(Target::FrrConfiguration).collect();
    // A copy goes only once no configuration can name it.
    if puts.is_empty() && deletions.is_empty() && refusal.is_none() {
        for (name, secret) in state.metallb.secrets.iter() {
            if secret.is_copy && !copies.contains_key(name) {
                deletions.push(Target::Secret(name.clone()));
            }
        }
    }
    for target in deletions {
        decision.patches.push(Patch { verb: Verb::Delete, ..Patch::new(target, json!({})) });
    }
    for (target, body) in puts {
        if refusal.is_none() {
            refusal = pending.refusal(&target).map(|why| why.cause.clone());
        }
        decision.patches.push(Patch { verb: Verb::Put, ..Patch::new(target, body) });
    }
    if let Some(why) = refusal {
        let peers = &state.metallb.peers;
        let message = format!("frr-k8s has not taken its configuration: {why}");
        let warning = |name| ObjectEvent::warning_in(peers, name, "NotConfigured", &message);
        decision.warnings.extend(peers.names().map(warning));
    }
    decision.warnings.append(&mut bgp.warnings);
}
