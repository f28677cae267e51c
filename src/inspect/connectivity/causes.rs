//! Finds the likely cause of each failed connection, by comparing it with the other nodes' and the other targets'.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use serde::Serialize;

use super::probes::{Failure, NodeReport, Probe, Target};
use crate::util::Text;

/// The variants are in the order of the report: what explains other failures comes first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Cause {
    #[error("its node {0} is dead, or cut off")]
    DeadNode(Text),
    #[error("it is listed as ready, but nothing listens on that port")]
    NotListening,
    #[error("it does not answer even its own node, so it hangs or filters that port")]
    Hanging,
    #[error("no node reaches it, so it is down or behind a firewall")]
    Unreached,
    #[error("only its own node {0} reaches it; look for a firewall on the tunnels, UDP port 6081")]
    OnlyFromOwnNode(Text),
    #[error("other nodes reach it; look at these nodes' tunnels and ovn-controller")]
    NotFromHere,
    #[error("the Service has no ready endpoint for this port")]
    NoEndpoint,
    #[error("NB differs: {0}")]
    NbDiffers(String),
    #[error("its backends answer; look whether ovn-controller and northd follow NB there")]
    NotProgrammed,
    #[error("{0} reaches that port itself, so a firewall blocks it from the network")]
    BlockedPort(Text),
    #[error("it leads to a backend that fails")]
    FailingBackend,
    #[error("it fails on that node too")]
    FailsThere,
    #[error("NetworkPolicy {0} drops it, which is no fault")]
    Policy(Text),
}

impl Cause {
    pub fn is_fault(&self) -> bool {
        !matches!(self, Self::Policy(_))
    }
}

impl Serialize for Cause {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

/// What all nodes have found of one Service.
pub struct Evidence<'a> {
    /// For each address, each node's failure or success.
    outcomes: HashMap<SocketAddr, BTreeMap<&'a str, Option<Failure>>>,
    probes: HashMap<(&'a str, SocketAddr), &'a Probe>,
    dead_nodes: &'a BTreeSet<Text>,
    /// A NetworkPolicy that limits the clients of each pod's address.
    policies: &'a HashMap<IpAddr, Text>,
}

impl<'a> Evidence<'a> {
    pub fn new(
        reports: &'a BTreeMap<Text, NodeReport>,
        dead_nodes: &'a BTreeSet<Text>,
        policies: &'a HashMap<IpAddr, Text>,
    ) -> Self {
        let mut evidence =
            Self { outcomes: HashMap::new(), probes: HashMap::new(), dead_nodes, policies };
        for (node, report) in reports {
            for probe in &report.probes {
                evidence.outcomes.entry(probe.address).or_default().insert(node, probe.failure);
                evidence.probes.insert((node, probe.address), probe);
            }
        }
        evidence
    }

    /// Returns `None` if the node's connections to this address have succeeded, or if it made none.
    pub fn cause(&self, from: &str, address: SocketAddr) -> Option<Cause> {
        let probe = self.probes.get(&(from, address))?;
        let failure = probe.failure?;
        let cause = match &probe.target {
            Target::Backend { node } => self.backend_cause(address, node.as_ref(), failure),
            Target::Frontend { backends, difference, .. } => {
                self.frontend_cause(from, backends, difference.as_ref())
            }
            Target::NodePortOf { node } if self.dead_nodes.contains(node) => {
                Cause::DeadNode(node.clone())
            }
            Target::NodePortOf { node } => self.node_port_cause(node, address),
        };
        // A NetworkPolicy drops, and never refuses.
        if matches!(cause, Cause::Policy(_)) && failure != Failure::TimedOut {
            return Some(Cause::NotProgrammed);
        }
        Some(cause)
    }

    fn backend_cause(&self, address: SocketAddr, node: Option<&Text>, failure: Failure) -> Cause {
        let outcomes = &self.outcomes[&address];
        let reaching = outcomes.values().filter(|failure| failure.is_none()).count();
        let from_own_node = node.and_then(|node| outcomes.get(node.as_str()));
        if let Some(node) = node.filter(|&node| self.dead_nodes.contains(node)) {
            return Cause::DeadNode(node.clone());
        }
        if reaching == 0 && outcomes.values().any(|&failure| failure == Some(Failure::Refused)) {
            return Cause::NotListening;
        }
        // A NetworkPolicy always admits a pod's own node, and drops the others silently.
        if from_own_node.is_some_and(Option::is_some) {
            return Cause::Hanging;
        }
        if failure == Failure::TimedOut
            && let Some(policy) = self.policies.get(&address.ip())
        {
            return Cause::Policy(policy.clone());
        }
        match node {
            _ if reaching == 0 => Cause::Unreached,
            Some(node) if reaching == 1 && from_own_node.is_some() => {
                Cause::OnlyFromOwnNode(node.clone())
            }
            _ => Cause::NotFromHere,
        }
    }

    fn frontend_cause(
        &self,
        from: &str,
        backends: &[SocketAddr],
        difference: Option<&String>,
    ) -> Cause {
        if backends.is_empty() {
            return Cause::NoEndpoint;
        }
        if let Some(difference) = difference {
            return Cause::NbDiffers(difference.clone());
        }
        self.through_backends(from, backends).unwrap_or(Cause::NotProgrammed)
    }

    /// The failure that a node's backends account for, if any of them fails there.
    fn through_backends(&self, from: &str, backends: &[SocketAddr]) -> Option<Cause> {
        let is_backend = |address| {
            self.probes
                .get(&(from, address))
                .is_some_and(|probe| matches!(probe.target, Target::Backend { .. }))
        };
        let probed = backends.iter().copied().filter(|&backend| is_backend(backend));
        let worst = probed.filter_map(|backend| self.cause(from, backend)).min()?;
        Some(if worst.is_fault() { Cause::FailingBackend } else { worst })
    }

    fn node_port_cause(&self, node: &Text, address: SocketAddr) -> Cause {
        let Some(Probe { target: Target::Frontend { backends, .. }, failure, .. }) =
            self.probes.get(&(node.as_str(), address))
        else {
            return Cause::Unreached;
        };
        // That node's own attempts may have missed the one backend that fails.
        match self.through_backends(node, backends) {
            Some(cause) => cause,
            None if failure.is_some() => Cause::FailsThere,
            None => Cause::BlockedPort(node.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    /// Takes the outcomes at the backend on n1, at the cluster IP and at n1's NodePort. Each is a letter for each of
    /// three nodes: `.` succeeded, `r` was refused, `t` timed out, and `-` gave no answer. Gives n2's causes.
    fn causes_on_n2([backend, cluster_ip, node_port]: [&str; 3], has_policy: bool) -> String {
        let [pod, vip, port] = ["10.244.1.3:8080", "10.96.0.10:80", "192.0.2.11:30080"]
            .map(|text| text.parse::<SocketAddr>().unwrap());
        let frontend =
            || Target::Frontend { name: String::new(), backends: vec![pod], difference: None };
        let mut reports = BTreeMap::<Text, NodeReport>::new();
        let mut dead_nodes = BTreeSet::new();
        for (at, node) in ["n1", "n2", "n3"].into_iter().enumerate() {
            if backend.as_bytes()[at] == b'-' {
                dead_nodes.insert(node.into());
                continue;
            }
            let probe = |letters: &str, address, target| {
                let failure = [(b'r', Failure::Refused), (b't', Failure::TimedOut)]
                    .into_iter()
                    .find(|(letter, _)| *letter == letters.as_bytes()[at]);
                Probe { address, target, failure: failure.map(|(_, failure)| failure) }
            };
            let at_n1 = if at == 0 { frontend() } else { Target::NodePortOf { node: "n1".into() } };
            reports.entry(node.into()).or_default().probes = vec![
                probe(backend, pod, Target::Backend { node: Some("n1".into()) }),
                probe(cluster_ip, vip, frontend()),
                probe(node_port, port, at_n1),
            ];
        }
        let policies = has_policy.then(|| (pod.ip(), "closed".into())).into_iter().collect();
        let evidence = Evidence::new(&reports, &dead_nodes, &policies);
        let name = |cause: Cause| format!("{cause:?}").split('(').next().unwrap().to_owned();
        [pod, vip, port]
            .map(|address| evidence.cause("n2", address).map_or("ok".into(), name))
            .iter()
            .join(" ")
    }

    #[test]
    fn each_pattern_of_failures_has_its_cause() {
        for (outcomes, has_policy, expected) in [
            (["...", "...", "..."], true, "ok ok ok"),
            (["rrr", "rrr", "rrr"], false, "NotListening FailingBackend FailingBackend"),
            (["rtt", "rtt", "rtt"], true, "NotListening FailingBackend FailingBackend"),
            (["ttt", "ttt", "ttt"], true, "Hanging FailingBackend FailingBackend"),
            (["-tt", "-tt", "-tt"], true, "DeadNode FailingBackend DeadNode"),
            ([".tt", ".tt", "..."], true, "Policy Policy ok"),
            ([".tt", ".r.", "..."], true, "Policy NotProgrammed ok"),
            ([".tt", ".tt", "..."], false, "OnlyFromOwnNode FailingBackend ok"),
            ([".t.", ".t.", "..."], false, "NotFromHere FailingBackend ok"),
            (["...", ".t.", "..."], false, "ok NotProgrammed ok"),
            (["...", "...", ".tt"], false, "ok ok BlockedPort"),
            (["...", "t..", "ttt"], false, "ok ok FailsThere"),
        ] {
            assert_eq!(causes_on_n2(outcomes, has_policy), expected, "{outcomes:?}");
        }
    }
}
