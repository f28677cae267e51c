//! A node's duties as nftables rules. Only parsed addresses and checked names enter the text.

use std::fmt::Display;
use std::net::SocketAddr;

use ipnet::IpNet;
use itertools::Itertools;

use super::duties::{Duties, EgressDuties, Entrance, Snat, Way};
use crate::net::Family;

pub const TABLES: [&str; 2] = ["inet ovn_nb_agent", "netdev ovn_nb_agent"];

/// Packet marks that last from a connection's first DNAT to its source NAT.
const MASQUERADE: u32 = 0x0100_0000;
const KEEP_SOURCE: u32 = 0x0200_0000;
/// ovn-kubernetes' mark on traffic from pods to nodes.
const TO_NODE_MARK: u32 = 0x3f0;

/// A script that deletes the helper's tables, whether or not they exist.
pub fn removal() -> String {
    TABLES.map(|table| format!("add table {table}\ndelete table {table}\n")).concat()
}

/// A script that replaces the helper's tables in one transaction.
pub fn script(duties: &Duties, management: &str, door: Option<&str>) -> String {
    let mut host = Table::default();
    // Each NAT chain runs just before the usual priority, because a connection's first binding
    // wins.
    host.chain("from_outside", "type nat hook prerouting priority -110");
    host.chain("from_host", "type nat hook output priority -110");
    host.chain("screen_outside", "type filter hook prerouting priority -120");
    host.chain("screen_host", "type filter hook output priority -120");
    host.chain("source", "type nat hook postrouting priority 90");
    host.chain("guard", "type filter hook postrouting priority 110");
    host.rule(
        "source",
        format!(
            "meta mark & {MASQUERADE:#x} != 0 meta mark set meta mark ^ {MASQUERADE:#x} masquerade"
        ),
    );
    host.rule("guard", "ct direction reply accept".into());
    let mut bridge = Table::default();
    if let Some(door) = door {
        // The switch floods broadcasts to the door, and the host must not act on them.
        bridge.chain(
            "shut",
            &format!("type filter hook ingress device \"{door}\" priority 0; policy drop"),
        );
        bridge.chain(
            "steer",
            &format!("type filter hook ingress device \"{}\" priority 0", duties.bridge),
        );
    }
    for family in Family::BOTH {
        let ip = keyword(family);
        let entrances = duties.entrances.iter().filter(|entrance| family.has(entrance.socket.ip()));
        let entrances =
            entrances.unique_by(|entrance| (entrance.socket, entrance.protocol)).collect_vec();
        let marked =
            format!("meta mark & {KEEP_SOURCE:#x} != 0 meta nfproto ipv{}", family.version());
        let keep = format!("meta mark set meta mark ^ {KEEP_SOURCE:#x} snat {ip} to {ip} saddr");
        host.rule("source", format!("{marked} {keep}"));
        translate(
            &mut host,
            family,
            "outside",
            entrances.iter().map(|entrance| (*entrance, &entrance.from_outside)),
        );
        translate(
            &mut host,
            family,
            "host",
            entrances.iter().map(|entrance| (*entrance, &entrance.from_host)),
        );
        if let Some(egress) = &duties.egress {
            leave(&mut host, family, egress, management);
        }
        if let Some(door) = door {
            steer(&mut bridge, family, &entrances, door);
        }
    }
    format!("{}{}{}", removal(), host.text(TABLES[0]), bridge.text(TABLES[1]))
}

/// Passes frames on unchanged: the node and its gateway router share a MAC address. A later
/// fragment and an ICMP error have no port to tell whose they are, so both get a copy.
fn steer(table: &mut Table, family: Family, entrances: &[&Entrance], door: &str) {
    let (ip, v) = (keyword(family), family.version());
    let steered = entrances.iter().filter(|entrance| entrance.from_outside == Way::Door);
    let addresses = table.set(
        &format!("addresses{v}"),
        &format!("type ipv{v}_addr"),
        steered.clone().map(|e| e.socket.ip()).unique(),
    );
    let sockets = table.set(
        &format!("steered{v}"),
        &format!("type ipv{v}_addr . inet_proto . inet_service"),
        steered.map(|e| key(e)),
    );
    let (fragment, error) = match family {
        Family::IPv4 => {
            ("ip frag-off & 0x1fff != 0", "icmp type { destination-unreachable, time-exceeded }")
        }
        Family::IPv6 => (
            "frag frag-off != 0",
            "icmpv6 type { destination-unreachable, packet-too-big, time-exceeded }",
        ),
    };
    for test in [fragment, error] {
        table.rule("steer", format!("{ip} daddr {addresses} {test} dup to \"{door}\" accept"));
    }
    table
        .rule("steer", format!("{ip} daddr . meta l4proto . th dport {sockets} fwd to \"{door}\""));
}

/// DNATs on the host what comes from one `side` and does not go through the door.
fn translate<'a>(
    table: &mut Table,
    family: Family,
    side: &str,
    entrances: impl Iterator<Item = (&'a Entrance, &'a Way)>,
) {
    let (ip, v, chain, screen) =
        (keyword(family), family.version(), format!("from_{side}"), format!("screen_{side}"));
    let mut single = Vec::new();
    for (entrance, way) in entrances {
        let (mark, backends) = match way {
            Way::Door => continue,
            Way::Masqueraded(backends) => (MASQUERADE, backends),
            Way::Kept(backends) => (KEEP_SOURCE, backends),
        };
        let to = format!(
            "{ip} daddr {} {} dport {}",
            entrance.socket.ip(),
            entrance.protocol.keyword(),
            entrance.socket.port()
        );
        if let Some(sources) = &entrance.sources {
            table.rule(
                &screen,
                format!("{to} ct state new {} drop", outside_of(ip, "saddr", sources)),
            );
        }
        match backends[..] {
            [] if entrance.protocol == crate::net::Protocol::Tcp => {
                table.rule(&screen, format!("{to} ct state new reject with tcp reset"))
            }
            [] => table.rule(&screen, format!("{to} ct state new reject")),
            [only] if mark == MASQUERADE => {
                single.push(format!("{} : {}", key(entrance), target(only)))
            }
            _ => {
                let pick = if entrance.affinity {
                    format!("jhash {ip} saddr")
                } else {
                    "numgen random".into()
                };
                let targets = backends
                    .iter()
                    .enumerate()
                    .map(|(at, &backend)| format!("{at} : {}", target(backend)))
                    .join(", ");
                let dnat = format!(
                    "dnat {ip} addr . port to {pick} mod {} map {{ {targets} }}",
                    backends.len()
                );
                table.rule(&chain, format!("{to} meta mark set meta mark | {mark:#x} {dnat}"));
            }
        }
    }
    // The common case is one lookup, however many Services there are.
    let kind = format!("type ipv{v}_addr . inet_proto . inet_service : ipv{v}_addr . inet_service");
    let map = table.collection("map", &format!("from_{side}{v}"), &kind, single);
    let dnat = format!("dnat {ip} addr . port to {ip} daddr . meta l4proto . th dport map {map}");
    table.rule(&chain, format!("meta mark set meta mark | {MASQUERADE:#x} {dnat}"));
    table.rule(&chain, format!("meta mark set meta mark & {:#x}", !MASQUERADE));
}

/// Gives rerouted traffic its source, and drops what has no rule yet. It is dropped before
/// conntrack confirms it, so a later packet of the same flow is treated afresh.
fn leave(table: &mut Table, family: Family, egress: &EgressDuties, management: &str) {
    let (ip, v) = (keyword(family), family.version());
    let mut subnets = |name: &str, all: &[IpNet]| {
        table.set(
            &format!("{name}{v}"),
            &format!("type ipv{v}_addr; flags interval"),
            of_family(family, all),
        )
    };
    let (pods, own, internal) = (
        subnets("pods", &egress.pod_subnets),
        subnets("own", &egress.own_subnets),
        subnets("internal", &egress.internal),
    );
    let untouched =
        subnets("untouched", &egress.untouched.iter().copied().map(IpNet::from).collect_vec());
    let leaving = format!(
        "iifname \"{management}\" oifname != \"{management}\" \
         meta mark != {TO_NODE_MARK:#x} {ip} daddr != {internal}"
    );
    for Snat { pods, source, except, .. } in egress.snats.iter().filter(|it| family.has(it.source))
    {
        let steered = pods.iter().filter(|&&pod| family.has(pod)).join(", ");
        if !steered.is_empty() {
            let except = outside_of(ip, "daddr", &of_family(family, except));
            table.rule(
                "source",
                format!("{leaving} {ip} saddr {{ {steered} }} {except} snat {ip} to {source}"),
            );
        }
    }
    // In local gateway mode, ovnkube would masquerade other nodes' pods next.
    table.rule("source", format!("{leaving} {ip} saddr {pods} {ip} saddr != {own} drop"));
    table.rule("guard", format!("{leaving} {ip} saddr {pods} {ip} saddr != {untouched} drop"));
}

fn keyword(family: Family) -> &'static str {
    match family {
        Family::IPv4 => "ip",
        Family::IPv6 => "ip6",
    }
}

/// Merged, because nftables refuses overlapping intervals.
fn of_family(family: Family, subnets: &[IpNet]) -> Vec<IpNet> {
    IpNet::aggregate(&subnets.iter().copied().filter(|subnet| family.has(subnet.addr())).collect())
}

fn outside_of(ip: &str, field: &str, subnets: &[IpNet]) -> String {
    match subnets {
        [] => String::new(),
        _ => format!(
            "{ip} {field} != {{ {} }}",
            IpNet::aggregate(&subnets.to_vec()).iter().join(", ")
        ),
    }
}

fn key(entrance: &Entrance) -> String {
    let (address, port) = (entrance.socket.ip(), entrance.socket.port());
    format!("{address} . {} . {port}", entrance.protocol.keyword())
}

fn target(backend: SocketAddr) -> String {
    format!("{} . {}", backend.ip(), backend.port())
}

#[derive(Default)]
struct Table {
    declarations: Vec<String>,
    rules: Vec<(String, String)>,
}

impl Table {
    fn chain(&mut self, name: &str, hook: &str) {
        self.declarations.push(format!("chain {name} {{ {hook}; }}"));
    }

    fn rule(&mut self, chain: &str, rule: String) {
        self.rules.push((chain.into(), rule));
    }

    fn set(
        &mut self,
        name: &str,
        kind: &str,
        elements: impl IntoIterator<Item: Display>,
    ) -> String {
        self.collection("set", name, kind, elements)
    }

    /// Declares a set or a map, and returns how rules refer to it.
    fn collection(
        &mut self,
        what: &str,
        name: &str,
        kind: &str,
        elements: impl IntoIterator<Item: Display>,
    ) -> String {
        let elements = Some(elements.into_iter().join(", ")).filter(|all| !all.is_empty());
        let elements = elements.map(|all| format!(" elements = {{ {all} }};")).unwrap_or_default();
        self.declarations.push(format!("{what} {name} {{ {kind};{elements} }}"));
        format!("@{name}")
    }

    fn text(&self, table: &str) -> String {
        let rules = self
            .rules
            .iter()
            .map(|(chain, rule)| format!("add rule {table} {chain} {rule}\n"))
            .join("");
        format!("table {table} {{\n{}\n}}\n{rules}", self.declarations.join("\n"))
    }
}
