//! Joins the cluster's nodes with their switches and routers.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::{Itertools, chain};

use super::datapaths::{Datapaths, NodeSet, Side};
use super::node::NodeTopology;
use super::{recover, stored};
use crate::cluster::State;
use crate::nbdb::{Cache, Set, Uuid};
use crate::ovnkube::names::{LAYER2_ROUTER, LAYER2_SWITCH};
use crate::ovnkube::{self, Names, Network};
use crate::settings::Settings;
use crate::util::Text;
use crate::util::net::Family;

/// One network: all that a Service's rows depend on, beyond the Services and their slices.
#[derive(Debug, Clone, Default)]
pub struct Topology {
    /// What the names of the network's rows start with. It is empty on the default network.
    pub prefix: Text,
    pub names: Names,
    /// Whether the topology is left empty, because a layer 2 switch has several nodes' pods and so could not
    /// give each node its own backends.
    pub is_switch_shared: bool,
    /// Whether this database is that of one node of an interconnect, which no other is to join.
    pub is_one_node_zone: bool,
    /// The nodes that have a switch or a gateway router in this database, by name.
    pub nodes: Vec<NodeTopology>,
    /// The datapaths of all nodes.
    pub all: Datapaths,
    pub zones: BTreeMap<Text, NodeSet>,
    /// The nodes whose addresses cannot be template variables.
    pub untemplated: NodeSet,
    /// The datapaths on which no port is known through which source ranges could be enforced.
    pub unenforced: Datapaths,
    /// The distributed router. That of a user-defined network is known only in a one-node zone.
    pub cluster_router: Option<Uuid>,
    /// The Services for which ovnkube has egress policies on that router.
    pub rerouted_by_ovnkube: HashSet<Text>,
    /// The values that the schema allows in `Load_Balancer.selection_fields`.
    pub selection_fields: Set<Text>,
    /// Whether some nodes are known only from NB.
    pub has_unknown_nodes: bool,
    /// The masquerade subnets of all nodes. Those of this database's own nodes come first.
    pub masquerade_subnets: Vec<IpNet>,
    max_addresses: [usize; 2],
    by_address: HashMap<IpAddr, usize>,
}

impl Topology {
    pub fn discover(state: &State, cache: &Cache, settings: &Settings) -> Self {
        let names = &settings.names;
        let recovered = recover::unknown_nodes(state, cache, names);
        let known = state.nodes.iter().map(|(name, node)| (name.name.as_str(), node));
        let unknown = recovered.iter().map(|(name, node)| (name.as_str(), node));
        let nodes = known
            .chain(unknown)
            .filter_map(|(name, node)| NodeTopology::find(name, node, cache, names));
        let topology = Self::from_nodes(nodes.sorted_by(|a, b| a.name.cmp(&b.name)).collect());

        let own_nodes = || topology.nodes.iter().filter_map(|node| state.node(&node.name));
        let has_nodes = state.nodes.iter().next().is_some();
        let masquerade_subnets: Vec<IpNet> = if has_nodes {
            let own_first = chain(own_nodes(), state.nodes.iter().map(|(_, node)| node));
            own_first.flat_map(|node| &node.masquerade_subnets).copied().collect()
        } else {
            recover::masquerade_subnets(cache)
        };
        let cluster_router = cache.routers.named(&names.cluster_router).map(|(uuid, _)| uuid);
        let policies = ovnkube::reroute_policies(cache, cluster_router);
        let rerouted = policies.filter_map(|(_, row)| ovnkube::egress_service_of(row));
        Self {
            is_one_node_zone: topology.nodes.len() == 1 && own_nodes().any(|node| node.has_own_nb),
            masquerade_subnets: masquerade_subnets.into_iter().unique().collect(),
            has_unknown_nodes: !recovered.is_empty()
                || state.nodes.names().any(|name| state.nodes.is_malformed(name)),
            names: names.clone(),
            cluster_router,
            rerouted_by_ovnkube: rerouted.map(Text::from).collect(),
            selection_fields: cache.selection_fields.clone(),
            ..topology
        }
    }

    /// The topology of a user-defined network, on the nodes of this default one. That network's source ranges are
    /// enforced once its own port group has the ports.
    pub fn for_network(&self, network: &Network, cache: &Cache) -> Self {
        let prefix = network.prefix();
        let names = Names::for_network(&prefix);
        let switch =
            if network.is_layer2 { Some(names.switch.for_node(LAYER2_SWITCH)) } else { None };
        let nodes =
            self.nodes.iter().filter_map(|node| node.on_network(switch.as_deref(), cache, &names));
        let nodes = nodes.collect_vec();
        let is_switch_shared = network.is_layer2 && nodes.len() > 1;
        let topology = Self::from_nodes(if is_switch_shared { Vec::new() } else { nodes });
        let group = cache.port_groups.named(&stored::source_range_group(&network.name));
        let lacking = |port: fn(&NodeTopology) -> Option<Uuid>| {
            let is_in_group = |node| match (group, port(node)) {
                (Some((_, row)), Some(uuid)) => row.ports.contains(&uuid),
                _ => false,
            };
            NodeSet::matching(topology.nodes.iter().map(|node| !is_in_group(node)))
        };
        let router = if !self.is_one_node_zone {
            None
        } else if network.is_layer2 {
            cache.routers.named(&format!("{prefix}{LAYER2_ROUTER}"))
        } else {
            cache.routers.named(&names.cluster_router)
        };
        Self {
            cluster_router: router.map(|(uuid, _)| uuid),
            unenforced: Datapaths {
                switches: lacking(|node| node.management_port),
                routers: lacking(|node| node.external_port),
            },
            masquerade_subnets: self.masquerade_subnets.clone(),
            selection_fields: self.selection_fields.clone(),
            is_one_node_zone: self.is_one_node_zone,
            prefix,
            names,
            is_switch_shared,
            ..topology
        }
    }

    /// The router that translates what a host sends through a user-defined network's management port.
    pub fn management_router(&self) -> Option<Uuid> {
        if self.prefix.is_empty() { None } else { self.cluster_router }
    }

    /// Builds the sets and indexes of these nodes, which must be sorted by name.
    pub fn from_nodes(nodes: Vec<NodeTopology>) -> Self {
        let having =
            |test: &dyn Fn(&NodeTopology) -> bool| NodeSet::matching(nodes.iter().map(test));
        let in_zone =
            |zone: &Text| (zone.clone(), having(&|node| node.zone.as_ref() == Some(zone)));
        let zones = nodes.iter().filter_map(|node| node.zone.as_ref()).unique();
        let mut by_address = HashMap::new();
        for (position, node) in nodes.iter().enumerate() {
            for &address in &node.addresses {
                by_address.insert(address, position);
            }
        }
        let max_addresses = Family::BOTH.map(|family| {
            let counts = nodes.iter().map(|node| node.node_port_addresses_of(family).count());
            counts.max().unwrap_or(0)
        });
        Self {
            all: Datapaths {
                switches: having(&|node| node.switch.is_some()),
                routers: having(&|node| node.router.is_some()),
            },
            zones: zones.map(in_zone).collect(),
            untemplated: having(&|node| node.chassis.is_none()),
            unenforced: Datapaths {
                switches: having(&|node| node.management_port.is_none()),
                routers: having(&|node| node.external_port.is_none()),
            },
            max_addresses,
            by_address,
            nodes,
            ..Self::default()
        }
    }

    pub fn gives_same_rows(&self, other: &Self) -> bool {
        self.nodes == other.nodes
            && self.unenforced == other.unenforced
            && self.is_switch_shared == other.is_switch_shared
            && self.is_one_node_zone == other.is_one_node_zone
            && self.cluster_router == other.cluster_router
            && self.masquerade_subnets == other.masquerade_subnets
    }

    /// Why the topology has no nodes.
    pub fn why_empty(&self) -> &'static str {
        if self.prefix.is_empty() {
            "NB has no node's switch or router; check --switch-name and --gateway-router-name"
        } else if self.is_switch_shared {
            "it is not served, because its layer 2 network has several nodes in this NB; that needs interconnect with one node in each zone"
        } else {
            "NB has no switch or router of its network"
        }
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.nodes.binary_search_by(|node| node.name.as_str().cmp(name)).ok()
    }

    /// The node that has this node address.
    pub fn node_at(&self, address: IpAddr) -> Option<usize> {
        self.by_address.get(&address).copied()
    }

    pub fn every_node(&self) -> NodeSet {
        &self.all.switches | &self.all.routers
    }

    /// Whether the node's pods are on a switch of this database.
    pub fn has_switch_of(&self, name: &str) -> bool {
        self.position(name).is_some_and(|node| self.all.switches.has(node))
    }

    /// One node's switch or gateway router.
    pub fn datapath(&self, node: usize, side: Side) -> Option<Uuid> {
        match side {
            Side::Switch => self.nodes[node].switch,
            Side::Router => self.nodes[node].router,
        }
    }

    /// The most addresses of a family on which any node serves NodePorts.
    pub fn max_addresses(&self, family: Family) -> usize {
        self.max_addresses[family as usize]
    }
}
