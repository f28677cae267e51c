//! Answers a hand-over's questions about NB.

use super::commit::Writer;
use super::hand_back::ovnkubes_vips;
use crate::agent::inspection::NOT_LISTED;
use crate::base::Name;
use crate::base::settings::Settings;
use crate::k8s::Informer;
use crate::rows::{Derived, View, Work};
use crate::services::hand_over::{Awaited, Confirmation, MAX_SERVICES_ASKED, Question};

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
    let derived = Derived::of(&state, cache, settings);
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
            view.is_returning(name).then(|| "ovnkube has no current rows yet".into())
        }),
        Awaited::AllReleased => {
            let owners = cache.owners().into_iter().map(Work::of);
            let with_rows = owners.filter_map(|work| work.service().cloned());
            with_rows.take(MAX_SERVICES_ASKED).map(|name| (name, "it has rows".into())).collect()
        }
    };
    let nodes = view.topology.nodes.iter().map(|node| node.name.clone()).collect();
    Ok(Confirmation { nodes, unconfirmed })
}

fn has_shared_rows(view: View) -> bool {
    [Work::Groups, Work::Nodes].iter().all(|work| view.step(work).changes.is_empty())
}

fn why_unprogrammed(name: &Name, view: View) -> Option<String> {
    if let Some(obstacle) = view.resolve(name).obstacle() {
        return Some(obstacle);
    }
    if view.topology.rerouted_by_ovnkube.contains(name.to_string().as_str()) {
        return Some("ovnkube serves its egress".into());
    }
    why_rows_differ(name, view)
}

fn why_rows_differ(name: &Name, view: View) -> Option<String> {
    let network =
        view.state.networks.known(name).map(|network| Work::Network(network.name.clone()));
    let mut work = network.into_iter().chain([Work::Service(name.clone())]);
    work.any(|work| !view.step(&work).changes.is_empty())
        .then(|| "its rows are not in NB yet".into())
}
