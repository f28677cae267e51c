//! `NetworkAttachmentDefinition`s, in which ovn-kubernetes describes a namespace's primary network.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;
use serde::Deserialize;

use crate::base::{Text, is_name};
use crate::k8s::object::{self, Invalid, Kind, Metadata, raw_object, word};

const ID_ANNOTATION: &str = "k8s.ovn.org/network-id";

/// The highest number of a user-defined network.
pub const MOST_NETWORKS: u16 = 4096;

/// A primary user-defined network.
#[derive(Debug, Clone, PartialEq)]
pub struct Network {
    pub name: Text,
    /// Whether all nodes' pods are on one switch.
    pub is_layer2: bool,
    pub subnets: Vec<IpNet>,
    /// What its packet mark and its management port are numbered by, once ovnkube has given it one.
    pub id: Option<u16>,
    /// Whether its nodes reach each other by OVN's tunnels, and the outside by the gateway bridge.
    pub is_plain_overlay: bool,
}

impl Network {
    /// What the names of its rows start with.
    pub fn prefix(&self) -> Text {
        format!("{}_", self.name.replace('-', ".")).into()
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.subnets.iter().any(|subnet| subnet.contains(&address))
    }
}

/// Nothing, if it is not of a primary network of ovn-kubernetes.
#[derive(Debug, Clone, PartialEq)]
pub struct NetworkAttachment(pub Option<Network>);

raw_object!(spec: Option<Spec>);

#[derive(Deserialize)]
struct Spec {
    config: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    r#type: Text,
    role: Text,
    name: Text,
    topology: Text,
    subnets: String,
    transport: Text,
    uplink: Text,
}

impl Kind for NetworkAttachment {
    const KIND: &'static str = "NetworkAttachmentDefinition";
    const GROUP: &'static str = "k8s.cni.cncf.io";
    const PLURAL: &'static str = "network-attachment-definitions";
    const CUSTOM: bool = true;
    type Raw = Raw;

    /// Other plugins' configurations may be anything.
    fn parse(Raw { metadata, spec }: Raw) -> Result<Self, Invalid> {
        const FIELD: &str = "spec.config";
        let config = spec.and_then(|spec| serde_json::from_str(&spec.config?).ok());
        let Config { r#type, role, name, topology, subnets, transport, uplink } =
            config.unwrap_or_default();
        if r#type != "ovn-k8s-cni-overlay" || role != "primary" || name == "default" {
            return Ok(Self(None));
        } else if !is_name(&name) {
            return Err(Invalid::new(FIELD, format_args!("{name:?} cannot name a network")));
        }
        // A layer 3 subnet ends in the length of each node's share.
        let subnet = |text: &str| object::cidr(FIELD, &text.trim().split('/').take(2).join("/"));
        let id = metadata.annotation(ID_ANNOTATION).and_then(|id| id.parse().ok());
        Ok(Self(Some(Network {
            name,
            is_plain_overlay: matches!(transport.as_str(), "" | "geneve") && uplink.is_empty(),
            is_layer2: word(FIELD, Some(&topology), &[("layer3", false), ("layer2", true)])?,
            subnets: subnets.split(',').map(subnet).try_collect()?,
            id: id.filter(|id| (1..=MOST_NETWORKS).contains(id)),
        })))
    }
}
