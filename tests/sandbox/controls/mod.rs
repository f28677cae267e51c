//! Weights, consistent hashing, port ranges, active checks and `egress-only`. Each begins with its page's example.

mod egress_only;
mod hashing;
mod health;
mod ranges;
mod weights;

use itertools::Itertools;
use serde_json::Value;

use crate::lab::*;
use crate::support::*;
use crate::upstream::*;

/// Runs the first block of a manual page's shell commands that has `words`.
pub fn run_example(page: &str, words: &str) {
    let mut blocks = page.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let block = blocks.find(|block| block.contains(words)).expect(words);
    sh("outside", &format!("export OVN_NB_AGENT_TIMEOUT=1m\n{block}"));
}

fn lab() -> Lab {
    let lab = Lab::new();
    lab.route(INGRESS, "n1");
    lab
}

/// From a pod, from a host, and from outside.
fn three_ways() -> [Way; 3] {
    [Way::cluster_ip("p3b"), Way::cluster_ip("n2"), Way::ingress_ip()]
}

/// The Service `web`, with one TCP port and no selector.
fn without_selector() -> Object {
    service("web", CLUSTER_IPS).handed_over().ingress(INGRESS)
}

/// The slices of `web`, one for each family, with these places on this port.
fn slices(name: &str, places: &[&str], port: u16) -> Vec<Value> {
    let in_family = |family: Family| {
        let endpoints = places.iter().map(|place| family.of(place)).collect_vec();
        let slice = slice("web", &endpoints).named(&format!("{name}-{}", family.pick("4 6")));
        slice.set("ports.0.port", port).label("endpointslice.kubernetes.io/managed-by", "test").0
    };
    FAMILIES.map(in_family).into()
}

/// The server that gave each answer, or what happened instead.
fn servers_in(output: &str) -> Vec<String> {
    output.lines().map(|answer| server_in(answer).unwrap_or(answer).to_owned()).collect()
}

/// Runs a second server in a place, until the result is dropped. Its name is the place's, followed by the port.
pub fn serve(place: &'static str, port: u16) -> Undo {
    let pid = sh(
        place,
        &format!("PORT={port} peer serve {place}:{port} </dev/null >/dev/null 2>&1 & echo $!"),
    );
    let server = Undo(place, format!("kill {pid}"));
    until("the server", || sh(place, &format!("ss -Htln sport = {port}")).contains("LISTEN"));
    server
}
