//! The Services' claims on NodePorts, ingress IPs and external IPs, in the order of their rank.

use std::collections::BTreeSet;

use crate::cluster::{Claim, Port, Proxy};
use crate::util::net::{Destination, Family, Protocol};

#[derive(Debug, Default)]
pub struct Claims(BTreeSet<(Port, Proxy, Claim)>);

impl Claims {
    /// The best claim among the Services of each proxy.
    pub fn best(&self, port: Port) -> impl Iterator<Item = (Proxy, &Claim)> {
        Proxy::ALL.into_iter().filter_map(move |proxy| Some((proxy, self.best_of(port, proxy)?)))
    }

    pub fn on(&self, port: Port) -> impl Iterator<Item = &Claim> {
        self.starting_at(port).take_while(move |(other, _)| *other == port).map(|(_, claim)| claim)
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
        self.starting_at(Port { protocol, number, family: Family::IPv4, address: None })
            .take_while(move |(port, _)| port.protocol == protocol && port.number == number)
    }

    /// Adds a claim if it is to be `present`, and removes it otherwise. Returns whether the best claim changed.
    pub(super) fn set(&mut self, port: Port, proxy: Proxy, claim: Claim, present: bool) -> bool {
        let is_best = self.best_of(port, proxy).is_none_or(|best| claim <= *best);
        let entry = (port, proxy, claim);
        if present {
            self.0.insert(entry);
        } else {
            self.0.remove(&entry);
        }
        is_best
    }

    fn best_of(&self, port: Port, proxy: Proxy) -> Option<&Claim> {
        let (found_port, found_proxy, claim) =
            self.0.range((port, proxy, Claim::least())..).next()?;
        if *found_port == port && *found_proxy == proxy { Some(claim) } else { None }
    }

    fn starting_at(&self, port: Port) -> impl Iterator<Item = (Port, &Claim)> {
        let claims = self.0.range((port, Proxy::Default, Claim::least())..);
        claims.map(|(port, _, claim)| (*port, claim))
    }
}
