//! What is wrong with each of MetalLB's resources by itself.

use itertools::{Itertools, chain};

use super::metallb::{Resource, Spec};
use super::store::Store;
use super::{ObjectEvent, State};

const NOT_FOLLOWED: &str = "FieldNotFollowed";

pub fn resource_warnings(state: &State) -> impl Iterator<Item = ObjectEvent> {
    let pools = state.pools.iter().filter_map(|(name, pool)| {
        Some(ObjectEvent::warning_on_pool(name, state, NOT_FOLLOWED, not_followed(&pool.ignored)?))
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
        let error = error.as_ref().map(|why| format!("{why}; {effect}"));
        chain(
            error.map(|message| ObjectEvent::invalid(store, name, message)),
            not_followed(ignored).map(|it| ObjectEvent::warning_in(store, name, NOT_FOLLOWED, it)),
        )
    })
}

fn not_followed(fields: &[String]) -> Option<String> {
    (!fields.is_empty()).then(|| format!("the agent does not follow {}", fields.iter().join(", ")))
}
