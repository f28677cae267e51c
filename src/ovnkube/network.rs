//! `NetworkAttachmentDefinition`s, in which ovn-kubernetes describes a namespace's primary network.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;
use serde::Deserialize;

use crate::kube::object::{self, Invalid, Kind, Metadata, raw_object, word};
use crate::util::{Text, is_name};

const ID_ANNOTATION: &str = "k8s.ovn.org/network-id";

/// The highest number of a user-defined network.
pub const MAX_NETWORKS: u16 = 4096;

/// A primary user-defined network.
#[derive(Debug, Clone, PartialEq)]
pub struct Network {
    pub name: Text,
    /// Whether all nodes' pods are on one switch.
    pub is_layer2: bool,
    pub subnets: Vec<IpNet>,
    /// The number in the network's packet mark and management port, once ovnkube has given it one.
    pub id: Option<u16>,
    /// Whether the network's nodes reach each other by OVN's tunnels, and the outside by the gateway bridge.
    pub is_plain_overlay: bool,
}

impl Network {
    /// What the names of the network's rows start with.
    pub fn prefix(&self) -> Text {
        format!("{}_", self.name.replace('-', ".")).into()
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.subnets.iter().any(|subnet| subnet.contains(&address))
    }
}

/// The network that a definition describes, or `None` if that is not a primary network of ovn-kubernetes.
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

    /// A configuration that cannot be read is no error, because other plugins' configurations may be anything.
    fn parse(Raw { metadata, spec }: Raw) -> Result<Self, Invalid> {
        const FIELD: &str = "spec.config";
        let config = spec.and_then(|spec| serde_json::from_str(&spec.config?).ok());
        let Config { r#type, role, name, topology, subnets, transport, uplink } =
            config.unwrap_or_default();
        if r#type != "ovn-k8s-cni-overlay" || role != "primary" || name == "default" {
            return Ok(Self(None));
        }
        if !is_name(&name) {
            return Err(Invalid::new(FIELD, format_args!("{name:?} cannot name a network")));
        }
        // A layer 3 subnet ends in the length of each node's share.
        let parse_subnet = |text: &str| {
            let without_share = text.trim().split('/').take(2).join("/");
            object::cidr(FIELD, &without_share)
        };
        let id = metadata.annotation(ID_ANNOTATION).and_then(|id| id.parse().ok());
        Ok(Self(Some(Network {
            name,
            is_plain_overlay: matches!(transport.as_str(), "" | "geneve") && uplink.is_empty(),
            is_layer2: word(FIELD, Some(&topology), &[("layer3", false), ("layer2", true)])?,
            subnets: subnets.split(',').map(parse_subnet).try_collect()?,
            id: id.filter(|id| (1..=MAX_NETWORKS).contains(id)),
        })))
    }
}
