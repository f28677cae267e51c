//! Keeps a restricted port closed after its Service has given it up.
//!
//! ovnkube ignores source ranges, and may be late to delete its own rule for a port that is gone. If our
//! filter went first, anyone could reach the Service's pods in between.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::frontends::HostFrontends;
use super::node_plan::NodePlan;
use crate::cluster::{Service, State};
use crate::util::Name;
use crate::util::net::Destination;

/// The name under which the plan keeps an address's freed ports. No Service has an empty namespace.
fn freed_ports_owner(address: IpAddr) -> Name {
    Name::new("", &address.to_string())
}

impl NodePlan {
    /// Closes the restricted ports that a Service has given up, and opens those that it has newly claimed.
    /// Call it before the Service's frontends are replaced.
    pub fn update_freed_ports(&mut self, name: &Name, state: &State) {
        let mut by_address = BTreeMap::<IpAddr, BTreeSet<Destination>>::new();
        let restricted = self.xfrm_addresses.keys_of(name);
        for &port in self.frontends.keys_of(name) {
            if restricted.contains(&port.socket.ip()) {
                by_address.entry(port.socket.ip()).or_default().insert(port);
            }
        }
        for address in state.services.get(name).into_iter().flat_map(Service::exposed_addresses) {
            if self.xfrm_addresses.get(address).is_some() {
                by_address.entry(address).or_default();
            }
        }
        for (address, mut ports) in by_address {
            ports.extend(self.frontends.keys_of(&freed_ports_owner(address)));
            ports.retain(|&port| !state.claims.contains(port));
            self.set_freed_ports(address, ports);
        }
    }

    /// The addresses that have freed ports.
    pub fn with_freed_ports(&self) -> Vec<IpAddr> {
        let owners = self.xfrm_addresses.services().filter(|name| name.namespace.is_empty());
        owners.flat_map(|owner| self.xfrm_addresses.keys_of(owner)).copied().collect()
    }

    /// Removes the filters of the freed ports for which ovnkube has no rule any more.
    pub fn release_freed_ports(&mut self, has_ovnkube_rule: impl Fn(Destination) -> bool) {
        for address in self.with_freed_ports() {
            let ports = self.frontends.keys_of(&freed_ports_owner(address)).iter().copied();
            self.set_freed_ports(address, ports.filter(|&port| has_ovnkube_rule(port)).collect());
        }
    }

    fn set_freed_ports(&mut self, address: IpAddr, ports: BTreeSet<Destination>) {
        let owner = freed_ports_owner(address);
        if ports.is_empty() {
            self.xfrm_addresses.set(&owner, []);
        } else {
            self.xfrm_addresses.set(&owner, [(address, ())]);
        }
        self.set_frontends(&owner, HostFrontends::closed(ports));
    }
}
