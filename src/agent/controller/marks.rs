//! The outcome of elections as patches to Services, `EgressService`s and Nodes.

use std::collections::BTreeMap;

use itertools::{Itertools, chain};
use serde_json::{Map, Value, json};

use crate::cluster::{
    ANNOUNCER_ANNOTATION, HOST_ANNOTATION, LAST_GOOD_ANNOTATION, Name, Node, Service, State,
    Target, Write,
};
use crate::egress::{Egress, LABEL_PREFIX, node_labels};
use crate::nbdb::Text;
use crate::settings::Settings;

/// The nodes that one Service has been given.
pub struct Elected<'a> {
    pub egress: Option<&'a Egress<'a>>,
    pub host: Option<&'a str>,
    pub announcer: Option<&'a str>,
}

impl Elected<'_> {
    /// The patches that record this, where it is not recorded yet.
    pub fn writes(
        &self,
        name: &Name,
        state: &State,
        settings: &Settings,
    ) -> impl Iterator<Item = Write> {
        let resource = state.egress_services.get(name);
        let status = resource.filter(|resource| resource.host.as_deref() != self.host).map(|_| {
            let patch = json!({"status": {"host": self.host.unwrap_or_default()}});
            Write::new(Target::EgressService(name.clone()), patch)
        });
        let changes = state.services.get(name).map(|it| self.annotations(it, state, settings));
        let annotations = changes.filter(|changes| !changes.is_empty()).map(|changes| {
            Write::new(Target::Service(name.clone()), json!({"metadata": {"annotations": changes}}))
        });
        chain(status, annotations)
    }

    /// The annotations that must change.
    fn annotations(
        &self,
        service: &Service,
        state: &State,
        settings: &Settings,
    ) -> Map<String, Value> {
        let mut changes = Map::new();
        if state.knows_pools() && service.announcer() != self.announcer {
            changes.insert(ANNOUNCER_ANNOTATION.into(), json!(self.announcer));
        }
        if settings.egress.is_none() {
            return changes;
        }
        let marks = service.egress.as_deref();
        let host = self.egress.filter(|egress| !egress.by_resource).and(self.host);
        if marks.and_then(|marks| marks.host.as_deref()) != host {
            changes.insert(HOST_ANNOTATION.into(), json!(host));
        }
        let request = self.egress.and_then(|egress| egress.request.as_ref());
        if marks.and_then(|marks| marks.last_good.as_ref()) != request {
            let text = request.map(|request| json!(request).to_string());
            changes.insert(LAST_GOOD_ANNOTATION.into(), json!(text));
        }
        changes
    }
}

/// The patches that leave each node with the labels of exactly the services that it hosts.
pub fn label_writes<'a>(
    state: &'a State,
    settings: &Settings,
    host_of: impl Fn(&Egress<'a>) -> Option<&'a str>,
) -> Vec<Write> {
    let all = Egress::all(state, settings).sorted_by_key(Egress::rank).collect_vec();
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
