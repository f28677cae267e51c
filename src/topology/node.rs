//! One node, with its rows in NB.

use std::net::IpAddr;

use crate::base::net::Family;
use crate::base::settings::Names;
use crate::k8s::{GatewayMode, Node};
use crate::nbdb::{Cache, Text, Uuid};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodeTopology {
    pub name: Text,
    pub zone: Option<Text>,
    pub addresses: Vec<IpAddr>,
    pub serves_node_ports: bool,
    /// The chassis that its template variables belong to, if templates can be used.
    pub chassis: Option<Text>,
    pub switch: Option<Uuid>,
    pub router: Option<Uuid>,
    /// A port of its switch, and one of its external switch. A port group's ACLs apply to every
    /// switch that has one of its ports.
    pub management_port: Option<Uuid>,
    pub external_port: Option<Uuid>,
    /// Its external switch, in shared gateway mode.
    pub steering_switch: Option<Uuid>,
    pub is_local_gateway: bool,
}

impl NodeTopology {
    /// Gives nothing for a node that has neither a switch nor a router in this database.
    pub(super) fn find(name: &str, node: &Node, cache: &Cache, names: &Names) -> Option<Self> {
        let router = cache.routers.named(&names.gateway_router.of(name));
        let chassis = node.chassis.as_deref().or_else(|| router?.1.options.get("chassis"));
        let localnet = node.gateway.as_ref().and_then(|it| it.localnet_port.as_ref());
        let localnet = localnet.and_then(|port| cache.ports.named(port)).map(|(uuid, _)| uuid);
        let is_shared = node.gateway_mode() == Some(GatewayMode::Shared);
        let rows = Self::named(name, cache, names);
        let found = Self {
            zone: node.zone().map(Text::from),
            addresses: node.addresses.clone(),
            serves_node_ports: !node.node_port_addresses().is_empty(),
            chassis: chassis.filter(|_| cache.has_templates).map(Text::from),
            steering_switch: rows.steering_switch.filter(|_| is_shared),
            is_local_gateway: node.gateway_mode() == Some(GatewayMode::Local),
            external_port: localnet.or(rows.external_port),
            ..rows
        };
        found.has_datapath().then_some(found)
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
        let shared = |name| rows.router.and(cache.switches.named(name)).map(|(uuid, _)| uuid);
        let found = Self {
            zone: self.zone.clone(),
            addresses: self.addresses.clone(),
            serves_node_ports: self.serves_node_ports,
            switch: layer2_switch.map_or(rows.switch, shared),
            steering_switch: self.steering_switch.and(rows.steering_switch),
            is_local_gateway: self.is_local_gateway,
            ..rows
        };
        found.has_datapath().then_some(found)
    }

    /// Only the rows that are named after a node.
    fn named(name: &str, cache: &Cache, names: &Names) -> Self {
        let switch = |name: &str| cache.switches.named(name).map(|(uuid, _)| uuid);
        let port = |name: &str| cache.ports.named(name).map(|(uuid, _)| uuid);
        let router = names.gateway_router.of(name);
        Self {
            name: name.into(),
            switch: switch(&names.switch.of(name)),
            router: cache.routers.named(&router).map(|(uuid, _)| uuid),
            steering_switch: switch(&names.external_switch.of(name)),
            management_port: port(&names.management_port.of(name)),
            external_port: port(&format!("etor-{router}")),
            ..Self::default()
        }
    }

    fn has_datapath(&self) -> bool {
        self.switch.is_some() || self.router.is_some()
    }

    /// The address that it shares with its gateway router.
    pub fn gateway_address(&self, family: Family) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|&address| family.has(address))
    }

    pub fn node_port_addresses(&self) -> &[IpAddr] {
        if self.serves_node_ports { &self.addresses } else { &[] }
    }

    pub fn node_port_addresses_of(&self, family: Family) -> impl Iterator<Item = IpAddr> {
        self.node_port_addresses().iter().copied().filter(move |&address| family.has(address))
    }
}
