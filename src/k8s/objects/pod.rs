//! Pods, which are read only to learn who really holds an address.

use std::net::IpAddr;

use itertools::Itertools;
use serde::Deserialize;

use crate::base::Text;
use crate::k8s::object::{self, Invalid, Kind, Metadata, raw_object};

#[derive(Debug, Clone, PartialEq)]
pub struct Pod {
    pub node: Option<Text>,
    /// Its addresses on the pod network: none if it uses the host's, or has ended.
    pub addresses: Vec<IpAddr>,
}

raw_object!(spec: Option<Spec>, status: Option<Status>);

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    node_name: Option<Text>,
    host_network: Option<bool>,
}

#[derive(Default, Deserialize)]
struct Status {
    phase: Option<Text>,
    #[serde(rename = "podIP")]
    pod_ip: Option<Text>,
    #[serde(rename = "podIPs")]
    pod_ips: Option<Vec<PodIp>>,
}

#[derive(Deserialize)]
struct PodIp {
    ip: Text,
}

impl Kind for Pod {
    const KIND: &'static str = "Pod";
    const GROUP: &'static str = "";
    const PLURAL: &'static str = "pods";
    const FIELDS: Option<&'static str> = Some("status.phase!=Succeeded,status.phase!=Failed");
    type Raw = Raw;

    fn parse(Raw { spec, status, .. }: Raw) -> Result<Self, Invalid> {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let holds = spec.host_network != Some(true)
            && !matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let given = status
            .pod_ips
            .into_iter()
            .flatten()
            .map(|entry| entry.ip)
            .chain(status.pod_ip)
            .filter(|_| holds);
        Ok(Self {
            node: spec.node_name,
            addresses: given.map(|ip| object::address("status.podIPs", &ip)).try_collect()?,
        })
    }
}
