//! What ovn-kubernetes writes in a Node's annotations (`util/node_annotations.go`).

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::chain;
use serde::{Deserialize, Serialize};

use crate::kube::object::{self, Invalid, Metadata, each};
use crate::util::{Text, net};

const SUBNETS: &str = "k8s.ovn.org/node-subnets";
const HOST_CIDRS: &str = "k8s.ovn.org/host-cidrs";
const GATEWAY: &str = "k8s.ovn.org/l3-gateway-config";
const CHASSIS: &str = "k8s.ovn.org/node-chassis-id";
const MASQUERADE: &str = "k8s.ovn.org/node-masquerade-subnet";
const OVN_ZONE: &str = "k8s.ovn.org/zone-name";
const TRANSIT: &str = "k8s.ovn.org/node-transit-switch-port-ifaddr";

pub struct NodeAnnotations {
    pub gateway: Option<Gateway>,
    pub chassis: Option<Text>,
    /// The node's addresses with their prefix lengths, the gateway's first.
    pub addresses: Vec<IpNet>,
    pub pod_subnets: Option<Vec<IpNet>>,
    pub masquerade_subnets: Vec<IpNet>,
    /// The node's addresses on the transit switch, with interconnect.
    pub transit: Vec<IpNet>,
    /// Whether the node is an interconnect zone of its own, and so has an NB to itself.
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
    /// The VLAN of the node's network. The frames between the bridge and the external switch have its tag.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vlan: Option<u16>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum GatewayMode {
    Shared,
    Local,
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
    vlan_id: Option<Text>,
}

#[derive(Default, Deserialize)]
struct ByFamily {
    ipv4: Option<Text>,
    ipv6: Option<Text>,
}

impl NodeAnnotations {
    pub fn parse(metadata: &Metadata) -> Result<Self, Invalid> {
        let gateway: RawGateway = of_default_network(metadata, GATEWAY)?.unwrap_or_default();
        let chassis = metadata.annotation(CHASSIS).filter(|id| !id.is_empty());
        if chassis.is_some_and(|id| id.contains(char::is_control)) {
            return Err(Invalid::annotation(CHASSIS, "it has a control character"));
        }
        let mut host_addresses = cidrs(HOST_CIDRS, metadata.json(HOST_CIDRS)?)?;
        host_addresses.sort();
        let gateway_addresses = cidrs(GATEWAY, gateway.ip_addresses.clone())?;
        let transit = by_family(metadata, TRANSIT)?;
        let pod_subnets = match of_default_network(metadata, SUBNETS)? {
            Some(Subnets::One(one)) => Some(cidrs(SUBNETS, Some(vec![one]))?),
            Some(Subnets::Many(many)) => Some(cidrs(SUBNETS, Some(many))?),
            None => None,
        };
        let is_own_zone = metadata.annotation(OVN_ZONE).is_none_or(|zone| zone == metadata.name);
        Ok(Self {
            gateway: gateway.parse(),
            chassis: chassis.map(Text::from),
            addresses: chain(gateway_addresses, host_addresses).collect(),
            pod_subnets,
            masquerade_subnets: by_family(metadata, MASQUERADE)?,
            has_own_nb: is_own_zone && !transit.is_empty(),
            transit,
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
        let next_hops = self.next_hops.iter().flatten().filter_map(|hop| net::parse_address(hop));
        Some(Gateway {
            vlan: self.vlan_id.and_then(|id| id.parse().ok()).filter(|&id| id != 0),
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

fn of_default_network<T: serde::de::DeserializeOwned>(
    metadata: &Metadata,
    annotation: &str,
) -> Result<Option<T>, Invalid> {
    let networks = metadata.json::<ByNetwork<T>>(annotation)?;
    Ok(networks.and_then(|networks| networks.default))
}

fn by_family(metadata: &Metadata, annotation: &str) -> Result<Vec<IpNet>, Invalid> {
    let ByFamily { ipv4, ipv6 } = metadata.json(annotation)?.unwrap_or_default();
    let present = chain(ipv4, ipv6).filter(|cidr| !cidr.is_empty()).collect();
    cidrs(annotation, Some(present))
}
