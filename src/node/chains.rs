//! The rules, which are the same for any number of Services.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::plan::NodePlan;
use super::script::{BRIDGE, HOST, Script};
use super::steering_port::{self, NetworkId};
use crate::base::net::Family;
use crate::topology::ovnkube::{EGRESS_IP_MARK, TO_NODE_MARK, VIA_MANAGEMENT_PORT_MARK};

/// Packet marks that last from a connection's DNAT to its source NAT.
pub const MASQUERADE: u32 = 0x0100_0000;
pub const KEEP_SOURCE: u32 = 0x0200_0000;
/// The packet mark with which a packet passes our xfrm policies. It lasts only while the packet is routed.
const SEEN: u32 = MASQUERADE | KEEP_SOURCE;
/// Nothing listens for SCTP on the discard port.
const CLOSED_PORT: u16 = 9;
/// The conntrack mark that keeps a connection on the management port.
const VIA_MANAGEMENT_PORT: u32 = 0x0100_0000;

/// Outside clients fall into this many shares, by their addresses.
pub const SHARES: usize = 64;

pub const ORIGINS: [&str; 2] = ["outside", "host"];

/// All that the fixed rules depend on.
#[derive(Debug, Clone, PartialEq)]
pub struct Layout {
    pub management: String,
    pub bridge: String,
    /// Those that are open, each with its index.
    pub steering_ports: BTreeMap<NetworkId, u32>,
    /// Whether any frontend is on a user-defined network.
    pub has_networks: bool,
    pub has_egress: bool,
    pub has_xfrm_policies: bool,
    /// The node's first address of each family.
    pub addresses: [Option<IpAddr>; 2],
}

impl Layout {
    pub fn new(
        plan: &NodePlan,
        management: &str,
        steering_ports: BTreeMap<NetworkId, u32>,
    ) -> Self {
        let first_address = |family: Family| {
            plan.node.addresses.iter().copied().find(|&address| family.has(address))
        };
        Self {
            management: management.into(),
            bridge: plan.node.gateway_bridge().into(),
            steering_ports,
            has_networks: plan.networks.len() > 0,
            has_egress: plan.subnets.is_some(),
            has_xfrm_policies: plan.subnets.is_some() || plan.guarded_addresses.len() > 0,
            addresses: Family::BOTH.map(first_address),
        }
    }
}

impl Script {
    pub fn host_table(&mut self, layout: &Layout) {
        let Layout { management, has_networks, has_egress, .. } = layout;
        self.dnat_hooks(HOST, layout);
        // The source NAT runs just before the usual priority, because a connection's first binding wins.
        for (chain, hook) in [
            ("screen_outside", "filter hook prerouting priority -120"),
            ("screen_host", "filter hook output priority -120"),
            ("route_host", "route hook output priority -140"),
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
            self.map(HOST, &format!("restricted{v}"), &key, "verdict");
            for origin in ORIGINS {
                self.rule(
                    HOST,
                    &format!("screen_{origin}"),
                    format!("ct state new {key} vmap @restricted{v}"),
                );
                self.refuse(origin, family, layout.addresses[family as usize]);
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
        self.stop_loops(&layout.bridge);
        if *has_networks {
            self.network_marks(management);
        }
        if *has_egress {
            self.egress(management);
        }
        if layout.has_xfrm_policies {
            self.xfrm_marks();
        }
    }

    /// A packet for a pool address that no rule has translated, such as a ping, would be routed back to
    /// the link. The router, or the address's former announcer, would return it until its TTL ran out.
    fn stop_loops(&mut self, bridge: &str) {
        self.line(format!(
            "add chain {HOST} stop_loops {{ type filter hook forward priority 0; }}"
        ));
        for family in Family::BOTH {
            let (ip, set) = (keyword(family), format!("pool_addresses{}", family.version()));
            self.set(HOST, &set, &format!("{ip} daddr"));
            let turns_back = format!("iifname \"{bridge}\" oifname \"{bridge}\"");
            self.rule(HOST, "stop_loops", format!("{turns_back} {ip} daddr @{set} drop"));
        }
    }

    /// No other table sees the mark for the xfrm policies, which the kernel checks between these hooks.
    fn xfrm_marks(&mut self) {
        self.line(format!(
            "add chain {HOST} mark_seen {{ type filter hook prerouting priority 1000; }}"
        ));
        self.rule(HOST, "mark_seen", format!("meta mark 0 meta mark set {SEEN:#x}"));
        for hook in ["forward", "input"] {
            self.line(format!(
                "add chain {HOST} unmark_{hook} {{ type filter hook {hook} priority -1000; }}"
            ));
            self.rule(
                HOST,
                &format!("unmark_{hook}"),
                format!("meta mark {SEEN:#x} meta mark set 0"),
            );
        }
    }

    /// Linux's SCTP ignores the ICMP error of `reject`. So SCTP is sent to a closed port of the node's own
    /// `address`, for which the kernel aborts the association.
    fn refuse(&mut self, origin: &str, family: Family, address: Option<IpAddr>) {
        let (ip, key) = (keyword(family), key_of(family));
        let (set, screen) =
            (format!("refused_{origin}{}", family.version()), format!("screen_{origin}"));
        self.set(HOST, &set, &key);
        let Some(address) = address else {
            return self.rule(HOST, &screen, format!("ct state new {key} @{set} goto refuse"));
        };
        self.rule(
            HOST,
            &screen,
            format!("ct state new meta l4proto != sctp {key} @{set} goto refuse"),
        );
        let closed = std::net::SocketAddr::new(address, CLOSED_PORT);
        self.rule(
            HOST,
            &format!("from_{origin}"),
            format!("meta l4proto sctp {key} @{set} dnat {ip} to {closed}"),
        );
    }

    /// Marks every packet before its DNAT, so that it is routed in its network's VRF. What the default
    /// network's pods send through their own node stays out, as it does under ovnkube.
    fn network_marks(&mut self, management: &str) {
        self.line(format!(
            "add chain {HOST} route_outside {{ type filter hook prerouting priority -140; }}"
        ));
        for family in Family::BOTH {
            let (name, key) = (format!("marks{}", family.version()), key_of(family));
            self.map(HOST, &name, &key, "meta mark");
            // An ICMP error has no port. Unmarked, it could not tell a backend the path's MTU.
            let ip = keyword(family);
            let errors = format!(
                "ct state related ct direction original meta mark set \
                 ct original {ip} daddr . ct protocol . ct original proto-dst map @{name}"
            );
            for mark in [format!("meta mark set {key} map @{name}"), errors] {
                self.rule(HOST, "route_outside", format!("iifname != \"{management}\" {mark}"));
                self.rule(HOST, "route_host", mark);
            }
        }
    }

    /// Passes frames on unchanged: the node and its gateway router share a MAC address.
    ///
    /// An ICMP error has no port to tell whose it is, so both get a copy. That will not do for
    /// fragments, because the two also share one reassembly queue. So the later ones follow the
    /// first, which the bridge sends first.
    pub fn bridge_table(&mut self, layout: &Layout) {
        self.line(format!("add table {BRIDGE}"));
        let hook =
            |device: &str| format!("type filter hook ingress device \"{device}\" priority 0");
        if layout.steering_ports.is_empty() {
            return;
        }
        self.line(format!("add chain {BRIDGE} steer {{ {}; }}", hook(&layout.bridge)));
        if layout.steering_ports.keys().any(Option::is_some) {
            self.line(format!("add chain {BRIDGE} without_ports"));
            for family in Family::BOTH {
                let Matches { later, error, .. } = matches(family);
                let (name, key) = (format!("networks{}", family.version()), key_of(family));
                self.line(format!("add map {BRIDGE} {name} {{ typeof {key} : verdict; }}"));
                for rule in [
                    format!("{later} jump without_ports"),
                    format!("{error} jump without_ports"),
                    format!("{key} vmap @{name}"),
                ] {
                    self.rule(BRIDGE, "steer", rule);
                }
            }
        }
        for &network in layout.steering_ports.keys() {
            let (scope, port) = (scope_of(network), steering_port::name(network));
            // The switch floods broadcasts to the steering port, and the host must not act on them.
            self.line(format!(
                "add chain {BRIDGE} {scope}shut {{ {}; policy drop; }}",
                hook(&port)
            ));
            if network.is_some() {
                self.line(format!("add chain {BRIDGE} {scope}steer"));
            }
            Family::BOTH.into_iter().for_each(|family| self.steer(network, family));
        }
    }

    /// A user-defined network's chain gets only the frames that the map has chosen for it, so a
    /// frame with ports costs the same for any number of networks.
    fn steer(&mut self, network: NetworkId, family: Family) {
        let (ip, v, key) = (keyword(family), family.version(), key_of(family));
        let (scope, port) = (scope_of(network), steering_port::name(network));
        let (addresses, fragments) =
            (format!("{scope}addresses{v}"), format!("{scope}fragments{v}"));
        let Matches { id, first, later, error } = matches(family);
        let (datagram, pass) =
            (format!("{ip} saddr . {ip} daddr . {id}"), format!("fwd to \"{port}\""));
        self.set(BRIDGE, &addresses, &format!("{ip} daddr"));
        self.set(BRIDGE, &fragments, &format!("{datagram}; flags dynamic; timeout 2s; size 65535"));
        let (chain, remember) =
            (format!("{scope}steer"), format!("update @{fragments} {{ {datagram} }}"));
        let without_ports = if network.is_some() { "without_ports" } else { "steer" };
        self.rule(BRIDGE, without_ports, format!("{later} {datagram} @{fragments} {pass}"));
        self.rule(
            BRIDGE,
            without_ports,
            format!("{ip} daddr @{addresses} {error} dup to \"{port}\""),
        );
        if network.is_some() {
            self.rule(BRIDGE, &chain, format!("{first} {remember}"));
            return self.rule(BRIDGE, &chain, format!("meta protocol {ip} {pass}"));
        }
        self.set(BRIDGE, &format!("steered{v}"), &key);
        self.set(BRIDGE, &format!("shared{v}"), &format!("{key} . numgen random mod 1"));
        let in_share = format!("{key} . jhash {ip} saddr mod {SHARES} seed 2 @shared{v}");
        for rule in [
            format!("{first} {key} @steered{v} {remember}"),
            format!("{key} @steered{v} {pass}"),
            format!("{first} {in_share} {remember}"),
            format!("{in_share} {pass}"),
            format!("{first} delete @{fragments} {{ {datagram} }}"),
        ] {
            self.rule(BRIDGE, &chain, rule);
        }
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
            for name in ["untranslated", "blocked", "sources"] {
                self.set(HOST, &format!("{name}{v}"), &format!("{ip} saddr"));
            }

            self.map(HOST, &format!("except{v}"), &format!("{ip} saddr"), "verdict");
            self.map(HOST, &format!("snat{v}"), &format!("{ip} saddr"), &format!("{ip} saddr"));
            self.rule(HOST, "egress", format!("{ip} daddr @internal{v} return"));
            self.rule(HOST, "egress", format!("{ip} saddr vmap @except{v}"));
            self.rule(HOST, "egress", format!("{ip} saddr @blocked{v} drop"));
            // The answer to a packet from one of the Service's own ports would be taken for a new client's.
            let snat = format!("snat {ip} to {ip} saddr map @snat{v}");
            self.map(HOST, &format!("source_ids{v}"), &format!("{ip} saddr"), "meta priority");
            self.rule(HOST, "egress", format!("meta priority set {ip} saddr map @source_ids{v}"));
            let port = "meta l4proto . th sport . meta priority";
            self.set(HOST, &format!("served_ports{v}"), port);
            self.rule(HOST, "egress", format!("{port} @served_ports{v} {snat} random"));
            self.rule(HOST, "egress", snat);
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

/// What the names of a network's own sets and chains start with.
pub fn scope_of(network: NetworkId) -> String {
    network.map(|id| format!("network{id}_")).unwrap_or_default()
}

/// A family's expressions for a datagram's number, its first and later fragments, and ICMP errors.
struct Matches {
    id: &'static str,
    first: &'static str,
    later: &'static str,
    error: &'static str,
}

fn matches(family: Family) -> Matches {
    match family {
        Family::IPv4 => Matches {
            id: "ip id",
            first: "ip frag-off & 0x3fff == 0x2000",
            later: "ip frag-off & 0x1fff != 0",
            error: "icmp type { destination-unreachable, time-exceeded }",
        },
        Family::IPv6 => Matches {
            id: "frag id",
            first: "frag frag-off 0",
            later: "frag frag-off != 0",
            error: "icmpv6 type { destination-unreachable, packet-too-big, time-exceeded }",
        },
    }
}

/// Matches what pods send through the host, unless ovnkube sent it that way.
fn leaving(management: &str) -> String {
    format!(
        "iifname \"{management}\" oifname != \"{management}\" \
         meta mark != {{ {TO_NODE_MARK:#x}, {EGRESS_IP_MARK:#x} }}"
    )
}

pub fn keyword(family: Family) -> &'static str {
    match family {
        Family::IPv4 => "ip",
        Family::IPv6 => "ip6",
    }
}

/// The expression whose values are destinations.
pub fn key_of(family: Family) -> String {
    format!("{} daddr . meta l4proto . th dport", keyword(family))
}
