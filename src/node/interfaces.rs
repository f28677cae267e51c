//! On which interfaces a node announces each address.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::base::settings::Settings;
use crate::election::Advertised;
use crate::k8s::State;

pub struct Interfaces<'a> {
    pub node: &'a str,
    /// The gateway bridge, or `--announce-interface`.
    pub usual: &'a str,
    /// The host's subnets, each with its interface.
    pub subnets: Vec<(IpNet, String)>,
}

impl Interfaces<'_> {
    /// An `L2Advertisement` that names no interface stands for the usual one, and for any other
    /// whose subnet has the address.
    pub fn of<'a>(
        &'a self,
        address: IpAddr,
        state: &'a State,
        settings: &Settings,
    ) -> BTreeSet<&'a str> {
        let advertised = (state.exposed_at(address).iter())
            .filter_map(|name| {
                Some((name, state.services.get(name).filter(|it| it.is_assigned())?))
            })
            .filter_map(|(name, service)| Advertised::of(name, service, state, settings));
        let mut interfaces = BTreeSet::new();
        for (advertised, node) in advertised.zip(state.node(self.node).into_iter().cycle()) {
            for (_, it) in advertised.l2.iter().filter(|it| advertised.selects(&it.1.targets, node))
            {
                interfaces.extend(it.interfaces.iter().map(|name| name.as_str()));
                if it.interfaces.is_empty() {
                    let on_link = self.subnets.iter().filter(|(it, _)| it.contains(&address));
                    interfaces.extend(on_link.map(|(_, name)| name.as_str()).chain([self.usual]));
                }
            }
        }
        if interfaces.is_empty() { [self.usual].into() } else { interfaces }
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
        for (objects, wanted) in [
            (all![web().assigned("192.0.2.1"), on("a", &["eth1"])], "breth0"),
            (all![holder, on("a", &[])], "breth0 vlan7"),
            (all![holder, on("a", &["eth1"]), elsewhere], "eth1"),
            (all![holder, on("a", &["eth1"]), on("b", &["eth2"])], "eth1 eth2"),
        ] {
            let Cluster { state, settings, .. } = &Cluster::with_metallb(all![nodes(1), objects]);
            let subnets = [("192.0.2.7/24", "vlan7"), ("198.51.100.7/24", "vlan8")];
            let subnets = subnets.map(|(it, name)| (it.parse().unwrap(), name.into())).into();
            let interfaces = Interfaces { node: "n1", usual: "breth0", subnets };
            assert_eq!(interfaces.of(ip("192.0.2.1"), state, settings).iter().join(" "), wanted);
        }
    }
}
