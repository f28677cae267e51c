//! What the commands that run until stopped have in common.

use std::convert::Infallible;

use futures::future::OptionFuture;
use tokio::signal::unix::{SignalKind, signal};

use crate::k8s::Informer;

pub trait Loop: Future<Output = anyhow::Result<Infallible>> {}
impl<F: Future<Output = anyhow::Result<Infallible>>> Loop for F {}

/// Runs the informer and up to two loops that share it, until one fails.
pub async fn run_together(
    informer: &Informer,
    first: Option<impl Loop>,
    second: Option<impl Loop>,
) -> anyhow::Result<Infallible> {
    tokio::select! {
        // A loop that wakes should find the state up to date.
        biased;
        never = informer.run() => Ok(never),
        Some(failure) = OptionFuture::from(first) => failure,
        Some(failure) = OptionFuture::from(second) => failure,
    }
}

/// Does `work` until SIGTERM or SIGINT.
pub async fn until_stopped(work: impl Loop) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        Err(error) = work => return Err(error),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping; what was programmed stays in place");
    Ok(())
}
