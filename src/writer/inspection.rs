//! Lets others look at a running agent's state and cache, between two of its batches.

use std::convert::Infallible;

use tokio::sync::mpsc::Receiver;

use super::rows::{Derived, View};
use crate::cluster::Informer;
use crate::nbdb::Cache;
use crate::services::hand_over::{Confirmation, Inquiry};
use crate::settings::Settings;

pub struct Inspection<'a> {
    /// The view's cache is empty if the agent has no NB.
    pub view: View<'a>,
    /// What the schema lacks.
    pub schema_notes: &'a [String],
}

/// A caller's code, run on the loop. It gets an error if the agent has nothing true to show.
type Inspector = Box<dyn FnOnce(Result<Inspection, String>) + Send>;

pub enum Query {
    Inspect(Inspector),
    Confirm(Inquiry),
}

pub const NOT_LISTED: &str = "it has not listed the cluster yet";

/// The cache, with what its schema lacks, or why it is stale.
pub type Database<'a> = Result<(&'a Cache, &'a [String]), String>;

pub fn answer(inspector: Inspector, informer: &Informer, database: Database, settings: &Settings) {
    let state = informer.state();
    match database {
        Err(why) => inspector(Err(why)),
        Ok(_) if !informer.is_loaded() => inspector(Err(NOT_LISTED.into())),
        Ok((cache, schema_notes)) => {
            let derived = Derived::new(&state, cache, settings);
            inspector(Ok(Inspection { view: derived.view(&state, cache, settings), schema_notes }));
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
            Query::Inspect(inspector) => {
                answer(inspector, informer, Ok((&Cache::default(), &[])), settings)
            }
            // An agent without NB answers for the rows of no node.
            Query::Confirm(inquiry) => {
                inquiry.reply.send(Ok(Confirmation::default())).ok();
            }
        }
    }
    std::future::pending().await
}

/// Answers every query with the `cause` for which the agent has stopped working.
pub async fn refuse(queries: &mut Receiver<Query>, cause: impl Fn() -> String) -> Infallible {
    while let Some(query) = queries.recv().await {
        match query {
            Query::Inspect(inspector) => inspector(Err(cause())),
            Query::Confirm(inquiry) => {
                inquiry.reply.send(Err(cause())).ok();
            }
        }
    }
    std::future::pending().await
}
