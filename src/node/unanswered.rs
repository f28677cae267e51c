//! Deletes the conntrack entries of TCP connections that a dead backend has not answered.
//!
//! A backend is chosen at a connection's first SYN, and conntrack keeps that choice for up to two minutes. The SYN's
//! retransmissions, and any later connection from the same port, would go on reaching a backend that has failed its
//! check, whose node is ejected, or that has departed. Without the entry, the next SYN gets a living one.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::watch;
use tokio::time::Instant;

use super::departures::Departures;
use super::status::NodeAgent;
use crate::cluster::{Changed, State};
use crate::services::health::are_endpoints_used;
use crate::services::{Backend, Inputs, lookup};
use crate::settings::Settings;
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
    let mut departures = Departures::new();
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
                pass(agent, ovs, &foreign, &departures.due()).await;
                budget.spend(start.elapsed());
                next_pass = pauses.next().map(|&pause| Instant::now() + pause.max(budget.delay()));
            }
            () = sleep_until_some(departures.next_pass()) => {
                let start = Instant::now();
                pass(agent, ovs, &foreign, &departures.due()).await;
                departures.finish_pass(start);
            }
        }
        let changed = subscription.take();
        is_outdated = changed.controls || changed.liveness;
        for address in departed_backends(&changed, &informer.state(), agent.settings) {
            departures.note(address);
        }
    }
}

/// The departed endpoints to which the agent may have sent connections.
fn departed_backends(changed: &Changed, state: &State, settings: &Settings) -> Vec<IpAddr> {
    let used =
        changed.departed.iter().filter(|(name, _)| are_endpoints_used(name, state, settings));
    used.map(|&(_, address)| address).collect()
}

async fn pass(
    agent: &NodeAgent<'_>,
    ovs: &OpenVswitch,
    foreign: &watch::Receiver<ForeignVips>,
    departed: &HashSet<IpAddr>,
) {
    for (table, owner) in [(Table::Kernel, "the kernel"), (Table::Userspace, "Open vSwitch")] {
        let deleting = async {
            let all = table.list(ovs).await?;
            let stale = {
                let state = &*agent.informer.state();
                let inputs = Inputs { state, settings: agent.settings, foreign: &foreign.borrow() };
                to_dead_backends(all, departed, agent.node, inputs)
            };
            table.delete(ovs, &stale).await
        };
        let context =
            format!("cannot delete {owner}'s conntrack entries that lead to dead backends");
        agent.log(owner, deleting.await.context(context).err());
    }
}

/// The connections among these for which the node `name` chose a backend that it has since left out as dead or departed.
fn to_dead_backends(
    all: Vec<Unanswered>,
    departed: &HashSet<IpAddr>,
    name: &str,
    inputs: Inputs,
) -> Vec<Unanswered> {
    let Some(node) = inputs.state.node(name) else { return Vec::new() };
    let mut by_destination = HashMap::<_, Vec<_>>::new();
    for connection in all {
        let socket = connection.original.destination;
        let destination = Destination { socket, protocol: Protocol::Tcp };
        by_destination.entry(destination).or_default().push(connection);
    }
    let mut stale = Vec::new();
    lookup::for_each_served(by_destination, node, inputs, |model, served, connections| {
        let dead = model.dead_backends(&served.frontend);
        let mut in_use = BTreeSet::<Backend>::new();
        for traffic in [&served.inside, &served.outside] {
            in_use.extend(&traffic.backend_set.at(name, node.zone()).backends);
        }
        for connection in connections {
            let target = connection.target;
            let port = if served.frontend.is_for_ranges() { ANY_PORT } else { target.port() };
            let backend = Backend { address: target.ip(), port };
            let is_gone = dead.contains(&backend) || departed.contains(&backend.address);
            if is_gone && !in_use.contains(&backend) {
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

    fn connection(destination: &str, target: &str) -> Unanswered {
        let source = "10.244.1.9:5000".parse().unwrap();
        let original = Tuple { source, destination: destination.parse().unwrap() };
        Unanswered { original, target: target.parse().unwrap(), zone: 0 }
    }

    #[test]
    fn a_connection_to_an_endpoint_that_left_without_warning_is_deleted() {
        let with = |endpoint: &str| slice("web", &["10.244.1.3 n1", endpoint]);
        let without = || slice("web", &["10.244.1.3 n1"]);
        let (ready, unready) = ("10.244.2.3 n2", "10.244.2.3 n2 unready");
        let draining = "10.244.2.3 n2 draining";
        let anothers = web().label("service.kubernetes.io/service-proxy-name", "x");
        // The Service, the endpoint at first, the change, and whether that asks for a pass and deletes the entry.
        for (case, service, first, change, expected) in [
            ("gone", web(), ready, all![without()], (true, true)),
            ("unready", web(), ready, all![with(unready)], (true, true)),
            ("terminating", web(), ready, all![with(draining)], (false, false)),
            ("terminated", web(), draining, all![without()], (false, false)),
            ("never ready", web(), unready, all![without()], (false, false)),
            ("another's left", web(), ready, all![slice("web", &[ready])], (true, false)),
            ("back", web(), ready, all![without(), with(ready)], (false, false)),
            ("moved", web(), ready, all![with(ready).named("next"), without()], (true, false)),
            ("another proxy's", anothers, ready, all![without()], (false, false)),
        ] {
            let mut cluster = Cluster::new(all![nodes(2), service, with(first)]);
            let changed = cluster.change(change.into_iter().map(|object| (object, true)));
            let departed = departed_backends(&changed, &cluster.state, &cluster.settings);
            let departed = HashSet::from_iter(departed);
            let all = vec![connection("10.96.0.10:80", "10.244.2.3:8080")];
            let stale = to_dead_backends(all, &departed, "n1", cluster.inputs());
            assert_eq!((!departed.is_empty(), !stale.is_empty()), expected, "{case}");
        }
    }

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
            let all = vec![connection(destination, target)];
            let stale = to_dead_backends(all, &HashSet::new(), "n1", cluster.inputs());
            assert_eq!(stale.len(), usize::from(is_deleted), "{case}");
        }
    }
}
