//! The groups through which rows are attached.

use compact_str::format_compact;

use crate::base::settings::Served;
use crate::base::{AGENT, Text};
use crate::k8s::Network;
use crate::nbdb::models::{LoadBalancerGroup, LogicalRouter, LogicalSwitch, PortGroup};
use crate::nbdb::{Cache, GROUP_PREFIX, Slot, Uuid, token_group};
use crate::topology::stored::{SOURCE_RANGE_GROUP, source_range_group};
use crate::topology::{Datapaths, NodeSet, Side, Topology, ovnkube};

/// ovnkube detaches any other group from its switches and routers.
const OVNKUBE_GROUPS: [&str; 3] =
    ["clusterLBGroup", "clusterSwitchLBGroup", "clusterRouterLBGroup"];

const SIDES: [(Side, &str); 2] = [(Side::Switch, "switches"), (Side::Router, "routers")];

#[derive(Debug, Clone, PartialEq)]
pub struct Group {
    pub name: Text,
    pub uuid: Uuid,
    pub datapaths: Datapaths,
}

impl Group {
    pub fn is_ours(&self) -> bool {
        self.name.starts_with(GROUP_PREFIX)
    }
}

/// One that is missing from NB has a fresh UUID, under which it is to be made.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Groups {
    /// The widest first.
    pub of_load_balancers: Vec<Group>,
    /// The port group on which source range ACLs hang. A user-defined network has none until that
    /// is in NB.
    pub source_ranges: Option<Uuid>,
}

impl Groups {
    pub fn choose(topology: &Topology, cache: &Cache, served: Served) -> Self {
        let port_group = cache.port_groups.named(SOURCE_RANGE_GROUP);
        Self {
            of_load_balancers: choose(topology, cache, served),
            source_ranges: Some(port_group.map_or_else(Uuid::new_v4, |(uuid, _)| uuid)),
        }
    }

    /// On a user-defined network only ovnkube's groups are used.
    pub fn of_network(network: &Network, topology: &Topology, cache: &Cache) -> Self {
        let port_group = cache.port_groups.named(&source_range_group(&network.name));
        Self {
            of_load_balancers: borrowed(topology, cache),
            source_ranges: port_group.map(|(uuid, _)| uuid),
        }
    }

    pub fn get(&self, uuid: Uuid) -> Option<&Group> {
        self.of_load_balancers.iter().find(|group| group.uuid == uuid)
    }

    pub fn acl_slot(&self) -> Option<Slot> {
        Some(Slot::of::<PortGroup>(self.source_ranges?, "acls"))
    }

    pub fn all_exist(&self, cache: &Cache) -> bool {
        self.source_ranges.is_some_and(|uuid| cache.port_groups.get(uuid).is_some())
            && self.of_load_balancers.iter().all(|group| cache.groups.get(group.uuid).is_some())
    }

    /// Whether groups of the agent's wait to be emptied and deleted.
    pub fn has_unused(&self, cache: &Cache) -> bool {
        ours(cache).any(|(uuid, _)| self.get(uuid).is_none())
    }

    /// The references that put a load balancer on exactly these datapaths: through each group
    /// whose datapaths all need it, and directly for the rest.
    pub fn attach(&self, topology: &Topology, needed: &Datapaths) -> Vec<Slot> {
        let (mut rest, mut references) = (needed.clone(), Vec::new());
        for group in &self.of_load_balancers {
            if !group.datapaths.is_empty() && rest.contains(&group.datapaths) {
                rest.remove(&group.datapaths);
                references.push(Slot::of::<LoadBalancerGroup>(group.uuid, "load_balancer"));
            }
        }
        references.extend(slots(topology, &rest, "load_balancer"));
        references
    }
}

/// A column of each of these datapaths.
pub fn slots(
    topology: &Topology,
    datapaths: &Datapaths,
    column: &'static str,
) -> impl Iterator<Item = Slot> {
    datapaths.iter().filter_map(move |(node, side)| {
        let slot = if side == Side::Switch {
            Slot::of::<LogicalSwitch>
        } else {
            Slot::of::<LogicalRouter>
        };
        Some(slot(topology.datapath(node, side)?, column))
    })
}

fn choose(topology: &Topology, cache: &Cache, served: Served) -> Vec<Group> {
    let borrowed = borrowed(topology, cache);
    let ovnkube_serves =
        || cache.load_balancers.iter().any(|(_, row)| ovnkube::service_of(row).is_some());
    if !borrowed.is_empty() && (served == Served::Labelled || ovnkube_serves()) {
        return borrowed;
    }
    let zones = topology.zones.iter().map(|(zone, nodes)| (format!("zone_{zone}_"), nodes.clone()));
    let unzoned = topology.zones.values().fold(topology.every_node(), |rest, zone| &rest - zone);
    let unzoned =
        (!unzoned.is_empty() && !topology.zones.is_empty()).then(|| ("unzoned_".into(), unzoned));
    let scopes = [(String::new(), topology.every_node())].into_iter().chain(zones).chain(unzoned);
    let own = |scope: &str, nodes: &NodeSet, (side, plural)| {
        let name = format_compact!("{GROUP_PREFIX}{scope}{plural}");
        let uuid = cache.groups.named(&name).map_or_else(Uuid::new_v4, |(uuid, _)| uuid);
        Group { name, uuid, datapaths: topology.all.of(nodes).on(side) }
    };
    scopes.flat_map(|(scope, nodes)| SIDES.map(|side| own(&scope, &nodes, side))).collect()
}

fn borrowed(topology: &Topology, cache: &Cache) -> Vec<Group> {
    let names = OVNKUBE_GROUPS.iter().map(|name| format!("{}{name}", topology.prefix));
    names.filter_map(|name| borrow(&name, topology, cache)).collect()
}

fn borrow(name: &str, topology: &Topology, cache: &Cache) -> Option<Group> {
    let (uuid, _) = cache.groups.named(name)?;
    let has = |datapath: Option<Uuid>| {
        datapath.is_some_and(|row| cache.parents(uuid).binary_search(&row).is_ok())
    };
    let datapaths = Datapaths {
        switches: NodeSet::matching(topology.nodes.iter().map(|node| has(node.switch))),
        routers: NodeSet::matching(topology.nodes.iter().map(|node| has(node.router))),
    };
    Some(Group { name: name.into(), uuid, datapaths })
}

/// The agent's groups in NB, but for the writer's token.
pub fn ours(cache: &Cache) -> impl Iterator<Item = (Uuid, &LoadBalancerGroup)> {
    cache.groups.iter().filter(|(_, row)| row.is_ours() && row.name != token_group(AGENT))
}
