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
    /// The addresses in ovnkube-node's rules, and when they last changed.
    targets: HashSet<IpAddr>,
    changed: Instant,
}

struct Wait {
    began: Instant,
    /// Otherwise its rule may be from before the hand-over, and yet to be deleted.
    has_lacked_rule: bool,
    has_rule_since: Option<Instant>,
}

impl HandBack {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, waits: BTreeMap::new(), targets: HashSet::new(), changed: Instant::now() }
    }

    /// Of these Services, each with its cluster IP, returns those that need the helper no more.
    pub async fn poll(&mut self, services: &BTreeMap<Name, IpAddr>) -> Vec<Name> {
        let mut targets = HashSet::new();
        for table in OVNKUBE_TABLES.into_iter().filter(|_| !services.is_empty()) {
            // No version has all of the tables.
            let rules = run_line(&format!("nft list table {table}"), "").await;
            targets.extend(addresses_in(&rules.unwrap_or_default()));
        }
        self.decide(services, targets)
    }

    /// A rule counts if it is new, or once ovnkube-node has stopped changing its rules. The timeout
    /// too starts again with each change.
    fn decide(&mut self, services: &BTreeMap<Name, IpAddr>, targets: HashSet<IpAddr>) -> Vec<Name> {
        let (now, timeout, mut released) = (Instant::now(), self.timeout, Vec::new());
        if self.targets != targets {
            (self.targets, self.changed) = (targets, now);
        }
        self.waits.retain(|name, _| services.contains_key(name));
        for (name, cluster_ip) in services {
            let fresh = Wait { began: now, has_lacked_rule: false, has_rule_since: None };
            let (wait, has_rule) = (
                self.waits.entry(name.clone()).or_insert(fresh),
                self.targets.contains(cluster_ip),
            );
            wait.has_lacked_rule |= !has_rule;
            wait.has_rule_since = has_rule.then(|| wait.has_rule_since.unwrap_or(now));
            let end = match wait.has_rule_since {
                Some(since) if wait.has_lacked_rule => since + FLOW_DELAY,
                Some(since) => since.max(self.changed) + FLOW_DELAY,
                None => wait.began.max(self.changed) + timeout,
            };
            if end <= now && !has_rule {
                warn!(service = %name, "Service {name}: found no DNAT rule of ovnkube's for it in {timeout:?}; removing ours");
            }
            released.extend((end <= now).then(|| name.clone()));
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
            (1..=4).map(|n| (name(&format!("s{n}")), address(n))).collect();
        let (mut hand_back, mut releases) = (HandBack::new(Duration::from_secs(60)), Vec::new());
        for second in 0..200 {
            // s4 has a rule from before, which goes when ovnkube-node has caught up that far.
            let rules =
                [(50..200, 1), (100..200, 2), (0..10, 4), (30..200, 4), (0..3, 5), (0..7, 6)];
            let present = rules.into_iter().filter(|(time, _)| time.contains(&second));
            for name in hand_back.decide(&services, present.map(|(_, n)| address(n)).collect()) {
                services.remove(&name);
                releases.push(format!("{} at {second}", name.name));
            }
            tokio::time::advance(Duration::from_secs(1)).await;
        }
        assert_eq!(releases, ["s4 at 35", "s1 at 55", "s2 at 105", "s3 at 160"]);
    }
}
