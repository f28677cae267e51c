//! A node's plan in nftables' syntax. Only parsed addresses and checked names enter the text.
//!
//! The rules are the same for any number of Services. A frontend is some elements of sets and maps,
//! so a change sends only its own. Sets are declared with `typeof`: those that newer releases of
//! `nft` declare with `type` crash the older ones that a host may have.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;

use super::egress::EgressPlan;
use super::frontends::{Forwarding, HostFrontend, Key};
use super::plan::{Changes, NodePlan};
use crate::net::Family;
use crate::ovnkube::{EGRESS_IP_MARK, TO_NODE_MARK, VIA_MANAGEMENT_PORT_MARK};

const HOST: &str = "inet ovn_nb_agent";
const BRIDGE: &str = "netdev ovn_nb_agent";
pub const TABLE_NAME: &str = "ovn_nb_agent";

/// Packet marks that last from a connection's DNAT to its source NAT.
const MASQUERADE: u32 = 0x0100_0000;
const KEEP_SOURCE: u32 = 0x0200_0000;
/// The conntrack mark that keeps a connection on the management port.
const VIA_MANAGEMENT_PORT: u32 = 0x0100_0000;

const ORIGINS: [&str; 2] = ["outside", "host"];

/// All that the fixed rules depend on.
#[derive(Debug, Clone, PartialEq)]
pub struct Layout {
    management: String,
    /// The gateway bridge and the steering port.
    steering: Option<(String, String)>,
}

impl Layout {
    pub fn of(plan: &NodePlan, management: &str, steering_port: Option<&str>) -> Self {
        Self {
            management: management.into(),
            steering: steering_port.map(|port| (plan.bridge().into(), port.into())),
        }
    }
}

/// The commands of one transaction.
#[derive(Default)]
struct Script(String);

/// The helper's tables as they are once every script that this gave has been run.
#[derive(Debug)]
pub struct Ruleset {
    pub layout: Layout,
    egress: Option<EgressPlan>,
    dnat_chains: BTreeSet<DnatChain>,
}

/// Deletes the helper's tables, whether or not they exist.
pub fn removal() -> String {
    [HOST, BRIDGE].map(|table| format!("add table {table}\ndelete table {table}\n")).concat()
}

impl Ruleset {
    /// With the script that replaces the tables.
    pub fn new(layout: Layout, plan: &NodePlan) -> (Self, String) {
        let mut ruleset = Self { layout, egress: None, dnat_chains: BTreeSet::new() };
        let script = ruleset.whole(plan);
        (ruleset, script)
    }

    fn whole(&mut self, plan: &NodePlan) -> String {
        let mut script = Script(removal());
        script.host_table(&self.layout);
        script.bridge_table(&self.layout);
        self.update_egress(plan, &mut script);
        let mut elements = Vec::new();
        for (key, frontend) in plan.frontends() {
            elements.extend(self.elements(key, frontend, &mut script));
        }
        let steered = plan.frontends().filter(|(_, frontend)| frontend.is_steered);
        elements.extend(
            steered.map(|(key, _)| key.socket.ip()).dedup().filter_map(|it| self.steered(it)),
        );
        script.elements("add", elements);
        script.0
    }

    /// Sends only what has changed.
    pub fn update(&mut self, plan: &NodePlan, changes: &Changes) -> String {
        let mut script = Script::default();
        self.update_egress(plan, &mut script);
        let (mut old, mut new) = (BTreeSet::new(), BTreeSet::new());
        let mut addresses = BTreeSet::new();
        for (&key, before) in changes {
            let now = plan.frontend(key);
            for (frontend, elements) in [(before.as_ref(), &mut old), (now, &mut new)] {
                elements.extend(
                    frontend.into_iter().flat_map(|it| self.elements(key, it, &mut script)),
                );
            }
            if before.as_ref().is_some_and(|it| it.is_steered)
                != now.is_some_and(|it| it.is_steered)
            {
                addresses.insert(key.socket.ip());
            }
        }
        for address in addresses {
            match plan.steers(address) {
                true => new.extend(self.steered(address)),
                false => old.extend(self.steered(address)),
            }
        }
        script.elements("delete", old.difference(&new).cloned().collect());
        script.elements("add", new.difference(&old).cloned().collect());
        script.0
    }

    fn update_egress(&mut self, plan: &NodePlan, script: &mut Script) {
        if let Some(egress) = plan.egress.as_ref().filter(|_| self.egress != plan.egress) {
            script.egress(egress, &self.layout.management);
            self.egress = Some(egress.clone());
        }
    }

    fn steered(&self, address: IpAddr) -> Option<Element> {
        let element = Element::new(BRIDGE, "addresses", Family::of(address), address);
        self.layout.steering.as_ref().map(|_| element)
    }

    /// A frontend's elements. A chain that they need and that is missing is added to `script`.
    fn elements(&mut self, key: Key, frontend: &HostFrontend, script: &mut Script) -> Vec<Element> {
        let family = Family::of(key.socket.ip());
        let host = |set: &str, key: &dyn Display| Element::new(HOST, set, family, key);
        let mut elements = Vec::new();
        if frontend.is_steered && self.layout.steering.is_some() {
            elements.push(Element::new(BRIDGE, "steered", family, key));
        }
        if let Some(sources) = &frontend.sources {
            elements.push(host("restricted", &key));
            let allowed = of_family(family, sources).into_iter();
            elements.extend(allowed.map(|range| host("allowed", &format!("{key} . {range}"))));
        }
        for (origin, forwarding) in
            ORIGINS.into_iter().zip([&frontend.from_outside, &frontend.from_host])
        {
            match forwarding.targets() {
                None if *forwarding == Forwarding::Untouched => {}
                None => elements.push(host("via_management_port", &key)),
                Some([]) => elements.push(host(&format!("refused_{origin}"), &key)),
                Some(targets) => {
                    let chain = DnatChain {
                        origin,
                        family,
                        keeps_source: matches!(forwarding, Forwarding::Kept(_)),
                        affinity: frontend.affinity,
                        targets: targets.len(),
                    };
                    if self.dnat_chains.insert(chain) {
                        script.dnat_chain(&chain);
                    }
                    elements
                        .push(host(&format!("from_{origin}"), &key).to(format!("goto {chain}")));
                    for (index, target) in targets.iter().enumerate() {
                        let slot = Element {
                            table: HOST,
                            set: chain.to_string(),
                            key: format!("{key} . {index}"),
                            value: None,
                        };
                        elements.push(slot.to(format!("{} . {}", target.ip(), target.port())));
                    }
                }
            }
        }
        elements
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Element {
    table: &'static str,
    set: String,
    key: String,
    value: Option<String>,
}

impl Element {
    fn new(table: &'static str, set: &str, family: Family, key: impl Display) -> Self {
        Self { table, set: format!("{set}{}", family.version()), key: key.to_string(), value: None }
    }

    fn to(self, value: String) -> Self {
        Self { value: Some(value), ..self }
    }
}

impl Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} . {} . {}", self.socket.ip(), self.protocol.keyword(), self.socket.port())
    }
}

/// Picks a target for all frontends that have this many, from a map of the same name. The chains
/// cannot share one, because `nft` fails to add a rule for a map that it has read from the kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct DnatChain {
    origin: &'static str,
    family: Family,
    keeps_source: bool,
    affinity: bool,
    targets: usize,
}

impl Display for DnatChain {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let source = if self.keeps_source { "keep" } else { "masquerade" };
        let choice = if self.affinity { "hash" } else { "random" };
        write!(f, "{}{}_{source}_{choice}_{}", self.origin, self.family.version(), self.targets)
    }
}

impl Script {
    fn host_table(&mut self, Layout { management, .. }: &Layout) {
        self.line(format!("add table {HOST}"));
        // Each NAT chain runs just before the usual priority, because a connection's first binding
        // wins.
        for (chain, hook) in [
            ("screen_outside", "filter hook prerouting priority -120"),
            ("screen_host", "filter hook output priority -120"),
            ("route_host", "route hook output priority -140"),
            ("from_outside", "nat hook prerouting priority -110"),
            ("from_host", "nat hook output priority -110"),
            ("source", "nat hook postrouting priority 90"),
            ("guard", "filter hook postrouting priority 110"),
        ] {
            self.line(format!("add chain {HOST} {chain} {{ type {hook}; }}"));
        }
        self.line(format!("add chain {HOST} refuse\nadd chain {HOST} egress"));
        self.rule(HOST, "refuse", "meta l4proto tcp reject with tcp reset");
        self.rule(HOST, "refuse", "reject");
        let once =
            |mark: u32| format!("meta mark & {mark:#x} != 0 meta mark set meta mark ^ {mark:#x}");
        self.rule(HOST, "source", format!("{} oifname != \"lo\" masquerade", once(MASQUERADE)));
        for family in Family::BOTH {
            let (ip, v, key) = (keyword(family), family.version(), key_of(family));
            self.set(HOST, &format!("restricted{v}"), &key);
            self.set(HOST, &format!("allowed{v}"), &format!("{key} . {ip} saddr; flags interval"));
            for origin in ORIGINS {
                let screen = format!("screen_{origin}");
                let stranger = format!("{key} @restricted{v} {key} . {ip} saddr != @allowed{v}");
                self.rule(HOST, &screen, format!("ct state new {stranger} drop"));
                self.set(HOST, &format!("refused_{origin}{v}"), &key);
                self.rule(
                    HOST,
                    &screen,
                    format!("ct state new {key} @refused_{origin}{v} goto refuse"),
                );
                self.map(&format!("from_{origin}{v}"), &key, "verdict");

                self.rule(HOST, &format!("from_{origin}"), format!("{key} vmap @from_{origin}{v}"));
            }
            self.set(HOST, &format!("via_management_port{v}"), &key);
            let remember = format!("ct mark set ct mark | {VIA_MANAGEMENT_PORT:#x}");
            self.rule(
                HOST,
                "route_host",
                format!("ct state new {key} @via_management_port{v} {remember}"),
            );

            self.rule(
                HOST,
                "source",
                format!("meta nfproto ipv{v} {} snat {ip} to {ip} saddr", once(KEEP_SOURCE)),
            );
            for name in ["pods", "own", "internal", "unguarded"] {
                self.set(HOST, &format!("{name}{v}"), &format!("{ip} saddr; flags interval"));
            }
        }
        let remembered = format!("ct direction original ct mark & {VIA_MANAGEMENT_PORT:#x} != 0");
        self.rule(
            HOST,
            "route_host",
            format!("{remembered} meta mark set {VIA_MANAGEMENT_PORT_MARK:#x}"),
        );
        self.rule(HOST, "source", format!("{} jump egress", leaving(management)));
    }

    /// Passes frames on unchanged: the node and its gateway router share a MAC address.
    ///
    /// An ICMP error has no port to tell whose it is, so both get a copy. That will not do for
    /// fragments, because the two also share one reassembly queue. So the later ones follow the
    /// first, which the bridge sends first.
    fn bridge_table(&mut self, layout: &Layout) {
        self.line(format!("add table {BRIDGE}"));
        let Some((bridge, port)) = &layout.steering else { return };
        let hook = |device| format!("type filter hook ingress device \"{device}\" priority 0");
        // The switch floods broadcasts to the steering port, and the host must not act on them.
        self.line(format!("add chain {BRIDGE} shut {{ {}; policy drop; }}", hook(port)));
        self.line(format!("add chain {BRIDGE} steer {{ {}; }}", hook(bridge)));
        for family in Family::BOTH {
            let (ip, v, key) = (keyword(family), family.version(), key_of(family));
            self.set(BRIDGE, &format!("addresses{v}"), &format!("{ip} daddr"));
            self.set(BRIDGE, &format!("steered{v}"), &key);
            let (id, first, later, error) = match family {
                Family::IPv4 => (
                    "ip id",
                    "ip frag-off & 0x3fff == 0x2000",
                    "ip frag-off & 0x1fff != 0",
                    "icmp type { destination-unreachable, time-exceeded }",
                ),
                Family::IPv6 => (
                    "frag id",
                    "frag frag-off 0",
                    "frag frag-off != 0",
                    "icmpv6 type { destination-unreachable, packet-too-big, time-exceeded }",
                ),
            };
            let (datagram, pass) =
                (format!("{ip} saddr . {ip} daddr . {id}"), format!("fwd to \"{port}\""));
            self.set(
                BRIDGE,
                &format!("fragments{v}"),
                &format!("{datagram}; flags dynamic; timeout 2s; size 65535"),
            );
            for rule in [
                format!("{later} {datagram} @fragments{v} {pass}"),
                format!("{first} {key} @steered{v} update @fragments{v} {{ {datagram} }}"),
                format!("{key} @steered{v} {pass}"),
                format!("{first} delete @fragments{v} {{ {datagram} }}"),
                format!("{ip} daddr @addresses{v} {error} dup to \"{port}\""),
            ] {
                self.rule(BRIDGE, "steer", rule);
            }
        }
    }

    fn dnat_chain(&mut self, chain: &DnatChain) {
        let DnatChain { family, keeps_source, affinity, targets, .. } = *chain;
        let (ip, key, name) = (keyword(family), key_of(family), chain.to_string());
        let mark = if keeps_source { KEEP_SOURCE } else { MASQUERADE };
        let choice = match affinity {
            true => format!("jhash {ip} saddr mod {targets} seed 1"),
            false => format!("numgen random mod {targets}"),
        };
        self.map(&name, &format!("{key} . numgen random mod 1"), &format!("{ip} daddr . th dport"));
        self.line(format!("add chain {HOST} {name}"));
        let dnat = format!("dnat {ip} addr . port to {key} . {choice} map @{name}");
        self.rule(HOST, &name, format!("meta mark set meta mark | {mark:#x} {dnat}"));
    }

    /// Gives rerouted traffic its source, and drops what has no rule yet. It is dropped before
    /// conntrack confirms it, so a later packet of the same flow is treated afresh.
    fn egress(&mut self, egress: &EgressPlan, management: &str) {
        self.line(format!("flush chain {HOST} egress\nflush chain {HOST} guard"));
        self.rule(HOST, "guard", "ct direction reply accept");
        for family in Family::BOTH {
            let (ip, v) = (keyword(family), family.version());
            for (name, subnets) in [
                ("pods", &egress.pod_subnets),
                ("own", &egress.own_subnets),
                ("internal", &egress.internal),
                ("unguarded", &egress.unguarded()),
            ] {
                self.line(format!("flush set {HOST} {name}{v}"));
                let subnets = of_family(family, subnets).into_iter();
                self.elements(
                    "add",
                    subnets.map(|it| Element::new(HOST, name, family, it)).collect(),
                );
            }
            self.rule(HOST, "egress", format!("{ip} daddr @internal{v} return"));
            for hosted in egress.hosted.values() {
                let pods = hosted.pods.iter().filter(|&&pod| family.has(pod)).join(", ");
                let source = hosted.sources.iter().flatten().find(|&&source| family.has(source));
                let Some(source) = source.filter(|_| !pods.is_empty()) else { continue };
                let except = match &of_family(family, &hosted.except)[..] {
                    [] => String::new(),
                    subnets => format!("{ip} daddr != {{ {} }}", subnets.iter().join(", ")),
                };
                self.rule(
                    HOST,
                    "egress",
                    format!("{ip} saddr {{ {pods} }} {except} snat {ip} to {source}"),
                );
                self.rule(HOST, "guard", format!("{ip} saddr {source} accept"));
            }
            // Any other source NAT is not the helper's business, except that in local gateway mode
            // ovnkube gives another node's pod this node's address.
            let from_pod = format!(
                "{} {ip} daddr != @internal{v} ct original {ip} saddr @pods{v}",
                leaving(management)
            );
            let masqueraded = format!("ct original {ip} saddr != @own{v} {ip} saddr @internal{v}");
            self.rule(HOST, "guard", format!("{from_pod} {masqueraded} drop"));
            let leak = format!(
                "{ip} daddr != @internal{v} {ip} saddr @pods{v} {ip} saddr != @unguarded{v}"
            );
            self.rule(HOST, "guard", format!("{} {leak} drop", leaving(management)));
        }
    }

    fn line(&mut self, line: String) {
        self.0.extend([&line, "\n"]);
    }

    fn rule(&mut self, table: &str, chain: &str, rule: impl Display) {
        self.line(format!("add rule {table} {chain} {rule}"));
    }

    fn set(&mut self, table: &str, name: &str, key: &str) {
        self.line(format!("add set {table} {name} {{ typeof {key}; }}"));
    }

    fn map(&mut self, name: &str, key: &str, value: &str) {
        self.line(format!("add map {HOST} {name} {{ typeof {key} : {value}; }}"));
    }

    /// One command for each set.
    fn elements(&mut self, verb: &str, mut elements: Vec<Element>) {
        elements.sort();
        for same in elements.chunk_by(|a, b| (a.table, &a.set) == (b.table, &b.set)) {
            let text = |element: &Element| match element.value.as_ref().filter(|_| verb == "add") {
                Some(value) => format!("{} : {value}", element.key),
                None => element.key.clone(),
            };
            let Element { table, set, .. } = &same[0];
            self.line(format!(
                "{verb} element {table} {set} {{ {} }}",
                same.iter().map(text).join(", ")
            ));
        }
    }
}

/// Matches what pods send through the host, unless ovnkube sent it that way.
fn leaving(management: &str) -> String {
    format!(
        "iifname \"{management}\" oifname != \"{management}\" \
         meta mark != {{ {TO_NODE_MARK:#x}, {EGRESS_IP_MARK:#x} }}"
    )
}

fn keyword(family: Family) -> &'static str {
    match family {
        Family::IPv4 => "ip",
        Family::IPv6 => "ip6",
    }
}

/// The expression whose values are [`Key`]s.
fn key_of(family: Family) -> String {
    format!("{} daddr . meta l4proto . th dport", keyword(family))
}

/// Merged, because nftables refuses overlapping intervals.
fn of_family(family: Family, subnets: &[IpNet]) -> Vec<IpNet> {
    IpNet::aggregate(&subnets.iter().copied().filter(|subnet| family.has(subnet.addr())).collect())
}
