//! What `explain` is asked about.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use itertools::{Itertools, chain};

use crate::base::Name;
use crate::base::net::Protocol;
use crate::k8s::{Frontend, State};
use crate::nbdb::Vip;

/// A Service by its name, or by an address.
#[derive(Debug, Clone)]
pub enum Question {
    Name(Name),
    Address(Vip),
}

impl FromStr for Question {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        (Vip::parse(text).map(Self::Address).or_else(|| text.parse().ok().map(Self::Name)))
            .ok_or("write NAMESPACE/NAME, IP or IP:PORT")
    }
}

impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Name(ref name) => name.fmt(f),
            Self::Address(Vip { address, port: None }) => address.fmt(f),
            Self::Address(Vip { address, port: Some(port) }) => {
                SocketAddr::new(address, port).fmt(f)
            }
        }
    }
}

impl Question {
    pub fn services<'a>(&'a self, state: &'a State) -> BTreeSet<&'a Name> {
        let (address, port) = match self {
            Self::Name(name) => {
                return state.services.object(name).map(|_| name).into_iter().collect();
            }
            Self::Address(vip) => (vip.address, vip.port),
        };
        let has_port = |name: &&Name| {
            let mut ports = state.services.get(name).into_iter().flat_map(|service| &service.ports);
            port.is_none_or(|port| ports.any(|own| own.port == port))
        };
        let node_ports = (Protocol::ALL.into_iter())
            .cartesian_product(port.filter(|_| state.node_at(address).is_some()))
            .flat_map(|(protocol, number)| state.claims.on_number(protocol, number))
            .filter(|(port, _)| port.address.is_none());
        chain(state.services_at(address).filter(has_port), node_ports.map(|(_, it)| &it.service))
            .collect()
    }

    pub(super) fn covers(&self, frontend: &Frontend, state: &State) -> bool {
        let &Self::Address(Vip { address, port }) = self else { return true };
        let on_node = || state.node_at(address).is_some() && frontend.family.has(address);
        frontend.address.map_or_else(on_node, |own| own == address)
            && port.is_none_or(|port| port == frontend.port)
    }
}
