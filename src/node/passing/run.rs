//! The loop that keeps the table for passing. A node with no drain and no direct server return has no such table.

use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Context;
use itertools::{Itertools, chain};
use tokio::sync::watch;
use tokio::time::Instant;

use super::plan::Plan;
use super::ring::Ring;
use super::tracking::Tracking;
use super::waiting::{Role, Waiting};
use crate::cluster::{Changed, Node};
use crate::failover::election::is_announcer;
use crate::node::nft::PassingTable;
use crate::node::plan::Passing;
use crate::node::state_file::StateFile;
use crate::node::status::NodeAgent;
use crate::pools::api::Haste;
use crate::services::Inputs;
use crate::topology::ForeignVips;
use crate::util::ovs::OpenVswitch;
use crate::util::timing::{Backoff, sleep_until_some};

const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));

struct Passer<'a> {
    agent: &'a NodeAgent<'a>,
    plan: Plan,
    file: StateFile<Plan>,
    bridge: String,
    table: PassingTable,
    tracking: Tracking,
    /// The addresses that the table only watches so far.
    waiting: Waiting,
    /// The last revision of the Services that the table has followed, except for the addresses that wait.
    revision: u64,
}

pub async fn run(
    agent: &NodeAgent<'_>,
    ovs: OpenVswitch,
    foreign: watch::Receiver<ForeignVips>,
    file: StateFile<Plan>,
) -> Infallible {
    let informer = agent.informer;
    let subscription = informer.subscribe();
    // Until then, the table of the last run goes on working.
    informer.until(|state| !state.liveness.is_starting && state.node(agent.node).is_some()).await;
    let mut passer = Passer {
        agent,
        plan: file.load().unwrap_or_default(),
        file,
        bridge: String::new(),
        table: PassingTable::default(),
        tracking: Tracking::new(ovs),
        waiting: Waiting::default(),
        revision: 0,
    };
    passer.waiting.recall(passer.plan.direct_addresses());
    let mut retry = RETRY;
    // A change of the nodes makes every Service dirty, and the saved slots may be old.
    let mut changed = Changed::default();
    changed.nodes = true;
    loop {
        let latest_revision = informer.state().services.revision();
        passer.follow_cluster(&changed, &foreign.borrow());
        let outcome = passer.apply().await;
        let is_written = outcome.is_ok() && passer.table.is_known();
        if is_written {
            passer.confirm(latest_revision);
        }
        let wake_at = if outcome.is_err() {
            Some(Instant::now() + retry.next())
        } else {
            retry.reset();
            chain(passer.tracking.next_read(), passer.waiting.deadline()).min()
        };
        let wake_at = chain(wake_at, passer.file.next_save()).min();
        agent.log("passing", outcome.context("cannot pass packets to other nodes").err());

        changed = Changed::default();
        loop {
            tokio::select! {
                () = subscription.wait() => {
                    changed = subscription.take();
                    if concerns_passing(&changed) {
                        break;
                    }
                    if is_written {
                        passer.confirm(informer.state().services.revision());
                    }
                }
                () = sleep_until_some(wake_at) => break,
                () = passer.table.wait_for_damage(agent.metrics) => break,
                outcome = passer.tracking.finish_read() => {
                    let role = |address| role_for(address, &passer.plan, agent);
                    match outcome {
                        Ok(started) => passer.waiting.end_for_read(started),
                        Err(_) => passer.waiting.end_for_failed_read(role),
                    }
                    agent.log("tracking", outcome.context("cannot list this node's connections").err());
                    break;
                }
            }
        }
    }
}

fn concerns_passing(changed: &Changed) -> bool {
    changed.nodes || changed.pools || changed.controls || changed.liveness
}

impl Drop for Passer<'_> {
    fn drop(&mut self) {
        self.file.save_at_exit(&self.plan);
    }
}

impl Passer<'_> {
    fn follow_cluster(&mut self, changed: &Changed, foreign: &ForeignVips) {
        let NodeAgent { node, informer, settings, .. } = *self.agent;
        let state = &*informer.state();
        if let Some(bridge) = state.node(node).map(Node::gateway_bridge) {
            self.bridge = bridge.into();
        }
        let is_dirty = |name: &_| {
            changed.nodes || changed.services.contains(name) || changed.endpoints.contains_key(name)
        };
        let was_moving = self.plan.moving.clone();
        if self.plan.update(node, Inputs { state, settings, foreign }, is_dirty) {
            self.file.mark_dirty();
        }
        self.file.save(&self.plan);
        if self.plan.moving.keys().any(|address| !was_moving.contains_key(address)) {
            self.waiting.begin_refresh(self.revision);
            self.tracking.read_soon();
        }
    }

    /// Tells the leader that the table follows this revision, so that it may make the moves that are recorded there.
    fn confirm(&mut self, revision: u64) {
        self.revision = revision;
        self.agent.probe.report_passing(self.waiting.written_revision(revision));
    }

    async fn apply(&mut self) -> anyhow::Result<()> {
        let addresses = &self.plan.addresses;
        if addresses.is_empty() {
            self.tracking.stop();
            self.waiting = Waiting::default();
            return self.table.remove().await;
        }
        self.waiting.retain(|address| addresses.contains_key(address));
        let new = self.table.watch(&self.bridge, addresses).await?;
        if !new.is_empty() {
            // A read that is under way cannot count for the new addresses, and would only delay theirs.
            if !self.waiting.any_waits() {
                self.tracking.abort_read();
            }
            self.tracking.read_soon();
        }
        self.waiting.begin(new, self.revision);
        self.write_ready().await?;

        // A read starts after the last one's result is written, so that the table can empty a set for that one.
        if self.tracking.is_read_due() {
            self.table.swap_recent().await?;
            let Plan { addresses, moving, .. } = &self.plan;
            self.tracking
                .start_read(addresses.keys().copied().collect(), moving.keys().copied().collect());
        }
        Ok(())
    }

    /// Writes the rules of the addresses that wait no longer.
    async fn write_ready(&mut self) -> anyhow::Result<()> {
        let role = |address| role_for(address, &self.plan, self.agent);
        if self.table.knows_paths() {
            self.waiting.end_overdue(role);
        } else {
            self.waiting.end_all_if_overdue(role);
            if self.waiting.any_waits() {
                return Ok(());
            }
        }
        if self.plan.moving.values().contains(&Haste::Urgent) {
            self.waiting.end_overdue_refreshes();
        }
        let mut ready = self.plan.addresses.clone();
        ready.retain(|&address, _| !self.waiting.waits(address));
        self.table.update(&ready, self.tracking.connections.as_ref()).await
    }
}

fn role_for(address: IpAddr, plan: &Plan, agent: &NodeAgent) -> Role {
    let state = agent.informer.state();
    Role {
        is_drain: matches!(plan.addresses[&address], Passing::Drain(_)),
        is_urgent: Ring::for_address(address, &state).is_urgent_for(agent.node),
        is_announcer: is_announcer(agent.node, address, &state),
    }
}
