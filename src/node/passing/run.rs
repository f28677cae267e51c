//! The loop that keeps the table for passing. A node with no drain and no direct server return has no such table.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use futures::future::OptionFuture;
use itertools::chain;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::plan::Plan;
use crate::cluster::{Changed, Node};
use crate::failover::election::announcers_of;
use crate::node::nft::{MAX_CONNECTIONS, PassingTable};
use crate::node::plan::Passing;
use crate::node::state_file::StateFile;
use crate::node::status::NodeAgent;
use crate::services::Inputs;
use crate::topology::ForeignVips;
use crate::util::conntrack::{self, Tuple};
use crate::util::ovs::OpenVswitch;
use crate::util::timing::{Backoff, sleep_until_some};

/// How often the connections are read from conntrack. The rules remember a connection by themselves for twice as long.
const TRACKING_INTERVAL: Duration = Duration::from_secs(30);
/// A large conntrack table takes seconds to read. A new announcer has few connections of its own to find there, and
/// must start passing others' on before it announces.
const MAX_ANNOUNCERS_TRACKING: Duration = Duration::from_millis(500);
const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));

struct Passer<'a> {
    agent: &'a NodeAgent<'a>,
    ovs: OpenVswitch,
    plan: Plan,
    file: StateFile<Plan>,
    bridge: String,
    table: PassingTable,
    /// This node's own connections to the plan's addresses, as conntrack last had them.
    connections: Rc<BTreeSet<Tuple>>,
    /// The addresses that `connections` was read for.
    tracked: BTreeSet<IpAddr>,
    /// Whether an address has been watched only since the last read, as after the table was restored.
    needs_tracking: bool,
    next_tracking: Instant,
    /// A routine read of conntrack runs beside the loop, which must follow an ejection at once.
    refresh: Option<AbortOnDropHandle<anyhow::Result<BTreeSet<Tuple>>>>,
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
        ovs,
        plan: file.load().unwrap_or_default(),
        file,
        bridge: String::new(),
        table: PassingTable::default(),
        connections: Rc::default(),
        tracked: BTreeSet::new(),
        needs_tracking: false,
        next_tracking: Instant::now(),
        refresh: None,
    };
    let mut retry = RETRY;
    // A change of the nodes makes every Service dirty, and the saved slots may be old.
    let mut changed = Changed::default();
    changed.nodes = true;
    loop {
        passer.follow_cluster(&changed, &foreign.borrow());
        let outcome = passer.apply().await;
        publish(agent, &passer.plan.addresses);
        let wake_at = if outcome.is_err() {
            Some(Instant::now() + retry.next())
        } else {
            retry.reset();
            if passer.plan.addresses.is_empty() { None } else { Some(passer.next_tracking) }
        };
        let wake_at = chain!(wake_at, passer.plan.deadline(), passer.file.next_save()).min();
        agent.log("passing", outcome.context("cannot pass packets to other nodes").err());

        changed = Changed::default();
        while !(changed.nodes || changed.pools || changed.controls || changed.liveness) {
            tokio::select! {
                () = subscription.wait() => changed = subscription.take(),
                () = sleep_until_some(wake_at) => break,
                () = passer.table.wait_for_damage(agent.metrics) => break,
                Some(found) = OptionFuture::from(passer.refresh.as_mut()) => {
                    passer.refresh = None;
                    let outcome = found.map_err(anyhow::Error::from).flatten();
                    let outcome = outcome.map(|found| passer.connections = found.into());
                    agent.log("tracking", outcome.context("cannot list this node's connections").err());
                    break;
                }
            }
        }
    }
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
        if self.plan.update(node, Inputs { state, settings, foreign }, is_dirty) {
            self.file.mark_dirty();
        }
        self.file.save(&self.plan);
    }

    /// A new address is first only watched, so that no connection falls between conntrack's list and the rules' own.
    async fn apply(&mut self) -> anyhow::Result<()> {
        let addresses = &self.plan.addresses;
        if addresses.is_empty() {
            self.connections = Rc::default();
            self.tracked.clear();
            self.refresh = None;
            return self.table.remove().await;
        }
        self.needs_tracking |= self.table.watch(&self.bridge, addresses).await?;
        let keys: BTreeSet<IpAddr> = addresses.keys().copied().collect();
        self.tracked.retain(|address| keys.contains(address));
        if !self.needs_tracking {
            if Instant::now() >= self.next_tracking {
                self.next_tracking = Instant::now() + TRACKING_INTERVAL;
                let reading = own_connections(self.ovs.clone(), keys);
                self.refresh = Some(AbortOnDropHandle::new(tokio::spawn(reading)));
            }
            return self.table.update(addresses, &self.connections).await;
        }
        self.refresh = None;
        // When direct server return is turned on, the announcer has all the connections, and would pass them away.
        let may_hurry = addresses.iter().all(|(address, passing)| {
            matches!(passing, Passing::Drain(_)) || self.tracked.contains(address)
        });
        let mut tracking = pin!(own_connections(self.ovs.clone(), keys.clone()));
        let found = match timeout(MAX_ANNOUNCERS_TRACKING, &mut tracking).await {
            Ok(found) => found,
            Err(_) => {
                if may_hurry && announces_any(self.agent, addresses) {
                    self.table.update(addresses, &self.connections).await?;
                    publish(self.agent, addresses);
                }
                tracking.await
            }
        };
        // A connection that is missing here goes round its ring, which is no reason to pass nothing.
        let outcome = found.map(|found| {
            self.connections = found.into();
            self.tracked = keys;
            self.needs_tracking = false;
            self.next_tracking = Instant::now() + TRACKING_INTERVAL;
        });
        self.table.update(addresses, &self.connections).await?;
        outcome
    }
}

fn announces_any(agent: &NodeAgent, addresses: &BTreeMap<IpAddr, Passing>) -> bool {
    let state = &agent.informer.state();
    addresses
        .keys()
        .filter_map(|&address| announcers_of(address, state))
        .any(|(nodes, _)| nodes[0] == agent.node)
}

/// Lets the announcing loop have these addresses.
fn publish(agent: &NodeAgent, addresses: &BTreeMap<IpAddr, Passing>) {
    if !agent.passing.borrow().iter().eq(addresses.keys()) {
        agent.passing.send_replace(addresses.keys().copied().collect());
    }
}

async fn own_connections(
    ovs: OpenVswitch,
    addresses: BTreeSet<IpAddr>,
) -> anyhow::Result<BTreeSet<Tuple>> {
    let mut found = BTreeSet::new();
    let note = |connection: conntrack::TcpConnection| {
        // The gateway bridge also tracks what this node only passes on, but does not translate that.
        let is_own =
            connection.has_dnat() && addresses.contains(&connection.original.destination.ip());
        if is_own && found.len() < MAX_CONNECTIONS {
            found.insert(connection.original);
        }
    };
    conntrack::for_each_tcp_connection(&ovs, note).await?;
    Ok(found)
}
