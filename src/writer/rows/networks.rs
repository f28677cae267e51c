//! What each user-defined network has in NB, and the rows that its Services share.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::groups::Groups;
use super::shared;
use crate::cluster::State;
use crate::nbdb::{Cache, Changes, Uuid};
use crate::topology::Topology;
use crate::topology::stored::{network_owner, source_range_group};
use crate::util::Text;

#[derive(Debug, Default)]
pub struct NetworkRows {
    pub topology: Topology,
    pub groups: Groups,
}

impl NetworkRows {
    /// Finds the rows of every user-defined network, by the network's name.
    pub fn discover_all(state: &State, cache: &Cache, default: &Topology) -> BTreeMap<Text, Self> {
        let mut all = BTreeMap::new();
        for (_, network) in state.networks.iter() {
            all.entry(network.name.clone()).or_insert_with(|| {
                let topology = default.for_network(network, cache);
                Self { groups: Groups::for_network(network, &topology, cache), topology }
            });
        }
        find_connected_port_groups(&mut all);
        all
    }

    pub fn gives_same_rows(&self, other: &Self) -> bool {
        self.topology.gives_same_rows(&other.topology) && self.groups == other.groups
    }

    /// Keeps the network's steering ports, and the port group for its source ranges. A network that has no
    /// datapath has neither.
    pub fn shared(&self, network: &str, cache: &Cache) -> Changes {
        let owner = network_owner(network);
        let mut changes = Changes::default();
        shared::steering_ports(&self.topology, &owner, cache, &mut changes);
        if self.topology.all.is_empty() {
            shared::delete_port_groups(&owner, cache, &mut changes);
        } else {
            let name = source_range_group(network);
            let uuid = self.groups.source_ranges;
            shared::port_group(name, uuid, &self.topology, &owner, cache, &mut changes);
        }
        changes
    }
}

/// Tells each network the port groups of those with which it shares a `ClusterNetworkConnect`.
fn find_connected_port_groups(networks: &mut BTreeMap<Text, NetworkRows>) {
    let mut by_connect_group = BTreeMap::<Uuid, Vec<Uuid>>::new();
    for NetworkRows { groups, .. } in networks.values() {
        for &connect_group in &groups.connect_groups {
            by_connect_group.entry(connect_group).or_default().extend(groups.source_ranges);
        }
    }
    for NetworkRows { groups, .. } in networks.values_mut() {
        let connected = groups.connect_groups.iter().flat_map(|group| &by_connect_group[group]);
        let others = connected.copied().filter(|&uuid| Some(uuid) != groups.source_ranges);
        groups.connected_port_groups = others.unique().collect();
    }
}
