//! Finds out whether Open vSwitch enforces an address's source ranges yet.
//!
//! In shared gateway mode, ovnkube's flows pass a Service's traffic to OVN without the host seeing it. Only
//! our ACL stops a barred client then, and that may be installed later than ovnkube's load balancer.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use crate::topology::stored::SOURCE_RANGE_PRIORITY;
use crate::util::command::run;
use crate::util::net::{Family, covering_subnet};
use crate::util::ovs::OpenVswitch;

/// ovn-northd adds this to an ACL's priority (`OVN_ACL_PRI_OFFSET`).
const FLOW_PRIORITY_OFFSET: i64 = 1000;

/// The addresses among these for which the switch has a flow of our ACLs.
pub async fn with_acl_flows(
    ovs: &OpenVswitch,
    addresses: &BTreeSet<IpAddr>,
) -> anyhow::Result<BTreeSet<IpAddr>> {
    let switch = &format!("unix:{}", ovs.openflow_socket().display());
    let mut found = HashSet::new();
    for family in Family::BOTH {
        // One `dump-flows` finds the flows of all these addresses.
        let Some(subnet) = covering_subnet(addresses, family) else { continue };
        let filter = match family {
            Family::IPv4 => format!("ip,nw_dst={subnet}"),
            Family::IPv6 => format!("ipv6,ipv6_dst={subnet}"),
        };
        let arguments = [
            "--timeout=5",
            "-OOpenFlow15",
            "--no-stats",
            "--no-names",
            "dump-flows",
            switch,
            &filter,
        ];
        found.extend(acl_destinations(&run("ovs-ofctl", &arguments, "").await?));
    }
    Ok(addresses.iter().copied().filter(|address| found.contains(address)).collect())
}

fn acl_destinations(flows: &str) -> Vec<IpAddr> {
    let priority = format!("priority={},", SOURCE_RANGE_PRIORITY + FLOW_PRIORITY_OFFSET);
    let acl_flows = flows.lines().filter(|flow| flow.contains(&priority));
    let mut destinations = Vec::new();
    for field in acl_flows.flat_map(|flow| flow.split([',', ' '])) {
        if let Some(value) = field.strip_prefix("nw_dst=").or(field.strip_prefix("ipv6_dst="))
            && let Ok(address) = value.parse::<IpAddr>()
        {
            destinations.push(address);
        }
    }
    destinations
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ip;

    #[test]
    fn only_the_flows_of_our_acls_count() {
        let flows = " table=17, priority=2100,tcp,metadata=0x3,nw_src=0.0.0.0/1,nw_dst=192.0.2.1 actions=drop
             table=17, priority=2100,tcp6,ipv6_dst=2001:db8::1,tp_dst=80 actions=conjunction(5,1/2)
             table=20, priority=120,tcp,nw_dst=192.0.2.2,tp_dst=80 actions=group:1";
        assert_eq!(acl_destinations(flows), [ip("192.0.2.1"), ip("2001:db8::1")]);
    }

    #[test]
    fn one_subnet_covers_all_addresses_of_a_family() {
        let addresses = ["192.0.2.1", "192.0.2.9", "2001:db8::1"].map(ip).into();
        let subnets =
            Family::BOTH.map(|family| covering_subnet(&addresses, family).unwrap().to_string());
        assert_eq!(subnets, ["192.0.2.0/28", "2001:db8::1/128"]);
    }
}
