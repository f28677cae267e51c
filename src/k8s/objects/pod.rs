//! Pods, which are read only to learn whose traffic an egress service steers.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;
use serde::Deserialize;

use crate::base::Text;
use crate::k8s::Labels;
use crate::k8s::object::{self, Invalid, Kind, Metadata, raw_object};

/// ovn-kubernetes writes a Pod's addresses here before the Pod runs, and so before it can send.
const NETWORKS_ANNOTATION: &str = "k8s.ovn.org/pod-networks";

#[derive(Debug, Clone, PartialEq)]
pub struct Pod {
    pub node: Option<Text>,
    /// Its addresses on the pod network: none if it uses the host's, or has ended.
    pub addresses: Vec<IpAddr>,
    /// Whether those are from its status. Before that, they are from [`NETWORKS_ANNOTATION`].
    pub is_reported: bool,
    pub labels: Labels,
}

impl Pod {
    pub fn is_selected_by(&self, selector: &Labels) -> bool {
        !selector.is_empty()
            && selector.iter().all(|(key, value)| self.labels.get(key) == Some(value))
    }
}

#[derive(Deserialize)]
struct Networks {
    default: Option<Attachment>,
}

#[derive(Deserialize)]
struct Attachment {
    ip_addresses: Vec<IpNet>,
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

    fn parse(Raw { metadata, spec, status }: Raw) -> Result<Self, Invalid> {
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
        let mut addresses: Vec<_> =
            given.map(|ip| object::address("status.podIPs", &ip)).try_collect()?;
        let is_reported = !addresses.is_empty();
        if holds && !is_reported {
            let networks = metadata.json::<Networks>(NETWORKS_ANNOTATION).ok().flatten();
            let annotated = networks.and_then(|networks| networks.default).into_iter();
            addresses.extend(annotated.flat_map(|it| it.ip_addresses).map(|it| it.addr()).take(2));
        }
        let labels = metadata.labels.unwrap_or_default();
        Ok(Self { node: spec.node_name, addresses, is_reported, labels })
    }
}
