//! Nodes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::{Itertools, chain};
use serde::{Deserialize, Serialize};

use crate::kube::object::{self, Invalid, Kind, Metadata, each, raw_object};
use crate::ovnkube::keys::DPU_HOST_LABELS;
use crate::ovnkube::names::DEFAULT_GATEWAY_BRIDGE;
use crate::ovnkube::{self, Gateway, GatewayMode, NodeAnnotations};
use crate::util::net::{self, Family};
use crate::util::{Text, is_name};

pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
pub const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// The `drain` command sets these two.
pub const DRAINED_LABEL: &str = "ovn-nb-agent/drained";
pub const SPREADING_LABEL: &str = "ovn-nb-agent/spreading";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub labels: BTreeMap<Text, Text>,
    pub ready: bool,
    pub network_unavailable: bool,
    pub cordoned: bool,
    /// The node's own addresses, of which the gateway's come first.
    pub addresses: Vec<IpAddr>,
    /// The addresses that the node's status reports. They need not be on one of its interfaces.
    pub reported: Vec<IpAddr>,
    /// The subnets of the links that the node is on.
    #[serde(default)]
    pub links: Vec<IpNet>,
    pub pod_subnets: Vec<IpNet>,
    pub chassis: Option<Text>,
    pub gateway: Option<Gateway>,
    pub masquerade_subnets: Vec<IpNet>,
    /// The node's addresses on the transit switch, which exists only with interconnect.
    pub transit: Vec<IpNet>,
    /// Whether the node has an NB to itself.
    pub has_own_nb: bool,
}

impl Node {
    pub fn is_windows(&self) -> bool {
        self.labels.get("kubernetes.io/os").is_some_and(|os| os == "windows")
    }

    /// Whether the node's Open vSwitch runs on a DPU, out of the node agent's reach.
    pub fn is_dpu_host(&self) -> bool {
        DPU_HOST_LABELS.iter().any(|&label| self.labels.contains_key(label))
    }

    pub fn is_control_plane(&self) -> bool {
        let roles = ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];
        roles.into_iter().any(|label| self.labels.contains_key(label))
    }

    /// Whether the node should get no new outside connections at all. The label counts only beside a cordon, so that
    /// `kubectl uncordon` ends a drain.
    pub fn is_drained(&self) -> bool {
        self.cordoned && self.labels.contains_key(DRAINED_LABEL)
    }

    /// Whether the node should give up the addresses that it has more than others.
    pub fn is_spreading(&self) -> bool {
        self.labels.contains_key(SPREADING_LABEL)
    }

    fn gateway_address(&self, family: Family) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|&address| family.has(address))
    }

    /// The subnet of the link that the gateway bridge is on.
    pub fn gateway_link(&self, family: Family) -> Option<IpNet> {
        let address = self.gateway_address(family)?;
        self.links.iter().copied().find(|link| link.contains(&address))
    }

    /// The address of another node's gateway bridge, if that is on the same link as this node's.
    pub fn neighbour_address(&self, other: &Self, family: Family) -> Option<IpAddr> {
        let link = self.gateway_link(family)?;
        other.gateway_address(family).filter(|address| link.contains(address))
    }

    pub fn next_hops(&self) -> impl Iterator<Item = IpAddr> {
        self.gateway.iter().flat_map(|gateway| &gateway.next_hops).copied()
    }

    pub fn zone(&self) -> Option<&str> {
        self.labels.get(ZONE_LABEL).map(Text::as_str).filter(|zone| is_name(zone))
    }

    pub fn gateway_mode(&self) -> Option<GatewayMode> {
        self.gateway.as_ref().map(|gateway| gateway.mode)
    }

    pub fn gateway_bridge(&self) -> &str {
        let bridge = self.gateway.as_ref().and_then(|gateway| gateway.bridge.as_deref());
        bridge.filter(|bridge| is_name(bridge)).unwrap_or(DEFAULT_GATEWAY_BRIDGE)
    }

    /// The node's own address on its switch.
    pub fn management_address(&self, family: Family) -> Option<IpAddr> {
        ovnkube::management_address(&self.pod_subnets, family)
    }

    pub fn every_address(&self) -> impl Iterator<Item = IpAddr> {
        chain(&self.addresses, &self.reported).copied()
    }

    /// The addresses on which the node serves NodePorts.
    pub fn node_port_addresses(&self) -> &[IpAddr] {
        let serves_node_ports = self.gateway.as_ref().is_none_or(|gateway| gateway.node_ports);
        if serves_node_ports { &self.addresses } else { &[] }
    }
}

raw_object!(spec: Option<Spec>, status: Option<Status>);

#[derive(Default, Deserialize)]
struct Spec {
    #[serde(rename = "podCIDR")]
    pod_cidr: Option<Text>,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Option<Vec<Text>>,
    unschedulable: Option<bool>,
}

#[derive(Default, Deserialize)]
struct Status {
    addresses: Option<Vec<Address>>,
    conditions: Option<Vec<Condition>>,
}

impl Status {
    fn is_true(&self, condition_type: &str) -> bool {
        let mut conditions = self.conditions.iter().flatten();
        conditions.any(|condition| condition.r#type == condition_type && condition.status == "True")
    }

    fn parsable_addresses(&self) -> Vec<IpAddr> {
        let entries = self.addresses.iter().flatten();
        entries.filter_map(|entry| net::parse_address(&entry.address)).collect()
    }
}

#[derive(Deserialize)]
struct Address {
    r#type: Text,
    address: Text,
}

#[derive(Deserialize)]
struct Condition {
    r#type: Text,
    status: Text,
}

impl Kind for Node {
    const KIND: &'static str = "Node";
    const GROUP: &'static str = "";
    const PLURAL: &'static str = "nodes";
    const NAMESPACED: bool = false;
    type Raw = Raw;

    fn parse(Raw { metadata, spec, status }: Raw) -> Result<Self, Invalid> {
        let spec = spec.unwrap_or_default();
        let status = status.unwrap_or_default();
        let ovn = NodeAnnotations::parse(&metadata)?;
        Ok(Self {
            has_own_nb: ovn.has_own_nb,
            ready: status.is_true("Ready"),
            network_unavailable: status.is_true("NetworkUnavailable"),
            cordoned: spec.unschedulable == Some(true),
            reported: status.parsable_addresses(),
            addresses: addresses(&ovn.addresses, status.addresses)?,
            links: ovn.addresses.iter().map(IpNet::trunc).unique().collect(),
            pod_subnets: pod_subnets(ovn.pod_subnets, spec)?,
            chassis: ovn.chassis,
            gateway: ovn.gateway,
            masquerade_subnets: ovn.masquerade_subnets,
            transit: ovn.transit,
            labels: metadata.labels.unwrap_or_default(),
        })
    }
}

fn addresses(annotated: &[IpNet], status: Option<Vec<Address>>) -> Result<Vec<IpAddr>, Invalid> {
    if !annotated.is_empty() {
        return Ok(annotated.iter().map(IpNet::addr).unique().collect());
    }
    let internal = status.into_iter().flatten().filter(|entry| entry.r#type == "InternalIP");
    let internal = internal.map(|entry| object::address("status.addresses", &entry.address));
    internal.process_results(|addresses| addresses.unique().collect())
}

fn pod_subnets(annotated: Option<Vec<IpNet>>, spec: Spec) -> Result<Vec<IpNet>, Invalid> {
    let subnets = match annotated {
        Some(subnets) => subnets,
        None => {
            let given = spec.pod_cidrs.or(spec.pod_cidr.map(|one| vec![one]));
            each(given, |text| object::cidr("spec.podCIDRs", &text))?
        }
    };
    Ok(subnets.iter().map(IpNet::trunc).collect())
}
