//! The matrix's paths to Services that have several endpoints, with and without affinity. Which one answers
//! differs from run to run, so Kubernetes' rules are the oracle here.

use std::collections::{BTreeMap, BTreeSet};

use itertools::{Itertools, iproduct};

use super::cell::{Backend, Cell, Network, Policy, SEVERAL_PODS, Service, paths};
use super::{Rate, ask};
use crate::lab::*;
use crate::support::*;

/// Without affinity, a client would get one of two backends this often once in a hundred cells.
const MIN_ANSWERS: usize = 8;
/// The chance that a client misses one of three backends in so many rounds is one in ten billion.
const MAX_ROUNDS: usize = 60;
/// A cell's first packet to each backend may be spent on finding a neighbour.
const MAX_UNANSWERED: usize = SEVERAL_PODS.len();

/// The Services with affinity share their pods and the nodes' addresses, and differ in their external policies.
#[test]
fn every_path_reaches_all_of_its_backends_and_no_other_and_with_affinity_one() {
    let policies = [Policy::Cluster, Policy::InternalLocal, Policy::ExternalLocal];
    let lab = Lab::new();
    let services = iproduct!(policies, [Backend::Pods, Backend::PodsWithAffinity])
        .map(|(policy, backend)| Service { network: Network::Default, policy, backend })
        .collect_vec();
    let pods = pods(&SEVERAL_PODS)
        .into_iter()
        .map(|pod| Object(pod).label("pod", "several").0)
        .collect_vec();
    lab.apply(all![pods, services.iter().map(|service| service.handed_over().0).collect_vec()]);
    lab.route("198.51.100.0/24 2001:db8:f::/64", "n1");
    lab.route("203.0.113.0/24 2001:db8:e::/64", "n1");
    let endpoints = "get endpointslices -o 'jsonpath={..addresses}'";
    becomes(2 * services.len() * SEVERAL_PODS.len(), || {
        lab.kubectl(endpoints).split_whitespace().count()
    });
    super::wait_for_nb();
    lab.sync();

    let cells =
        iproduct!(services, paths(), FAMILIES).map(|(service, (client, frontend), family)| Cell {
            service,
            client,
            frontend,
            family,
            kind: "tcp",
        });
    let mut servers: BTreeMap<Cell, Vec<String>> = cells.map(|cell| (cell, Vec::new())).collect();
    let has_affinity = |cell: &Cell| cell.service.backend == Backend::PodsWithAffinity;
    let is_complete = |cell: &Cell, seen: &Vec<String>| {
        if has_affinity(cell) {
            seen.len() >= MIN_ANSWERS
        } else {
            seen.iter().unique().count() == cell.due().len() && seen.len() >= MIN_ANSWERS
        }
    };
    let mut failures = BTreeSet::new();
    let mut unanswered = BTreeMap::<Cell, Vec<String>>::new();
    for _ in 0..MAX_ROUNDS {
        let open = servers
            .iter()
            .filter(|(cell, seen)| !is_complete(cell, seen))
            .map(|(&cell, _)| cell)
            .collect_vec();
        for (cell, answer) in ask(&open, Rate::Usual) {
            let Some(server) = server_in(&answer) else {
                unanswered.entry(cell).or_default().push(answer);
                continue;
            };
            // A pod that reaches itself sees another address.
            let has_source = !cell.must_keep_source()
                || server == cell.client
                || answer.ends_with(&format!(" {}", cell.client_address()));
            if !cell.is_right(&answer) || !has_source {
                failures.insert(format!("{}: {answer}", cell.path()));
            }
            servers.entry(cell).or_default().push(server.into());
        }
    }
    let is_wrong = |(cell, seen): &(&Cell, &Vec<String>)| {
        !is_complete(cell, seen) || (has_affinity(cell) && !seen.iter().all_equal())
    };
    failures.extend(
        servers
            .iter()
            .filter(is_wrong)
            .map(|(cell, seen)| format!("{}: {:?}", cell.path(), seen.iter().counts())),
    );
    for (cell, answers) in &unanswered {
        if answers.len() > MAX_UNANSWERED {
            failures.insert(format!("{}: {answers:?}", cell.path()));
        }
    }
    let most_unanswered = unanswered.values().map(Vec::len).max().unwrap_or(0);
    println!("{} cells; none was unanswered over {most_unanswered} times", servers.len());
    assert!(failures.is_empty(), "{}", failures.iter().join("\n"));
}
