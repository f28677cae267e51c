//! What the commands that run until stopped have in common.

use std::convert::Infallible;

use futures::future::{LocalBoxFuture, select_all};
use tokio::signal::unix::{SignalKind, signal};

use crate::k8s::Informer;

pub type Loop<'a> = LocalBoxFuture<'a, anyhow::Result<Infallible>>;

/// Runs the informer and the loops that share it, until one fails.
pub async fn run_together(informer: &Informer, loops: Vec<Loop<'_>>) -> anyhow::Result<Infallible> {
    tokio::select! {
        // A loop that wakes should find the state up to date.
        biased;
        never = informer.run() => Ok(never),
        (failure, ..) = select_all(loops) => failure,
    }
}

/// Does `work` until SIGTERM or SIGINT.
pub async fn until_stopped(
    work: impl Future<Output = anyhow::Result<Infallible>>,
) -> anyhow::Result<()> {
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
