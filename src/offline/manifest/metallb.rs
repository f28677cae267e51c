//! What a preview of the switch from MetalLB needs of its manifests.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde_json::{Value, json};

/// What a Service without a cluster IP stands for.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum ClusterIps {
    #[default]
    AsGiven,
    /// A Service from git has none, and gets addresses only in the families of its cluster IPs. No row may have these.
    MadeUp,
}

/// Why an object that configures MetalLB is not read.
pub fn why_skipped(kind: &str, object: &Value, metallb_namespace: &str) -> Option<String> {
    let name = object["metadata"]["name"].as_str().unwrap_or_default();
    let is_metallbs =
        object["apiVersion"].as_str().is_some_and(|api| api.starts_with("metallb.io/"));
    let has_old_pools =
        object["data"]["config"].as_str().is_some_and(|config| config.contains("address-pools"));
    let why = match object["metadata"]["namespace"].as_str() {
        _ if kind == "ConfigMap" && has_old_pools => {
            "it is the format before MetalLB 0.13; convert it to resources".into()
        }
        _ if !is_metallbs => return None,
        _ if kind == "AddressPool" => {
            "MetalLB 0.14 removed that kind; make it an IPAddressPool and an advertisement".into()
        }
        Some(namespace) if namespace != metallb_namespace => {
            format!("it is in {namespace}, and --metallb-namespace is {metallb_namespace}")
        }
        _ => return None,
    };
    Some(format!("the {kind} {name} is skipped: {why}"))
}

/// Gives a LoadBalancer Service that has no cluster IP one in each family that it asks for, from reserved ranges.
pub fn add_cluster_ips(service: &mut Value, number: usize) {
    let Some(spec) = service.get_mut("spec").filter(|spec| spec["type"] == "LoadBalancer") else {
        return;
    };
    if !spec["clusterIP"].is_null() || !spec["clusterIPs"].is_null() {
        return;
    }
    let ipv4 = IpAddr::from(Ipv4Addr::from_bits(0xf000_0001 + number as u32));
    let ipv6 = IpAddr::from(Ipv6Addr::from_bits((0x100 << 112) + 1 + number as u128));
    let addresses = match spec["ipFamilies"].as_array() {
        Some(families) => {
            families.iter().map(|family| if family == "IPv6" { ipv6 } else { ipv4 }).collect()
        }
        None if spec["ipFamilyPolicy"]
            .as_str()
            .is_some_and(|policy| policy.ends_with("DualStack")) =>
        {
            vec![ipv4, ipv6]
        }
        None => vec![ipv4],
    };
    spec["clusterIPs"] = json!(addresses);
}
