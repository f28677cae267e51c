//! The labels that mark an egress service's host.

use super::api::{OWN_LABEL_PREFIX, is_host_label};
use super::request::Request;
use crate::cluster::State;
use crate::ovnkube::keys::EGRESS_HOST_LABEL_PREFIX;
use crate::settings::Settings;
use crate::util::Name;
use crate::util::text::digest;

/// Kubernetes allows this many characters in a label's key, after its prefix.
const MAX_LABEL_NAME: usize = 63;

/// An egress service's label, as selectors name it.
pub fn host_label(service: &Name, state: &State, settings: &Settings) -> Option<String> {
    Some(format!("{EGRESS_HOST_LABEL_PREFIX}{}", label_name(service, state, settings)?))
}

/// The part of a label after its prefix. It is `<namespace>-<name>` as in ovn-kubernetes, unless that is too long
/// or an older egress service has it, as `a-b/c` and `a/b-c` would. Then it ends in a digest.
fn label_name(service: &Name, state: &State, settings: &Settings) -> Option<String> {
    let age = |name: &Name| {
        let request = Request::from_service(name, state, settings.egress.as_ref()?)?;
        Some((request.created, name.clone()))
    };
    let own_age = age(service)?;
    let mut name = format!("{}-{}", service.namespace, service.name);
    // Each hyphen is a place where the same text could divide into another namespace and name.
    let namesakes = name.match_indices('-').map(|(at, _)| Name::new(&name[..at], &name[at + 1..]));
    let is_taken = namesakes.filter_map(|other| age(&other)).any(|other_age| other_age < own_age);
    if name.len() > MAX_LABEL_NAME || is_taken {
        // Neither a namespace nor a Service has a dot in its name, so this is nobody's plain label.
        let suffix = format!(".{}", digest(&service.to_string()));
        name.truncate(name.floor_char_boundary(MAX_LABEL_NAME - suffix.len()));
        name += &suffix;
    }
    Some(name)
}

/// The label that the agent gives an egress service's host.
pub fn label_to_set(service: &Name, state: &State, settings: &Settings) -> Option<String> {
    if settings.is_egress_beside_ovnkube() {
        return Some(format!("{OWN_LABEL_PREFIX}{}", label_name(service, state, settings)?));
    }
    host_label(service, state, settings)
}

/// Whether a node's label is the agent's to remove.
pub fn is_agents_label(key: &str, settings: &Settings) -> bool {
    if settings.is_egress_beside_ovnkube() {
        key.starts_with(OWN_LABEL_PREFIX)
    } else {
        is_host_label(key)
    }
}
