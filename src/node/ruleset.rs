//! A node's plan as the elements of nftables' sets and maps, so that a change sends only its own.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;

use super::chains::{DnatChain, Layout, ORIGINS, SHARES, Source, scope_of};
use super::frontends::{Forwarding, HostFrontend};
use super::plan::{Changes, NodePlan, Subnets};
use super::script::{BRIDGE, Element, HOST, Script, removal};
use crate::base::net::{Destination, Family};
use crate::egress::HostedPod;
use crate::topology::ovnkube::network_mark;

/// The helper's tables as they are once every script that this gave has been run.
#[derive(Debug)]
pub struct Ruleset {
    pub layout: Layout,
    dnat_chains: BTreeSet<DnatChain>,
}

impl Ruleset {
    /// With the script that replaces the tables.
    pub fn new(layout: Layout, plan: &NodePlan) -> (Self, String) {
        let mut script = Script(removal());
        script.host_table(&layout);
        script.bridge_table(&layout);
        let everything = Changes {
            frontends: plan.frontends.iter().map(|(key, _)| (key, None)).collect(),
            egress_pods: plan.egress_pods.iter().map(|(pod, _)| (pod, None)).collect(),
            egress_sources: plan.egress_sources.iter().map(|(source, _)| (source, None)).collect(),
            subnets: true,
            ip_rules: false,
        };
        let mut ruleset = Self { layout, dnat_chains: BTreeSet::new() };
        let script = ruleset.extend(script, plan, &everything);
        (ruleset, script)
    }

    pub fn update(&mut self, plan: &NodePlan, changes: &Changes) -> String {
        self.extend(Script::default(), plan, changes)
    }

    fn extend(&mut self, mut script: Script, plan: &NodePlan, changes: &Changes) -> String {
        if let Some(subnets) = plan.subnets.as_ref().filter(|_| changes.subnets) {
            replace_subnets(subnets, &mut script);
        }
        let (mut old, mut new, mut addresses) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        for (&key, before) in &changes.frontends {
            let (before, now) = (before.as_ref(), plan.frontends.get(key));
            old.extend(before.into_iter().flat_map(|it| self.frontend(key, it, &mut script)));
            new.extend(now.into_iter().flat_map(|it| self.frontend(key, it, &mut script)));
            let [was_steered, is_steered] =
                [before, now].map(|it| it.filter(|it| it.steered_shares > 0).map(|it| it.network));
            let moved = [was_steered, is_steered]
                .into_iter()
                .flatten()
                .filter(|_| was_steered != is_steered);
            let open = moved.filter(|network| self.layout.steering_ports.contains_key(network));
            addresses.extend(open.map(|network| (key.socket.ip(), network)));
        }
        for (address, network) in addresses {
            let elements = if plan.steers(address, network) { &mut new } else { &mut old };
            let set = format!("{}addresses", scope_of(network));
            elements.insert(Element::new(BRIDGE, &set, Family::of(address), address));
        }
        for (&pod, before) in &changes.egress_pods {
            old.extend(before.iter().flat_map(|it| egress_pod(pod, it)));
            new.extend(plan.egress_pods.get(pod).into_iter().flat_map(|it| egress_pod(pod, it)));
        }
        for (&source, before) in &changes.egress_sources {
            let elements = if before.is_some() { &mut old } else { &mut new };
            elements.insert(Element::new(HOST, "sources", Family::of(source), source));
        }
        script.elements("delete", old.into_iter().filter(|it| !new.remove(it)).collect());
        script.elements("add", new.into_iter().collect());
        script.0
    }

    /// A frontend's elements. A chain that they need and that is missing is added to `script`.
    fn frontend(
        &mut self,
        destination: Destination,
        frontend: &HostFrontend,
        script: &mut Script,
    ) -> Vec<Element> {
        let (Destination { socket, protocol }, mut elements) = (destination, Vec::new());
        let family = Family::of(socket.ip());
        let key = format!("{} . {} . {}", socket.ip(), protocol.keyword(), socket.port());
        let host = |set: &str| Element::new(HOST, set, family, &key);
        let network = frontend.network;
        elements.extend(network.map(|id| host("marks").to(format!("{:#x}", network_mark(id)))));
        match frontend.steered_shares {
            _ if !self.layout.steering_ports.contains_key(&network) => {}
            1.. if network.is_some() => elements.push(
                Element::new(BRIDGE, "networks", family, &key)
                    .to(format!("goto {}steer", scope_of(network))),
            ),
            SHARES => elements.push(Element::new(BRIDGE, "steered", family, &key)),
            some => elements.extend(
                (0..some).map(|at| Element::new(BRIDGE, "shared", family, format!("{key} . {at}"))),
            ),
        }
        if let Some(sources) = &frontend.sources {
            elements.push(host("restricted"));
            let (set, port) = (format!("allowed_{}", protocol.keyword()), socket.port());
            let allowed = |range| {
                Element::new(HOST, &set, family, format!("{} . {port} . {range}", socket.ip()))
            };
            elements.extend(merged(family, sources).into_iter().map(allowed));
        }
        for (origin, forwarding) in
            ORIGINS.into_iter().zip([&frontend.from_outside, &frontend.from_host])
        {
            match forwarding.targets() {
                None if *forwarding == Forwarding::Untouched => {}
                None => elements.push(host("via_management_port")),
                Some([]) => elements.push(host(&format!("refused_{origin}"))),
                Some(targets) => {
                    let chain = DnatChain {
                        origin,
                        family,
                        source: match forwarding {
                            _ if network.is_some() => Source::Network,
                            Forwarding::Kept(_) => Source::Keep,
                            _ => Source::Masquerade,
                        },
                        affinity: frontend.affinity,
                        targets: targets.len(),
                    };
                    if self.dnat_chains.insert(chain) {
                        script.dnat_chain(&chain);
                    }
                    elements.push(host(&format!("from_{origin}")).to(format!("goto {chain}")));
                    elements.extend(targets.iter().enumerate().map(|(index, target)| Element {
                        table: HOST,
                        set: chain.to_string(),
                        key: format!("{key} . {index}"),
                        value: Some(format!("{} . {}", target.ip(), target.port())),
                    }));
                }
            }
        }
        elements
    }
}

fn egress_pod(pod: IpAddr, hosted: &HostedPod) -> Vec<Element> {
    let family = Family::of(pod);
    let HostedPod::Snat { source, except } = hosted else {
        return vec![Element::new(HOST, "untranslated", family, pod)];
    };
    let except = except.iter().filter(|range| family.has(range.addr()));
    let except =
        except.map(|range| Element::new(HOST, "except", family, format!("{pod} . {range}")));
    except.chain([Element::new(HOST, "snat", family, pod).to(source.to_string())]).collect()
}

fn replace_subnets(Subnets { pods, own_pods, internal, passing }: &Subnets, script: &mut Script) {
    let sets = [("pods", pods), ("own", own_pods), ("internal", internal), ("passing", passing)];
    for ((name, subnets), family) in sets.into_iter().cartesian_product(Family::BOTH) {
        script.line(format!("flush set {HOST} {name}{}", family.version()));
        let elements =
            merged(family, subnets).into_iter().map(|it| Element::new(HOST, name, family, it));
        script.elements("add", elements.collect());
    }
}

/// nftables refuses overlapping intervals.
fn merged(family: Family, subnets: &[IpNet]) -> Vec<IpNet> {
    IpNet::aggregate(&subnets.iter().copied().filter(|subnet| family.has(subnet.addr())).collect())
}
