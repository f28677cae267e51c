//! What draining a node, or spreading its addresses, would move.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use itertools::Itertools;
use serde::Serialize;

use super::style::{BAD, HEADING, MAX_NAMED_NODES, NOTABLE, PLAIN, say};
use crate::cluster::{Node, Service, State};
use crate::egress::EgressServices;
use crate::failover::drains::why_move_resets;
use crate::failover::election::reachability::Reachability;
use crate::failover::election::{Request, Role, elect};
use crate::pools::bgp::{Bgp, advertisers};
use crate::rpc::protocol::Connections;
use crate::services::{Inputs, Resolved, resolve};
use crate::settings::Settings;
use crate::topology::ForeignVips;
use crate::util::net::Family;
use crate::util::text::{count, some_of};
use crate::util::{Name, Text};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DrainPlan {
    node: Text,
    pub moves: Vec<Move>,
    /// What should leave a drained node, but has nowhere to go.
    pub stuck: Vec<Stuck>,
    /// The addresses to which the node should then get no new connections.
    #[serde(skip)]
    given_up: BTreeSet<IpAddr>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Move {
    service: Name,
    duty: Duty,
    addresses: Vec<IpAddr>,
    to: Vec<Text>,
    /// The TCP connections that are open through the node, or `None` if its agent has not told.
    open_connections: Option<usize>,
    /// Why the move resets them, if it does.
    resets_because: Option<&'static str>,
}

#[derive(Debug, Serialize)]
pub struct Stuck {
    service: Name,
    duty: Duty,
    reason: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
enum Duty {
    Announcer,
    BgpRoute,
    DirectServerReturn,
    EgressHost,
}

/// Who has one of the node's duties afterwards.
struct Succession<'a> {
    service: &'a Name,
    duty: Duty,
    addresses: Vec<IpAddr>,
    nodes: Vec<Text>,
    /// Why no other node can have it.
    obstacles: String,
}

impl DrainPlan {
    /// In `state` the node must already be marked as drained or spreading.
    pub fn new(node: &str, state: &State, settings: &Settings, open: Option<&Connections>) -> Self {
        let egress = &EgressServices::new(state, settings);
        let mut successions = elected(node, state, egress, settings);
        successions.extend(routed(node, state, egress, settings));
        successions.extend(direct(node, state, settings));

        let assigned = state.pool_users().filter(|(_, service)| service.is_assigned());
        let mut given_up: BTreeSet<_> =
            assigned.flat_map(|(_, service)| service.ingress_ips()).collect();
        given_up.extend(successions.iter().flat_map(|succession| &succession.addresses));
        let is_drained = state.node(node).is_some_and(Node::is_drained);
        let mut moves = Vec::new();
        let mut stuck = Vec::new();
        for succession in successions {
            if !succession.nodes.is_empty() && succession.nodes.iter().all(|other| other != node) {
                moves.push(Move::new(succession, node, state, settings, open));
                continue;
            }
            let Succession { service, duty, addresses, obstacles, .. } = succession;
            for address in &addresses {
                given_up.remove(address);
            }
            if is_drained {
                stuck.push(Stuck { service: service.clone(), duty, reason: obstacles });
            }
        }
        moves.sort_by_key(|planned| planned.service.clone());
        Self { node: node.into(), moves, stuck, given_up }
    }

    /// The moves that the leader has yet to make. Direct server return needs no leader.
    pub fn unmade_moves(&self) -> Option<String> {
        let unmade = self.moves.iter().filter(|planned| planned.duty != Duty::DirectServerReturn);
        let unmade = unmade
            .map(|Move { service, duty, .. }| format!("the {duty} of {service}"))
            .collect_vec();
        if unmade.is_empty() {
            return None;
        }
        Some(format!("{} yet to move", some_of(unmade, MAX_NAMED_NODES)))
    }

    /// What the node still has that the plan takes from it, or `None` if nothing is left.
    pub fn remainder(&self, open: &Connections) -> Option<String> {
        let announced = open.announced.intersection(&self.given_up).collect_vec();
        if !announced.is_empty() {
            return Some(format!("{} yet to move", some_of(announced, MAX_NAMED_NODES)));
        }
        let connections =
            open.incoming.iter().filter(|(address, _)| self.given_up.contains(address));
        let (addresses, numbers): (Vec<&IpAddr>, Vec<usize>) = connections.unzip();
        if addresses.is_empty() {
            return None;
        }
        Some(format!(
            "{} open to {}",
            count(numbers.into_iter().sum(), "connection"),
            some_of(addresses, MAX_NAMED_NODES)
        ))
    }
}

impl Move {
    fn new(
        succession: Succession,
        node: &str,
        state: &State,
        settings: &Settings,
        open: Option<&Connections>,
    ) -> Self {
        let Succession { service, duty, addresses, nodes, .. } = succession;
        let total = |by_address: &BTreeMap<IpAddr, usize>| {
            addresses.iter().filter_map(|address| by_address.get(address)).sum()
        };
        let open_connections = open.map(|open| {
            total(if duty == Duty::EgressHost { &open.egress } else { &open.incoming })
        });
        let own = state.node(node);
        let is_neighbour = |other: &Text| {
            let reaches =
                |&address: &IpAddr| state.node(other)?.neighbour_address(own?, Family::of(address));
            addresses.iter().all(|address| reaches(address).is_some())
        };
        let resets_because = match duty {
            Duty::EgressHost => Some("their source translation is on this node"),
            Duty::DirectServerReturn => None,
            Duty::Announcer | Duty::BgpRoute => match (state.services.get(service), own) {
                _ if !nodes.iter().all(is_neighbour) => {
                    Some("packets cannot be passed from another link")
                }
                (Some(service), Some(own)) => why_move_resets(service, own, settings),
                _ => None,
            },
        };
        Self {
            service: service.clone(),
            duty,
            addresses,
            to: nodes,
            open_connections,
            resets_because,
        }
    }
}

/// The node's roles as an announcer and an egress host.
fn elected<'a>(
    node: &str,
    state: &'a State,
    egress: &'a EgressServices,
    settings: &'a Settings,
) -> Vec<Succession<'a>> {
    let reachability = &Reachability::default();
    let mut successions = Vec::new();
    for outcome in elect(Request::all(state, egress, settings), state, reachability) {
        let Request { name, role, current, .. } = outcome.request;
        if current != Some(node) {
            continue;
        }
        successions.push(Succession {
            service: name,
            duty: if role == Role::Announcer { Duty::Announcer } else { Duty::EgressHost },
            addresses: state
                .services
                .get(name)
                .into_iter()
                .flat_map(Service::ingress_ips)
                .collect(),
            nodes: outcome.host.into_iter().map(Text::from).collect(),
            obstacles: outcome.rejected(state, reachability).to_string(),
        });
    }
    successions
}

/// The node's BGP routes. Those of an egress service go with its host.
fn routed<'a>(
    node: &str,
    state: &'a State,
    egress: &'a EgressServices,
    settings: &'a Settings,
) -> Vec<Succession<'a>> {
    let Some(mut bgp) = Bgp::as_recorded(state, settings, egress) else { return Vec::new() };
    let mut successions = Vec::new();
    for (name, service) in state.pool_users().filter(|(name, _)| !state.is_egress_name(name)) {
        let present = advertisers(service, state, settings, |name| {
            state.metallb.frr_configurations.get(name)
        });
        if !present.contains(node) {
            continue;
        }
        let routes = bgp.routes(name, service);
        successions.push(Succession {
            service: name,
            duty: Duty::BgpRoute,
            addresses: service.ingress_ips().collect(),
            nodes: routes
                .iter()
                .flat_map(|route| &route.nodes)
                .sorted()
                .dedup()
                .map(Text::new)
                .collect(),
            obstacles: routes.first().map(|route| route.rejected.to_string()).unwrap_or_default(),
        });
    }
    successions
}

/// The node's part in direct server return.
fn direct<'a>(node: &str, state: &'a State, settings: &Settings) -> Vec<Succession<'a>> {
    let inputs = Inputs { state, settings, foreign: &ForeignVips::default() };
    let mut successions = Vec::new();
    for name in state.controlled() {
        let Resolved::Served(model) = resolve(name, inputs) else { continue };
        let frontends = model.frontends.iter().filter(|served| served.direct.is_some());
        let loads = frontends.clone().flat_map(|served| served.direct.as_deref()).flatten();
        if loads.clone().all(|load| load.node != node) {
            continue;
        }
        successions.push(Succession {
            service: name,
            duty: Duty::DirectServerReturn,
            addresses: frontends.filter_map(|served| served.frontend.address).unique().collect(),
            nodes: loads
                .filter(|load| load.part > 0.0)
                .map(|load| load.node.clone())
                .unique()
                .collect(),
            obstacles: "no other node has a ready endpoint".into(),
        });
    }
    successions
}

impl fmt::Display for Duty {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Announcer => "announcer",
            Self::BgpRoute => "BGP route",
            Self::DirectServerReturn => "direct server return",
            Self::EgressHost => "egress host",
        })
    }
}

impl fmt::Display for DrainPlan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let node = &self.node;
        if self.moves.is_empty() {
            say!(f, HEADING, "Nothing moves from {node}.")?;
        } else {
            say!(f, HEADING, "From {node}, these move:")?;
        }
        for Move { service, duty, addresses, to, open_connections, resets_because } in &self.moves {
            let addresses = addresses.iter().format(", ");
            let to = some_of(to, MAX_NAMED_NODES);
            say!(f, PLAIN, "  {service}, {duty} of {addresses}: to {to}")?;
            let connections = open_connections
                .map_or("its open connections".into(), |open| count(open, "open connection"));
            match resets_because {
                Some(why) => say!(f, NOTABLE, "    cannot keep {connections}, because {why}")?,
                None => say!(f, PLAIN, "    keeps {connections}")?,
            }
        }
        for Stuck { service, duty, reason } in &self.stuck {
            say!(f, BAD, "{service}, {duty}: cannot move; {reason}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::cluster::{DRAINED_LABEL, SPREADING_LABEL};
    use crate::testing::*;

    fn on_n1(name: &str, host: u8) -> Object {
        let service = service(name, &format!("10.96.0.{host}"));
        service.assigned(&format!("198.51.100.{host}")).annotate(ANNOUNCER, "n1")
    }

    fn plan(objects: Vec<serde_json::Value>, open: &Connections) -> DrainPlan {
        let mut cluster =
            Cluster::with_egress(all![nodes(3), pool("p", &["198.51.100.0/24"]), objects]);
        cluster.settings.drain_time = Duration::from_secs(600);
        DrainPlan::new("n1", &cluster.state, &cluster.settings, Some(open))
    }

    #[test]
    fn a_drain_says_what_moves_what_it_cannot_keep_and_what_is_left() {
        let mut open = Connections {
            announced: [1, 2, 3].map(|host| ip(&format!("198.51.100.{host}"))).into(),
            incoming: [(ip("198.51.100.1"), 5), (ip("198.51.100.3"), 7)].into(),
            egress: [(ip("198.51.100.2"), 2)].into(),
        };
        let plan = plan(
            all![
                node(1).set("spec.unschedulable", true).label(DRAINED_LABEL, ""),
                on_n1("web", 1),
                on_n1("mail", 2).egress(&[]).annotate(EGRESS_HOST, "n1"),
                slice("mail", &["10.244.2.3 n2"]),
                pod("mail", 2, 3),
                on_n1("alone", 3).local(),
                slice("alone", &["10.244.1.3 n1"]),
            ],
            &open,
        );
        insta::assert_snapshot!(anstream::adapter::strip_str(&plan.to_string()), @"
        From n1, these move:
          default/mail, announcer of 198.51.100.2: to n2
            keeps 0 open connections
          default/mail, egress host of 198.51.100.2: to n2
            cannot keep 2 open connections, because their source translation is on this node
          default/web, announcer of 198.51.100.1: to n3
            keeps 5 open connections
        default/alone, announcer: cannot move; n2, n3: no endpoint, which externalTrafficPolicy: Local needs
        ");
        assert!(plan.unmade_moves().unwrap().contains("the egress host of default/mail"));
        assert_eq!(plan.remainder(&open).unwrap(), "198.51.100.1, 198.51.100.2 yet to move");
        open.announced.retain(|&address| address == ip("198.51.100.3"));
        assert_eq!(plan.remainder(&open).unwrap(), "5 connections open to 198.51.100.1");
        open.incoming.remove(&ip("198.51.100.1"));
        assert_eq!(plan.remainder(&open), None);
    }

    #[test]
    fn spreading_moves_only_what_evens_the_nodes_out() {
        for (piled, expected) in [(1, ""), (2, "n2"), (3, "n2 n3"), (7, "n2 n2 n3 n3")] {
            let services: Vec<serde_json::Value> =
                (1..=piled).map(|host| on_n1(&format!("web{host}"), host).into()).collect();
            let plan =
                plan(all![node(1).label(SPREADING_LABEL, ""), services], &Connections::default());
            assert_eq!(
                plan.moves.iter().flat_map(|planned| &planned.to).sorted().join(" "),
                expected
            );
            assert!(plan.stuck.is_empty());
        }
    }
}
