//! Answers a hand-over's questions about NB.

use super::commit::Writer;
use super::hand_back::ovnkubes_vips;
use super::inspection::NOT_LISTED;
use super::rows::{Derived, ReconcileKey, View};
use crate::cluster::Informer;
use crate::egress;
use crate::services::hand_over::{Awaited, Confirmation, MAX_SERVICES_ASKED, Question};
use crate::settings::Settings;
use crate::util::Name;

pub async fn confirm(
    question: &Question,
    writer: &Writer,
    informer: &Informer,
    settings: &Settings,
) -> Result<Confirmation, String> {
    let (cache, _) = writer.database()?;
    if !informer.is_loaded() {
        return Err(NOT_LISTED.into());
    }
    // The cache outlives a hung server by seconds, so every answer needs a reply from the server.
    let asked = if question.awaited == Awaited::OvnkubeGone { &question.services[..] } else { &[] };
    let ovnkubes = ovnkubes_vips(&writer.replica, asked).await;
    let ovnkubes = ovnkubes.map_err(|error| format!("its NB does not answer: {error}"))?;

    let state = informer.state();
    question.require_revision(state.services.revision())?;
    let derived = Derived::new(&state, cache, settings);
    let view = derived.view(&state, cache, settings);
    let unconfirmed = match question.awaited {
        Awaited::Ready | Awaited::Programmed | Awaited::Filtered if !has_shared_rows(view) => {
            return Err("its NB lacks the rows that all Services share".into());
        }
        Awaited::Ready => Default::default(),
        Awaited::Programmed => question.unconfirmed(|name| why_unprogrammed(name, view)),
        Awaited::Filtered => question.unconfirmed(|name| why_rows_differ(name, view)),
        Awaited::OvnkubeGone => {
            let kept = asked.iter().zip(ovnkubes).filter(|(_, vips)| !vips.is_empty());
            let cause = "ovnkube has not caught up with the hand-over, and still has its old rows";
            kept.map(|(name, _)| (name.clone(), cause.into())).collect()
        }
        Awaited::Released => question.unconfirmed(|name| {
            if view.is_returning(name) {
                Some("ovnkube has no current rows yet".into())
            } else if awaits_ovnkubes_egress(name, view) {
                Some("ovnkube does not serve its egress yet".into())
            } else {
                None
            }
        }),
        Awaited::AllReleased => {
            let owners = cache.owners().into_iter().map(ReconcileKey::from_owner);
            let with_rows = owners.filter_map(|key| key.service().cloned());
            let cold = state.services.names().filter(|name| view.is_cold(name)).cloned();
            with_rows
                .chain(cold)
                .take(MAX_SERVICES_ASKED)
                .map(|name| (name, "it has rows".into()))
                .collect()
        }
    };
    let nodes = view.topology.nodes.iter().map(|node| node.name.clone()).collect();
    Ok(Confirmation { nodes, unconfirmed })
}

fn has_shared_rows(view: View) -> bool {
    [ReconcileKey::Groups, ReconcileKey::Nodes].iter().all(|key| view.step(key).changes.is_empty())
}

fn why_unprogrammed(name: &Name, view: View) -> Option<String> {
    if let Some(obstacle) = view.resolve(name).obstacle() {
        return Some(obstacle);
    }
    why_egress_would_end(name, view).or_else(|| why_rows_differ(name, view))
}

/// Why the pods of a Service that ovnkube reroutes would leave with a node's address once it is handed over.
fn why_egress_would_end(name: &Name, view: View) -> Option<String> {
    if !is_rerouted_by_ovnkube(name, view) {
        return None;
    }
    if !view.settings.is_egress_beside_ovnkube() {
        return Some("ovnkube serves its egress".into());
    }
    let has_host = match view.egress.resolve(name, view.state) {
        egress::Resolved::Served(model) => model.host.is_some(),
        egress::Resolved::Frozen(why) => return Some(format!("its egress is not served: {why}")),
        egress::Resolved::Absent => false,
    };
    if has_host && view.step(&ReconcileKey::Egress(name.clone())).changes.is_empty() {
        return None;
    }
    Some("the agent does not serve its egress yet".into())
}

/// Whether the agent reroutes pods of this NB for an `EgressService` that ovnkube is yet to take back.
fn awaits_ovnkubes_egress(name: &Name, view: View) -> bool {
    let View { state, topology, settings, .. } = view;
    if !settings.is_egress_beside_ovnkube() || state.egress_services.get(name).is_none() {
        return false;
    }
    let egress::Resolved::Served(model) = view.egress.resolve(name, state) else { return false };
    // ovnkube reroutes only the pods that serve, and no endpoint on the host network.
    let pods =
        state.serving_endpoints(name).filter_map(|endpoint| model.pods.get(&endpoint.address));
    let mut nodes = pods.filter_map(Option::as_deref);
    let has_pod_here = nodes.any(|node| topology.has_switch_of(node));
    model.needs_host()
        && model.host.is_some()
        && has_pod_here
        && !is_rerouted_by_ovnkube(name, view)
}

fn is_rerouted_by_ovnkube(name: &Name, view: View) -> bool {
    view.topology.rerouted_by_ovnkube.contains(name.to_string().as_str())
}

fn why_rows_differ(name: &Name, view: View) -> Option<String> {
    let differs = |key: ReconcileKey| !view.step(&key).changes.is_empty();
    let network = view.state.networks.known(name);
    let network_differs =
        network.is_some_and(|network| differs(ReconcileKey::Network(network.name.clone())));
    if network_differs || differs(ReconcileKey::Service(name.clone())) {
        return Some("its rows are not in NB yet".into());
    }
    None
}
