//! Each node's BGP sessions. frr-k8s refuses a node's whole configuration for one contradiction, so
//! of two peers that contradict each other the younger is left out.

use std::collections::BTreeMap;

use crate::cluster::State;
use crate::kube::ObjectEvent;
use crate::pools::api::Password;
use crate::pools::api::metallb::{BfdTimers, BgpPeer};
use crate::util::Name;

#[derive(Clone, Copy)]
pub struct Session<'a> {
    pub name: &'a Name,
    pub peer: &'a BgpPeer,
    /// The password from the peer's `spec` or from its Secret.
    pub password: Option<&'a Password>,
    pub bfd: Option<&'a BfdTimers>,
}

/// Gives each node's sessions. A node that has none is left out.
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
        let mut bfd = None;
        if let Some(profile) = &peer.bfd_profile {
            let found = state.metallb.bfd_profiles.get(&Name::new(&name.namespace, profile));
            bfd = found.and_then(|resource| resource.spec.as_ref());
            if bfd.is_none() {
                warn(format!(
                    "it runs without BFD, because there is no valid BFDProfile {profile}"
                ));
            }
        }
        let mut first_conflict = None;
        for node_name in state.linux_nodes() {
            let Some(node) = state.node(node_name) else { continue };
            if !peer.node_selectors.match_any(&node.labels) {
                continue;
            }
            let sessions = by_node.entry(node_name).or_default();
            let found =
                sessions.iter().find_map(|older| Some((older.name, conflict(older.peer, peer)?)));
            if found.is_none() {
                sessions.push(Session { name, peer, password, bfd });
            } else if first_conflict.is_none() {
                first_conflict = found;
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
    if password.is_empty() { Ok(None) } else { Ok(Some(password)) }
}

/// Says how two peers contradict each other on one node, if they do.
fn conflict(a: &BgpPeer, b: &BgpPeer) -> Option<&'static str> {
    if a.vrf != b.vrf {
        None
    } else if a.my_asn != b.my_asn {
        Some("has another myASN")
    } else if a.router_id.zip(b.router_id).is_some_and(|(a, b)| a != b) {
        Some("has another routerID")
    } else if a.neighbor() == b.neighbor() {
        Some("is the same neighbour")
    } else {
        None
    }
}
