//! The loop of the `nb` role.

use std::convert::Infallible;

use tokio::sync::mpsc::Receiver;
use tokio::sync::watch;
use tracing::info;

use super::commit::Writer;
use crate::agent::inspection::{self, Query};
use crate::base::metrics::Metrics;
use crate::base::settings::Settings;
use crate::base::timing::sleep_until_some;
use crate::k8s::Informer;
use crate::topology::ForeignVips;

/// Runs until dropped, or until it finds that it must not go on. It tells `foreign` of the VIPs
/// that others have in NB, even while it stands by.
pub async fn run(
    mut writer: Writer,
    informer: &Informer,
    settings: &Settings,
    metrics: &Metrics,
    queries: &mut Receiver<Query>,
    foreign: Option<watch::Sender<ForeignVips>>,
) -> anyhow::Result<Infallible> {
    let subscription = informer.subscribe();
    let (mut notice, mut is_synced) = (None, false);
    loop {
        let is_loaded = informer.is_loaded();
        writer.cluster_changed(&subscription.take(), &informer.state(), settings);
        writer.listen(notice.take(), &informer.state(), settings)?;
        let mut is_busy = false;
        if is_loaded {
            let batch = writer.next_batch(&informer.state(), settings);
            if let Some((sender, vips)) = foreign.as_ref().zip(writer.new_foreign_vips()) {
                sender.send_replace(vips.clone());
            }
            is_busy = writer.finish(batch).await;
        }

        let may_write = writer.replica.may_write();
        if !is_synced
            && is_loaded
            && informer.watches().have_loaded_followers()
            && writer.is_caught_up()
        {
            info!(operations = writer.operations, "in sync");
            is_synced = true;
        }
        is_synced &= may_write;
        metrics.set_ready("nb", is_loaded && (is_synced || writer.replica.is_standby()));
        metrics.writer.set(may_write.into());
        metrics.queue_depth.set(writer.backlog() as i64);
        metrics.failing.set(writer.failing() as i64);

        let deadline = writer.deadline().filter(|_| is_loaded);
        tokio::select! {
            () = subscription.wait() => {}
            next = writer.replica.notice() => notice = Some(next),
            () = sleep_until_some(deadline) => {}
            Some(query) = queries.recv() => inspection::answer(query, informer, writer.database(), settings),
            () = tokio::task::yield_now(), if is_busy => {}
        }
    }
}
