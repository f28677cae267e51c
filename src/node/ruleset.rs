//! A node's plan as the elements of nftables' sets and maps, so that a change sends only its own.
//!
//! `nft` needs some kilobytes and tens of microseconds for each element. So the changes of a large Service
//! wait in a backlog, of which each script takes a part, and those of the other Services never wait.

use std::collections::BTreeSet;
use std::net::IpAddr;

use itertools::{Itertools, chain, iproduct};

use super::chains::{Layout, ORIGINS, SHARES, scope_of};
use super::dnat::{ClientMap, DnatChain, DnatChains, Source, priority_id};
use super::frontends::{Forwarding, HostFrontend};
use super::keyed::Before;
use super::plan::{Changes, NodePlan, Subnets};
use super::ranges::{RangesChain, RangesChains, RangesId, merged};
use super::script::{BRIDGE, Element, HOST, Script, Table};
use crate::base::net::{Destination, Family};
use crate::egress::HostedPod;
use crate::topology::ovnkube::network_mark;

/// About how many elements of the backlog one script has. These fit a netlink socket's default buffer.
const BACKLOG_SHARE: usize = 1500;

/// The helper's tables as they are once every script that this gave has been run.
#[derive(Debug)]
pub struct Ruleset {
    pub layout: Layout,
    dnat_chains: DnatChains,
    ranges_chains: RangesChains,
    /// The frontends that have yet to follow the plan, each as the kernel has it.
    backlog: Before<Destination, HostFrontend>,
    large_table: Table,
    has_large_table: bool,
    /// The tables for large Services from before, which serve until the backlog is empty.
    outdated_tables: Vec<Table>,
}

/// One script in the making.
#[derive(Default)]
struct Difference {
    script: Script,
    old: BTreeSet<Element>,
    new: BTreeSet<Element>,
    released: Vec<RangesChain>,
}

impl Ruleset {
    /// With the script that replaces the tables. The kernel has the `outdated_tables`, oldest first.
    pub fn new(layout: Layout, plan: &NodePlan, outdated_tables: Vec<Table>) -> (Self, String) {
        let mut difference = Difference::default();
        difference.script.remove([HOST, BRIDGE]);
        difference.script.host_table(&layout);
        difference.script.bridge_table(&layout);
        let large_table = match outdated_tables.last() {
            Some(Table::Large(number)) => Table::Large(number.wrapping_add(1)),
            _ => Table::Large(1),
        };
        let mut ruleset = Self {
            layout,
            dnat_chains: DnatChains::default(),
            ranges_chains: RangesChains::default(),
            backlog: Before::new(),
            large_table,
            has_large_table: false,
            outdated_tables,
        };
        for (key, frontend) in plan.frontends.iter() {
            if frontend.size_class.is_none() {
                ruleset.change_frontend(key, None, Some(frontend), plan, &mut difference);
                continue;
            }
            let without_dnat = frontend.without_dnat();
            ruleset.change_frontend(key, None, Some(&without_dnat), plan, &mut difference);
            ruleset.backlog.insert(key, Some(without_dnat));
            if let Some(timeout) = frontend.affinity {
                let table = ruleset.table_of(frontend, &mut difference.script);
                let clients = ClientMap { table, family: Family::of(key.socket.ip()), timeout };
                ruleset.dnat_chains.require_client_map(clients, &mut difference.script);
            }
        }
        let everything = Changes {
            egress_pods: plan.egress_pods.iter().map(|(pod, _)| (pod, None)).collect(),
            egress_sources: plan.egress_sources.iter().map(|(source, _)| (source, None)).collect(),
            egress_ports: plan.egress_ports.iter().map(|(port, _)| (port, None)).collect(),
            subnets: true,
            ..Changes::default()
        };
        ruleset.change_egress(plan, &everything, &mut difference);
        difference
            .new
            .extend(plan.pool_addresses.iter().map(|(address, ())| pool_address(address)));
        let script = ruleset.finish(difference);
        (ruleset, script)
    }

    pub fn update(&mut self, plan: &NodePlan, changes: &Changes) -> String {
        let mut difference = Difference::default();
        for (&key, before) in &changes.frontends {
            let before = self.backlog.remove(&key).unwrap_or_else(|| before.clone());
            let now = plan.frontends.get(key);
            if size_class(before.as_ref(), now).is_some() {
                self.backlog.insert(key, before);
            } else {
                self.change_frontend(key, before.as_ref(), now, plan, &mut difference);
            }
        }
        self.change_egress(plan, changes, &mut difference);
        if difference.old == difference.new {
            self.take_from_backlog(plan, &mut difference);
        }
        for (&address, before) in &changes.pool_addresses {
            let elements = if before.is_some() { &mut difference.old } else { &mut difference.new };
            elements.insert(pool_address(address));
        }
        self.finish(difference)
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn is_pending(&self, frontend: Destination) -> bool {
        self.backlog.contains_key(&frontend)
    }

    pub fn client_maps(&self) -> impl Iterator<Item = ClientMap> {
        self.dnat_chains.client_maps.iter().copied()
    }

    /// The smallest Services go first.
    fn take_from_backlog(&mut self, plan: &NodePlan, difference: &mut Difference) {
        let class_of = |key, before: &Option<HostFrontend>| {
            size_class(before.as_ref(), plan.frontends.get(key))
        };
        let smallest = self.backlog.iter().map(|(&key, before)| class_of(key, before)).min();
        let due =
            self.backlog.iter().filter(|&(&key, before)| Some(class_of(key, before)) == smallest);
        for key in due.map(|(&key, _)| key).take(BACKLOG_SHARE).collect_vec() {
            let before = self.backlog.remove(&key).flatten();
            self.change_frontend(key, before.as_ref(), plan.frontends.get(key), plan, difference);
            if difference.old.len().max(difference.new.len()) >= BACKLOG_SHARE {
                return;
            }
        }
    }

    fn finish(&mut self, Difference { mut script, old, mut new, released }: Difference) -> String {
        script.elements("delete", old.into_iter().filter(|element| !new.remove(element)).collect());
        script.elements("add", new.into_iter().collect());
        released.into_iter().for_each(|chain| self.ranges_chains.release(chain, &mut script));
        if self.backlog.is_empty() {
            script.remove(self.outdated_tables.drain(..));
        }
        script.0
    }

    fn change_frontend(
        &mut self,
        key: Destination,
        before: Option<&HostFrontend>,
        now: Option<&HostFrontend>,
        plan: &NodePlan,
        difference: &mut Difference,
    ) {
        let Difference { script, old, new, released } = difference;
        if let Some(before) = before {
            old.extend(self.elements_of(key, before, script));
            released.extend(before.sources.map(RangesChain::Sources));
        }
        if let Some(now) = now {
            new.extend(self.elements_of(key, now, script));
            if let Some(id) = now.sources {
                let ranges = plan.source_ranges.get(id).map_or(&[][..], |ranges| ranges);
                self.ranges_chains.acquire(RangesChain::Sources(id), ranges, script);
            }
        }
        let steered_to = |frontend: Option<&HostFrontend>| {
            Some(frontend.filter(|it| it.steered_shares > 0)?.network)
        };
        if steered_to(before) == steered_to(now) {
            return;
        }
        let address = key.socket.ip();
        for network in chain(steered_to(before), steered_to(now)) {
            if !self.layout.steering_ports.contains_key(&network) {
                continue;
            }
            let element = Element::new(
                BRIDGE,
                &format!("{}addresses", scope_of(network)),
                Family::of(address),
                address,
            );
            if new.contains(&element) || old.contains(&element) {
                continue;
            }
            if plan.steers(address, network) {
                new.insert(element);
            } else {
                // A frontend in an earlier script may have deleted it, and deleting it twice would fail.
                script.elements("add", vec![element.clone()]);
                old.insert(element);
            }
        }
    }

    fn change_egress(&mut self, plan: &NodePlan, changes: &Changes, difference: &mut Difference) {
        let Difference { script, old, new, released } = difference;
        if let Some(subnets) = plan.subnets.as_ref().filter(|_| changes.subnets) {
            replace_subnets(subnets, script);
        }
        for (&pod, before) in &changes.egress_pods {
            if let Some(before) = before {
                let except = except_chain(before);
                old.extend(egress_pod(pod, before, except));
                released.extend(except);
            }
            if let Some(now) = plan.egress_pods.get(pod) {
                let except = except_chain(now);
                new.extend(egress_pod(pod, now, except));
                if let Some(chain) = except {
                    self.ranges_chains.acquire(chain, now.except(), script);
                }
            }
        }
        for (Destination { socket, protocol }, before) in &changes.egress_ports {
            let elements = if before.is_some() { &mut *old } else { &mut *new };
            let key = format!(
                "{} . {} . {}",
                protocol.keyword(),
                socket.port(),
                priority_id(socket.ip())
            );
            elements.insert(Element::new(HOST, "served_ports", Family::of(socket.ip()), key));
        }
        for (&source, before) in &changes.egress_sources {
            let elements = if before.is_some() { &mut *old } else { &mut *new };
            elements.insert(Element::new(HOST, "sources", Family::of(source), source));
        }
    }

    /// The table with a frontend's DNAT. If that is missing, it is added to `script`.
    fn table_of(&mut self, frontend: &HostFrontend, script: &mut Script) -> Table {
        if frontend.size_class.is_none() {
            return HOST;
        }
        if !std::mem::replace(&mut self.has_large_table, true) {
            script.dnat_hooks(self.large_table, &self.layout);
        }
        self.large_table
    }

    /// A frontend's elements. A chain that they need and that is missing is added to `script`.
    fn elements_of(
        &mut self,
        destination: Destination,
        frontend: &HostFrontend,
        script: &mut Script,
    ) -> Vec<Element> {
        let Destination { socket, protocol } = destination;
        let family = Family::of(socket.ip());
        let key = format!("{} . {} . {}", socket.ip(), protocol.keyword(), socket.port());
        let host = |set: &str| Element::new(HOST, set, family, &key);
        let network = frontend.network;
        let mut elements = Vec::new();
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
        elements.extend(
            frontend
                .sources
                .map(|id| host("restricted").to(format!("jump {}", RangesChain::Sources(id)))),
        );
        for (origin, forwarding) in
            ORIGINS.into_iter().zip([&frontend.from_outside, &frontend.from_host])
        {
            match forwarding.targets() {
                None if *forwarding == Forwarding::Untouched => {}
                None => elements.push(host("via_management_port")),
                Some([]) => elements.push(host(&format!("refused_{origin}"))),
                Some(targets) => {
                    let chain = DnatChain {
                        table: self.table_of(frontend, script),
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
                    self.dnat_chains.require(chain, script);
                    elements.extend(chain.elements(&key, targets));
                }
            }
        }
        elements
    }
}

/// The size class of the Service that changes a frontend, if that is large.
fn size_class(before: Option<&HostFrontend>, now: Option<&HostFrontend>) -> Option<u8> {
    let class_of = |frontend: Option<&HostFrontend>| frontend?.size_class;
    class_of(now).or(class_of(before))
}

fn pool_address(address: IpAddr) -> Element {
    Element::new(HOST, "pool_addresses", Family::of(address), address)
}

fn except_chain(hosted: &HostedPod) -> Option<RangesChain> {
    let ranges = hosted.except();
    (!ranges.is_empty()).then(|| RangesChain::Except(RangesId::of(ranges)))
}

fn egress_pod(pod: IpAddr, hosted: &HostedPod, except: Option<RangesChain>) -> Vec<Element> {
    let element = |set| Element::new(HOST, set, Family::of(pod), pod);
    let treatment = match hosted {
        HostedPod::Untranslated => element("untranslated"),
        HostedPod::Snat { source, .. } => element("snat").to(source.to_string()),
        HostedPod::Blocked { .. } => element("blocked"),
    };
    let except = except.map(|chain| element("except").to(format!("jump {chain}")));
    let id =
        hosted.source().map(|source| element("source_ids").to(priority_id(source).to_string()));
    chain!(except, id, [treatment]).collect()
}

fn replace_subnets(Subnets { pods, own_pods, internal, passing }: &Subnets, script: &mut Script) {
    let sets = [("pods", pods), ("own", own_pods), ("internal", internal), ("passing", passing)];
    for ((name, subnets), family) in iproduct!(sets, Family::BOTH) {
        script.line(format!("flush set {HOST} {name}{}", family.version()));
        let elements =
            merged(family, subnets).into_iter().map(|it| Element::new(HOST, name, family, it));
        script.elements("add", elements.collect());
    }
}
