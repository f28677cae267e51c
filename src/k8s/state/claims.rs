//! The Services' claims on NodePorts, ingress IPs and external IPs, in the order of their rank.

use std::collections::BTreeSet;

use crate::base::net::{Destination, Family, Protocol};
use crate::k8s::{Claim, Port, Proxy};

#[derive(Debug, Default)]
pub struct Claims(BTreeSet<(Port, Proxy, Claim)>);

impl Claims {
    /// The best claim among the Services of each proxy.
    pub fn best(&self, port: Port) -> impl Iterator<Item = (Proxy, &Claim)> {
        Proxy::ALL.into_iter().filter_map(move |proxy| Some((proxy, self.best_of(port, proxy)?)))
    }

    pub fn on(&self, port: Port) -> impl Iterator<Item = &Claim> {
        self.from(port).take_while(move |(other, _)| *other == port).map(|(_, claim)| claim)
    }

    /// Whether any Service has this port at an ingress IP or an external IP.
    pub fn contains(&self, Destination { socket, protocol }: Destination) -> bool {
        let address = socket.ip();
        let family = Family::of(address);
        let port = Port { protocol, number: socket.port(), family, address: Some(address) };
        self.on(port).next().is_some()
    }

    /// The claims on this number at any address, and on it as a NodePort.
    pub fn on_number(
        &self,
        protocol: Protocol,
        number: u16,
    ) -> impl Iterator<Item = (Port, &Claim)> {
        self.from(Port { protocol, number, family: Family::IPv4, address: None })
            .take_while(move |(port, _)| (port.protocol, port.number) == (protocol, number))
    }

    /// Returns whether that changed the best claim.
    pub(super) fn set(&mut self, port: Port, proxy: Proxy, claim: Claim, present: bool) -> bool {
        let is_best = self.best_of(port, proxy).is_none_or(|best| claim <= *best);
        match present {
            true => self.0.insert((port, proxy, claim)),
            false => self.0.remove(&(port, proxy, claim)),
        };
        is_best
    }

    fn best_of(&self, port: Port, proxy: Proxy) -> Option<&Claim> {
        let (its_port, its_proxy, claim) = self.0.range((port, proxy, Claim::least())..).next()?;
        ((*its_port, *its_proxy) == (port, proxy)).then_some(claim)
    }

    fn from(&self, port: Port) -> impl Iterator<Item = (Port, &Claim)> {
        let claims = self.0.range((port, Proxy::Default, Claim::least())..);
        claims.map(|(port, _, claim)| (*port, claim))
    }
}
