//! Lets others look at a running agent's state and cache, between two of its batches.

use std::convert::Infallible;

use tokio::sync::mpsc::Receiver;

use crate::base::settings::Settings;
use crate::k8s::Informer;
use crate::nbdb::Cache;
use crate::rows::{Derived, View};
use crate::services::hand_over::{Confirmation, Inquiry};

pub struct Inspection<'a> {
    /// With an empty cache, if the agent has no NB.
    pub view: View<'a>,
    /// What the schema lacks.
    pub schema_notes: &'a [String],
}

/// It is given the cause if the agent has nothing true to show.
type Look = Box<dyn FnOnce(Result<Inspection, String>) + Send>;

pub enum Query {
    Inspect(Look),
    Confirm(Inquiry),
}

pub const NOT_LISTED: &str = "it has not listed the cluster yet";

/// The cache, with what its schema lacks, or why it is stale.
pub type Database<'a> = Result<(&'a Cache, &'a [String]), String>;

pub fn answer(query: Look, informer: &Informer, database: Database, settings: &Settings) {
    let state = informer.state();
    match database {
        Err(why) => query(Err(why)),
        Ok(_) if !informer.is_loaded() => query(Err(NOT_LISTED.into())),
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
        match query {
            Query::Inspect(look) => answer(look, informer, Ok((&Cache::default(), &[])), settings),
            // It speaks for the rows of no node.
            Query::Confirm(inquiry) => _ = inquiry.reply.send(Ok(Confirmation::default())),
        }
    }
    std::future::pending().await
}

/// Answers every query with the `cause` for which the agent has stopped working.
pub async fn refuse(queries: &mut Receiver<Query>, cause: impl Fn() -> String) -> Infallible {
    while let Some(query) = queries.recv().await {
        match query {
            Query::Inspect(look) => look(Err(cause())),
            Query::Confirm(inquiry) => _ = inquiry.reply.send(Err(cause())),
        }
    }
    std::future::pending().await
}
