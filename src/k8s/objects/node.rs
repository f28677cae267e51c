//! Nodes, with what ovn-kubernetes writes in their annotations.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::{Itertools, chain};
use serde::{Deserialize, Serialize};

use crate::base::Text;
use crate::base::is_name;
use crate::base::net::{self, Family};
use crate::k8s::object::{self, Invalid, Kind, Metadata, each, raw_object};

pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
pub const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const SUBNETS: &str = "k8s.ovn.org/node-subnets";
const HOST_CIDRS: &str = "k8s.ovn.org/host-cidrs";
const GATEWAY: &str = "k8s.ovn.org/l3-gateway-config";
const CHASSIS: &str = "k8s.ovn.org/node-chassis-id";
const MASQUERADE: &str = "k8s.ovn.org/node-masquerade-subnet";
const OVN_ZONE: &str = "k8s.ovn.org/zone-name";
const TRANSIT: &str = "k8s.ovn.org/node-transit-switch-port-ifaddr";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub labels: BTreeMap<Text, Text>,
    pub ready: bool,
    pub network_unavailable: bool,
    pub cordoned: bool,
    /// The gateway's addresses first.
    pub addresses: Vec<IpAddr>,
    /// The addresses that its status reports, which it need not have on an interface.
    pub reported: Vec<IpAddr>,
    /// The subnets of the links that it is on.
    #[serde(default)]
    pub links: Vec<IpNet>,
    pub pod_subnets: Vec<IpNet>,
    pub chassis: Option<Text>,
    pub gateway: Option<Gateway>,
    pub masquerade_subnets: Vec<IpNet>,
    /// Its addresses on the transit switch, with interconnect.
    pub transit: Vec<IpNet>,
    /// Whether it has an NB to itself.
    pub has_own_nb: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Gateway {
    pub mode: GatewayMode,
    pub bridge: Option<Text>,
    /// The port of the node's external switch that leads to the bridge.
    pub localnet_port: Option<Text>,
    pub node_ports: bool,
    /// The routers of the node's network, one for each family.
    #[serde(default)]
    pub next_hops: Vec<IpAddr>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum GatewayMode {
    Shared,
    Local,
}

impl Node {
    pub fn is_windows(&self) -> bool {
        self.labels.get("kubernetes.io/os").is_some_and(|os| os == "windows")
    }

    /// Whether its Open vSwitch runs on a DPU, out of the node agent's reach.
    pub fn is_dpu_host(&self) -> bool {
        self.labels.contains_key("k8s.ovn.org/dpu-host")
    }

    pub fn is_control_plane(&self) -> bool {
        let roles = ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];
        roles.into_iter().any(|label| self.labels.contains_key(label))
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
        bridge.filter(|bridge| is_name(bridge)).unwrap_or("breth0")
    }

    /// The node's own address on its switch.
    pub fn management_address(&self, family: Family) -> Option<IpAddr> {
        net::host_in(&self.pod_subnets, family, 2)
    }

    pub fn every_address(&self) -> impl Iterator<Item = IpAddr> {
        chain(&self.addresses, &self.reported).copied()
    }

    /// The addresses on which it serves NodePorts.
    pub fn node_port_addresses(&self) -> &[IpAddr] {
        match self.gateway.as_ref().is_none_or(|gateway| gateway.node_ports) {
            true => &self.addresses,
            false => &[],
        }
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

/// An annotation with one entry for each network.
#[derive(Deserialize)]
struct ByNetwork<T> {
    default: Option<T>,
}

/// Old releases of ovn-kubernetes wrote one subnet as a string.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a subnet or a list of subnets")]
enum Subnets {
    One(Text),
    Many(Vec<Text>),
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct RawGateway {
    mode: Option<Text>,
    bridge_id: Option<Text>,
    interface_id: Option<Text>,
    ip_addresses: Option<Vec<Text>>,
    next_hops: Option<Vec<Text>>,
    node_port_enable: Option<Text>,
}

#[derive(Default, Deserialize)]
struct ByFamily {
    ipv4: Option<Text>,
    ipv6: Option<Text>,
}

impl Kind for Node {
    const KIND: &'static str = "Node";
    const GROUP: &'static str = "";
    const PLURAL: &'static str = "nodes";
    const NAMESPACED: bool = false;
    type Raw = Raw;

    fn parse(Raw { metadata, spec, status }: Raw) -> Result<Self, Invalid> {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let gateway = metadata.json::<ByNetwork<RawGateway>>(GATEWAY)?.and_then(|all| all.default);
        let gateway = gateway.unwrap_or_default();
        let chassis = metadata.annotation(CHASSIS).filter(|id| !id.is_empty());
        if chassis.is_some_and(|id| id.contains(char::is_control)) {
            return Err(Invalid::annotation(CHASSIS, "it has a control character"));
        }
        let holds = |kind| {
            status.conditions.iter().flatten().any(|it| it.r#type == kind && it.status == "True")
        };
        let hosts = cidrs(HOST_CIDRS, metadata.json(HOST_CIDRS)?)?.into_iter().sorted();
        let annotated = chain(cidrs(GATEWAY, gateway.ip_addresses.clone())?, hosts).collect_vec();
        let transit = by_family(&metadata, TRANSIT)?;
        let is_own_zone = metadata.annotation(OVN_ZONE).is_none_or(|it| it == metadata.name);
        Ok(Self {
            has_own_nb: is_own_zone && !transit.is_empty(),
            ready: holds("Ready"),
            network_unavailable: holds("NetworkUnavailable"),
            cordoned: spec.unschedulable == Some(true),
            reported: status
                .addresses
                .iter()
                .flatten()
                .filter_map(|entry| net::parse_address(&entry.address))
                .collect(),
            addresses: addresses(&annotated, status.addresses)?,
            links: annotated.iter().map(IpNet::trunc).unique().collect(),
            pod_subnets: pod_subnets(&metadata, spec)?,
            chassis: chassis.map(Text::from),
            gateway: gateway.parse(),
            masquerade_subnets: by_family(&metadata, MASQUERADE)?,
            transit,
            labels: metadata.labels.unwrap_or_default(),
        })
    }
}

impl RawGateway {
    fn parse(self) -> Option<Gateway> {
        let mode = match self.mode?.as_str() {
            "shared" => GatewayMode::Shared,
            "local" => GatewayMode::Local,
            _ => return None,
        };
        let node_ports = self.node_port_enable.as_deref() != Some("false");
        let next_hops = self.next_hops.iter().flatten().filter_map(|it| net::parse_address(it));
        Some(Gateway {
            mode,
            bridge: self.bridge_id,
            localnet_port: self.interface_id,
            node_ports,
            next_hops: next_hops.collect(),
        })
    }
}

fn cidrs(annotation: &str, list: Option<Vec<Text>>) -> Result<Vec<IpNet>, Invalid> {
    each(list, |text| object::cidr(&format!("annotation {annotation}"), &text))
}

fn addresses(annotated: &[IpNet], status: Option<Vec<Address>>) -> Result<Vec<IpAddr>, Invalid> {
    if !annotated.is_empty() {
        return Ok(annotated.iter().map(IpNet::addr).unique().collect());
    }
    let internal = status.into_iter().flatten().filter(|entry| entry.r#type == "InternalIP");
    let internal = internal.map(|entry| object::address("status.addresses", &entry.address));
    internal.process_results(|addresses| addresses.unique().collect())
}

fn pod_subnets(metadata: &Metadata, spec: Spec) -> Result<Vec<IpNet>, Invalid> {
    let subnets = match metadata.json::<ByNetwork<Subnets>>(SUBNETS)?.and_then(|all| all.default) {
        Some(Subnets::One(one)) => cidrs(SUBNETS, Some(vec![one]))?,
        Some(Subnets::Many(many)) => cidrs(SUBNETS, Some(many))?,
        None => {
            let given = spec.pod_cidrs.or(spec.pod_cidr.map(|one| vec![one]));
            each(given, |text| object::cidr("spec.podCIDRs", &text))?
        }
    };
    Ok(subnets.iter().map(IpNet::trunc).collect())
}

fn by_family(metadata: &Metadata, annotation: &str) -> Result<Vec<IpNet>, Invalid> {
    let ByFamily { ipv4, ipv6 } = metadata.json(annotation)?.unwrap_or_default();
    cidrs(annotation, Some(chain(ipv4, ipv6).filter(|cidr| !cidr.is_empty()).collect()))
}
