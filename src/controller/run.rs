//! The loop of the `cluster` role.

use std::convert::Infallible;

use futures::future::OptionFuture;
use tokio::sync::watch;

use super::probe::Probing;
use super::term::{Context, Term};
use crate::cluster::Informer;
use crate::kube::{Client, Leadership, LeaseOptions, Recorder};
use crate::settings::Settings;
use crate::util::metrics::Metrics;

pub struct Options {
    /// The namespace of the agent's pods.
    pub namespace: String,
    pub lease: LeaseOptions,
    pub probing: Option<Probing>,
    pub node_agent_port: u16,
}

/// Runs until dropped, and then gives the Lease up.
pub async fn run(
    client: Client,
    informer: &Informer,
    settings: &Settings,
    metrics: &Metrics,
    Options { namespace, lease, probing, node_agent_port }: Options,
    is_leading: watch::Sender<bool>,
) -> anyhow::Result<Infallible> {
    informer.watches().watch_pools(settings);
    let subscription = informer.subscribe();
    let mut leadership = Leadership::contend(&client, lease)?;
    let recorder = &Recorder::new(client.clone(), metrics.dropped_events.clone());
    let context =
        Context { informer, settings, metrics, recorder, namespace: &namespace, node_agent_port };
    let mut term: Option<Term> = None;
    loop {
        let changed = subscription.take();
        let is_loaded = informer.is_loaded();
        metrics.set_ready("cluster", is_loaded);
        metrics.leader.set(leadership.term().is_some().into());
        let number = if is_loaded { leadership.term() } else { None };
        if term.as_ref().map(|term| term.number) != number {
            is_leading.send_replace(number.is_some());
            metrics.forget_cluster();
            term = number.map(|number| Term::begin(number, client.clone(), probing, context));
        }
        if let Some(term) = &mut term {
            term.advance(&changed);
        }
        tokio::select! {
            () = subscription.wait() => {}
            () = leadership.changed() => {}
            Some(()) = OptionFuture::from(term.as_mut().map(Term::wait)) => {}
        }
    }
}
