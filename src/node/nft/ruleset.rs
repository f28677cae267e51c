//! A node's plan as the elements of nftables' sets and maps, so that a change sends only its own.
//!
//! `nft` needs some kilobytes and tens of microseconds for each element. So the changes of a large Service
//! wait in a backlog, of which each script takes a part, and those of the other Services never wait.

use std::collections::BTreeSet;
use std::net::IpAddr;

use itertools::{Itertools, chain, iproduct};

use super::dnat::{ClientMap, DnatChain, DnatChains, Pick, Source, priority_id};
use super::fixed_rules::{Layout, ORIGINS, RANGES_SUFFIX, scope_of};
use super::ranges::{RangesChain, RangesChains, merged};
use super::script::{BRIDGE, Element, HOST, Script, Table};
use crate::egress::HostedPod;
use crate::node::plan::{
    Before, Changes, Forwarding, HostFrontend, NetworkId, NodePlan, SHARES, Subnets,
};
use crate::ovnkube::network_mark;
use crate::util::net::{Destination, Family};
use crate::util::ports::PortRanges;

/// About how many elements of the backlog one script has. These fit a netlink socket's default buffer.
const BACKLOG_BATCH: usize = 1500;

/// The node agent's tables as they are once every script that this has returned has been run.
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
    /// Returns the ruleset, and the script that replaces the tables with it. `outdated_tables` lists the tables
    /// for large Services that the kernel has, oldest first.
    pub fn new(layout: Layout, plan: &NodePlan, outdated_tables: Vec<Table>) -> (Self, String) {
        let mut difference = Difference::default();
        difference.script.remove([HOST, BRIDGE]);
        difference.script.host_table(&layout);
        difference.script.bridge_table(&layout);
        difference.script.counting_rules(&layout);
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
            // The DNAT of a large Service waits in the backlog, while the outdated table goes on serving.
            let without_dnat = frontend.without_dnat();
            ruleset.change_frontend(key, None, Some(&without_dnat), plan, &mut difference);
            ruleset.backlog.insert(key, Some(without_dnat));
            if let Some(timeout) = frontend.affinity {
                let table = ruleset.require_dnat_table(frontend, &mut difference.script);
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
        for (address, ()) in plan.pool_addresses.iter() {
            difference.new.insert(pool_address(address));
        }
        let script = ruleset.finish(difference);
        (ruleset, script)
    }

    /// Returns the script for these changes. If no element changes for them, it has a part of the backlog.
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

    /// Moves a batch of the backlog into the script. The smallest Services go first.
    fn take_from_backlog(&mut self, plan: &NodePlan, difference: &mut Difference) {
        let class_of = |key, before: &Option<HostFrontend>| {
            size_class(before.as_ref(), plan.frontends.get(key))
        };
        let smallest = self.backlog.iter().map(|(&key, before)| class_of(key, before)).min();
        let of_smallest =
            self.backlog.iter().filter(|&(&key, before)| Some(class_of(key, before)) == smallest);
        let batch = of_smallest.map(|(&key, _)| key).take(BACKLOG_BATCH).collect_vec();
        for key in batch {
            let before = self.backlog.remove(&key).flatten();
            self.change_frontend(key, before.as_ref(), plan.frontends.get(key), plan, difference);
            if difference.old.len().max(difference.new.len()) >= BACKLOG_BATCH {
                return;
            }
        }
    }

    fn finish(&mut self, difference: Difference) -> String {
        let Difference { mut script, old, mut new, released } = difference;
        let mut deleted = Vec::new();
        for element in old {
            let is_unchanged = new.remove(&element);
            if !is_unchanged {
                deleted.push(element);
            }
        }
        script.delete_elements(deleted);
        script.add_elements(new.into_iter().collect());
        for chain in released {
            self.ranges_chains.release(chain, &mut script);
        }
        if self.backlog.is_empty() {
            script.remove(self.outdated_tables.drain(..));
        }
        script.text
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
            old.extend(self.frontend_elements(key, before, script));
            released.extend(self.source_chains(before));
        }
        if let Some(now) = now {
            new.extend(self.frontend_elements(key, now, script));
            if let Some(id) = now.sources {
                let ranges = plan.source_ranges.get(id).map_or(&[][..], |ranges| ranges);
                for chain in self.source_chains(now) {
                    self.ranges_chains.acquire(chain, ranges, script);
                }
            }
        }
        self.change_steered_address(key.socket.ip(), before, now, plan, difference);
    }

    fn is_steered(&self, frontend: &HostFrontend) -> bool {
        frontend.steered_shares > 0 && self.layout.steering_ports.contains_key(&frontend.network)
    }

    /// The chains that enforce a frontend's source ranges: on the host, and for the fragments that are steered.
    fn source_chains(&self, frontend: &HostFrontend) -> Vec<RangesChain> {
        let Some(id) = frontend.sources else { return Vec::new() };
        let tables = if self.is_steered(frontend) { &[HOST, BRIDGE][..] } else { &[HOST] };
        tables.iter().map(|&table| RangesChain::Sources(table, id)).collect()
    }

    /// Keeps a network's set of steered addresses up to date. All frontends of an address share its element.
    fn change_steered_address(
        &self,
        address: IpAddr,
        before: Option<&HostFrontend>,
        now: Option<&HostFrontend>,
        plan: &NodePlan,
        difference: &mut Difference,
    ) {
        let Difference { script, old, new, .. } = difference;
        let old_network = before.and_then(steered_network);
        let new_network = now.and_then(steered_network);
        if old_network == new_network {
            return;
        }
        for network in chain(old_network, new_network) {
            if !self.layout.steering_ports.contains_key(&network) {
                continue;
            }
            let set = format!("{}addresses", scope_of(network));
            let element = Element::new(BRIDGE, &set, Family::of(address), address);
            if new.contains(&element) || old.contains(&element) {
                continue;
            }
            if plan.steers(address, network) {
                new.insert(element);
            } else {
                // A frontend in an earlier script may have deleted it, and deleting it twice would fail.
                script.add_elements(vec![element.clone()]);
                old.insert(element);
            }
        }
    }

    fn change_egress(&mut self, plan: &NodePlan, changes: &Changes, difference: &mut Difference) {
        let Difference { script, old, new, released } = difference;
        if changes.subnets
            && let Some(subnets) = &plan.subnets
        {
            replace_subnets(subnets, script);
        }
        for (&pod, before) in &changes.egress_pods {
            if let Some(before) = before {
                let except = before.except().map(RangesChain::Except);
                old.extend(egress_pod(pod, before, except));
                if let Some(chain) = except {
                    released.push(chain);
                }
            }
            if let Some(now) = plan.egress_pods.get(pod) {
                let except = now.except().map(RangesChain::Except);
                new.extend(egress_pod(pod, now, except));
                if let Some(chain) = except {
                    self.ranges_chains.acquire(chain, plan.exceptions_of(now), script);
                }
            }
        }
        for (Destination { socket, protocol }, before) in &changes.egress_ports {
            let elements = if before.is_some() { &mut *old } else { &mut *new };
            let source_id = priority_id(socket.ip());
            let key = format!("{} . {} . {source_id}", protocol.keyword(), socket.port());
            elements.insert(Element::new(HOST, "served_ports", Family::of(socket.ip()), key));
        }
        for (&source, before) in &changes.egress_sources {
            let elements = if before.is_some() { &mut *old } else { &mut *new };
            elements.insert(Element::new(HOST, "sources", Family::of(source), source));
        }
    }

    /// Returns the table for a frontend's DNAT. If the kernel lacks that table, `script` adds it.
    fn require_dnat_table(&mut self, frontend: &HostFrontend, script: &mut Script) -> Table {
        if frontend.size_class.is_none() {
            return HOST;
        }
        if !self.has_large_table {
            self.has_large_table = true;
            script.dnat_hooks(self.large_table, &self.layout);
        }
        self.large_table
    }

    /// A frontend's elements. A chain that they need and that is missing is added to `script`.
    fn frontend_elements(
        &mut self,
        destination: Destination,
        frontend: &HostFrontend,
        script: &mut Script,
    ) -> Vec<Element> {
        let mut elements = FrontendElements::new(destination, &frontend.port_ranges);
        let network = frontend.network;
        if let Some(id) = network {
            elements.map(HOST, "marks", format!("{:#x}", network_mark(id)));
        }
        if self.is_steered(frontend) {
            if network.is_some() {
                elements.map(BRIDGE, "networks", format!("goto {}steer", scope_of(network)));
                elements.set(BRIDGE, "to_networks");
            } else if frontend.steered_shares == SHARES {
                elements.set(BRIDGE, "steered");
            } else {
                for share in 0..frontend.steered_shares {
                    let key = format!("{} . {share}", elements.dnat_key);
                    elements.all.push(Element::new(BRIDGE, "shared", elements.family, key));
                }
            }
        }
        for chain in self.source_chains(frontend) {
            elements.map(chain.table(), "restricted", format!("jump {chain}"));
        }
        for (origin, forwarding) in
            ORIGINS.into_iter().zip([&frontend.from_outside, &frontend.from_host])
        {
            match forwarding.targets() {
                None if *forwarding == Forwarding::Untouched => {}
                None => elements.set(HOST, "via_management_port"),
                Some([]) => elements.set(HOST, &format!("refused_{origin}")),
                Some(targets) => {
                    let source = if network.is_some() {
                        Source::Network
                    } else if matches!(forwarding, Forwarding::Kept(_)) {
                        Source::Keep
                    } else {
                        Source::Masquerade
                    };
                    let pick = match (frontend.consistent_hash, frontend.affinity) {
                        (Some(hash), _) => Pick::Hash(hash),
                        (None, Some(timeout)) => Pick::Affinity(timeout),
                        (None, None) => Pick::Random,
                    };
                    let chain = DnatChain {
                        table: self.require_dnat_table(frontend, script),
                        origin,
                        family: elements.family,
                        source,
                        pick,
                        is_for_ranges: !frontend.port_ranges.is_empty(),
                        targets: targets.len(),
                    };
                    self.dnat_chains.require(chain, script);
                    elements.map(chain.table, &format!("from_{origin}"), format!("goto {chain}"));
                    elements.all.extend(chain.elements(&elements.dnat_key, targets));
                }
            }
        }
        elements.all
    }
}

/// Collects one frontend's elements. A frontend for port ranges has one for each range, in sets of their own.
struct FrontendElements {
    family: Family,
    set_suffix: &'static str,
    keys: Vec<String>,
    /// What a DNAT chain knows the frontend by.
    dnat_key: String,
    all: Vec<Element>,
}

impl FrontendElements {
    fn new(Destination { socket, protocol }: Destination, ranges: &PortRanges) -> Self {
        let address = socket.ip();
        let family = Family::of(address);
        if ranges.is_empty() {
            let key = format!("{address} . {} . {}", protocol.keyword(), socket.port());
            return Self {
                family,
                set_suffix: "",
                keys: vec![key.clone()],
                dnat_key: key,
                all: Vec::new(),
            };
        }
        let keys = ranges
            .iter()
            .map(|range| format!("{address} . {} . {}", range.protocol.keyword(), range.numbers()));
        Self {
            family,
            set_suffix: RANGES_SUFFIX,
            keys: keys.collect(),
            dnat_key: address.to_string(),
            all: Vec::new(),
        }
    }

    fn set(&mut self, table: Table, name: &str) {
        self.add(table, name, None);
    }

    fn map(&mut self, table: Table, name: &str, value: String) {
        self.add(table, name, Some(value));
    }

    fn add(&mut self, table: Table, name: &str, value: Option<String>) {
        let name = format!("{name}{}", self.set_suffix);
        for key in &self.keys {
            self.all.push(Element {
                value: value.clone(),
                ..Element::new(table, &name, self.family, key)
            });
        }
    }
}

/// The network to which a frontend is steered, or `None` if it is not steered.
fn steered_network(frontend: &HostFrontend) -> Option<NetworkId> {
    if frontend.steered_shares > 0 { Some(frontend.network) } else { None }
}

/// The size class of the Service that changes a frontend, or `None` if that Service is small.
fn size_class(before: Option<&HostFrontend>, now: Option<&HostFrontend>) -> Option<u8> {
    let class_of = |frontend: Option<&HostFrontend>| frontend?.size_class;
    class_of(now).or(class_of(before))
}

fn pool_address(address: IpAddr) -> Element {
    Element::new(HOST, "pool_addresses", Family::of(address), address)
}

fn egress_pod(pod: IpAddr, hosted: &HostedPod, except: Option<RangesChain>) -> Vec<Element> {
    let element = |set| Element::new(HOST, set, Family::of(pod), pod);
    let treatment = match hosted {
        HostedPod::Untranslated => element("untranslated"),
        HostedPod::Snat { source, .. } => element("snat").to(source.to_string()),
        HostedPod::Blocked { .. } => element("blocked"),
    };
    let mut elements = Vec::new();
    if let Some(chain) = except {
        elements.push(element("except").to(format!("jump {chain}")));
    }
    if let Some(source) = hosted.source() {
        elements.push(element("source_ids").to(priority_id(source).to_string()));
    }
    elements.push(treatment);
    elements
}

fn replace_subnets(subnets: &Subnets, script: &mut Script) {
    let Subnets { pods, own_pods, internal, passing } = subnets;
    let sets = [("pods", pods), ("own", own_pods), ("internal", internal), ("passing", passing)];
    for ((name, subnets), family) in iproduct!(sets, Family::BOTH) {
        script.line(format!("flush set {HOST} {name}{}", family.version()));
        let elements = merged(family, subnets)
            .into_iter()
            .map(|subnet| Element::new(HOST, name, family, subnet));
        script.add_elements(elements.collect());
    }
}
