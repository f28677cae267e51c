//! The loop of the `cluster` role.

use std::convert::Infallible;

use tokio::sync::watch;

use super::probe::Probing;
use super::term::{Context, Term};
use crate::base::metrics::Metrics;
use crate::base::settings::Settings;
use crate::k8s::{Client, Informer, Leadership, LeaseOptions, Recorder};

pub struct Options {
    /// The namespace of the agent's pods.
    pub namespace: String,
    pub lease: LeaseOptions,
    pub probing: Option<Probing>,
}

/// Runs until dropped, and then gives the Lease up.
pub async fn run(
    client: Client,
    informer: &Informer,
    settings: &Settings,
    metrics: &Metrics,
    Options { namespace, lease, probing }: Options,
    is_leading: watch::Sender<bool>,
) -> anyhow::Result<Infallible> {
    informer.watches().watch_pools(settings);
    let (subscription, mut leadership) =
        (informer.subscribe(), Leadership::contend(&client, lease)?);
    let recorder = &Recorder::new(client.clone(), metrics.dropped_events.clone());
    let context = Context { informer, settings, metrics, recorder, namespace: &namespace };
    let mut term = None::<Term>;
    loop {
        let (changed, is_loaded) = (subscription.take(), informer.is_loaded());
        metrics.set_ready("cluster", is_loaded);
        metrics.leader.set(leadership.term().is_some().into());
        let number = leadership.term().filter(|_| is_loaded);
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
            Some(()) = futures::future::OptionFuture::from(term.as_mut().map(Term::wait)) => {}
        }
    }
}
