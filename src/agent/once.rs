//! The same pipeline run once, for the commands that end.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use itertools::Itertools;

use super::writer::{Writer, WriterOptions, complaints, schema_notes};
use crate::base::metrics::Metrics;
use crate::base::settings::Settings;
use crate::k8s::{Changed, Client, State, Watches};
use crate::nbdb::{self, Notice, Replica};
use crate::topology::ovnkube;

/// How long a command waits for a server that it has lost, or for another writer to let it be.
const TIMEOUT: Duration = Duration::from_secs(30);
/// How often another writer may take the token before a command gives up.
const MOST_FENCINGS: usize = 10;

/// Whether to list the pools too, which the `nb` role has no right to.
#[derive(Clone, Copy, PartialEq)]
pub enum Pools {
    List,
    Skip,
}

/// Lists the live cluster, and returns it with the complaints about malformed objects.
pub async fn list(
    client: Client,
    settings: &Settings,
    pools: Pools,
) -> anyhow::Result<(State, Vec<String>)> {
    let mut watches = Watches::for_services(client, settings, Metrics::default());
    if pools == Pools::List {
        watches.watch_pools(settings);
    }
    let (mut state, mut changed) = (State::default(), Changed::default());
    while !watches.are_all_loaded() {
        let update = watches.next().await?;
        watches.apply(update, &mut state, &mut changed);
        watches.follow_pods(&mut state);
        watches.follow_networks(&state);
    }
    Ok((state, changed.complaints))
}

/// Loads the database, trying each remote once.
pub async fn connect(options: nbdb::Options) -> anyhow::Result<Replica> {
    let mut replica = Replica::connect(options);
    loop {
        match replica.notice().await {
            Notice::Connected { remote, notes, .. } => {
                schema_notes(&remote, &notes).for_each(|note| tracing::warn!("{note}"));
                return Ok(replica);
            }
            Notice::Unreachable(failures) => bail!(complaints(&failures).join("; ")),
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
    options: WriterOptions,
    progress: impl Fn(usize),
) -> anyhow::Result<Applied> {
    ovnkube::refuse_its_services(replica.cache(), settings)?;
    let mut writer = Writer::new(replica, options, Metrics::default());
    let mut notice = None;
    loop {
        writer.listen(notice.take(), state, settings)?;
        ensure!(
            writer.fencings < MOST_FENCINGS,
            "another agent keeps writing to this database; stop it first"
        );
        let batch = writer.next_batch(state, settings);
        let had_turn = writer.finish(batch).await;
        let seen = writer.look_at_ovnkube().await;
        if writer.release(seen, state, settings) || had_turn {
            progress(writer.backlog());
        } else if !writer.replica.is_live() {
            let next = tokio::time::timeout(TIMEOUT, reconnected(&mut writer.replica)).await;
            notice =
                Some(next.context("lost the database; some Services may not have been written")?);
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
