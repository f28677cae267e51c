//! What each user-defined network has in NB, and the rows that its Services share.

use std::collections::BTreeMap;

use super::groups::Groups;
use super::shared;
use super::work::network_owner;
use crate::base::Text;
use crate::k8s::State;
use crate::nbdb::{Cache, Changes};
use crate::topology::Topology;
use crate::topology::stored::source_range_group;

#[derive(Debug, Default)]
pub struct NetworkRows {
    pub topology: Topology,
    pub groups: Groups,
}

impl NetworkRows {
    /// By the networks' names.
    pub fn of_all(state: &State, cache: &Cache, default: &Topology) -> BTreeMap<Text, Self> {
        let mut all = BTreeMap::new();
        for (_, network) in state.networks.iter() {
            all.entry(network.name.clone()).or_insert_with(|| {
                let topology = default.of_network(network, cache);
                Self { groups: Groups::of_network(network, &topology, cache), topology }
            });
        }
        all
    }

    pub fn gives_same_rows(&self, other: &Self) -> bool {
        self.topology.gives_same_rows(&other.topology) && self.groups == other.groups
    }

    /// Keeps its steering ports, and the port group for its source ranges. A network that has no
    /// datapath has neither.
    pub fn shared(&self, network: &str, cache: &Cache) -> Changes {
        let (owner, mut changes) = (network_owner(network), Changes::default());
        shared::steering_ports(&self.topology, &owner, cache, &mut changes);
        match self.topology.all.is_empty() {
            true => shared::delete_port_groups(&owner, cache, &mut changes),
            false => {
                let group = (source_range_group(network), self.groups.source_ranges);
                shared::port_group(group, &self.topology, &owner, cache, &mut changes);
            }
        }
        changes
    }
}
