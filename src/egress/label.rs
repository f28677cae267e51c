//! The label that marks an egress service's host.

use super::request::{LABEL_PREFIX, Request};
use crate::base::Name;
use crate::base::settings::Settings;
use crate::base::text::digest;
use crate::k8s::State;

const LONGEST_NAME: usize = 63;

/// An egress service's label. It is `<namespace>-<name>` as in ovn-kubernetes, unless that is too long
/// or an older egress service has it, as `a-b/c` and `a/b-c` would. Then it ends in a digest.
pub fn host_label(service: &Name, state: &State, settings: &Settings) -> Option<String> {
    let age = |name: &Name| {
        let request = Request::of(name, state, settings.egress.as_ref()?)?;
        Some((request.created, name.clone()))
    };
    let own_age = age(service)?;
    let mut name = format!("{}-{}", service.namespace, service.name);
    let is_taken = (name.match_indices('-'))
        .filter_map(|(at, _)| age(&Name::new(&name[..at], &name[at + 1..])))
        .any(|other_age| other_age < own_age);
    if name.len() > LONGEST_NAME || is_taken {
        // Neither a namespace nor a Service has a dot in its name, so this is nobody's plain label.
        let suffix = format!(".{}", digest(&service.to_string()));
        name.truncate(name.floor_char_boundary(LONGEST_NAME - suffix.len()));
        name += &suffix;
    }
    Some(format!("{LABEL_PREFIX}{name}"))
}
