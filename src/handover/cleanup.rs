//! Taking the agent out: whom that would cut off, and the removal of its rows.

use std::collections::BTreeSet;

use anyhow::{bail, ensure};
use itertools::chain;

use crate::agent::writer::LOOKS_AT_ONCE;
use crate::base::Name;
use crate::base::settings::Settings;
use crate::k8s::{Proxy, State};
use crate::nbdb::diff::{self, Wanted};
use crate::nbdb::models::LoadBalancer;
use crate::nbdb::{Cache, Changes, Model, Outcome, Replica};
use crate::rows::{Work, shared_removal};
use crate::topology::ovnkube;

const REMOVAL_BATCH: usize = 1000;

/// The Services that rely on the node helpers.
pub fn dependants_of_nodes(state: &State, settings: &Settings) -> BTreeSet<Name> {
    let steered = state
        .exposed()
        .filter(|(_, service)| service.is_agents(settings.services) || service.is_assigned());
    let is_hosted = |name: &&Name| {
        let annotations = state.services.get(name).and_then(|service| service.egress.as_ref());
        annotations.is_some_and(|annotations| annotations.last_good.is_some())
    };
    chain(steered.map(|(name, _)| name), state.egress_names().filter(is_hosted)).cloned().collect()
}

pub fn has_rows_of_services(cache: &Cache) -> bool {
    cache.owners().into_iter().any(|owner| Work::of(owner).service().is_some())
}

/// The Services that exist, have rows of the agent's, and are not served by ovnkube as well.
pub async fn dependants_of_rows(
    replica: &Replica,
    state: &State,
) -> anyhow::Result<BTreeSet<Name>> {
    let (mut dependants, mut returned) = (BTreeSet::new(), Vec::new());
    let is_returned = |name| state.services.get(name).is_some_and(|it| it.proxy == Proxy::Default);
    let all: Vec<_> = replica.cache().owners().into_iter().map(Work::of).collect();
    for work in &all {
        match work {
            Work::Service(name) if is_returned(name) => returned.push(name),
            _ => dependants.extend(work.service().filter(|it| state.services.object(it).is_some())),
        }
    }
    for names in returned.chunks(LOOKS_AT_ONCE) {
        let tests: Vec<_> = names.iter().map(|name| ovnkube::rows_of_service(name)).collect();
        let mut found = replica.exist(LoadBalancer::TABLE, &tests).await?.into_iter();
        dependants.extend(names.iter().filter(|_| found.next() != Some(true)));
    }
    Ok(dependants.into_iter().cloned().collect())
}

/// Removes every row and reference of the agent's, and returns how many changes that took.
pub async fn remove_all(replica: &mut Replica) -> anyhow::Result<usize> {
    let (mut total, mut last) = (0, Changes::default());
    loop {
        while replica.waiting_notice().is_some() {}
        let (cache, mut changes) = (replica.cache(), Changes::default());
        for owner in cache.owners() {
            if changes.operations().len() < REMOVAL_BATCH {
                changes.append(diff::owned(cache, owner, Wanted::default()));
            }
        }
        if changes.is_empty() {
            changes = shared_removal(cache);
        }
        let count = changes.operations().len();
        let outcome = match (count, replica.has_token()) {
            (0, _) => return Ok(total),
            (_, false) => replica.take_token().await,
            (_, true) => {
                ensure!(
                    changes != last,
                    "some rows cannot be removed: {:?}",
                    changes.operations().first()
                );
                (total, last) = (total + count, changes.clone());
                replica.commit(changes).await
            }
        };
        match outcome {
            Outcome::Committed => {}
            Outcome::Refused(why) => bail!("the database refused the removal: {why}"),
            Outcome::Fenced => bail!("an agent is still writing to this database; stop it first"),
            Outcome::Unknown(why) => bail!("lost the database ({why}); run cleanup again"),
        }
    }
}
