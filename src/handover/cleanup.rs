//! Finds the Services that would be cut off if the agent were taken out, and removes the agent's rows.

use std::collections::BTreeSet;

use anyhow::{bail, ensure};
use itertools::chain;

use crate::cluster::{Proxy, State};
use crate::nbdb::diff::{self, Desired};
use crate::nbdb::models::LoadBalancer;
use crate::nbdb::{Cache, Changes, Model, Outcome, Replica};
use crate::ovnkube;
use crate::settings::Settings;
use crate::util::Name;
use crate::writer::MAX_SERVICES_PER_QUERY;
use crate::writer::rows::{ReconcileKey, cold_addresses, shared_removal};

/// A transaction takes no further owner's rows once it has this many operations.
const REMOVAL_BATCH: usize = 1000;

/// The Services that rely on the node agents.
pub fn dependants_of_nodes(state: &State, settings: &Settings) -> BTreeSet<Name> {
    let steered = state.exposed().filter(|(_, service)| {
        service.is_served_by_agent(settings.services) || service.is_assigned()
    });
    let is_hosted = |name: &&Name| {
        let annotations = state.services.get(name).and_then(|service| service.egress.as_ref());
        annotations.is_some_and(|annotations| annotations.last_good.is_some())
    };
    chain(steered.map(|(name, _)| name), state.egress_names().filter(is_hosted)).cloned().collect()
}

pub fn has_rows_of_services(cache: &Cache) -> bool {
    cache.owners().into_iter().any(|owner| ReconcileKey::from_owner(owner).service().is_some())
        || cold_addresses(cache).next().is_some()
}

/// The Services that exist, have rows or traps of the agent's, and are not served by ovnkube as well.
pub async fn dependants_of_rows(
    replica: &Replica,
    state: &State,
) -> anyhow::Result<BTreeSet<Name>> {
    let mut dependants: BTreeSet<&Name> = BTreeSet::new();
    let mut returned = Vec::new();
    let is_returned = |name: &Name| {
        state.services.get(name).is_some_and(|service| service.proxy == Proxy::Default)
    };
    let with_rows = replica.cache().owners().into_iter().map(ReconcileKey::from_owner);
    let cold = cold_addresses(replica.cache()).flat_map(|address| state.with_cluster_ip(address));
    let keys: BTreeSet<_> = chain(with_rows, cold.cloned().map(ReconcileKey::Service)).collect();
    for key in &keys {
        if let ReconcileKey::Service(name) = key
            && is_returned(name)
        {
            returned.push(name);
        } else if let Some(name) = key.service()
            && state.services.object(name).is_some()
        {
            dependants.insert(name);
        }
    }
    // A Service that is ovnkube's again depends on the agent's rows until ovnkube has written its own.
    for names in returned.chunks(MAX_SERVICES_PER_QUERY) {
        let conditions: Vec<_> = names.iter().map(|name| ovnkube::rows_of_service(name)).collect();
        let mut has_ovnkube_rows =
            replica.exist(LoadBalancer::TABLE, &conditions).await?.into_iter();
        for &name in names {
            if has_ovnkube_rows.next() != Some(true) {
                dependants.insert(name);
            }
        }
    }
    Ok(dependants.into_iter().cloned().collect())
}

/// Removes every row and reference of the agent's, and returns how many changes that took.
pub async fn remove_all(replica: &mut Replica) -> anyhow::Result<usize> {
    let mut total = 0;
    let mut previous = Changes::default();
    loop {
        // The next changes are worked out from the cache, so it first takes in all that has arrived.
        while replica.waiting_notice().is_some() {}
        let changes = next_removal(replica.cache());
        let count = changes.operations().len();
        if count == 0 {
            return Ok(total);
        }
        let outcome = if replica.has_token() {
            ensure!(
                changes != previous,
                "some rows cannot be removed: {:?}",
                changes.operations().first()
            );
            total += count;
            previous = changes.clone();
            replica.commit(changes).await
        } else {
            replica.take_token().await
        };
        match outcome {
            Outcome::Committed => {}
            Outcome::Refused(why) => bail!("the database refused the removal: {why}"),
            Outcome::Fenced => bail!("an agent is still writing to this database; stop it first"),
            Outcome::Unknown(why) => bail!("lost the database ({why}); run cleanup again"),
        }
    }
}

/// The next batch of rows to remove. The shared rows go last, once no owner has any.
fn next_removal(cache: &Cache) -> Changes {
    let mut changes = Changes::default();
    for owner in cache.owners() {
        if changes.operations().len() >= REMOVAL_BATCH {
            break;
        }
        changes.append(diff::owned(cache, owner, Desired::default()));
    }
    if changes.is_empty() { shared_removal(cache) } else { changes }
}
