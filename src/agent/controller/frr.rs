//! Keeps the nodes' `FRRConfiguration`s.

use serde_json::json;

use super::patches::Decision;
use crate::bgp::{self, Bgp};
use crate::k8s::frr::FrrConfiguration;
use crate::k8s::{ObjectEvent, Patch, Patcher, State, Target, Verb};

pub fn configure(mut bgp: Bgp, state: &State, patcher: &Patcher, decision: &mut Decision) {
    let (wanted, present) = (bgp::configurations(&mut bgp), &state.metallb.frr_configurations);
    for name in bgp::unwanted(&bgp, &wanted) {
        let target = Target::FrrConfiguration(name.clone());
        decision.patches.push(Patch { verb: Verb::Delete, ..Patch::new(target, json!({})) });
    }
    let mut refusal = None;
    for (name, wanted) in wanted.iter().filter(|(name, it)| present.get(name) != Some(it)) {
        let target = Target::FrrConfiguration(name.clone());
        refusal = refusal.or(patcher.refusal(&target));
        let body = FrrConfiguration::object(wanted, name);
        decision.patches.push(Patch { verb: Verb::Put, ..Patch::new(target, body) });
    }
    if let Some(why) = refusal {
        let peers = &state.metallb.peers;
        let message = format!("frr-k8s has not taken its configuration: {}", why.cause);
        let warning = |name| ObjectEvent::warning_in(peers, name, "NotConfigured", &message);
        decision.warnings.extend(peers.names().map(warning));
    }
    decision.warnings.append(&mut bgp.warnings);
}
