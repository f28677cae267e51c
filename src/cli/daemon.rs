//! What the commands that run until stopped have in common.

use std::cell::RefCell;
use std::convert::Infallible;
use std::time::Duration;

use futures::future::{LocalBoxFuture, select_all};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use crate::cluster::{Informer, State};
use crate::config::{Config, ConfigFile};
use crate::handover::api::UninstallStep;
use crate::inspect::http::Loops;
use crate::kube::Client;
use crate::util::metrics::Metrics;
use crate::util::timing::Backoff;
use crate::writer::inspection;

const RETRY: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(5));

pub type Loop<'a> = LocalBoxFuture<'a, anyhow::Result<Infallible>>;

/// Runs the loops until one fails.
pub async fn run_together(loops: Vec<Loop<'_>>) -> anyhow::Result<Infallible> {
    let (failure, _index, _others) = select_all(loops).await;
    failure
}

pub struct Daemon<'a> {
    pub client: &'a Client,
    pub informer: &'a Informer,
    pub config: &'a Config,
    pub metrics: &'a Metrics,
}

impl Daemon<'_> {
    /// The namespace of the agent's pods.
    pub fn namespace(&self) -> &str {
        match (&self.config.release, &self.config.lease_namespace) {
            (None, Some(namespace)) => namespace,
            // A part that the chart has started runs in one of those pods itself.
            _ => &self.client.namespace,
        }
    }

    /// Does `work` until an uninstall asks for `clean`, and starts over if that is called off.
    pub async fn run(
        &self,
        mut questions: Loops,
        work: impl AsyncFn(&mut Loops) -> anyhow::Result<Infallible>,
        clean: impl AsyncFn() -> anyhow::Result<()>,
    ) -> anyhow::Result<Infallible> {
        if self.config.release.is_some() {
            self.informer.watches().watch_uninstall(self.namespace());
        }
        let work_and_clean = async {
            loop {
                tokio::select! {
                    biased;
                    () = self.informer.until(is_cleaning) => {}
                    failure = work(&mut questions) => return failure,
                }
                let status = RefCell::new("it is cleaning up".to_owned());
                tokio::select! {
                    never = inspection::refuse(&mut questions.queries, || status.borrow().clone()) => match never {},
                    never = self.clean_up(&clean, &status) => match never {},
                    () = self.until_called_off() => {}
                }
                self.metrics.set_uninstalled(false);
                info!("the uninstall was called off; starting again");
            }
        };
        self.informer.run_beside(work_and_clean).await
    }

    async fn clean_up(
        &self,
        clean: &impl AsyncFn() -> anyhow::Result<()>,
        status: &RefCell<String>,
    ) -> Infallible {
        self.metrics.set_uninstalled(false);
        let mut retry = RETRY;
        while let Err(error) = clean().await {
            let failure = format!("cannot clean up: {error:#}");
            let previous = status.replace(failure.clone());
            if previous != failure {
                warn!("{failure}");
            }
            tokio::time::sleep(retry.next()).await;
        }
        status.replace("it has been uninstalled".into());
        info!("nothing of this part's is left");
        self.metrics.set_uninstalled(true);
        std::future::pending().await
    }

    /// Waits until the uninstall is called off. The uninstall's ConfigMap also goes when the chart is deleted, but
    /// then only after the chart's own. So it was called off only if the chart's ConfigMap is still there.
    async fn until_called_off(&self) {
        let mut retry = RETRY;
        loop {
            self.informer.until(|state| !is_cleaning(state)).await;
            let settings = ConfigFile::fetch(self.client, self.namespace()).await;
            if settings.is_ok_and(|text| !text.is_empty()) {
                return;
            }
            tokio::time::sleep(retry.next()).await;
        }
    }
}

fn is_cleaning(state: &State) -> bool {
    state.uninstall_step() == Some(UninstallStep::Cleaning)
}

/// Does `work` until SIGTERM or SIGINT.
pub async fn until_stopped(
    work: impl Future<Output = anyhow::Result<Infallible>>,
) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::select! {
        Err(error) = work => return Err(error),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping; what was programmed stays in place");
    Ok(())
}
