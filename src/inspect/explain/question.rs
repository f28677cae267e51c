//! What `explain` is asked about.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use crate::cluster::State;
use crate::nbdb::Vip;
use crate::services::ServedFrontend;
use crate::util::Name;
use crate::util::net::Protocol;
use crate::util::ports::PortRanges;

/// A Service by its name, or by an address.
#[derive(Debug, Clone)]
pub enum Question {
    Name(Name),
    Address(Vip),
}

impl FromStr for Question {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(vip) = Vip::parse(text) {
            return Ok(Self::Address(vip));
        }
        text.parse().map(Self::Name).map_err(|_| "write NAMESPACE/NAME, IP or IP:PORT")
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
    /// The Services that the question is about. A node's address with a port means that NodePort too.
    ///
    /// An address that no Service has stands for the Services that have it as an endpoint.
    pub fn services<'a>(&'a self, state: &'a State) -> BTreeSet<&'a Name> {
        let services = self.with_frontend(state);
        let Self::Address(Vip { address, .. }) = self else { return services };
        if !services.is_empty() {
            return services;
        }
        let endpoints = |name| state.slices_of(name).flat_map(|slice| &slice.endpoints);
        state
            .services
            .names()
            .filter(|name| endpoints(name).any(|endpoint| endpoint.address == *address))
            .collect()
    }

    /// Whether the question is an endpoint's address, so that all of its Services' frontends are meant.
    pub(super) fn is_about_endpoint(&self, state: &State) -> bool {
        self.with_frontend(state).is_empty()
    }

    fn with_frontend<'a>(&'a self, state: &'a State) -> BTreeSet<&'a Name> {
        let (address, port) = match self {
            Self::Name(name) if state.services.object(name).is_some() => {
                return BTreeSet::from([name]);
            }
            Self::Name(_) => return BTreeSet::new(),
            Self::Address(vip) => (vip.address, vip.port),
        };
        let Some(port) = port else { return state.services_at(address).collect() };
        let has_port = |name: &&Name| {
            state.services.get(name).is_some_and(|service| {
                service.ports.iter().any(|own| own.port == port)
                    || has_number(&service.controls().port_ranges, port)
            })
        };
        let mut services: BTreeSet<_> = state.services_at(address).filter(has_port).collect();
        if state.node_at(address).is_some() {
            for protocol in Protocol::ALL {
                for (claimed, claim) in state.claims.on_number(protocol, port) {
                    let is_node_port = claimed.address.is_none();
                    if is_node_port {
                        services.insert(&claim.service);
                    }
                }
            }
        }
        services
    }

    /// Whether the answer should include this frontend of a Service that the question is about.
    pub(super) fn covers(&self, served: &ServedFrontend, state: &State) -> bool {
        let frontend = served.frontend;
        let &Self::Address(Vip { address, port }) = self else { return true };
        let has_address = match frontend.address {
            Some(own) => own == address,
            None => state.node_at(address).is_some() && frontend.family.has(address),
        };
        let has_port = |port| match &served.ranges {
            Some(ranges) => has_number(&ranges.served, port),
            None => port == frontend.port,
        };
        has_address && port.is_none_or(has_port)
    }
}

fn has_number(ranges: &PortRanges, port: u16) -> bool {
    Protocol::ALL.into_iter().any(|protocol| ranges.contains(protocol, port))
}
