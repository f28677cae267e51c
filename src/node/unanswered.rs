//! Deletes the conntrack entries of TCP connections that a dead backend has not answered.
//!
//! A backend is chosen at a connection's first SYN, and conntrack keeps that choice for up to two minutes. The SYN's
//! retransmissions, and any later connection from the same port, would go on reaching a backend that has failed its
//! check or whose node is ejected. Without the entry, the next SYN gets a living one.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::watch;
use tokio::time::Instant;

use super::status::NodeAgent;
use crate::cluster::State;
use crate::services::{Backend, Inputs, lookup};
use crate::topology::ForeignVips;
use crate::util::conntrack::unanswered::{Table, Unanswered};
use crate::util::net::{Destination, Protocol};
use crate::util::ovs::OpenVswitch;
use crate::util::ports::ANY_PORT;
use crate::util::timing::{TimeBudget, sleep_until_some};
use crate::util::{Name, Text};

/// The pause before each pass after a death. OVN goes on making such entries until its flows have changed.
const PAUSES: [Duration; 5] = [
    Duration::from_millis(100),
    Duration::from_millis(200),
    Duration::from_millis(700),
    Duration::from_secs(3),
    Duration::from_secs(10),
];
/// After a burst, the passes take one in so many parts of the time. So an endpoint that keeps failing and passing
/// cannot keep a node reading its conntrack table.
const TIME_PARTS: u32 = 10;
const BURST: Duration = Duration::from_secs(5);

/// What is known to be dead.
#[derive(Default)]
struct Dead {
    endpoints: BTreeSet<(Name, IpAddr)>,
    nodes: BTreeSet<Text>,
}

impl Dead {
    fn new(state: &State) -> Self {
        let mut endpoints = BTreeSet::new();
        for name in state.controlled() {
            let failing =
                state.controls_of(name).into_iter().flat_map(|controls| &controls.failing);
            endpoints.extend(failing.map(|&address| (name.clone(), address)));
        }
        Self { endpoints, nodes: state.liveness.ejected.keys().cloned().collect() }
    }

    fn has_more_than(&self, earlier: &Self) -> bool {
        !self.endpoints.is_subset(&earlier.endpoints) || !self.nodes.is_subset(&earlier.nodes)
    }
}

pub async fn run(
    agent: &NodeAgent<'_>,
    ovs: &OpenVswitch,
    foreign: watch::Receiver<ForeignVips>,
) -> Infallible {
    let informer = agent.informer;
    let subscription = informer.subscribe();
    informer.until(|_| true).await;
    let mut dead = Dead::default();
    let mut pauses = PAUSES.iter();
    let mut next_pass = None;
    let mut budget = TimeBudget::new(TIME_PARTS, BURST);
    let mut is_outdated = true;
    loop {
        if is_outdated {
            let earlier = std::mem::replace(&mut dead, Dead::new(&informer.state()));
            if dead.has_more_than(&earlier) {
                pauses = PAUSES.iter();
                let first = pauses.next().map(|&pause| Instant::now() + pause.max(budget.delay()));
                next_pass = next_pass.into_iter().chain(first).min();
            }
        }
        tokio::select! {
            () = subscription.wait() => {}
            () = sleep_until_some(next_pass) => {
                let start = Instant::now();
                let outcome = pass(agent, ovs, &foreign).await;
                let context = "cannot delete the conntrack entries that lead to dead backends";
                agent.log("unanswered connections", outcome.context(context).err());
                budget.spend(start.elapsed());
                next_pass = pauses.next().map(|&pause| Instant::now() + pause.max(budget.delay()));
            }
        }
        let changed = subscription.take();
        is_outdated = changed.controls || changed.liveness;
    }
}

async fn pass(
    agent: &NodeAgent<'_>,
    ovs: &OpenVswitch,
    foreign: &watch::Receiver<ForeignVips>,
) -> anyhow::Result<()> {
    for table in [Table::Kernel, Table::Userspace] {
        let all = table.list(ovs).await?;
        let stale = {
            let state = &*agent.informer.state();
            let inputs = Inputs { state, settings: agent.settings, foreign: &foreign.borrow() };
            to_dead_backends(all, agent.node, inputs)
        };
        table.delete(ovs, &stale).await?;
    }
    Ok(())
}

/// The connections among these for which the node `name` chose a backend that it has since left out as dead.
fn to_dead_backends(all: Vec<Unanswered>, name: &str, inputs: Inputs) -> Vec<Unanswered> {
    let Some(node) = inputs.state.node(name) else { return Vec::new() };
    let mut by_destination = HashMap::<_, Vec<_>>::new();
    for connection in all {
        let socket = connection.original.destination;
        let destination = Destination { socket, protocol: Protocol::Tcp };
        by_destination.entry(destination).or_default().push(connection);
    }
    let mut stale = Vec::new();
    lookup::for_each_served(by_destination, node, inputs, |model, served, connections| {
        let dead = model.dead_backends(served, name, node.zone());
        for connection in connections {
            let target = connection.target;
            let port = if served.frontend.is_for_ranges() { ANY_PORT } else { target.port() };
            if dead.contains(&Backend { address: target.ip(), port }) {
                stale.push(connection);
            }
        }
    });
    stale
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;
    use crate::util::conntrack::Tuple;

    #[test]
    fn only_a_connection_to_a_backend_that_is_left_out_as_dead_is_deleted() {
        let failing = |addresses| {
            let checked = web().annotate("ovn-nb-agent/health-check", "tcp");
            checked.annotate("ovn-nb-agent/failing-endpoints", addresses)
        };
        let with_ranges = failing("10.244.2.3").annotate("ovn-nb-agent/ports", "all");
        // The Service, the ejected nodes, the connection's destination and target, and whether n1 deletes it.
        for (case, service, ejected, destination, target, is_deleted) in [
            ("failing", failing("10.244.2.3"), &[][..], "10.96.0.10:80", "10.244.2.3:8080", true),
            ("passing", failing("10.244.2.3"), &[], "10.96.0.10:80", "10.244.1.3:8080", false),
            ("another's", failing("10.244.2.3"), &[], "10.96.0.99:80", "10.244.2.3:8080", false),
            ("in a range", with_ranges, &[], "10.96.0.10:7", "10.244.2.3:7", true),
            (
                "all fail",
                failing("10.244.1.3,10.244.2.3"),
                &[],
                "10.96.0.10:80",
                "10.244.2.3:8080",
                false,
            ),
            ("ejected", web(), &["n2"], "10.96.0.10:80", "10.244.2.3:8080", true),
            (
                "ejected, but local",
                web().internally_local(),
                &["n1"],
                "10.96.0.10:80",
                "10.244.1.3:8080",
                false,
            ),
        ] {
            let endpoints = slice("web", &["10.244.1.3 n1", "10.244.2.3 n2"]);
            let mut cluster = Cluster::new(all![nodes(2), service, endpoints]);
            cluster.set_liveness(ejecting(ejected));
            let source = "10.244.1.9:5000".parse().unwrap();
            let connection = Unanswered {
                original: Tuple { source, destination: destination.parse().unwrap() },
                target: target.parse().unwrap(),
                zone: 0,
            };
            let stale = to_dead_backends(vec![connection], "n1", cluster.inputs());
            assert_eq!(stale.len(), usize::from(is_deleted), "{case}");
        }
    }
}
