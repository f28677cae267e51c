//! The loop of `run`: one task owns the state and feeds both roles from it.

use std::future::pending;
use std::time::{Duration, Instant};

use tracing::info;

use super::controller::Controller;
pub use super::controller::Options as ClusterRole;
use super::writer::{Remit, Writer};
use crate::cluster::{Client, Pod, Pool, State, Watches};
use crate::metrics::Metrics;
use crate::nbdb::{self, Replica};
use crate::settings::Settings;
use crate::timing::sleep_until_some;
use crate::topology::Census;

const EVENT_DELAY: Duration = Duration::from_secs(5);

pub struct NbRole {
    pub database: nbdb::Options,
    pub hand_back_timeout: Duration,
    pub adopt: bool,
}

/// Runs until dropped, or until it finds that it must not go on.
pub async fn run(
    client: Client,
    settings: &Settings,
    nb: Option<NbRole>,
    cluster: Option<ClusterRole>,
    metrics: Metrics,
) -> anyhow::Result<()> {
    let mut writer = nb.map(|NbRole { database, hand_back_timeout, adopt }| {
        let remit = Remit { census: Census::Complete, prune: true, hand_back_timeout, adopt };
        Writer::new(Replica::connect(database), remit, metrics.clone())
    });
    let mut controller =
        cluster.map(|options| Controller::new(client.clone(), options, metrics.clone()));
    let mut watches = Watches::for_services(client, settings);
    if controller.is_some() {
        watches.watch::<Pool>();
    }
    let (mut state, mut warned) = (State::default(), Instant::now());
    let (mut news, mut notice, mut synced) = (None, None, false);
    loop {
        let changed = watches.drain(news.take(), &mut state);
        let loaded = watches.are_loaded();
        let (mut busy, mut ready) = (false, loaded);
        if let Some(controller) = &mut controller {
            controller.advance(&changed, &state, settings, &mut watches);
        }
        if let Some(writer) = &mut writer {
            writer.cluster_changed(&changed, &state);
            drop(changed);
            writer.listen(notice.take(), &state, settings)?;
            busy = loaded && writer.advance(&state, settings).await;
            if !synced && loaded && watches.have_loaded::<Pod>() && writer.is_caught_up() {
                info!(operations = writer.operations, "in sync");
                synced = true;
            }
            synced &= writer.replica.may_write();
            ready &= synced || writer.replica.is_standby();
            metrics.writer.set(writer.replica.may_write().into());
            metrics.queue_depth.set(writer.backlog() as i64);
            metrics.failing.set(writer.failing() as i64);
        }
        metrics.ready.set(ready.into());

        // Events wait while there are rows to write, but not for ever.
        if let Some(controller) = controller.as_mut().filter(|_| loaded)
            && (!busy || warned.elapsed() > EVENT_DELAY)
        {
            controller.warn(&state, settings);
            warned = Instant::now();
        }
        let alarm = writer.as_ref().and_then(Writer::alarm).filter(|_| loaded);
        let database = or_never(writer.as_mut().map(|writer| writer.replica.notice()));
        tokio::select! {
            next = watches.next() => news = Some(next),
            next = database => notice = Some(next),
            () = or_never(controller.as_mut().map(Controller::wake)) => {}
            () = sleep_until_some(alarm) => {}
            () = tokio::task::yield_now(), if busy => {}
        }
    }
}

/// Waits for what a role has to say, or for ever if the agent does not play that role.
async fn or_never<T>(news: Option<impl Future<Output = T>>) -> T {
    match news {
        Some(news) => news.await,
        None => pending().await,
    }
}
