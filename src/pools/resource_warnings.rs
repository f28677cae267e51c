//! What is wrong with each of MetalLB's resources by itself.

use itertools::{Itertools, chain};

use super::api::metallb::{Resource, Spec};
use crate::cluster::State;
use crate::kube::{ObjectEvent, Store};

const NOT_FOLLOWED: &str = "FieldNotFollowed";

pub fn resource_warnings(state: &State) -> impl Iterator<Item = ObjectEvent> {
    let pools = state.pools.iter().filter_map(|(name, pool)| {
        let message = not_followed(&pool.ignored)?;
        Some(ObjectEvent::warning_on_pool(name, state, NOT_FOLLOWED, message))
    });
    chain!(
        pools,
        warnings_of(&state.metallb.l2_advertisements),
        warnings_of(&state.metallb.bgp_advertisements),
        warnings_of(&state.metallb.peers),
        warnings_of(&state.metallb.bfd_profiles),
        warnings_of(&state.metallb.communities),
    )
}

fn warnings_of<T: Spec>(store: &Store<Resource<T>>) -> impl Iterator<Item = ObjectEvent> {
    store.iter().flat_map(|(name, Resource { spec, error, ignored, .. })| {
        let effect =
            if spec.is_some() { "its last good spec stays in force" } else { "it is left out" };
        let invalid =
            error.as_ref().map(|why| ObjectEvent::invalid(store, name, format!("{why}; {effect}")));
        let unfollowed = not_followed(ignored)
            .map(|message| ObjectEvent::warning_in(store, name, NOT_FOLLOWED, message));
        chain(invalid, unfollowed)
    })
}

fn not_followed(fields: &[String]) -> Option<String> {
    if fields.is_empty() {
        return None;
    }
    Some(format!("the agent does not follow {}", fields.iter().join(", ")))
}
