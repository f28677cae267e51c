//! Deletes the conntrack entries that keep a flow from following the rules. NAT is decided at a
//! flow's first packet, and a UDP client that keeps its port never has another first packet.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use itertools::{Itertools, chain};
use tokio_util::task::AbortOnDropHandle;

use crate::egress::HostedPod;
use crate::node::plan::{Changes, HostFrontend, NodePlan};
use crate::util::command::run_line;
use crate::util::net::{Destination, Protocol};
use crate::util::ports::ANY_PORT;

/// OVN may go on making the old kind of entry until its own rows have changed, so each change is
/// followed by this many passes over the table, one for each repair.
const PASSES: u8 = 4;

#[derive(Default)]
pub struct Conntrack {
    passes_left: u8,
    former: Former,
    /// `conntrack` reads the whole table for each deletion, and the rules must not wait for that.
    deleting: Option<AbortOnDropHandle<anyhow::Result<String>>>,
}

/// The translations that the rules have stopped making.
#[derive(Default)]
struct Former {
    /// UDP frontends, each with a target.
    targets: BTreeSet<(SocketAddr, SocketAddr)>,
    /// Pods, each with a source.
    sources: BTreeSet<(IpAddr, IpAddr)>,
}

impl Conntrack {
    /// Takes note of changes, and says whether they can have made an entry stale.
    pub fn note(&mut self, plan: &NodePlan, changes: &Changes) -> bool {
        let mut has_udp_change = false;
        for (frontend, before) in &changes.frontends {
            let mut forms = chain(before.as_ref(), plan.frontends.get(*frontend));
            let has_udp_ranges = forms.any(|form| form.port_ranges.has_protocol(Protocol::Udp));
            if frontend.protocol != Protocol::Udp && !has_udp_ranges {
                continue;
            }
            has_udp_change = true;
            for &target in before.iter().flat_map(HostFrontend::targets) {
                self.former.targets.insert((frontend.socket, target));
            }
        }
        for (&pod, before) in &changes.egress_pods {
            if let Some(source) = before.as_ref().and_then(HostedPod::source) {
                self.former.sources.insert((pod, source));
            }
            // A deletion that is under way would end the flows of a source that the pod has again.
            if let Some(source) = plan.egress_pods.get(pod).and_then(HostedPod::source)
                && self.former.sources.remove(&(pod, source))
            {
                self.deleting = None;
            }
        }
        let has_egress_change =
            !changes.egress_pods.is_empty() || (changes.subnets && plan.egress_pods.len() > 0);
        if !has_udp_change && !has_egress_change {
            return false;
        }
        self.schedule();
        true
    }

    pub fn schedule(&mut self) {
        self.passes_left = PASSES;
    }

    /// Starts one of the passes that are left, once the last one has ended.
    pub async fn delete_stale(&mut self, plan: &NodePlan) -> anyhow::Result<()> {
        if let Some(ended) = self.deleting.take_if(|task| task.is_finished()) {
            ended.await??;
        }
        if self.deleting.is_some() {
            return Ok(());
        }
        let Some(left) = self.passes_left.checked_sub(1) else {
            self.former = Former::default();
            return Ok(());
        };
        self.passes_left = left;
        let only_udp = if self.former.sources.is_empty() { " -p udp" } else { "" };
        let listing = run_line(&format!("conntrack -L -o save -w 0{only_udp}"), "").await?;
        let deletions = deletions(&listing, plan, &self.former);
        if !deletions.is_empty() {
            let delete = async move { run_line("conntrack -R -", &deletions).await };
            self.deleting = Some(AbortOnDropHandle::new(tokio::spawn(delete)));
        }
        Ok(())
    }
}

/// The `conntrack` commands that delete the stale entries of a listing, one for each translation.
fn deletions(listing: &str, plan: &NodePlan, former: &Former) -> String {
    let filters = listing.lines().filter_map(Flow::parse).filter_map(|flow| {
        let Flow { client, destination, target, source, .. } = flow;
        if former.sources.contains(&(client, source)) {
            // A source that a pod no longer has may be another Service's by now.
            Some(format!("-s {client} -q {source}"))
        } else if flow.has_stale_target(plan, former) {
            let ports =
                format!("--dport {} --reply-port-src {}", destination.port(), target.port());
            Some(format!("-d {} -r {} -p udp {ports}", destination.ip(), target.ip()))
        } else if flow.has_wrong_source(plan) {
            Some(format!("-s {client} -r {} -q {source} -p udp", target.ip()))
        } else {
            None
        }
    });
    filters.unique().map(|filter| format!("-D -w 0 {filter}\n")).collect()
}

struct Flow {
    is_udp: bool,
    client: IpAddr,
    destination: SocketAddr,
    /// The destination and the client after NAT.
    target: SocketAddr,
    source: IpAddr,
}

impl Flow {
    fn parse(line: &str) -> Option<Self> {
        let flags: Vec<(&str, &str)> = line.split(' ').skip(1).tuples().collect();
        let value = |flag| flags.iter().find(|(name, _)| *name == flag).map(|(_, value)| *value);
        let address = |flag| value(flag)?.parse::<IpAddr>().ok();
        let socket = |ip, port| {
            Some(SocketAddr::new(address(ip)?, value(port).unwrap_or("0").parse().ok()?))
        };
        Some(Self {
            is_udp: value("-p")? == "udp",
            client: address("-s")?,
            destination: socket("-d", "--dport")?,
            // The reply's addresses have other flags where they come from NAT.
            target: socket("-r", "--reply-port-src")
                .or_else(|| socket("-g", "--reply-port-src"))?,
            source: address("-q").or_else(|| address("-n"))?,
        })
    }

    /// Open TCP connections are left to drain.
    fn has_stale_target(&self, plan: &NodePlan, former: &Former) -> bool {
        if !self.is_udp {
            return false;
        }
        let destination = Destination { socket: self.destination, protocol: Protocol::Udp };
        let single = plan.frontends.get(destination);
        let ranges = plan.ranges_with(destination);
        // Port ranges name their frontend and their targets without a port.
        let without_port = |socket: SocketAddr| SocketAddr::new(socket.ip(), ANY_PORT);
        let keeps_port = self.target.port() == self.destination.port();
        let has_target = |frontend: &HostFrontend, target| frontend.targets().contains(&target);
        if single.is_some_and(|single| has_target(single, self.target))
            || (keeps_port
                && ranges.is_some_and(|ranges| has_target(ranges, without_port(self.target))))
        {
            return false;
        }
        let translates_all =
            chain(single, ranges).any(|frontend| frontend.from_host.targets().is_some());
        translates_all
            || former.targets.contains(&(self.destination, self.target))
            || (keeps_port
                && former
                    .targets
                    .contains(&(without_port(self.destination), without_port(self.target))))
    }

    fn has_wrong_source(&self, plan: &NodePlan) -> bool {
        let breaks_rule = |hosted: &HostedPod| {
            let HostedPod::Snat { source, .. } = hosted else { return false };
            let internal = plan.subnets.iter().flat_map(|subnets| &subnets.internal);
            let is_exempt = chain(internal, plan.exceptions_of(hosted))
                .any(|subnet| subnet.contains(&self.target.ip()));
            is_exempt == (self.source == *source)
        };
        self.is_udp && plan.egress_pods.get(self.client).is_some_and(breaks_rule)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn only_the_entries_that_the_rules_would_not_make_are_deleted() {
        let web = (web().ingress("192.0.2.1").egress(&[]).annotate(EGRESS_HOST, "n1"))
            .annotate("ovn-nb-agent/egress-except", "203.0.113.0/24")
            .set("spec.ports.0", serde_json::json!({"port": 53, "protocol": "UDP"}));
        let endpoints = slice("web", &["10.244.1.3"]).set("ports.0.protocol", "UDP");
        let cluster = Cluster::with_egress(all![nodes(1), web, endpoints, pod("p", 1, 3)]);
        let plan = NodePlan::new("n1", cluster.state.node("n1").unwrap(), None, cluster.inputs());
        let former = Former {
            targets: [("192.0.2.2:53".parse().unwrap(), "10.96.0.11:53".parse().unwrap())].into(),
            sources: [("10.244.1.3".parse().unwrap(), "192.0.2.9".parse().unwrap())].into(),
        };
        // The protocol, the client and its destination, and both after NAT.
        let udp = |to, from| format!("-d {to} -r {from} -p udp --dport 53 --reply-port-src 53");
        let from_pod = |filter| format!("-s 10.244.1.3 {filter}");
        for (case, flow, filter) in [
            ("translated", "udp 1.1.1.1 192.0.2.1 10.244.1.2 10.96.0.10", None),
            (
                "older than its rule",
                "udp 1.1.1.1 192.0.2.1 1.1.1.1 192.0.2.1",
                Some(udp("192.0.2.1", "192.0.2.1")),
            ),
            (
                "to a former target",
                "udp 1.1.1.1 192.0.2.1 1.1.1.1 10.244.1.9",
                Some(udp("192.0.2.1", "10.244.1.9")),
            ),
            ("draining", "tcp 1.1.1.1 192.0.2.1 1.1.1.1 10.244.1.9", None),
            (
                "to a former frontend",
                "udp 1.1.1.1 192.0.2.2 1.1.1.1 10.96.0.11",
                Some(udp("192.0.2.2", "10.96.0.11")),
            ),
            ("someone else's", "udp 1.1.1.1 192.0.2.2 1.1.1.1 10.96.0.12", None),
            ("with its source", "udp 10.244.1.3 1.1.1.1 192.0.2.1 1.1.1.1", None),
            (
                "older than its source",
                "udp 10.244.1.3 1.1.1.1 172.18.0.1 1.1.1.1",
                Some(from_pod("-r 1.1.1.1 -q 172.18.0.1 -p udp")),
            ),
            ("excepted", "udp 10.244.1.3 203.0.113.1 172.18.0.1 203.0.113.1", None),
            (
                "newly excepted",
                "udp 10.244.1.3 203.0.113.1 192.0.2.1 203.0.113.1",
                Some(from_pod("-r 203.0.113.1 -q 192.0.2.1 -p udp")),
            ),
            (
                "with a former source",
                "tcp 10.244.1.3 1.1.1.1 192.0.2.9 1.1.1.1",
                Some(from_pod("-q 192.0.2.9")),
            ),
            ("another pod's", "udp 10.244.1.4 1.1.1.1 172.18.0.1 1.1.1.1", None),
        ] {
            let (protocol, client, destination, source, target) =
                flow.split(' ').collect_tuple().unwrap();
            let (addresses, ports) = (
                format!("-s {client} -d {destination}"),
                format!("-p {protocol} --sport 7 --dport 53"),
            );
            let target = format!("-{} {target}", if target == destination { 'r' } else { 'g' });
            let source = format!("-{} {source}", if source == client { 'q' } else { 'n' });
            let line = format!(
                "-A -t 9 -u UNSET {addresses} {target} {source} {ports} --reply-port-src 53"
            );
            let listing = format!("{line}\n{}", line.replace("--sport 7", "--sport 8"));
            let wanted = filter.map(|filter| format!("-D -w 0 {filter}\n"));
            assert_eq!(deletions(&listing, &plan, &former), wanted.unwrap_or_default(), "{case}");
        }
    }
}
