//! Whole clusters on a simulated clock.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};

use fastrand::Rng;
use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::detector::{Action, Detector};
use super::members::{Id, Member, Members};
use super::message::Message;
use super::ticks::{SECOND, Ticks};
use super::{AgentStatus, Notice, ResumedAddresses};
use crate::failover::api::Liveness;
use crate::testing::ip;

const PORT: u16 = 9484;
const GATEWAY: usize = usize::MAX;
const API_SERVER: usize = usize::MAX - 1;

/// Whether a packet from one node reaches another, or the gateway, at this target.
type Network = Box<dyn FnMut(usize, usize, SocketAddr) -> bool>;

struct Simulation {
    members: Members,
    ids: Vec<Id>,
    numbers: HashMap<Id, usize>,
    /// A detector is `None` while its node agent is stopped. The last one only listens in.
    detectors: Vec<Option<Detector>>,
    network: Network,
    /// Whether the gateway forwards between nodes that both reach it.
    has_relay: bool,
    /// The nodes whose agents have lost their NB.
    without_nb: Vec<usize>,
}

impl Simulation {
    fn new(nodes: usize) -> Self {
        Self::on(nodes, Box::new(|_, _, _| true))
    }

    fn on(nodes: usize, network: Network) -> Self {
        let member = |n: usize| Member {
            name: format!("n{n}").into(),
            socket: (Ipv4Addr::from_bits(0xac10_0000 + n as u32), PORT).into(),
            management: Some(Ipv4Addr::from_bits(0x0a00_0000 + n as u32).into()),
            is_ready: true,
            is_control_plane: false,
        };
        let gateway = Some((ip("192.0.2.1"), PORT).into());
        let members =
            Members { nodes: (0..nodes).map(member).collect(), gateway, gateway_interface: None };
        let ids = (0..=nodes).map(id).collect_vec();
        let numbers = ids
            .iter()
            .copied()
            .zip(0..)
            .chain([(Id::GATEWAY, GATEWAY), (Id::API_SERVER, API_SERVER)])
            .collect();
        let detectors = (0..=nodes).map(|_| None).collect();
        let mut simulation = Self {
            members,
            ids,
            numbers,
            detectors,
            network,
            has_relay: false,
            without_nb: Vec::new(),
        };
        (0..=nodes).for_each(|n| simulation.start(n));
        simulation.run(2 * SECOND);
        simulation
    }

    fn start(&mut self, n: usize) {
        let mut detector =
            Detector::new(id(n), format!("n{n}").into(), n < self.members.nodes.len());
        detector.set_members(self.members.clone());
        self.detectors[n] = Some(detector);
    }

    fn with_api_server(mut self) -> Self {
        let socket = (ip("192.0.2.5"), 6443).into();
        self.detectors.iter_mut().flatten().for_each(|detector| detector.set_api_server(socket));
        self.run(3 * SECOND);
        self
    }

    /// The nodes of this failover order that would announce their address.
    fn announcers(&self, order: [usize; 3]) -> Vec<usize> {
        let names = order.map(|n| format!("n{n}"));
        let announces = |n: &usize| {
            let view = self.view(*n);
            !view.is_fenced
                && view.acting(&names.each_ref().map(String::as_str), |_| false)
                    == Some(&format!("n{n}"))
        };
        order.into_iter().filter(announces).collect()
    }

    /// These nodes reach only each other.
    fn cut_off(&mut self, is_cut: impl Fn(usize) -> bool + 'static) {
        self.network = Box::new(move |from, to, _| is_cut(from) == (to < API_SERVER && is_cut(to)));
    }

    /// A message is read in the tick after it was sent, which is the latest.
    fn tick(&mut self) {
        let mut sent = Vec::new();
        for (from, detector) in self.detectors.iter_mut().enumerate() {
            let Some(detector) = detector else { continue };
            let macs = vec![("breth0".into(), [from as u8; 6])];
            let status = AgentStatus {
                announces: true,
                serves: !self.without_nb.contains(&from),
                restorations: 0,
                macs,
            };
            detector.set_status(
                status,
                (0..self.members.nodes.len().min(8)).map(|n| format!("n{n}").into()).collect(),
            );
            for action in detector.tick() {
                let Action::Probe(peer, target) = action else {
                    sent.push((from, action));
                    continue;
                };
                if (self.network)(from, self.numbers[&peer], target) {
                    detector.answered(peer, target);
                }
            }
        }
        while let Some((from, action)) = sent.pop() {
            let is_relayed = matches!(action, Action::Relay { .. });
            let (recipients, message) = match action {
                Action::Send(to, _, message)
                | Action::Reply(to, message)
                | Action::Relay { to, message, .. } => {
                    (self.numbers[&to]..=self.numbers[&to], message)
                }
                Action::Broadcast(message) => (0..=self.members.nodes.len(), message),
                // Here every peer knows that the addresses have moved.
                Action::Compare(ResumedAddresses { node, addresses }) => {
                    for (address, revision) in addresses {
                        let notice = Notice { node: node.clone(), address, version: revision + 1 };
                        self.detectors[from].as_mut().unwrap().notify(notice);
                    }
                    continue;
                }
                Action::Probe(..) => unreachable!(),
            };
            let sender = self.ids[from];
            for to in recipients {
                let target = (Ipv4Addr::from_bits(0xac10_0000), PORT).into();
                let arrives = if is_relayed {
                    self.has_relay
                        && (self.network)(from, GATEWAY, target)
                        && (self.network)(to, GATEWAY, target)
                } else {
                    (self.network)(from, to, target)
                };
                if let Some(detector) = &mut self.detectors[to]
                    && arrives
                {
                    sent.extend(detector.receive(sender, message.clone()).map(|reply| (to, reply)));
                }
            }
        }
    }

    fn run(&mut self, ticks: Ticks) {
        (0..ticks).for_each(|_| self.tick());
    }

    fn view(&self, n: usize) -> Liveness {
        self.detectors[n].as_ref().unwrap().view(&Liveness::default(), Timestamp::UNIX_EPOCH)
    }

    fn ejected_by(&self, n: usize) -> String {
        self.view(n).ejected.keys().join(" ")
    }

    /// The ticks until `test` passes.
    #[track_caller]
    fn until(&mut self, test: impl Fn(&Self) -> bool) -> Ticks {
        let passes = |_: &Ticks| {
            self.tick();
            test(self)
        };
        (1..200 * SECOND).find(passes).expect("it did not happen")
    }

    /// The ticks from the death of some nodes until all others have ejected exactly those.
    fn time_to_agree(&mut self, is_dead: fn(usize) -> bool) -> Ticks {
        let (dead, living): (Vec<_>, Vec<_>) =
            (0..self.members.nodes.len()).partition(|&n| is_dead(n));
        dead.iter().for_each(|&n| self.detectors[n] = None);
        let listener = self.members.nodes.len();
        self.network = Box::new(move |_, to, _| [GATEWAY, listener].contains(&to) || !is_dead(to));
        let expected = dead.iter().map(|n| format!("n{n}")).sorted().join(" ");
        self.until(|cluster| {
            living.iter().chain([&listener]).all(|&n| cluster.ejected_by(n) == expected)
        })
    }

    #[track_caller]
    fn ejects_nothing_for(&mut self, ticks: Ticks, case: &str) {
        for _ in 0..ticks {
            self.tick();
            for n in self.detectors.iter().positions(Option::is_some) {
                assert_eq!(self.ejected_by(n), "", "{case}: by n{n}");
            }
        }
    }
}

fn id(n: usize) -> Id {
    Id::from_name(&format!("n{n}"))
}

#[test]
fn a_death_is_agreed_on_in_about_a_second_and_a_lost_zone_in_two() {
    for (nodes, phase) in [3, 4, 30].into_iter().cartesian_product(0..3) {
        let mut simulation = Simulation::new(nodes);
        simulation.run(phase);
        assert!(simulation.time_to_agree(|n| n == 1) <= 12, "{nodes} nodes");
        simulation.run(2);
        assert!(simulation.view(0).passed_over.contains("n1") && !simulation.view(0).is_fenced);
    }
    for nodes in [30, 31, 100] {
        assert!(
            Simulation::new(nodes).time_to_agree(|n| n % 3 == 1) <= 2 * SECOND,
            "{nodes} nodes"
        );
    }
}

#[test]
#[ignore = "takes minutes"]
fn a_thousand_nodes_agree_on_a_death_in_three_seconds_and_on_a_lost_zone_in_five() {
    let one = Simulation::new(1000).time_to_agree(|n| n == 1);
    let zone = Simulation::new(1000).time_to_agree(|n| n % 3 == 1);
    println!("1,000 nodes agree on one in {one}00 ms, and on a third in {zone}00 ms");
    assert!(one <= 3 * SECOND && zone <= 5 * SECOND);
}

#[test]
fn what_is_not_death_ejects_nothing() {
    let mut random = Rng::with_seed(1);
    let is_overlay = |target: SocketAddr| target.ip().to_string().starts_with("10.");
    let cases: [(_, Network); 4] = [
        ("one port is blocked", Box::new(|_, to, target| to != 1 || target.port() != PORT)),
        ("only pods get through", Box::new(move |_, to, target| to != 1 || is_overlay(target))),
        ("the gateway is lost", Box::new(|_, to, _| to != GATEWAY)),
        ("a tenth of all round trips is lost", Box::new(move |_, _, _| random.u8(..10) != 0)),
    ];
    for (case, network) in cases {
        let mut simulation = Simulation::new(5);
        simulation.network = network;
        simulation.ejects_nothing_for(60 * SECOND, case);
    }
    Simulation::on(5, Box::new(|_, to, _| to != 1))
        .ejects_nothing_for(20 * SECOND, "never answered");

    let mut simulation = Simulation::new(5);
    simulation.detectors[1] = None;
    simulation.ejects_nothing_for(10 * SECOND, "a node agent is stopped");
    for watcher in [2, 3] {
        let rumour = Message::Silent(vec![(id(1), 99)]);
        simulation.detectors[0].as_mut().unwrap().receive(id(watcher), rumour);
    }
    simulation.ejects_nothing_for(10 * SECOND, "two watchers are wrong");
}

#[test]
fn a_node_that_is_cut_off_fences_itself_and_ejects_nobody() {
    for (nodes, cut) in [(2, 1), (3, 1), (30, 1), (30, 10)] {
        let mut simulation = Simulation::new(nodes);
        simulation.cut_off(move |n| n < cut);
        assert!(simulation.until(|cluster| cluster.view(0).is_fenced) <= 11, "{cut} of {nodes}");
        for _ in 0..8 * SECOND {
            simulation.tick();
            assert_eq!(simulation.ejected_by(0), "", "{cut} of {nodes}");
        }
        assert!(simulation.view(cut).passed_over.contains("n0") && !simulation.view(cut).is_fenced);

        simulation.cut_off(|_| false);
        simulation.until(|cluster| !cluster.view(0).is_fenced);
        assert_eq!(simulation.view(0).ejected_by.len(), nodes - cut);
        assert_eq!(simulation.ejected_by(0), "");
    }
}

#[test]
fn a_node_that_keeps_its_gateway_is_not_fenced_and_neither_is_one_whose_gateway_never_answered() {
    let mut simulation = Simulation::new(3);
    simulation.network = Box::new(|from, to, _| to == GATEWAY || (from == 0) == (to == 0));
    simulation.run(6 * SECOND);
    let view = simulation.view(0);
    assert_eq!((view.is_fenced, view.ejected.len(), view.unreachable.len()), (false, 0, 2));

    let mut pair = Simulation::on(2, Box::new(|_, to, _| to != GATEWAY));
    pair.network = Box::new(|_, _, _| false);
    pair.ejects_nothing_for(6 * SECOND, "nothing breaks the tie");
    assert!(!pair.view(0).is_fenced);

    let mut survivor = Simulation::on(3, Box::new(|_, to, _| to != GATEWAY));
    survivor.network = Box::new(|_, _, _| false);
    survivor.run(6 * SECOND);
    assert!(!survivor.view(0).is_fenced);
}

#[test]
fn a_broken_link_ejects_only_at_its_ends_and_moves_no_address() {
    let mut simulation = Simulation::new(8);
    simulation.network = Box::new(|from, to, _| ![(0, 5), (5, 0)].contains(&(from, to)));
    simulation.run(20 * SECOND);
    let ejected = (0..8).map(|n| simulation.ejected_by(n)).collect_vec();
    assert_eq!(ejected, ["n5", "", "", "", "", "n0", "", ""]);
    assert!(!simulation.view(0).is_replaced("n5") && !simulation.view(5).is_replaced("n0"));
}

#[test]
fn a_node_comes_back_more_slowly_after_each_flap() {
    let mut simulation = Simulation::new(3);
    let mut flap = |rest| {
        simulation.run(rest * SECOND);
        simulation.cut_off(|n| n == 1);
        simulation.run(2 * SECOND);
        simulation.cut_off(|_| false);
        simulation.until(|cluster| cluster.ejected_by(0).is_empty()) / SECOND
    };
    assert_eq!([0, 0, 0, 180].map(&mut flap), [5, 10, 20, 5]);
}

#[test]
fn a_node_that_reboots_gets_its_addresses_back_only_with_a_node_agent() {
    let mut simulation = Simulation::new(3);
    simulation.time_to_agree(|n| n == 1);
    simulation.cut_off(|_| false);
    simulation.run(20 * SECOND);
    assert_eq!((simulation.ejected_by(0), simulation.view(0).passed_over.len()), ("".into(), 1));
    simulation.start(1);
    assert!(simulation.until(|cluster| cluster.view(0).passed_over.is_empty()) < SECOND);
}

#[test]
fn nodes_that_take_no_part_are_watched_but_not_counted_as_watchers() {
    for dead in 0..12 {
        let mut simulation = Simulation::new(12);
        for n in 0..12 {
            simulation.start(n);
            if n % 2 == 1 {
                simulation.detectors[n] = None;
            }
        }
        simulation.run(2 * SECOND);
        simulation.cut_off(move |n| n == dead);
        let observer = if dead == 0 { 2 } else { 0 };
        assert!(
            simulation.until(|cluster| cluster.view(observer).passed_over.len() == 1) <= 12,
            "n{dead}"
        );
    }
}

#[test]
fn a_process_that_was_paused_counts_its_timeouts_afresh() {
    let mut simulation = Simulation::new(3);
    simulation.cut_off(|n| n == 1);
    for _ in 0..3 * SECOND {
        simulation.detectors[0].as_mut().unwrap().was_paused();
        simulation.tick();
    }
    assert!(simulation.view(0).is_fenced && simulation.ejected_by(0).is_empty());
    simulation.until(|cluster| cluster.ejected_by(0) == "n1");
}

#[test]
fn a_node_is_told_what_has_moved_until_it_has_heard() {
    let mut simulation = Simulation::new(3);
    simulation.detectors[1] = None;
    for n in 0..1000 {
        let notice =
            Notice { node: "n1".into(), address: Ipv4Addr::from_bits(n).into(), version: 7 };
        simulation.detectors[0].as_mut().unwrap().notify(notice);
    }
    simulation.run(SECOND);
    simulation.start(1);
    assert!(simulation.until(|cluster| cluster.view(1).superseded.len() == 1000) < SECOND);
    simulation.tick();
    let sender = simulation.detectors[0].as_mut().unwrap();
    assert!(
        (0..SECOND)
            .flat_map(|_| sender.tick())
            .all(|action| !matches!(action, Action::Send(_, _, Message::Superseded(_))))
    );
}

#[test]
fn a_node_that_resumes_hears_what_has_moved_before_its_fence_is_lifted() {
    let mut simulation = Simulation::new(20);
    simulation.start(1);
    let addresses = (0..1000).map(|n| (Ipv4Addr::from_bits(n).into(), 7)).collect();
    simulation.detectors[1].as_mut().unwrap().set_resumed(addresses);
    simulation.until(|cluster| !cluster.view(1).is_fenced);
    assert_eq!(simulation.view(1).superseded.len(), 1000);
}

#[test]
fn a_crashed_agents_macs_are_known_within_two_seconds_and_until_it_announces_again() {
    for phase in 0..6 {
        let mut simulation = Simulation::new(12);
        simulation.run(2 * SECOND + phase);
        simulation.detectors[1] = None;
        let answering = |simulation: &Simulation| {
            let troubles = (2..12).filter_map(|n| simulation.view(n).troubled.remove("n1"));
            troubles.filter(|trouble| trouble.unanswered == [("breth0".into(), [1; 6])]).count()
        };
        assert!(simulation.until(|cluster| answering(cluster) > 0) <= 17);
        simulation.run(SECOND);
        assert_eq!(answering(&simulation), 10);

        simulation.start(1);
        while simulation.view(1).is_fenced {
            assert_eq!(answering(&simulation), 10);
            simulation.tick();
        }
        assert!(simulation.until(|cluster| answering(cluster) == 0) <= 5);
    }
}

#[test]
fn a_process_that_restarts_while_an_agent_is_down_knows_its_macs_from_before() {
    let mut simulation = Simulation::new(4);
    simulation.run(2 * SECOND);
    simulation.detectors[1] = None;
    let saved = simulation.view(2).macs;
    simulation.start(2);
    simulation.detectors[2].as_mut().unwrap().recall(saved);
    simulation.until(|cluster| !cluster.view(2).is_fenced);
    let troubled = simulation.view(2).troubled;
    assert_eq!(troubled.keys().join(" "), "n1");
    assert_eq!(troubled["n1"].unanswered, [("breth0".into(), [1; 6])]);
}

#[test]
fn the_leader_hears_at_once_that_a_node_has_lost_its_nb_and_later_that_this_lasts() {
    let mut simulation = Simulation::new(30);
    simulation.run(2 * SECOND);
    simulation.without_nb = vec![7];
    let is_lasting =
        |simulation: &Simulation| Some(simulation.view(30).troubled.get("n7")?.is_lasting);
    assert!(simulation.until(|cluster| is_lasting(cluster) == Some(false)) <= 5);
    assert_eq!(simulation.until(|cluster| is_lasting(cluster) == Some(true)) / SECOND, 15);
    simulation.without_nb.clear();
    assert!(simulation.until(|cluster| is_lasting(cluster).is_none()) <= 5);
}

#[test]
fn an_agent_that_starts_while_a_node_is_dead_takes_the_watchers_word_before_it_acts() {
    for (nodes, phase) in [3, 5, 30].into_iter().cartesian_product(0..10) {
        let mut simulation = Simulation::new(nodes);
        simulation.time_to_agree(|n| n == 1);
        simulation.run(2 * SECOND + phase);
        simulation.start(0);
        simulation.until(|cluster| !cluster.view(0).is_starting);
        assert_eq!(simulation.ejected_by(0), "n1", "{nodes} nodes");
    }
}

#[test]
fn a_dead_node_stays_passed_over_while_all_others_restart_in_turn() {
    for nodes in [3, 5] {
        let mut simulation = Simulation::new(nodes);
        simulation.time_to_agree(|n| n == 1);
        let living = || (0..nodes).filter(|&n| n != 1);
        for n in living() {
            simulation.start(n);
            simulation.run(5 * SECOND);
        }
        for n in living() {
            assert!(simulation.view(n).passed_over.contains("n1"), "n{n} of {nodes}");
        }
        simulation.network = Box::new(|_, _, _| true);
        simulation.start(1);
        simulation.until(|cluster| living().all(|n| cluster.view(n).passed_over.is_empty()));
    }
}

#[test]
fn a_listener_that_cannot_reach_a_node_takes_it_back_with_the_watchers() {
    const LISTENER: usize = 4;
    let mut simulation = Simulation::on(4, Box::new(|from, to, _| (from, to) != (LISTENER, 1)));
    simulation.time_to_agree(|n| n == 1);
    simulation.network = Box::new(|from, to, _| (from, to) != (LISTENER, 1));
    simulation.start(1);
    simulation.until(|cluster| cluster.ejected_by(LISTENER).is_empty());
}

#[test]
fn a_pause_does_not_bring_back_a_dead_node_that_is_not_ready() {
    let mut simulation = Simulation::new(4);
    simulation.time_to_agree(|n| n == 1);
    simulation.members.nodes[1].is_ready = false;
    for detector in simulation.detectors.iter_mut().flatten() {
        detector.set_members(simulation.members.clone());
    }
    simulation.run(5 * SECOND);
    simulation.detectors[0].as_mut().unwrap().was_paused();
    simulation.run(5 * SECOND);
    assert!(simulation.view(0).passed_over.contains("n1"));
}

#[test]
fn a_split_has_one_announcer_wherever_there_is_a_tie_breaker() {
    for nodes in [4, 5, 8] {
        // The first half has the API server. In the second case both have, and the gateway relays.
        let cases: [(_, Network, _); 2] = [
            (
                "halves",
                Box::new(move |from, to, _| to == GATEWAY || (from % 2 == 0) == (to % 2 == 0)),
                false,
            ),
            (
                "racks",
                Box::new(move |from, to, _| from == nodes || to >= nodes || from % 2 == to % 2),
                true,
            ),
        ];
        const { assert!(API_SERVER.is_multiple_of(2)) };
        for (case, network, has_relay) in cases {
            let mut simulation = Simulation::new(nodes).with_api_server();
            simulation.network = network;
            simulation.has_relay = has_relay;
            simulation.run(3 * SECOND);
            for tick in 0..10 * SECOND {
                simulation.tick();
                for order in (0..4).permutations(3).map(|order| order.try_into().unwrap()) {
                    let announcers = simulation.announcers(order);
                    let has_no_node_left = case == "halves" && order.iter().all(|n| n % 2 == 1);
                    let expected = usize::from(!has_no_node_left);
                    assert_eq!(
                        announcers.len(),
                        expected,
                        "{case} of {nodes}, tick {tick}, {order:?}: {announcers:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_process_that_reaches_both_sides_of_a_split_knows_each_nodes_side() {
    for nodes in [2, 4, 8, 40] {
        let mut simulation = Simulation::new(nodes).with_api_server();
        simulation.network =
            Box::new(move |from, to, _| from == nodes || to >= nodes || from % 2 == to % 2);
        simulation.run(10 * SECOND);
        let view = simulation.view(nodes);
        assert_eq!(view.reported_dead, [].into(), "of {nodes}");
        for [one, other] in (0..nodes).array_combinations() {
            let are_apart = view.are_apart(&format!("n{one}"), &format!("n{other}"));
            assert_eq!(are_apart, one % 2 != other % 2, "n{one} and n{other} of {nodes}");
        }
        simulation.network = Box::new(|_, _, _| true);
        simulation.run(10 * SECOND);
        assert_eq!(simulation.view(nodes).sides, []);
    }
}

#[test]
fn a_node_that_was_cut_off_replaces_only_the_nodes_that_are_still_dead() {
    for is_back in [true, false] {
        let mut simulation = Simulation::new(5);
        simulation.cut_off(|n| n == 1);
        simulation.run(3 * SECOND);
        let is_dead = move |n| n == 1 && !is_back;
        simulation.network =
            Box::new(move |from, to, _| ![from, to].iter().any(|&n| n == 0 || is_dead(n)));
        simulation.run(2 * SECOND);
        simulation.cut_off(is_dead);
        simulation.until(|cluster| !cluster.view(0).is_fenced);
        assert_eq!(simulation.view(0).passed_over.contains("n1"), !is_back);
    }
}

#[test]
fn a_leader_that_loses_most_nodes_suspects_them_only_if_that_lasts() {
    const LEADER: usize = 5;
    let mut simulation = Simulation::new(5);
    let lose_sight = |simulation: &mut Simulation| {
        simulation.network = Box::new(|from, to, _| from != LEADER || to >= 3);
    };
    lose_sight(&mut simulation);
    simulation.until(|cluster| cluster.view(LEADER).unreachable.len() == 3);
    simulation.cut_off(|_| false);
    for _ in 0..3 * SECOND {
        assert_eq!(simulation.view(LEADER).suspected.len(), 0);
        simulation.tick();
    }

    lose_sight(&mut simulation);
    assert!(simulation.until(|cluster| cluster.view(LEADER).suspected.len() == 3) < 3 * SECOND);
}
