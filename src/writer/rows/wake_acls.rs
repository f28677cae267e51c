//! The ACLs that pass an idled Service's new connections to the node agent, before a load balancer rejects them.
//!
//! ovnkube uses the load balancers' option `event` for this. But that leaves a row in SB for each VIP, which only
//! an ovnkube with `--ovn-empty-lb-events` deletes.

use std::collections::BTreeMap;

use compact_str::format_compact;
use itertools::Itertools;

use super::view::View;
use crate::cluster::Frontend;
use crate::nbdb::diff::{Attached, Desired, ROLE_KEY};
use crate::nbdb::models::{Acl, Meter, MeterBand};
use crate::services::Model;
use crate::topology::Topology;
use crate::topology::stored::{SOURCE_RANGE_PRIORITY, service_owner, wake_acl};
use crate::util::net::Protocol;
use crate::util::ports::PortRanges;

/// A client that the source ranges bar wakes nothing.
const PRIORITY: i64 = SOURCE_RANGE_PRIORITY - 1;
/// ovn-controller logs a line for each packet. Each Service has its own meter, so a flood keeps no other asleep.
const PACKETS_PER_SECOND: i64 = 10;

/// Adds the ACLs and the meter of a Service that is idled. `network` is the view of the Service's own network.
pub fn add(model: &Model, network: View, desired: &mut Desired) {
    let mut destinations = BTreeMap::<_, Vec<String>>::new();
    for served in model.frontends.iter().filter(|served| served.wakes) {
        let frontend = served.frontend;
        if let (Some(ranges), Some(address)) = (&served.ranges, frontend.address) {
            for protocol in Protocol::ALL {
                let ports: PortRanges =
                    ranges.served.iter().filter(|range| range.protocol == protocol).collect();
                if !ports.is_empty() {
                    let ip = frontend.family.version();
                    let destination =
                        format!("(ip{ip}.dst == {address} && ({}))", ports.ovn_match("dst"));
                    destinations.entry((protocol, frontend.family)).or_default().push(destination);
                }
            }
        } else if let Some(destination) = destination_match(frontend, network.topology) {
            destinations
                .entry((frontend.protocol(), frontend.family))
                .or_default()
                .push(destination);
        }
    }
    if destinations.is_empty() || !network.cache.has_meters {
        return;
    }
    let columns = network.groups.service_acl_columns();
    if columns.is_empty() {
        return;
    }

    let name = wake_acl(model.name);
    let external_ids = service_owner(model.name).external_ids();
    for ((protocol, family), destinations) in destinations {
        let mut condition = format_compact!("({})", destinations.join(" || "));
        // Only a SYN matches, so a pod that is shutting down keeps its connections.
        if protocol == Protocol::Tcp {
            condition += " && tcp.flags == 0x2/0x12";
        }
        let role = format!("wake_{}_v{}", protocol.keyword(), family.version());
        let row = Acl {
            name: Some(name.clone()),
            priority: PRIORITY,
            direction: "from-lport".into(),
            condition,
            action: "drop".into(),
            log: true,
            meter: Some(name.clone()),
            external_ids: external_ids.clone().with(ROLE_KEY, &role),
            ..Acl::default()
        };
        desired.acls.push(Attached { row, to: columns.clone() });
    }
    let meter = Meter { name, unit: "pktps".into(), external_ids, ..Meter::default() };
    let rate = PACKETS_PER_SECOND;
    desired.meters.push((meter, MeterBand { action: "drop".into(), rate, burst_size: rate }));
}

/// Matches a frontend's packets. Returns `None` for a NodePort that no node of this NB has an address for.
fn destination_match(frontend: Frontend, topology: &Topology) -> Option<String> {
    let addresses = match frontend.address {
        Some(address) => vec![address],
        None => {
            let nodes = topology.nodes.iter();
            nodes.flat_map(|node| node.node_port_addresses_of(frontend.family)).collect()
        }
    };
    if addresses.is_empty() {
        return None;
    }
    let ip = frontend.family.version();
    let addresses = addresses.iter().join(", ");
    let protocol = frontend.protocol().keyword();
    Some(format!("(ip{ip}.dst == {{{addresses}}} && {protocol}.dst == {})", frontend.port))
}
