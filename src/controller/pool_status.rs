//! What the leader writes on pools, and what it says of them.

use serde_json::json;

use super::patcher::{Patch, Target};
use crate::cluster::State;
use crate::kube::ObjectEvent;
use crate::pools::api::{Pool, PoolApi, SPEAKER_NODES_ANNOTATION, SpeakerNodes};
use crate::util::Name;

/// Versions up to 0.2.0 put this on each pool that has holders. Holders outlast their pool without
/// it, and it kept a deleted pool from being put back, so it is only ever removed.
pub const POOL_FINALIZER: &str = "ovn-nb-agent/pool-in-use";

/// The patch that updates a pool's status. `used` is how many of its IPv4 and IPv6 addresses are held.
pub fn usage_patch(name: &Name, pool: &Pool, used: [i64; 2]) -> Option<Patch> {
    let status = pool.new_status(used)?;
    Some(Patch::new(Target::Pool(name.clone()), json!({"status": status})))
}

pub fn metadata_patch(name: &Name, pool: &Pool, speakers: Option<&SpeakerNodes>) -> Option<Patch> {
    let mut metadata = serde_json::Map::new();
    if pool.finalizers.iter().any(|finalizer| finalizer == POOL_FINALIZER) {
        let others: Vec<_> =
            pool.finalizers.iter().filter(|&finalizer| finalizer != POOL_FINALIZER).collect();
        metadata.insert("finalizers".into(), json!(others));
    }
    if let Some(speakers) = speakers
        && pool.api == PoolApi::MetalLb
        && pool.error.is_none()
        && pool.speaker_nodes.as_ref() != Some(speakers)
    {
        let record = json!(speakers).to_string();
        metadata.insert("annotations".into(), json!({SPEAKER_NODES_ANNOTATION: record}));
    }
    if metadata.is_empty() {
        return None;
    }
    Some(Patch::new(Target::Pool(name.clone()), json!({"metadata": metadata})))
}

/// Nobody asks by ARP or NDP for an address that is on no link, unless a router has a route for it.
pub fn off_link_warning(name: &Name, pool: &Pool, state: &State) -> Option<ObjectEvent> {
    let mut advertisements = state.metallb.l2_advertisements.specs();
    let is_announced_on_link = pool.api == PoolApi::Antrea
        || advertisements.any(|(_, l2)| l2.targets.cover_pool(&name.name, Some(&pool.labels)));
    let mut links: Vec<_> = state.nodes.iter().flat_map(|(_, node)| &node.links).collect();
    links.sort();
    links.dedup();
    if !is_announced_on_link || links.is_empty() {
        return None;
    }
    let range =
        pool.ranges.iter().find(|range| !links.iter().any(|link| link.contains(&range.first)))?;
    let message = format_args!(
        "its range {range} is in no node's subnet, so it is reached only if the router takes it for on-link"
    );
    Some(ObjectEvent::warning_on_pool(name, state, "PoolOffLink", message))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn where_the_speakers_run_is_recorded_so_that_it_outlasts_them() {
        let pool = address_pool("p", &["198.51.100.0/24"]);
        let speaker = metallb_pod("speaker").set("spec.nodeName", "n1");
        let patch_in = |state: &State| {
            let (name, pool) = state.pools.iter().next().unwrap();
            metadata_patch(name, pool, state.speaker_nodes().as_ref())
        };
        let with_speaker = state(all![nodes(3), pool, speaker]);
        let body = patch_in(&with_speaker).unwrap().body;
        let record = body["metadata"]["annotations"][SPEAKER_NODES_ANNOTATION].as_str().unwrap();
        let afterwards =
            state(all![nodes(3), pool.clone().annotate(SPEAKER_NODES_ANNOTATION, record)]);
        assert_eq!(afterwards.speaker_nodes(), with_speaker.speaker_nodes());
        assert!(patch_in(&afterwards).is_none());
    }
}
