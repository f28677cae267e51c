//! One node, with its rows in NB.

use std::net::IpAddr;

use crate::cluster::Node;
use crate::nbdb::{Cache, Text, Uuid};
use crate::ovnkube::names::external_port;
use crate::ovnkube::{GatewayMode, Names};
use crate::util::net::Family;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodeTopology {
    pub name: Text,
    pub zone: Option<Text>,
    pub addresses: Vec<IpAddr>,
    pub serves_node_ports: bool,
    /// The chassis that the node's template variables belong to, if templates can be used.
    pub chassis: Option<Text>,
    pub switch: Option<Uuid>,
    pub router: Option<Uuid>,
    /// A port of the node's switch, and one of its external switch. A port group's ACLs apply to every
    /// switch that has one of its ports.
    pub management_port: Option<Uuid>,
    pub external_port: Option<Uuid>,
    /// The external switch that gets the steering port. Only a node in shared gateway mode has one.
    pub steering_switch: Option<Uuid>,
    pub gateway_mode: Option<GatewayMode>,
}

impl NodeTopology {
    /// Returns `None` for a node that has neither a switch nor a router in this database.
    pub(super) fn find(name: &str, node: &Node, cache: &Cache, names: &Names) -> Option<Self> {
        let router =
            cache.routers.named(&names.gateway_router.for_node(name)).map(|(_, router)| router);
        let chassis = node.chassis.as_deref().or_else(|| router?.options.get("chassis"));
        let localnet = node.gateway.as_ref().and_then(|gateway| gateway.localnet_port.as_ref());
        let localnet = localnet.and_then(|port| cache.ports.named(port)).map(|(uuid, _)| uuid);
        let is_shared = node.gateway_mode() == Some(GatewayMode::Shared);
        let rows = Self::named(name, cache, names);
        let found = Self {
            zone: node.zone().map(Text::from),
            addresses: node.addresses.clone(),
            serves_node_ports: !node.node_port_addresses().is_empty(),
            chassis: if cache.has_templates { chassis.map(Text::from) } else { None },
            steering_switch: if is_shared { rows.steering_switch } else { None },
            gateway_mode: node.gateway_mode(),
            external_port: localnet.or(rows.external_port),
            ..rows
        };
        if found.has_datapath() { Some(found) } else { None }
    }

    /// The same node on a user-defined network, where templates do not work. It is on a layer 2
    /// network's one switch if its gateway router is in this database too.
    pub(super) fn on_network(
        &self,
        layer2_switch: Option<&str>,
        cache: &Cache,
        names: &Names,
    ) -> Option<Self> {
        let rows = Self::named(&self.name, cache, names);
        let switch = match layer2_switch {
            None => rows.switch,
            Some(_) if rows.router.is_none() => None,
            Some(name) => cache.switches.named(name).map(|(uuid, _)| uuid),
        };
        let found = Self {
            zone: self.zone.clone(),
            addresses: self.addresses.clone(),
            serves_node_ports: self.serves_node_ports,
            switch,
            steering_switch: self.steering_switch.and(rows.steering_switch),
            gateway_mode: self.gateway_mode,
            ..rows
        };
        if found.has_datapath() { Some(found) } else { None }
    }

    /// Finds the rows that are named after a node, and leaves the other fields empty.
    fn named(name: &str, cache: &Cache, names: &Names) -> Self {
        let switch = |name: &str| cache.switches.named(name).map(|(uuid, _)| uuid);
        let port = |name: &str| cache.ports.named(name).map(|(uuid, _)| uuid);
        let router = names.gateway_router.for_node(name);
        Self {
            name: name.into(),
            switch: switch(&names.switch.for_node(name)),
            router: cache.routers.named(&router).map(|(uuid, _)| uuid),
            steering_switch: switch(&names.external_switch.for_node(name)),
            management_port: port(&names.management_port.for_node(name)),
            external_port: port(&external_port(&router)),
            ..Self::default()
        }
    }

    fn has_datapath(&self) -> bool {
        self.switch.is_some() || self.router.is_some()
    }

    pub fn node_port_addresses(&self) -> &[IpAddr] {
        if self.serves_node_ports { &self.addresses } else { &[] }
    }

    pub fn node_port_addresses_of(&self, family: Family) -> impl Iterator<Item = IpAddr> {
        self.node_port_addresses().iter().copied().filter(move |&address| family.has(address))
    }
}
