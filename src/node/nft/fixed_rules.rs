//! Chooses the files of `rules/` that a node needs, and fills in their `$NAME`s.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use itertools::iproduct;

use super::script::{BRIDGE, HOST, Script, Table, keyword};
use crate::node::plan::{NetworkId, NodePlan, SHARES};
use crate::node::routing::steering_port;
use crate::ovnkube::{
    EGRESS_IP_MARK, MAX_NETWORKS, TO_NODE_MARK, VIA_MANAGEMENT_PORT_MARK, network_mark,
};
use crate::util::net::Family;

/// Packet marks that last from a connection's DNAT to its source NAT.
pub const MASQUERADE: u32 = 0x0100_0000;
pub const KEEP_SOURCE: u32 = 0x0200_0000;
/// The packet mark with which a packet passes our xfrm policies. It lasts only while the packet is routed.
const SEEN: u32 = MASQUERADE | KEEP_SOURCE;
/// Nothing listens for SCTP on the discard port.
pub const CLOSED_PORT: u16 = 9;
/// The conntrack mark that keeps a connection on the management port.
const SWITCH_CONNECTION: u32 = 0x0100_0000;

/// What the names of the sets and maps for port ranges end in, before the IP version.
pub const RANGES_SUFFIX: &str = "_ranges";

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
    pub has_port_ranges: bool,
    pub has_egress: bool,
    pub has_xfrm_policies: bool,
    pub counts_traffic: bool,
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
            has_port_ranges: plan.ranged_addresses.len() > 0,
            has_egress: plan.subnets.is_some(),
            has_xfrm_policies: plan.subnets.is_some() || plan.xfrm_addresses.len() > 0,
            counts_traffic: false,
            addresses: Family::BOTH.map(first_address),
        }
    }

    /// The suffixes of the sets that have frontends.
    pub(super) fn set_suffixes(&self) -> &'static [&'static str] {
        if self.has_port_ranges { &["", RANGES_SUFFIX] } else { &[""] }
    }
}

impl Script {
    pub fn host_table(&mut self, layout: &Layout) {
        if layout.has_xfrm_policies {
            self.include(HOST, include_str!("rules/xfrm.nft"), &[("$SEEN", hex(SEEN))]);
        }
        self.dnat_hooks(HOST, layout);
        let unless_sctp = |family: Family| match layout.addresses[family as usize] {
            Some(_) => "meta l4proto != sctp".to_owned(),
            None => String::new(),
        };
        let values = [
            ("$BRIDGE", layout.bridge.clone()),
            ("$MASQUERADE", hex(MASQUERADE)),
            ("$KEEP_SOURCE", hex(KEEP_SOURCE)),
            ("$SWITCH_CONNECTION", hex(SWITCH_CONNECTION)),
            ("$VIA_MANAGEMENT_PORT", hex(VIA_MANAGEMENT_PORT_MARK)),
            ("$UNLESS_SCTP4", unless_sctp(Family::IPv4)),
            ("$UNLESS_SCTP6", unless_sctp(Family::IPv6)),
        ];
        self.include(HOST, include_str!("rules/host.nft"), &values);
        if layout.has_port_ranges {
            self.include(HOST, include_str!("rules/ranges_host.nft"), &values);
        }

        for (address, &suffix) in
            iproduct!(layout.addresses.into_iter().flatten(), layout.set_suffixes())
        {
            let family = Family::of(address);
            let values = [
                ("$IP", keyword(family).to_owned()),
                ("$SUFFIX", suffix.to_owned()),
                ("$VERSION", family.version().to_string()),
                ("$CLOSED_PORT", SocketAddr::new(address, CLOSED_PORT).to_string()),
            ];
            self.include(HOST, include_str!("rules/abort_sctp.nft"), &values);
        }
        if layout.has_networks {
            let values = [("$MANAGEMENT", layout.management.clone())];
            self.include(HOST, include_str!("rules/networks.nft"), &values);
            if layout.has_port_ranges {
                self.include(HOST, include_str!("rules/ranges_networks.nft"), &values);
            }
        }
        if layout.has_egress {
            let values = [("$LEAVING", leaving(&layout.management))];
            self.include(HOST, include_str!("rules/egress.nft"), &values);
        }
    }

    pub fn dnat_hooks(&mut self, table: Table, layout: &Layout) {
        // Two chains with one priority would run in no fixed order.
        let priority = if table == HOST { -110 } else { -109 };
        let values = [("$DNAT_PRIORITY", priority.to_string())];
        self.include(table, include_str!("rules/dnat.nft"), &values);
        if layout.has_port_ranges {
            self.include(table, include_str!("rules/ranges_dnat.nft"), &[]);
        }
        if layout.has_networks {
            let marks = format!("{:#x}-{:#x}", network_mark(1), network_mark(MAX_NETWORKS));
            for &suffix in layout.set_suffixes() {
                let values = [
                    ("$BRIDGE", layout.bridge.clone()),
                    ("$NETWORK_MARKS", marks.clone()),
                    ("$SUFFIX", suffix.to_owned()),
                ];
                self.include(table, include_str!("rules/dnat_networks.nft"), &values);
            }
        }
    }

    pub fn bridge_table(&mut self, layout: &Layout) {
        self.line(format!("add table {BRIDGE}"));
        if layout.steering_ports.is_empty() {
            return;
        }
        self.include(
            BRIDGE,
            include_str!("rules/steer.nft"),
            &[("$BRIDGE", layout.bridge.clone())],
        );
        for &suffix in layout.set_suffixes() {
            let flags = if suffix == RANGES_SUFFIX { "flags interval;" } else { "" };
            let values = [("$SUFFIX", suffix.to_owned()), ("$FLAGS", flags.to_owned())];
            self.include(BRIDGE, include_str!("rules/filter_fragments.nft"), &values);
        }
        if layout.steering_ports.keys().any(Option::is_some) {
            self.include(BRIDGE, include_str!("rules/steer_networks.nft"), &[]);
            if layout.has_port_ranges {
                self.include(BRIDGE, include_str!("rules/ranges_steer_networks.nft"), &[]);
            }
        }
        for &network in layout.steering_ports.keys() {
            let port = ("$PORT", steering_port::name(network));
            match network {
                None => {
                    let values = [port, ("$SHARES", SHARES.to_string())];
                    self.include(BRIDGE, include_str!("rules/steer_default.nft"), &values);
                    if layout.has_port_ranges {
                        self.include(BRIDGE, include_str!("rules/ranges_steer.nft"), &values);
                    }
                }
                Some(id) => {
                    let values = [port, ("$ID", id.to_string())];
                    self.include(BRIDGE, include_str!("rules/steer_network.nft"), &values);
                }
            }
        }
    }
}

pub fn hex(mark: u32) -> String {
    format!("{mark:#x}")
}

/// What the names of a network's own sets and chains start with.
pub fn scope_of(network: NetworkId) -> String {
    network.map(|id| format!("network{id}_")).unwrap_or_default()
}

/// Matches what pods send through the host, unless ovnkube sent it that way.
fn leaving(management: &str) -> String {
    format!(
        "iifname \"{management}\" oifname != \"{management}\" \
         meta mark != {{ {TO_NODE_MARK:#x}, {EGRESS_IP_MARK:#x} }}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host_table() -> String {
        let layout = Layout {
            management: "ovn-k8s-mp0".into(),
            bridge: "breth0".into(),
            steering_ports: BTreeMap::new(),
            has_networks: true,
            has_port_ranges: false,
            has_egress: true,
            has_xfrm_policies: true,
            counts_traffic: true,
            addresses: ["192.0.2.11".parse().ok(), "2001:db8::11".parse().ok()],
        };
        let mut script = Script::default();
        script.host_table(&layout);
        script.text
    }

    #[test]
    fn the_mark_that_passes_the_xfrm_policies_ends_first_when_the_table_is_deleted() {
        let table = host_table();
        let lines = table.lines().map(str::trim).filter(|line| !line.starts_with('#'));
        let mut first_chain = lines.skip_while(|line| !line.contains("chain "));
        assert_eq!(first_chain.next(), Some("chain mark_seen {"));
        assert_eq!(first_chain.nth(1), Some("meta mark set meta mark map @seen"));
    }

    #[test]
    fn sctp_is_refused_before_a_network_serves_another_interface() {
        let table = host_table();
        // The rule that is inserted last runs first.
        let insert = format!("insert rule {HOST} from_outside ");
        let rules = table.lines().rev().filter(|line| line.starts_with(&insert));
        let refusals: Vec<_> = rules.map(|rule| rule.contains("@refused_outside")).collect();
        assert_eq!(refusals, [true, true, false, false]);
    }
}
