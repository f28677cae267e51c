//! Pods, which are read only to learn whose traffic an egress service steers.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;
use serde::Deserialize;

use crate::kube::Labels;
use crate::kube::object::{self, Invalid, Kind, Metadata, raw_object};
use crate::ovnkube::keys::POD_NETWORKS_ANNOTATION;
use crate::util::Text;

/// A Pod has at most one address of each family.
const MAX_ANNOTATED_ADDRESSES: usize = 2;

#[derive(Debug, Clone, PartialEq)]
pub struct Pod {
    pub node: Option<Text>,
    /// The Pod's addresses on the pod network. A Pod that uses the host's network, or has ended, has none.
    pub addresses: Vec<IpAddr>,
    /// Whether the addresses are from the Pod's status. Until the kubelet reports them there, they are from
    /// [`POD_NETWORKS_ANNOTATION`].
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
        let spec = spec.unwrap_or_default();
        let status = status.unwrap_or_default();
        let uses_host_network = spec.host_network == Some(true);
        let has_ended = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));

        let mut addresses = Vec::new();
        let mut is_reported = false;
        if !uses_host_network && !has_ended {
            addresses = reported_addresses(status)?;
            is_reported = !addresses.is_empty();
            if !is_reported {
                addresses = annotated_addresses(&metadata);
            }
        }
        let labels = metadata.labels.unwrap_or_default();
        Ok(Self { node: spec.node_name, addresses, is_reported, labels })
    }
}

fn reported_addresses(status: Status) -> Result<Vec<IpAddr>, Invalid> {
    let listed = status.pod_ips.into_iter().flatten().map(|entry| entry.ip);
    listed.chain(status.pod_ip).map(|ip| object::address("status.podIPs", &ip)).try_collect()
}

/// The addresses that ovn-kubernetes gave the Pod on the default network. A malformed annotation gives none.
fn annotated_addresses(metadata: &Metadata) -> Vec<IpAddr> {
    let networks = metadata.json::<Networks>(POD_NETWORKS_ANNOTATION).ok().flatten();
    let Some(attachment) = networks.and_then(|networks| networks.default) else {
        return Vec::new();
    };
    attachment.ip_addresses.iter().map(IpNet::addr).take(MAX_ANNOTATED_ADDRESSES).collect()
}
