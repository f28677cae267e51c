//! Says when ovnkube-node has taken over the outside traffic of a Service that was handed back.
//! It adds one Service at a time, and can be minutes behind.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::time::Instant;
use tracing::warn;

use super::command::run_line;
use crate::base::Name;

/// Where ovnkube-node keeps its DNAT rules: iptables' tables up to v1.3, and later its own.
const OVNKUBE_TABLES: [&str; 3] = ["ip nat", "ip6 nat", "inet ovn-kubernetes"];

/// ovnkube-node adds a Service's bridge flows in the background, after its DNAT rules.
const FLOW_DELAY: Duration = Duration::from_secs(5);

pub struct HandBack {
    timeout: Duration,
    waits: BTreeMap<Name, Wait>,
}

#[derive(Clone, Copy)]
struct Wait {
    end: Instant,
    is_taken_over: bool,
}

impl HandBack {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, waits: BTreeMap::new() }
    }

    /// Of these Services, each with its cluster IP, returns those that need the helper no more.
    pub async fn poll(&mut self, services: &BTreeMap<Name, IpAddr>) -> Vec<Name> {
        let mut targets = HashSet::new();
        for table in OVNKUBE_TABLES.into_iter().filter(|_| !services.is_empty()) {
            // No version has all of the tables.
            let rules = run_line(&format!("nft list table {table}"), "").await;
            targets.extend(addresses_in(&rules.unwrap_or_default()));
        }
        self.decide(services, &targets)
    }

    /// The timeout starts again whenever ovnkube-node takes over any Service.
    fn decide(
        &mut self,
        services: &BTreeMap<Name, IpAddr>,
        targets: &HashSet<IpAddr>,
    ) -> Vec<Name> {
        let now = Instant::now();
        let fresh = Wait { end: now + self.timeout, is_taken_over: false };
        self.waits.retain(|name, _| services.contains_key(name));
        let mut is_advancing = false;
        for (name, cluster_ip) in services {
            let wait = self.waits.entry(name.clone()).or_insert(fresh);
            if !wait.is_taken_over && targets.contains(cluster_ip) {
                *wait = Wait { end: now + FLOW_DELAY, is_taken_over: true };
                is_advancing = true;
            }
        }
        let untaken = self.waits.values_mut().filter(|wait| !wait.is_taken_over);
        untaken.filter(|_| is_advancing).for_each(|wait| *wait = fresh);

        let mut released = Vec::new();
        for (name, wait) in self.waits.extract_if(.., |_, wait| wait.end <= now) {
            if !wait.is_taken_over {
                let timeout = self.timeout;
                warn!(service = %name, "Service {name}: found no DNAT rule of ovnkube's for it in {timeout:?}; removing ours");
            }
            released.push(name);
        }
        released
    }
}

fn addresses_in(rules: &str) -> impl Iterator<Item = IpAddr> {
    let parse = |word: &str| word.parse().or_else(|_| word.parse().map(|it: SocketAddr| it.ip()));
    rules.split_whitespace().filter_map(move |word| parse(word).ok())
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::testing::name;

    #[test]
    fn targets_are_found_in_rules_and_in_maps() {
        let rules = "tcp dport 30080 counter packets 0 dnat to 10.96.0.1:80
            dnat to [fd96::1]:80 elements = { tcp . 30081 : 10.96.0.2 . 80, 10.96.0.0/16 }";
        assert_eq!(addresses_in(rules).join(" "), "10.96.0.1 fd96::1 10.96.0.2");
    }

    #[tokio::test(start_paused = true)]
    async fn a_service_is_released_once_taken_over_or_when_ovnkube_stands_still() {
        let address = |n| IpAddr::from([10, 96, 0, n]);
        let mut services: BTreeMap<_, _> =
            (1..=3).map(|n| (name(&format!("s{n}")), address(n))).collect();
        let (mut hand_back, mut releases) = (HandBack::new(Duration::from_secs(60)), Vec::new());
        for second in 0..200 {
            let taken = [(50, 1), (100, 2)].into_iter().filter(|(since, _)| second >= *since);
            for name in hand_back.decide(&services, &taken.map(|(_, n)| address(n)).collect()) {
                services.remove(&name);
                releases.push(format!("{} at {second}", name.name));
            }
            tokio::time::advance(Duration::from_secs(1)).await;
        }
        assert_eq!(releases, ["s1 at 55", "s2 at 105", "s3 at 160"]);
    }
}
