//! The rules, which are the same for any number of Services.

use std::fmt::{self, Display};

use super::script::{BRIDGE, HOST, Script};
use crate::base::net::{Family, Protocol};
use crate::topology::ovnkube::{EGRESS_IP_MARK, TO_NODE_MARK, VIA_MANAGEMENT_PORT_MARK};

/// Packet marks that last from a connection's DNAT to its source NAT.
const MASQUERADE: u32 = 0x0100_0000;
const KEEP_SOURCE: u32 = 0x0200_0000;
/// The conntrack mark that keeps a connection on the management port.
const VIA_MANAGEMENT_PORT: u32 = 0x0100_0000;

/// Outside clients fall into this many shares, by their addresses.
pub const SHARES: usize = 64;

pub const ORIGINS: [&str; 2] = ["outside", "host"];

/// All that the fixed rules depend on.
#[derive(Debug, Clone, PartialEq)]
pub struct Layout {
    pub management: String,
    /// The gateway bridge and the steering port.
    pub steering: Option<(String, String)>,
    pub has_egress: bool,
}

/// Picks a target for all frontends that have this many, from a map of the same name. The chains
/// cannot share one, because `nft` fails to add a rule for a map that it has read from the kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DnatChain {
    pub origin: &'static str,
    pub family: Family,
    pub keeps_source: bool,
    pub affinity: bool,
    pub targets: usize,
}

impl Display for DnatChain {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let source = if self.keeps_source { "keep" } else { "masquerade" };
        let choice = if self.affinity { "hash" } else { "random" };
        write!(f, "{}{}_{source}_{choice}_{}", self.origin, self.family.version(), self.targets)
    }
}

impl Script {
    pub fn host_table(&mut self, Layout { management, has_egress, .. }: &Layout) {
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
            // `nft` 1.0.6 cannot look up a protocol in a set of intervals.
            let (protocols, client) = (
                Protocol::ALL.map(Protocol::keyword),
                format!("{ip} daddr . th dport . {ip} saddr"),
            );
            for protocol in protocols {
                self.set(
                    HOST,
                    &format!("allowed_{protocol}{v}"),
                    &format!("{client}; flags interval"),
                );
            }
            for origin in ORIGINS {
                let screen = format!("screen_{origin}");
                for protocol in protocols {
                    let stranger =
                        format!("meta l4proto {protocol} {client} != @allowed_{protocol}{v}");
                    self.rule(
                        HOST,
                        &screen,
                        format!("ct state new {key} @restricted{v} {stranger} drop"),
                    );
                }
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
        }
        let remembered = format!("ct direction original ct mark & {VIA_MANAGEMENT_PORT:#x} != 0");
        self.rule(
            HOST,
            "route_host",
            format!("{remembered} meta mark set {VIA_MANAGEMENT_PORT_MARK:#x}"),
        );
        if *has_egress {
            self.egress(management);
        }
    }

    /// Passes frames on unchanged: the node and its gateway router share a MAC address.
    ///
    /// An ICMP error has no port to tell whose it is, so both get a copy. That will not do for
    /// fragments, because the two also share one reassembly queue. So the later ones follow the
    /// first, which the bridge sends first.
    pub fn bridge_table(&mut self, layout: &Layout) {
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
            self.set(BRIDGE, &format!("shared{v}"), &format!("{key} . numgen random mod 1"));
            let in_share = format!("{key} . jhash {ip} saddr mod {SHARES} seed 2 @shared{v}");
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
                format!("{first} {in_share} update @fragments{v} {{ {datagram} }}"),
                format!("{in_share} {pass}"),
                format!("{first} delete @fragments{v} {{ {datagram} }}"),
                format!("{ip} daddr @addresses{v} {error} dup to \"{port}\""),
            ] {
                self.rule(BRIDGE, "steer", rule);
            }
        }
    }

    pub fn dnat_chain(&mut self, chain: &DnatChain) {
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
    fn egress(&mut self, management: &str) {
        self.rule(HOST, "source", format!("{} jump egress", leaving(management)));
        self.rule(HOST, "guard", "ct direction reply accept");
        for family in Family::BOTH {
            let (ip, v) = (keyword(family), family.version());
            for name in ["pods", "own", "internal", "passing"] {
                self.set(HOST, &format!("{name}{v}"), &format!("{ip} saddr; flags interval"));
            }
            for name in ["untranslated", "sources"] {
                self.set(HOST, &format!("{name}{v}"), &format!("{ip} saddr"));
            }
            self.set(
                HOST,
                &format!("except{v}"),
                &format!("{ip} saddr . {ip} daddr; flags interval"),
            );
            self.map(&format!("snat{v}"), &format!("{ip} saddr"), &format!("{ip} saddr"));
            self.rule(HOST, "egress", format!("{ip} daddr @internal{v} return"));
            self.rule(HOST, "egress", format!("{ip} saddr . {ip} daddr @except{v} return"));
            self.rule(HOST, "egress", format!("snat {ip} to {ip} saddr map @snat{v}"));
            self.rule(HOST, "guard", format!("{ip} saddr @sources{v} accept"));
            // Any other source NAT is not the helper's business, except that in local gateway mode
            // ovnkube gives another node's pod this node's address.
            let from_pod = format!(
                "{} {ip} daddr != @internal{v} ct original {ip} saddr @pods{v}",
                leaving(management)
            );
            let masqueraded = format!("ct original {ip} saddr != @own{v} {ip} saddr @internal{v}");
            self.rule(HOST, "guard", format!("{from_pod} {masqueraded} drop"));
            let may_not = format!("{ip} saddr != @passing{v} {ip} saddr != @untranslated{v}");
            let leak = format!("{ip} daddr != @internal{v} {ip} saddr @pods{v} {may_not}");
            self.rule(HOST, "guard", format!("{} {leak} drop", leaving(management)));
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

/// The expression whose values are destinations.
fn key_of(family: Family) -> String {
    format!("{} daddr . meta l4proto . th dport", keyword(family))
}
