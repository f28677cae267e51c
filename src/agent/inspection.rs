//! Lets others look at a running agent's state and cache, between two of its batches.

use std::convert::Infallible;

use tokio::sync::mpsc::Receiver;

use crate::base::settings::Settings;
use crate::k8s::Informer;
use crate::nbdb::Cache;
use crate::rows::{Derived, View};

pub struct Inspection<'a> {
    /// With an empty cache, if the agent has no NB.
    pub view: View<'a>,
    /// What the schema lacks.
    pub schema_notes: &'a [String],
}

/// It is given the cause if the agent has nothing true to show.
pub type Query = Box<dyn FnOnce(Result<Inspection, String>) + Send>;

/// The cache, with what its schema lacks, or why it is stale.
pub type Database<'a> = Result<(&'a Cache, &'a [String]), String>;

pub fn answer(query: Query, informer: &Informer, database: Database, settings: &Settings) {
    let state = informer.state();
    match database {
        Err(why) => query(Err(why)),
        Ok(_) if !informer.is_loaded() => query(Err("it has not listed the cluster yet".into())),
        Ok((cache, schema_notes)) => {
            let derived = Derived::of(&state, cache, settings);
            query(Ok(Inspection { view: derived.view(&state, cache, settings), schema_notes }));
        }
    }
}

pub async fn answer_without_nb(
    queries: &mut Receiver<Query>,
    informer: &Informer,
    settings: &Settings,
) -> Infallible {
    while let Some(query) = queries.recv().await {
        answer(query, informer, Ok((&Cache::default(), &[])), settings);
    }
    std::future::pending().await
}
