//! Labels each egress service's host.

use std::collections::BTreeMap;

use itertools::{Itertools, chain};
use serde_json::json;

use crate::cluster::{Name, Node, State, Target, Write};
use crate::egress::{Egress, LABEL_PREFIX, node_labels};
use crate::nbdb::Text;
use crate::settings::Settings;

/// The patches that leave each node with the labels of exactly the services that it hosts.
pub fn writes<'a>(
    state: &'a State,
    settings: &Settings,
    host_of: impl Fn(&Egress<'a>) -> Option<&'a str>,
) -> Vec<Write> {
    let all = Egress::all(state, settings)
        .sorted_by_key(|egress| (egress.service.created, egress.name))
        .collect_vec();
    let labels = node_labels(all.iter().map(|egress| egress.name));
    let wanted = all
        .iter()
        .filter_map(|egress| Some((host_of(egress)?, labels[egress.name].as_str())))
        .into_group_map();
    let write = |(name, node): (&Name, &Node)| {
        let wanted = wanted.get(name.name.as_str()).map_or(&[][..], Vec::as_slice);
        let stale = node
            .labels
            .keys()
            .map(Text::as_str)
            .filter(|key| key.starts_with(LABEL_PREFIX) && !wanted.contains(key));
        let missing = wanted.iter().filter(|&&key| !node.labels.contains_key(key));
        let changes: BTreeMap<_, _> =
            chain(stale.map(|key| (key, None)), missing.map(|&key| (key, Some("")))).collect();
        (!changes.is_empty()).then(|| {
            Write::new(Target::Node(name.clone()), json!({"metadata": {"labels": changes}}))
        })
    };
    state.nodes.iter().filter_map(write).collect()
}
