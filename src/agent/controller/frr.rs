//! Keeps the nodes' `FRRConfiguration`s, and the Secrets that those name.

use serde_json::json;

use super::decision::Decision;
use crate::bgp::{self, Bgp};
use crate::k8s::{ObjectEvent, PasswordSecret, Patch, PendingPatches, State, Target, Verb};

pub fn configure(mut bgp: Bgp, state: &State, pending: &PendingPatches, decision: &mut Decision) {
    let present = &state.metallb.frr_configurations;
    let wanted = bgp::configurations(&mut bgp);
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
    // frr-k8s refuses a node's whole configuration while a Secret that it names is missing.
    if puts.is_empty() && refusal.is_none() {
        let outdated = wanted.iter().filter(|(name, it)| present.get(name) != Some(it));
        puts.extend(
            outdated.map(|(name, it)| (Target::FrrConfiguration(name.clone()), it.object(name))),
        );
        let unwanted = bgp::unwanted(&bgp, &wanted).into_iter().cloned();
        let mut deletions: Vec<_> = unwanted.map(Target::FrrConfiguration).collect();
        if puts.is_empty() && deletions.is_empty() {
            let unused = state
                .metallb
                .secrets
                .iter()
                .filter(|(name, it)| it.is_copy && !copies.contains_key(name));
            deletions.extend(unused.map(|(name, _)| Target::Secret(name.clone())));
        }
        let deletion = |target| Patch { verb: Verb::Delete, ..Patch::new(target, json!({})) };
        decision.patches.extend(deletions.into_iter().map(deletion));
    }
    for (target, body) in puts {
        refusal = refusal.or(pending.refusal(&target).map(|why| why.cause.clone()));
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
