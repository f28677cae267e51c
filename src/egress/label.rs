//! The label that marks an egress service's host.

use std::collections::{BTreeMap, HashSet};

use crate::base::Name;
use crate::base::text::digest;

pub const LABEL_PREFIX: &str = "egress-service.k8s.ovn.org/";
const LONGEST_NAME: usize = 63;

/// Each Service's label, given the Services from oldest to youngest. It is `<namespace>-<name>`
/// as in ovn-kubernetes, unless that is too long or taken; then it ends in a digest.
pub fn node_labels<'a>(services: impl IntoIterator<Item = &'a Name>) -> BTreeMap<&'a Name, String> {
    let mut taken = HashSet::new();
    let label = |service: &'a Name| {
        let mut name = format!("{}-{}", service.namespace, service.name);
        if name.len() > LONGEST_NAME || !taken.insert(name.clone()) {
            // Neither a namespace nor a Service has a dot in its name, so this is nobody's plain
            // label.
            let suffix = format!(".{}", digest(&service.to_string()));
            name.truncate(name.floor_char_boundary(LONGEST_NAME - suffix.len()));
            name += &suffix;
        }
        (service, format!("{LABEL_PREFIX}{name}"))
    };
    services.into_iter().map(label).collect()
}
