//! The same pipeline run once, for the commands that end.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use itertools::Itertools;

use crate::cluster::{Changed, State, Watches};
use crate::kube::Client;
use crate::nbdb::{self, Notice, Replica};
use crate::settings::Settings;
use crate::util::metrics::Metrics;
use crate::writer::rows::refuse_double_serving;
use crate::writer::{Writer, WriterOptions, errors, schema_notes};

/// How long a command waits for a server that it has lost before it gives up.
const TIMEOUT: Duration = Duration::from_secs(30);
/// How often another writer may take the token before a command gives up.
const MAX_FENCINGS: usize = 10;

/// Whether to list the pools too, which the `nb` role has no right to.
#[derive(Clone, Copy, PartialEq)]
pub enum Pools {
    List,
    Skip,
}

/// Lists the live cluster, and returns it with the errors about malformed objects.
pub async fn list(
    client: Client,
    settings: &Settings,
    pools: Pools,
) -> anyhow::Result<(State, Vec<String>)> {
    let mut watches = Watches::for_services(client, settings, Metrics::default());
    if pools == Pools::List {
        watches.watch_pools(settings);
    }
    let mut state = State::default();
    let mut changed = Changed::default();
    while !watches.are_all_loaded() {
        let update = watches.next().await?;
        watches.apply(update, &mut state, &mut changed);
        watches.follow_pods(&mut state);
        watches.follow_networks(&state);
    }
    Ok((state, changed.errors))
}

/// Loads the database, trying each remote once.
pub async fn connect(options: nbdb::Options) -> anyhow::Result<Replica> {
    let mut replica = Replica::connect(options);
    loop {
        match replica.notice().await {
            Notice::Connected { remote, notes, .. } => {
                for note in schema_notes(&remote, &notes) {
                    tracing::warn!("{note}");
                }
                return Ok(replica);
            }
            Notice::Unreachable(failures) => bail!(errors(&failures).join("; ")),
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
    refuse_double_serving(replica.cache(), settings)?;
    let mut writer = Writer::new(replica, options, Metrics::default());
    let mut notice = None;
    loop {
        writer.listen(notice.take(), state, settings)?;
        ensure!(
            writer.fencings < MAX_FENCINGS,
            "another agent keeps writing to this database; stop it first"
        );
        let batch = writer.next_batch(state, settings);
        let had_batch = writer.finish(batch).await;
        let seen = writer.poll_ovnkube().await;
        if writer.release(seen, state, settings) || had_batch {
            progress(writer.backlog());
        } else if !writer.replica.is_live() {
            let next = tokio::time::timeout(TIMEOUT, reconnected(&mut writer.replica)).await;
            let connected =
                next.context("lost the database; some Services may not have been written")?;
            notice = Some(connected);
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
