//! A cluster's rows, rendered for a database that has each node's switch and router.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use itertools::Itertools;

use super::cluster::Cluster;
use crate::nbdb::diff::Desired;
use crate::nbdb::models::LoadBalancer;
use crate::nbdb::{Cache, Uuid};
use crate::topology::stored::address_variable;
use crate::topology::{NodeTopology, Side, Topology};
use crate::util::Name;
use crate::writer::rows::{Derived, Groups, View};

pub struct Rendered {
    pub derived: Derived,
    /// A frozen Service keeps what it had.
    pub rows: BTreeMap<Name, Desired>,
}

impl Rendered {
    pub fn new(cluster: &Cluster) -> Self {
        let nodes = cluster.state.nodes.iter().enumerate().map(|(at, (name, node))| {
            let row = |table| Some(Uuid::from_u64_pair(table, at as u64));
            NodeTopology {
                name: name.name.clone(),
                zone: node.zone().map(Into::into),
                addresses: node.addresses.clone(),
                serves_node_ports: true,
                chassis: node.chassis.clone(),
                switch: row(1),
                router: row(2),
                management_port: row(3),
                external_port: row(4),
                steering_switch: row(5),
                gateway_mode: node.gateway_mode(),
            }
        });
        let topology = Topology::from_nodes(nodes.collect());
        let mut groups = Groups::choose(&topology, &Cache::default(), cluster.settings.services);
        groups.source_ranges = Some(Uuid::nil());
        for (at, group) in groups.load_balancer_groups.iter_mut().enumerate() {
            group.uuid = Uuid::from_u64_pair(6, at as u64);
        }
        let derived = Derived { topology, groups, ..Derived::default() };
        let mut rendered = Self { derived, rows: BTreeMap::new() };
        rendered.update(cluster, cluster.state.services.names());
        rendered
    }

    pub fn update<'a>(&mut self, cluster: &Cluster, dirty: impl Iterator<Item = &'a Name>) {
        let cache = Cache::default();
        let view = View {
            foreign: &cluster.foreign,
            ..self.derived.view(&cluster.state, &cache, &cluster.settings)
        };
        for name in dirty {
            match view.service_rows(name).desired {
                Some(rows) if rows.load_balancers.is_empty() => drop(self.rows.remove(name)),
                Some(rows) => drop(self.rows.insert(name.clone(), rows)),
                None => {}
            }
        }
    }

    /// The TCP row for a VIP on a node's switch or router, with its backends. Several are a fault.
    #[track_caller]
    pub fn serving(&self, node: &str, side: Side, vip: &str) -> Option<(&LoadBalancer, &str)> {
        let Derived { topology, groups, .. } = &self.derived;
        let (node, socket) = (topology.position(node).unwrap(), vip.parse::<SocketAddr>().unwrap());
        let family = crate::util::net::Family::of(socket.ip());
        let index = topology.nodes[node]
            .node_port_addresses_of(family)
            .position(|address| address == socket.ip());
        let template =
            index.map(|index| format!("^{}:{}", address_variable(family, index), socket.port()));
        let is_here = |row| {
            topology.datapath(node, side) == Some(row)
                || groups.get(row).is_some_and(|group| group.datapaths.has(node, side))
        };
        let rows = self.rows.values().flat_map(|wanted| &wanted.load_balancers);
        let here = rows
            .filter(|placement| placement.to.iter().any(|slot| is_here(slot.row)))
            .map(|placement| &placement.row)
            .collect_vec();
        let with = |keys: &[Option<String>]| {
            let rows = here.iter().cartesian_product(keys.iter().flatten());
            let found =
                rows.filter_map(|(&row, key)| Some((row, row.vips.get(key)?))).collect_vec();
            assert!(found.len() <= 1, "several rows serve {vip}: {found:?}");
            found.first().copied()
        };
        with(&[Some(vip.into()), template]).or_else(|| with(&[Some(socket.ip().to_string())]))
    }

    /// The backends: nothing if no row serves it, and empty if it is refused.
    #[track_caller]
    pub fn backends(&self, node: &str, side: Side, vip: &str) -> Option<&str> {
        self.serving(node, side, vip).map(|(_, backends)| backends)
    }
}
