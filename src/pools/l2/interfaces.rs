//! On which interfaces a node announces each address.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::cluster::State;
use crate::failover::election::Advertised;
use crate::settings::Settings;

pub struct Interfaces<'a> {
    pub node: &'a str,
    /// The gateway bridge, or `--announce-interface`.
    pub default_interface: &'a str,
    /// The host's subnets, each with its interface.
    pub subnets: Vec<(IpNet, String)>,
}

impl Interfaces<'_> {
    /// An `L2Advertisement` that names no interface stands for the default one, and for any other
    /// whose subnet has the address.
    pub fn for_address<'a>(
        &'a self,
        address: IpAddr,
        state: &'a State,
        settings: &Settings,
    ) -> BTreeSet<&'a str> {
        let Some(node) = state.node(self.node) else {
            return BTreeSet::from([self.default_interface]);
        };
        let mut interfaces = BTreeSet::new();
        for name in state.exposed_at(address) {
            let Some(service) = state.services.get(name) else { continue };
            if !service.is_assigned() {
                continue;
            }
            let Some(advertised) = Advertised::find(name, service, state, settings) else {
                continue;
            };
            for &(_, advertisement) in &advertised.l2 {
                if !advertised.selects(&advertisement.targets, node) {
                    continue;
                }
                interfaces.extend(advertisement.interfaces.iter().map(|name| name.as_str()));
                if advertisement.interfaces.is_empty() {
                    interfaces.extend(self.on_link(address));
                    interfaces.insert(self.default_interface);
                }
            }
        }
        if interfaces.is_empty() {
            interfaces.insert(self.default_interface);
        }
        interfaces
    }

    /// The interfaces that have a subnet with this address.
    fn on_link(&self, address: IpAddr) -> impl Iterator<Item = &str> {
        let subnets = self.subnets.iter().filter(move |(subnet, _)| subnet.contains(&address));
        subnets.map(|(_, interface)| interface.as_str())
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn an_address_is_announced_where_its_advertisements_say() {
        let on =
            |name, interfaces: &[&str]| l2_advertisement(name).set("spec.interfaces", interfaces);
        let elsewhere =
            on("b", &["eth2"]).set("spec.nodeSelectors", json!([{"matchLabels": {"a": "b"}}]));
        let holder = web().adopted("192.0.2.1");
        for (objects, expected) in [
            (all![web().assigned("192.0.2.1"), on("a", &["eth1"])], "breth0"),
            (all![holder, on("a", &[])], "breth0 vlan7"),
            (all![holder, on("a", &["eth1"]), elsewhere], "eth1"),
            (all![holder, on("a", &["eth1"]), on("b", &["eth2"])], "eth1 eth2"),
        ] {
            let Cluster { state, settings, .. } = &Cluster::with_metallb(all![nodes(1), objects]);
            let subnets = [("192.0.2.7/24", "vlan7"), ("198.51.100.7/24", "vlan8")];
            let subnets =
                subnets.map(|(subnet, name)| (subnet.parse().unwrap(), name.into())).into();
            let interfaces = Interfaces { node: "n1", default_interface: "breth0", subnets };
            assert_eq!(
                interfaces.for_address(ip("192.0.2.1"), state, settings).iter().join(" "),
                expected
            );
        }
    }
}
