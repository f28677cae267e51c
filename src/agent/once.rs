//! The same pipeline run once, for the commands that end.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use itertools::Itertools;

use super::metrics::Metrics;
use super::writer::{Remit, Writer};
use crate::cluster::{Changed, Client, Pool, State, Watches};
use crate::nbdb::diff::{self, Wanted};
use crate::nbdb::{self, Changes, Notice, Outcome, Replica};
use crate::ovnkube;
use crate::settings::{Served, Settings};
use crate::timing::sleep_until_some;
use crate::topology::shared;

/// How long a command waits for a server that it has lost, or for another writer to let it be.
const PATIENCE: Duration = Duration::from_secs(30);
const REMOVAL_BATCH: usize = 1000;

/// Lists the live cluster, and returns it with the complaints about malformed objects.
pub async fn list(
    client: Client,
    settings: &Settings,
    with_pools: bool,
) -> anyhow::Result<(State, Vec<String>)> {
    let mut watches = Watches::for_services(client, settings);
    if with_pools {
        watches.watch::<Pool>();
    }
    let (mut state, mut changed) = (State::default(), Changed::default());
    while !watches.are_all_loaded() {
        state.apply(watches.next().await?, &mut changed);
        watches.follow_pods(&mut state);
    }
    Ok((state, changed.complaints))
}

/// Loads the database, trying each remote once.
pub async fn connect(options: nbdb::Options) -> anyhow::Result<Replica> {
    let mut replica = Replica::connect(options);
    loop {
        match replica.notice().await {
            Notice::Connected { remote, notes, .. } => {
                notes.iter().for_each(|note| {
                    tracing::warn!("the schema at {remote} is older or trimmed; {note}")
                });
                return Ok(replica);
            }
            Notice::Unreachable(failures) => {
                bail!(
                    failures
                        .iter()
                        .map(|(remote, error)| format!("cannot use {remote}: {error}"))
                        .join("\n")
                )
            }
            _ => {}
        }
    }
}

pub struct Applied {
    pub operations: usize,
    /// How many owners' rows the server refused.
    pub refused: usize,
}

/// Writes until NB agrees with `state`, telling `progress` how much work is left.
pub async fn apply(
    replica: Replica,
    state: &State,
    settings: &Settings,
    remit: Remit,
    progress: impl Fn(usize),
) -> anyhow::Result<Applied> {
    if settings.services == Served::All {
        ovnkube::refuse_its_services(replica.cache())?;
    }
    let metrics = Metrics::default();
    let mut writer = Writer::new(replica, remit, metrics.clone());
    let mut notice = None;
    loop {
        writer.listen(notice.take(), state, settings)?;
        let fenced = metrics.transactions.get_or_create(&[("outcome", "fenced".into())]).get();
        ensure!(fenced < 10, "another agent keeps writing to this database; stop it first");
        if writer.advance(state, settings).await {
            progress(writer.backlog());
        } else if !writer.replica.is_live() {
            let next = tokio::time::timeout(PATIENCE, reconnected(&mut writer.replica)).await;
            notice =
                Some(next.context("lost the database; some Services may not have been written")?);
        } else if writer.is_handing_back() {
            sleep_until_some(writer.alarm()).await;
        } else {
            return Ok(Applied { operations: writer.operations, refused: writer.failing() });
        }
    }
}

async fn reconnected(replica: &mut Replica) -> Notice {
    loop {
        if let notice @ Notice::Connected { .. } = replica.notice().await {
            return notice;
        }
    }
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
            changes = shared::removal(cache);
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
