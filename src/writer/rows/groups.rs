//! The groups through which rows are attached.

use compact_str::format_compact;
use itertools::chain;

use crate::nbdb::models::{LoadBalancerGroup, LogicalRouter, LogicalSwitch, PortGroup};
use crate::nbdb::{Cache, ColumnRef, GROUP_PREFIX, Uuid, token_group};
use crate::ovnkube::names::{CONNECT_GROUP_PREFIX, LOAD_BALANCER_GROUPS};
use crate::ovnkube::{self, Network};
use crate::settings::Served;
use crate::topology::stored::{SOURCE_RANGE_GROUP, source_range_group};
use crate::topology::{Datapaths, NodeSet, Side, Topology};
use crate::util::{AGENT, Text};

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

/// The groups of one network. A group that is missing from NB has a fresh UUID, under which it is to be made.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Groups {
    /// The load balancer groups, with the widest first.
    pub load_balancer_groups: Vec<Group>,
    /// The port group to which source range ACLs are attached. A user-defined network has none until that
    /// is in NB.
    pub source_ranges: Option<Uuid>,
    /// The groups through which `ClusterNetworkConnect`s share this network's Services with other networks.
    pub connect_groups: Vec<Uuid>,
    /// The port groups of those other networks.
    pub connected_port_groups: Vec<Uuid>,
}

impl Groups {
    pub fn choose(topology: &Topology, cache: &Cache, served: Served) -> Self {
        let port_group = cache.port_groups.named(SOURCE_RANGE_GROUP);
        Self {
            load_balancer_groups: choose(topology, cache, served),
            source_ranges: Some(port_group.map_or_else(Uuid::new_v4, |(uuid, _)| uuid)),
            ..Self::default()
        }
    }

    /// On a user-defined network only ovnkube's groups are used.
    pub fn for_network(network: &Network, topology: &Topology, cache: &Cache) -> Self {
        let port_group = cache.port_groups.named(&source_range_group(&network.name));
        Self {
            load_balancer_groups: borrowed(topology, cache),
            source_ranges: port_group.map(|(uuid, _)| uuid),
            connect_groups: connect_groups(topology, cache),
            connected_port_groups: Vec::new(),
        }
    }

    pub fn get(&self, uuid: Uuid) -> Option<&Group> {
        self.load_balancer_groups.iter().find(|group| group.uuid == uuid)
    }

    pub fn acl_column(&self) -> Option<ColumnRef> {
        Some(ColumnRef::of::<PortGroup>(self.source_ranges?, "acls"))
    }

    /// The columns that put a Service's ACL on every network that has the Service's rows.
    pub fn service_acl_columns(&self) -> Vec<ColumnRef> {
        let port_groups = chain(&self.source_ranges, &self.connected_port_groups);
        port_groups.map(|&uuid| ColumnRef::of::<PortGroup>(uuid, "acls")).collect()
    }

    /// The columns that share a load balancer with the connected networks.
    pub fn connect_columns(&self) -> impl Iterator<Item = ColumnRef> {
        let groups = self.connect_groups.iter();
        groups.map(|&uuid| ColumnRef::of::<LoadBalancerGroup>(uuid, "load_balancer"))
    }

    pub fn all_exist(&self, cache: &Cache) -> bool {
        self.source_ranges.is_some_and(|uuid| cache.port_groups.get(uuid).is_some())
            && self.load_balancer_groups.iter().all(|group| cache.groups.get(group.uuid).is_some())
    }

    /// Whether groups of the agent's wait to be emptied and deleted.
    pub fn has_unused(&self, cache: &Cache) -> bool {
        ours(cache).any(|(uuid, _)| self.get(uuid).is_none())
    }

    /// The references that put a load balancer on exactly these datapaths: through each group
    /// whose datapaths all need it, and directly for the rest.
    pub fn attach(&self, topology: &Topology, needed: &Datapaths) -> Vec<ColumnRef> {
        let mut rest = needed.clone();
        let mut references = Vec::new();
        for group in &self.load_balancer_groups {
            if !group.datapaths.is_empty() && rest.contains(&group.datapaths) {
                rest.remove(&group.datapaths);
                references.push(ColumnRef::of::<LoadBalancerGroup>(group.uuid, "load_balancer"));
            }
        }
        references.extend(column_refs(topology, &rest, "load_balancer"));
        references
    }
}

/// A column of each of these datapaths.
pub fn column_refs(
    topology: &Topology,
    datapaths: &Datapaths,
    column: &'static str,
) -> impl Iterator<Item = ColumnRef> {
    datapaths.iter().filter_map(move |(node, side)| {
        let column_ref = if side == Side::Switch {
            ColumnRef::of::<LogicalSwitch>
        } else {
            ColumnRef::of::<LogicalRouter>
        };
        Some(column_ref(topology.datapath(node, side)?, column))
    })
}

fn choose(topology: &Topology, cache: &Cache, served: Served) -> Vec<Group> {
    let borrowed = borrowed(topology, cache);
    let ovnkube_serves =
        || cache.load_balancers.iter().any(|(_, row)| ovnkube::service_of(row).is_some());
    if !borrowed.is_empty() && (served == Served::Labelled || ovnkube_serves()) {
        return borrowed;
    }
    let mut groups = Vec::new();
    let mut add_groups = |scope: &str, nodes: &NodeSet| {
        for (side, plural) in SIDES {
            let name = format_compact!("{GROUP_PREFIX}{scope}{plural}");
            let uuid = cache.groups.named(&name).map_or_else(Uuid::new_v4, |(uuid, _)| uuid);
            groups.push(Group { name, uuid, datapaths: topology.all.on_nodes(nodes).on(side) });
        }
    };
    add_groups("", &topology.every_node());
    let mut unzoned = topology.every_node();
    for (zone, nodes) in &topology.zones {
        add_groups(&format!("zone_{zone}_"), nodes);
        unzoned = &unzoned - nodes;
    }
    if !unzoned.is_empty() && !topology.zones.is_empty() {
        add_groups("unzoned_", &unzoned);
    }
    groups
}

/// ovnkube's own load balancer groups on this network, as far as NB has them.
fn borrowed(topology: &Topology, cache: &Cache) -> Vec<Group> {
    let names = LOAD_BALANCER_GROUPS.iter().map(|name| format!("{}{name}", topology.prefix));
    names.filter_map(|name| borrow(&name, topology, cache)).collect()
}

/// The groups of `ClusterNetworkConnect`s on a network's switch. ovnkube makes them only with one node in each zone.
fn connect_groups(topology: &Topology, cache: &Cache) -> Vec<Uuid> {
    let [node] = &topology.nodes[..] else { return Vec::new() };
    let Some(switch) = node.switch.and_then(|uuid| cache.switches.get(uuid)) else {
        return Vec::new();
    };
    let is_connect_group = |uuid: &Uuid| {
        cache.groups.get(*uuid).is_some_and(|group| group.name.starts_with(CONNECT_GROUP_PREFIX))
    };
    switch.load_balancer_group.iter().copied().filter(is_connect_group).collect()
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
