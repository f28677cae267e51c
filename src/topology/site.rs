//! One node, with its rows in NB.

use std::net::IpAddr;

use compact_str::format_compact;

use crate::cluster::{GatewayMode, Node};
use crate::nbdb::{Cache, Text, Uuid};
use crate::net::Family;
use crate::settings::Names;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Site {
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
    pub(super) management_port: Option<Uuid>,
    pub(super) external_port: Option<Uuid>,
    /// Its external switch, in shared gateway mode.
    pub(super) door_switch: Option<Uuid>,
}

impl Site {
    /// Gives nothing for a node that has neither a switch nor a router in this database.
    pub(super) fn find(name: &str, node: &Node, cache: &Cache, names: &Names) -> Option<Self> {
        let switch = cache.switches.named(&names.switch.of(name)).map(|(uuid, _)| uuid);
        let router_name = names.gateway_router.of(name);
        let router = cache.routers.named(&router_name);
        let port = |name: &str| cache.ports.named(name).map(|(uuid, _)| uuid);
        let localnet =
            node.gateway.as_ref().and_then(|gateway| port(gateway.localnet_port.as_ref()?));
        let shared =
            node.gateway.as_ref().is_some_and(|gateway| gateway.mode == GatewayMode::Shared);
        let chassis = node.chassis.as_deref().or_else(|| router?.1.options.get("chassis"));
        (switch.is_some() || router.is_some()).then(|| Self {
            name: name.into(),
            zone: node.zone().map(Text::from),
            addresses: node.addresses.clone(),
            serves_node_ports: !node.node_port_addresses().is_empty(),
            chassis: chassis.filter(|_| cache.has_templates).map(Text::from),
            switch,
            router: router.map(|(uuid, _)| uuid),
            door_switch: cache
                .switches
                .named(&names.external_switch.of(name))
                .filter(|_| shared)
                .map(|(uuid, _)| uuid),
            management_port: port(&names.management_port.of(name)),
            external_port: localnet.or_else(|| port(&format!("etor-{router_name}"))),
        })
    }

    /// The address that it shares with its gateway router.
    pub fn gateway_address(&self, family: Family) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|&address| family.has(address))
    }

    pub fn node_port_addresses(&self, family: Family) -> impl Iterator<Item = IpAddr> {
        self.addresses
            .iter()
            .copied()
            .filter(move |&address| self.serves_node_ports && family.has(address))
    }
}

/// The template variable that holds a node's address with this index. ovnkube deletes variables
/// whose names do not start as its own do.
pub fn address_variable(family: Family, index: usize) -> Text {
    format_compact!("NODEIP_{family}_agent_{index}")
}

pub(super) fn is_address_variable(name: &str) -> bool {
    name.starts_with("NODEIP_IPv4_agent_") || name.starts_with("NODEIP_IPv6_agent_")
}

/// The port through which a node's helper hands outside traffic to its gateway router.
pub fn door_port(node: &str) -> Text {
    format_compact!("ovn-nb-agent-door_{node}")
}
