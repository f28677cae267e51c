//! Says when ovnkube-node has taken over the outside traffic of a Service that was handed back.
//! ovnkube-node adds one Service at a time, and can be minutes behind.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tracing::warn;

use crate::ovnkube::OvnkubeRules;
use crate::util::Name;

/// ovnkube-node adds a Service's bridge flows in the background, after its DNAT rules.
const FLOW_DELAY: Duration = Duration::from_secs(5);
/// To ovnkube-node, a hand-over deletes a Service and its EndpointSlice at once, and it can then leak
/// the Service's rule. An old rule counts as leaked once ovnkube-node has changed no rule for this long.
const LEAK_DELAY: Duration = Duration::from_secs(30);
const LOOPBACK_TIMEOUT: Duration = Duration::from_millis(200);

/// What ovnkube-node has on this node once it serves a Service.
#[derive(Debug, Default, PartialEq)]
pub struct Successor {
    /// The cluster IPs that ovnkube-node's DNAT rules lead to. A Service that is not exposed has no such rule.
    pub dnat_targets: Vec<IpAddr>,
    pub health_port: Option<u16>,
    /// The Service has no phase label if someone removed its proxy label by hand.
    pub has_phase_label: bool,
}

/// Follows ovnkube-node's rules for the Services that are changing proxies.
pub struct HandBack {
    timeout: Duration,
    waits: BTreeMap<Name, Wait>,
    /// The Services for which ovnkube-node has been seen to have no rule. For any other, a rule may
    /// be from before the hand-over, and yet to be deleted.
    seen_without_rules: HashSet<Name>,
    has_old_rule_since: BTreeMap<Name, Instant>,
    rules: OvnkubeRules,
    rules_changed: Instant,
}

struct Wait {
    began: Instant,
    has_rule_since: Option<Instant>,
    is_overdue: bool,
}

impl HandBack {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            waits: BTreeMap::new(),
            seen_without_rules: HashSet::new(),
            has_old_rule_since: BTreeMap::new(),
            rules: OvnkubeRules::default(),
            rules_changed: Instant::now(),
        }
    }

    pub fn note_rules(&mut self, rules: OvnkubeRules) {
        if self.rules != rules {
            self.rules = rules;
            self.rules_changed = Instant::now();
        }
    }

    /// Whether ovnkube-node has yet to delete a rule from before the Service's hand-over.
    pub fn is_behind_with(&mut self, name: &Name, cluster_ips: &[IpAddr]) -> bool {
        if !self.rules.lead_to(cluster_ips) {
            self.has_old_rule_since.remove(name);
            self.seen_without_rules.insert(name.clone());
            return false;
        }
        let since = *self.has_old_rule_since.entry(name.clone()).or_insert_with(Instant::now);
        since.max(self.rules_changed).elapsed() < LEAK_DELAY
    }

    pub fn overdue(&self) -> usize {
        self.waits.values().filter(|wait| wait.is_overdue).count()
    }

    /// Returns those of these Services that ovnkube-node has taken over.
    pub async fn poll(
        &mut self,
        services: &BTreeMap<Name, Successor>,
    ) -> anyhow::Result<Vec<Name>> {
        if !services.is_empty() {
            self.note_rules(OvnkubeRules::read().await?);
        }
        let mut taken_over = Vec::new();
        for name in self.decide(services) {
            let has_health_port = match services[&name].health_port {
                Some(port) => is_listening(port).await,
                None => true,
            };
            if has_health_port {
                taken_over.push(name);
            }
        }
        Ok(taken_over)
    }

    pub fn forget(&mut self, name: &Name) {
        self.seen_without_rules.remove(name);
        self.has_old_rule_since.remove(name);
        self.waits.remove(name);
    }

    /// The Services for which ovnkube-node has rules. A rule counts if it is new, or once
    /// ovnkube-node has stopped changing its rules.
    fn decide(&mut self, services: &BTreeMap<Name, Successor>) -> Vec<Name> {
        let now = Instant::now();
        self.waits.retain(|name, _| services.contains_key(name));
        let mut taken_over = Vec::new();
        for (name, Successor { dnat_targets, .. }) in services {
            let fresh = Wait { began: now, has_rule_since: None, is_overdue: false };
            let wait = self.waits.entry(name.clone()).or_insert(fresh);
            if !wait.is_overdue && now >= wait.began + FLOW_DELAY + self.timeout {
                wait.is_overdue = true;
                let late = self.timeout;
                warn!(service = %name, "Service {name}: ovnkube has not served it for {late:?}; our rules stay");
            }
            if !dnat_targets.is_empty() && !self.rules.lead_to(dnat_targets) {
                self.seen_without_rules.insert(name.clone());
                wait.has_rule_since = None;
                continue;
            }
            let mut since = *wait.has_rule_since.get_or_insert(now);
            let may_be_old_rule =
                !dnat_targets.is_empty() && !self.seen_without_rules.contains(name);
            if may_be_old_rule {
                since = since.max(self.rules_changed);
            }
            if now >= since + FLOW_DELAY {
                taken_over.push(name.clone());
            }
        }
        taken_over
    }
}

/// The detour of a health port is only for the node's own addresses, so this reaches ovnkube.
async fn is_listening(port: u16) -> bool {
    let connect = TcpStream::connect((Ipv4Addr::LOCALHOST, port));
    matches!(timeout(LOOPBACK_TIMEOUT, connect).await, Ok(Ok(_)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::name;

    #[tokio::test(start_paused = true)]
    async fn a_service_is_released_once_taken_over_and_never_by_a_timeout() {
        let address = |n| IpAddr::from([10, 96, 0, n]);
        let mut services: BTreeMap<_, _> = (1..=4)
            .map(|n| {
                (
                    name(&format!("s{n}")),
                    Successor { dnat_targets: vec![address(n)], ..Successor::default() },
                )
            })
            .collect();
        let mut hand_back = HandBack::new(Duration::from_secs(60));
        let mut releases = Vec::new();
        for second in 0..200 {
            // s4 has a rule from before, which goes when ovnkube-node has caught up that far.
            let rules =
                [(50..200, 1), (100..200, 2), (0..10, 4), (30..200, 4), (0..3, 5), (0..7, 6)];
            let present = rules.into_iter().filter(|(time, _)| time.contains(&second));
            hand_back.note_rules(OvnkubeRules::leading_to(present.map(|(_, n)| address(n))));
            for name in hand_back.decide(&services) {
                services.remove(&name);
                releases.push(format!("{} at {second}", name.name));
            }
            tokio::time::advance(Duration::from_secs(1)).await;
        }
        assert_eq!(releases, ["s4 at 35", "s1 at 55", "s2 at 105"]);
        assert_eq!((hand_back.overdue(), services.len()), (1, 1));
    }

    #[tokio::test(start_paused = true)]
    async fn an_old_rule_is_awaited_while_ovnkube_works_and_not_once_it_is_leaked() {
        let address = |n| IpAddr::from([10, 96, 0, n]);
        let mut hand_back = HandBack::new(Duration::from_secs(60));
        for second in 0..100 {
            // ovnkube-node deletes one rule in a second, and leaks the last.
            hand_back.note_rules(OvnkubeRules::leading_to((second.min(50)..=50).map(address)));
            let is_behind =
                [20, 50].map(|n| hand_back.is_behind_with(&name(&format!("s{n}")), &[address(n)]));
            assert_eq!(is_behind, [second <= 20, second < 80], "at {second}");
            tokio::time::advance(Duration::from_secs(1)).await;
        }
    }
}
