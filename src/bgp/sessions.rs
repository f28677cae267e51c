//! Each node's BGP sessions. frr-k8s refuses a node's whole configuration for one contradiction, so
//! of two peers that contradict each other the younger is left out.

use std::collections::BTreeMap;

use crate::base::Name;
use crate::k8s::metallb::{BfdTimers, BgpPeer};
use crate::k8s::{ObjectEvent, Password, State};

#[derive(Clone, Copy)]
pub struct Session<'a> {
    pub name: &'a Name,
    pub peer: &'a BgpPeer,
    /// From the peer or from its Secret.
    pub password: Option<&'a Password>,
    pub bfd: Option<&'a BfdTimers>,
}

/// Only the nodes that have a session are there.
pub fn by_node<'a>(
    state: &'a State,
    warnings: &mut Vec<ObjectEvent>,
) -> BTreeMap<&'a str, Vec<Session<'a>>> {
    let mut by_node = BTreeMap::<_, Vec<Session>>::new();
    for (name, peer) in state.metallb.peers.oldest_first() {
        let mut warn = |message: String| {
            warnings.push(ObjectEvent::invalid(&state.metallb.peers, name, message));
        };
        let password = match password(name, peer, state) {
            Ok(password) => password,
            Err(why) => {
                warn(format!("it has no session, because {why}"));
                continue;
            }
        };
        let bfd = peer.bfd_profile.as_ref().and_then(|profile| {
            let found = state.metallb.bfd_profiles.get(&Name::new(&name.namespace, profile));
            let timers = found.and_then(|it| it.spec.as_ref());
            if timers.is_none() {
                warn(format!(
                    "it runs without BFD, because there is no valid BFDProfile {profile}"
                ));
            }
            timers
        });
        let mut first_conflict = None;
        let nodes = state.linux_nodes().filter_map(|name| Some((name, state.node(name)?)));
        for (node, _) in nodes.filter(|(_, node)| peer.node_selectors.match_any(&node.labels)) {
            let sessions = by_node.entry(node).or_default();
            match sessions.iter().find_map(|older| Some((older.name, conflict(older.peer, peer)?)))
            {
                None => sessions.push(Session { name, peer, password, bfd }),
                found => first_conflict = first_conflict.or(found),
            }
        }
        if let Some((older, what)) = first_conflict {
            warn(format!("it has no session on the nodes of the older peer {older}, which {what}"));
        }
    }
    by_node
}

fn password<'a>(
    name: &Name,
    peer: &'a BgpPeer,
    state: &'a State,
) -> Result<Option<&'a Password>, String> {
    let Some(secret) = &peer.password_secret else { return Ok(peer.password.as_ref()) };
    let secret = Name::new(&name.namespace, &secret.name);
    let found = state.metallb.secrets.get(&secret);
    let found = found.ok_or_else(|| format!("there is no basic-auth Secret {secret}"))?;
    let password =
        found.password.as_ref().map_err(|why| format!("of its Secret {secret}: {why}"))?;
    Ok(Some(password).filter(|it| !it.is_empty()))
}

fn conflict(a: &BgpPeer, b: &BgpPeer) -> Option<&'static str> {
    if a.vrf != b.vrf {
        None
    } else if a.my_asn != b.my_asn {
        Some("has another myASN")
    } else if a.router_id.zip(b.router_id).is_some_and(|(a, b)| a != b) {
        Some("has another routerID")
    } else {
        (a.neighbor() == b.neighbor()).then_some("is the same neighbour")
    }
}
