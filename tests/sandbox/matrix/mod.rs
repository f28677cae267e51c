//! Every kind of client, frontend, policy, backend, protocol, family and size, with ovnkube as the
//! oracle. Where there is no ovnkube, its recorded answers stand in.

mod cell;
mod several;
mod verdict;

use std::collections::BTreeMap;

use itertools::Itertools;

use self::cell::{Backend, Cell, Service, all_cells, cells, is_on_demand, services};
pub use self::cell::{Frontend, Network};
use self::verdict::judge;
use crate::lab::*;
use crate::support::*;

type Answers = BTreeMap<Cell, String>;

/// How fast a guest is asked.
#[derive(Clone, Copy)]
enum Rate {
    Usual,
    /// Large messages that get no answer cost most upcalls. Together at the usual rate, they would starve each other again.
    ForLostLargeCells,
}

/// An emulated guest that falls behind with its upcalls stays behind while clients retransmit. So
/// it is asked for half a minute at a time, and only once it has time to spare.
fn ask(cells: &[Cell], rate: Rate) -> Answers {
    if !form_has("DATAPATH=kernel") {
        return ask_at_once(cells, 300, 0.8);
    }
    let each_second = match rate {
        Rate::Usual => setting("GUEST_RATE", 10),
        Rate::ForLostLargeCells => 3,
    };
    let idle_percent = "vmstat 1 2 | awk 'END { print $15 }'";
    let is_calm = |idle: &String| idle.trim().parse::<u8>().unwrap() >= 40;
    let ask_part = |part| {
        until("the guests to have time to spare", || on_nodes(idle_percent).iter().all(is_calm));
        ask_at_once(part, each_second, 4.0)
    };
    cells.chunks(30 * each_second).flat_map(ask_part).collect()
}

fn ask_at_once(cells: &[Cell], each_second: usize, timeout: f32) -> Answers {
    let batch = format!("peer batch {} {timeout}", cells.len() as f32 / each_second as f32);
    let clients =
        cells.iter().copied().into_group_map_by(|cell| cell.client).into_iter().collect_vec();
    let batches = for_all(&clients, |(client, cells)| {
        let questions: String = cells.iter().map(Cell::question).collect();
        let network = cells[0].service.network;
        let answers = run(&mut shell(&network.swap_pod(client), &batch), questions.as_bytes());
        cells
            .iter()
            .copied()
            .zip_eq(answers.ok().lines().map(|answer| network.swap_pod(answer)))
            .collect_vec()
    });
    batches.into_iter().flatten().collect()
}

/// A first packet may be spent on finding a neighbour or the path's MTU, and refusals are limited
/// to so many a second. So a cell that no server has answered is asked again, of either proxy
/// alike, until two rounds in a row have corrected none. An answer from the wrong server stands.
fn ask_all(lab: &Lab, cells: Vec<Cell>) -> Answers {
    lab.sync();
    lab.forget_connections();
    let mut answers = Answers::new();
    let mut unanswered = cells;
    let mut is_first_round = true;
    let mut rounds_in_vain = 0;
    while !unanswered.is_empty() && rounds_in_vain < 2 {
        if is_first_round {
            answers.extend(ask(&unanswered, Rate::Usual));
        } else {
            let (large, small): (Vec<_>, Vec<_>) =
                unanswered.iter().partition(|cell| cell.is_large());
            answers.extend(ask(&small, Rate::Usual));
            answers.extend(ask(&large, Rate::ForLostLargeCells));
        }
        is_first_round = false;
        let asked = unanswered.len();
        unanswered
            .retain(|cell| !cell.is_right(&answers[cell]) && server_in(&answers[cell]).is_none());
        println!("{} of {asked} cells got no answer", unanswered.len());
        rounds_in_vain = if unanswered.len() < asked { 0 } else { rounds_in_vain + 1 };
    }
    answers
}

fn create_services(lab: &Lab, network: Network, object_of: fn(Service) -> Object) {
    let services = services(network).into_iter().map(|service| object_of(service).0).collect_vec();
    lab.apply(all![host_pod("n1"), host_pod("second1"), services]);
    lab.route("198.51.100.0/24 2001:db8:f::/64", "n1");
    lab.route("203.0.113.0/24 2001:db8:e::/64", "n1");
    let list = format!("get endpointslices -n {} -o name", network.namespace());
    // ovnkube mirrors no empty slice.
    let is_mirrored =
        |service: &Service| network != Network::Default && service.backend == Backend::Pod;
    let mirrored = cell::services(network).into_iter().filter(is_mirrored).count();
    becomes(2 * (services.len() + mirrored), || lab.kubectl(&list).lines().count());
}

/// How many of the Services' NodePorts the nodes' rules name: one number, if the nodes agree.
fn node_ports_in(rules: &str, network: Network) -> Vec<usize> {
    let count = |rules: &String| {
        services(network)
            .iter()
            .filter(|service| rules.contains(&service.node_port().to_string()))
            .count()
    };
    on_nodes(rules).iter().map(count).dedup().collect()
}

const OVNKUBES_RULES: &str = "iptables-save -t nat; ip6tables-save -t nat; \
    nft list table inet ovn-kubernetes; ovs-ofctl dump-flows --no-stats breth0 | sed 's/cookie=[^ ]*//'";

fn wait_for_the_agent(network: Network) {
    becomes(vec![services(network).len()], || node_ports_in(LIST_RULES, network));
    wait_for_nb();
    if is_on_demand() {
        wait_until_cold(network);
    }
}

/// Only n1 has endpoints, so no other node may have rows before the first packet.
fn wait_until_cold(network: Network) {
    let names = "ovn-nbctl --bare --columns name list Load_Balancer";
    let prefix = format!("{}/", network.namespace());
    for node in node_names().iter().filter(|&node| node != "n1") {
        // A connection that ovnkube began and lost stays in conntrack for a day, and keeps its Service warm.
        sh(node, "ovs-appctl dpctl/flush-conntrack");
        becomes(0, || sh(node, names).lines().filter(|name| name.starts_with(&prefix)).count());
    }
}

fn wait_for_nb() {
    let check = "ovn-nb-agent check";
    until("NB to be in sync", || {
        for_all(&zones(), |zone| try_in(zone, check).code) == vec![Some(0); zones().len()]
    });
}

pub fn without_ovnkube(act: impl FnOnce()) {
    for_all(&node_names(), |node| control(node, "stop ovnkube"));
    act();
    for_all(&node_names(), |node| control(node, "start_network"));
}

fn recording() -> String {
    let gateway = if form_has("GATEWAY=local") { "local" } else { "shared" };
    format!("{}/tests/sandbox/matrix/ovnkube-{gateway}.txt", env!("CARGO_MANIFEST_DIR"))
}

/// A line for each path, with the answer for each kind.
fn record(answers: &Answers) {
    let mut text = String::new();
    for (path, cells) in &answers.iter().chunk_by(|(cell, _)| cell.path()) {
        text += &format!("{path}: {}\n", cells.map(|(_, answer)| answer).join(", "));
    }
    std::fs::write(recording(), text).unwrap();
}

#[test]
#[ignore = "needs ovnkube"]
fn a_service_that_is_handed_over_answers_as_it_did_under_ovnkube() {
    let theirs = compare_with_ovnkube(Network::Default);
    if setting("RECORD", false) && !setting("ONLY_LARGE", false) {
        record(&theirs);
    }
}

/// Returns ovnkube's answers.
pub fn compare_with_ovnkube(network: Network) -> Answers {
    let lab = Lab::new();
    // ovnkube-node misses the endpoints that come while it is writing their Service's rules.
    without_ovnkube(|| create_services(&lab, network, Service::object));
    becomes(vec![services(network).len()], || node_ports_in(OVNKUBES_RULES, network));
    let theirs = ask_all(&lab, cells(network));

    let hand_over = || {
        let objects =
            services(network).into_iter().map(|service| service.handed_over().label("test", "").0);
        let manifests = manifests(&objects.collect_vec());
        run(&mut shell("outside", "kubectl replace -f -"), manifests.as_bytes()).ok();
    };
    // In a guest, ovnkube takes many minutes to delete its rules one by one.
    if form_has("DATAPATH=kernel") {
        without_ovnkube(hand_over)
    } else {
        hand_over()
    }
    becomes(vec![0], || node_ports_in(OVNKUBES_RULES, network));
    wait_for_the_agent(network);
    judge(network, &ask_all(&lab, cells(network)), &theirs);
    theirs
}

#[test]
fn every_cell_has_the_answer_that_ovnkube_was_recorded_to_give() {
    let (lab, network) = (Lab::new(), Network::Default);
    create_services(&lab, network, Service::handed_over);
    wait_for_the_agent(network);
    let recorded = std::fs::read_to_string(recording()).unwrap();
    let answers = recorded.lines().flat_map(|line| line.split_once(": ").unwrap().1.split(", "));
    let theirs =
        all_cells(network).into_iter().sorted().zip_eq(answers.map(String::from)).collect();
    judge(network, &ask_all(&lab, cells(network)), &theirs);
}
