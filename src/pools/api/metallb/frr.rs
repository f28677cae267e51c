//! The part of frr-k8s' `FRRConfiguration` that the agent writes.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::peer::{BfdTimers, DynamicAsn, SecretReference};
use crate::kube::Selector;
use crate::kube::object::{self, Invalid, Kind, Metadata, raw_object};
use crate::pools::api::password::Password;
use crate::util::text::digest;
use crate::util::{AGENT, Name, Text};

/// The label selector for the `FRRConfiguration`s that the agent has made.
pub const MANAGED: &str = "app.kubernetes.io/managed-by=ovn-nb-agent";
const MAX_NAME_LENGTH: usize = 253;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FrrConfiguration {
    pub node_selector: Selector,
    pub bgp: Bgp,
    pub raw: Option<RawConfig>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Bgp {
    pub routers: Vec<Router>,
    pub bfd_profiles: Vec<BfdProfile>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Router {
    pub asn: u32,
    pub id: Option<Ipv4Addr>,
    pub vrf: Option<Text>,
    pub prefixes: Vec<IpNet>,
    pub neighbors: Vec<Neighbor>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Neighbor {
    pub asn: Option<u32>,
    #[serde(rename = "dynamicASN")]
    pub dynamic_asn: Option<DynamicAsn>,
    pub address: Option<IpAddr>,
    pub interface: Option<Text>,
    #[serde(rename = "sourceaddress")]
    pub source_address: Option<IpAddr>,
    pub port: Option<u16>,
    pub password: Option<Password>,
    pub password_secret: Option<SecretReference>,
    pub hold_time: Option<Text>,
    pub keepalive_time: Option<Text>,
    pub connect_time: Option<Text>,
    pub ebgp_multi_hop: bool,
    pub bfd_profile: Option<Text>,
    pub enable_graceful_restart: bool,
    pub dual_stack_address_family: bool,
    pub to_advertise: ToAdvertise,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ToAdvertise {
    pub allowed: Allowed,
    pub with_local_pref: Vec<WithLocalPref>,
    pub with_community: Vec<WithCommunity>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Allowed {
    pub prefixes: Vec<IpNet>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WithLocalPref {
    pub local_pref: u32,
    pub prefixes: Vec<IpNet>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct WithCommunity {
    pub community: String,
    pub prefixes: Vec<IpNet>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BfdProfile {
    pub name: Text,
    #[serde(flatten)]
    pub timers: BfdTimers,
}

/// Lines of FRR's own configuration.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RawConfig {
    pub raw_config: String,
}

impl FrrConfiguration {
    pub fn name_for(node: &str, namespace: &str) -> Name {
        let mut name = format!("{AGENT}-{node}");
        if name.len() > MAX_NAME_LENGTH {
            name = format!("{AGENT}-{}", digest(node));
        }
        Name::new(namespace, &name)
    }

    /// Whether this configuration advertises the prefix to any neighbour. A standby's prefixes do not count.
    pub fn advertises(&self, prefix: IpNet) -> bool {
        let mut neighbors = self.bgp.routers.iter().flat_map(|router| &router.neighbors);
        neighbors
            .any(|neighbor| neighbor.to_advertise.allowed.prefixes.binary_search(&prefix).is_ok())
    }

    pub fn object(&self, name: &Name) -> Value {
        let labels: Value = MANAGED.split_once('=').into_iter().collect();
        json!({
            "apiVersion": format!("{}/{}", Self::GROUP, Self::VERSION), "kind": Self::KIND,
            "metadata": {"namespace": name.namespace, "name": name.name, "labels": labels},
            "spec": self,
        })
    }
}

/// Whether one of an `FRRConfiguration`'s neighbours has its password from a Secret.
pub fn names_secret(configuration: &Value) -> bool {
    let routers = configuration["spec"]["bgp"]["routers"].as_array().into_iter().flatten();
    let mut neighbors = routers.filter_map(|router| router["neighbors"].as_array()).flatten();
    neighbors.any(|neighbor| neighbor["passwordSecret"]["name"].is_string())
}

raw_object!(spec: Option<Value>);

impl Kind for FrrConfiguration {
    const KIND: &'static str = "FRRConfiguration";
    const GROUP: &'static str = "frrk8s.metallb.io";
    const VERSION: &'static str = "v1beta1";
    const PLURAL: &'static str = "frrconfigurations";
    const CUSTOM: bool = true;
    const LABELLED: Option<&'static str> = Some(MANAGED);
    type Raw = Raw;

    fn parse(raw: Raw) -> Result<Self, Invalid> {
        object::spec(raw.spec.unwrap_or_default())
    }
}
