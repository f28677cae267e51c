//! The loop of the `nb` role.

use std::collections::BTreeSet;
use std::convert::Infallible;

use futures::future::OptionFuture;
use tokio::sync::mpsc::Receiver;
use tokio::sync::watch;
use tracing::info;

use super::commit::Writer;
use super::confirm::confirm;
use super::inspection::{self, Query};
use super::moves::Mailbox;
use crate::cluster::Informer;
use crate::services::hand_over::Inquiry;
use crate::settings::{ProgrammingMode, Settings};
use crate::topology::ForeignVips;
use crate::util::Name;
use crate::util::metrics::Metrics;
use crate::util::timing::sleep_until_some;

/// What passes between the loop and the rest of a node agent.
pub struct ToNode<'a> {
    /// The VIPs that others have in NB. They are sent even while the loop stands by.
    pub foreign: watch::Sender<ForeignVips>,
    /// The Services whose rows wait for ovnkube's, or `None` while the loop cannot tell.
    pub returning: watch::Sender<Option<BTreeSet<Name>>>,
    pub is_connected: watch::Sender<bool>,
    pub misses: &'a Mailbox,
}

/// Runs until dropped, or until it finds that it must not go on.
pub async fn run(
    mut writer: Writer,
    informer: &Informer,
    settings: &Settings,
    metrics: &Metrics,
    queries: &mut Receiver<Query>,
    to_node: Option<ToNode<'_>>,
) -> anyhow::Result<Infallible> {
    let subscription = informer.subscribe();
    let misses = to_node.as_ref().map(|to_node| to_node.misses);
    let mut notice = None;
    let mut is_synced = false;
    let mut knows_dead_nodes = false;
    // Until the writer knows whether misses are heard, it cannot know which Services need rows.
    let mut awaits_listener = misses.is_some() && settings.programming == ProgrammingMode::OnDemand;
    loop {
        // Rows that were written any sooner would give a dead node's endpoints traffic again.
        knows_dead_nodes |= informer.is_loaded() && !informer.state().liveness.is_starting;
        writer.cluster_changed(&subscription.take(), &informer.state(), settings);
        writer.listen(notice.take(), &informer.state(), settings)?;
        if let Some(misses) = misses {
            let reports = misses.take();
            awaits_listener &= reports.is_heard.is_none();
            writer.take_in_reports(reports, &informer.state(), settings);
            if *misses.has_traps.borrow() != writer.has_trap_sets() {
                misses.has_traps.send_replace(writer.has_trap_sets());
            }
        }
        let is_loaded = informer.is_loaded() && knows_dead_nodes && !awaits_listener;
        let mut is_busy = false;
        if is_loaded {
            let batch = writer.next_batch(&informer.state(), settings);
            if let Some(vips) = writer.new_foreign_vips()
                && let Some(to_node) = &to_node
            {
                to_node.foreign.send_replace(vips.clone());
            }
            is_busy = writer.finish(batch).await;
            is_busy |= writer.keep_pace().await;
            let seen = writer.poll_ovnkube().await;
            is_busy |= writer.release(seen, &informer.state(), settings);
        }

        if let Some(ToNode { is_connected, .. }) = &to_node
            && *is_connected.borrow() != writer.replica.is_live()
        {
            is_connected.send_replace(writer.replica.is_live());
        }
        let may_write = writer.replica.may_write();
        if !is_synced
            && is_loaded
            && informer.watches().have_loaded_dependent_watches()
            && writer.is_caught_up()
        {
            info!(operations = writer.operations, "in sync");
            is_synced = true;
        }
        is_synced &= may_write;
        let has_changed = writer.hand_back.take_changed();
        if let Some(ToNode { returning, .. }) = &to_node
            && (has_changed || returning.borrow().is_some() != is_synced)
        {
            let waiting = if is_synced { Some(writer.hand_back.waiting()) } else { None };
            returning.send_replace(waiting);
        }
        metrics.set_ready("nb", is_loaded && (is_synced || writer.replica.is_standby()));
        metrics.writer.set(may_write.into());
        metrics.set_overdue_hand_backs("rows", writer.hand_back.overdue());
        metrics.queue_depth.set(writer.backlog() as i64);
        metrics.programmed.set(writer.replica.cache().load_balancers.owners().len() as i64);
        metrics.failing.set(writer.failing() as i64);

        let deadline = if is_loaded { writer.deadline() } else { None };
        tokio::select! {
            () = subscription.wait() => {}
            next = writer.replica.notice() => notice = Some(next),
            Some(()) = OptionFuture::from(misses.map(Mailbox::wait)) => {}
            () = sleep_until_some(deadline) => {}
            Some(query) = queries.recv() => match query {
                Query::Inspect(inspector) => {
                    inspection::answer(inspector, informer, writer.database(), settings);
                }
                Query::Confirm(Inquiry { question, reply }) => {
                    reply.send(confirm(&question, &writer, informer, settings).await).ok();
                }
            },
            () = tokio::task::yield_now(), if is_busy => {}
        }
    }
}
