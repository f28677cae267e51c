//! Settles rival claims, so that one row serves each address, port and protocol.

use std::net::IpAddr;

use itertools::chain;

use super::frontends::{self, Frontend, Kind};
use super::{Subject, Warning};
use crate::cluster::{Name, Service, State, TrafficPolicy};
use crate::nbdb::models::LoadBalancer;
use crate::nbdb::{Cache, Vip};
use crate::ovnkube;

/// Whether two frontends would serve the same packets.
pub fn overlap(a: &Frontend, b: &Frontend, state: &State) -> bool {
    (a.port, a.service_port.protocol, a.family) == (b.port, b.service_port.protocol, b.family)
        && match (a.address, b.address) {
            (Some(address), None) | (None, Some(address)) => state.node_at(address).is_some(),
            (a, b) => a == b,
        }
}

/// Why the Service may not have this frontend, if so.
pub fn objection(subject: Subject, frontend: &Frontend, cache: Option<&Cache>) -> Option<Warning> {
    let external = frontend.address.filter(|_| frontend.kind == Kind::ExternalIp);
    if let Some(address) = external
        && let Some(why) = forbidden(subject, address)
    {
        return Some(Warning::ExternalIpRefused { address, why });
    }
    let foreign = || foreign_rival(subject.state, frontend, external?, cache?);
    let winner = best_rival(subject, frontend).or_else(foreign)?;
    Some(Warning::Conflict { frontend: frontend.to_string(), winner })
}

/// Tenants write external IPs, so one may not cover what belongs to the cluster.
fn forbidden(Subject { state, settings, .. }: Subject, address: IpAddr) -> Option<String> {
    if !settings.allows_external_ip(address) {
        return Some("it is outside --allowed-external-ips".into());
    }
    if let Some((holder, _)) = state
        .services_at(address)
        .filter(|(_, other)| other.cluster_ips.contains(&address))
        .min_by_key(|(name, _)| *name)
    {
        return Some(format!("it is the cluster IP of {holder}"));
    }
    let mut subnets = chain(
        &settings.cluster_subnets,
        state.nodes.iter().flat_map(|(_, node)| &node.pod_subnets),
    );
    subnets
        .find(|subnet| subnet.contains(&address))
        .map(|subnet| format!("it is in the pod subnet {subnet}"))
}

/// Lower wins. Of two sharers of an ingress IP, the one whose status accepts the port keeps it,
/// so that editing one never disturbs the other.
fn rank<'a>(name: &'a Name, service: &Service, frontend: &Frontend) -> (Kind, bool, i64, &'a Name) {
    let accepted =
        |address| service.has_accepted(address, frontend.service_port.protocol, frontend.port);
    (frontend.kind, !frontend.address.is_some_and(accepted), service.created, name)
}

fn best_rival(
    Subject { name, service, state, settings }: Subject,
    frontend: &Frontend,
) -> Option<String> {
    let on_address = frontend.address.into_iter().flat_map(|address| {
        let claims =
            move |(name, other)| claims_on(other, address).map(move |claim| (name, other, claim));
        state.services_at(address).filter(|(other, _)| *other != name).flat_map(claims)
    });
    let on_node_port = (state.services_on_node_port(frontend.service_port.protocol, frontend.port))
        .filter(|(other, _)| *other != name)
        .flat_map(|(name, other)| {
            frontends::node_ports(other).map(move |claim| (name, other, claim))
        });
    // Another proxy will not give way, so an external IP must.
    let unyielding = |other| frontend.kind == Kind::ExternalIp && !settings.serves(other);
    let (rival, _, claim) = chain(on_address, on_node_port)
        .filter(|(_, _, claim)| overlap(claim, frontend, state))
        .filter(|(rival, other, claim)| {
            unyielding(other) || rank(rival, other, claim) < rank(name, service, frontend)
        })
        .min_by_key(|(rival, other, claim)| rank(rival, other, claim))?;
    Some(format!("the {} of Service {rival}", claim.kind))
}

/// A Service's claims on one address. An `ipMode: Proxy` address is claimed though not served.
fn claims_on(service: &Service, address: IpAddr) -> impl Iterator<Item = Frontend<'_>> {
    let kinds = [
        (Kind::ClusterIp, service.cluster_ips.contains(&address)),
        (Kind::IngressIp, service.ingress.iter().any(|ingress| ingress.address == address)),
        (Kind::ExternalIp, service.external_ips.contains(&address)),
    ];
    let best = kinds.into_iter().find(|(_, listed)| *listed);
    best.into_iter().flat_map(move |(kind, _)| frontends::at(service, kind, address))
}

/// ovnkube's rows are left out here: their Services are rivals in their own right. The agent's
/// own rows count if their Service is malformed or was not given.
fn foreign_rival(
    state: &State,
    frontend: &Frontend,
    address: IpAddr,
    cache: &Cache,
) -> Option<String> {
    let covers = |row: &&LoadBalancer| {
        let same_protocol =
            row.protocol.as_deref().unwrap_or("tcp") == frontend.service_port.protocol.keyword();
        let mut vips = row.vips.iter().filter_map(|(key, _)| Vip::parse(key));
        vips.any(|vip| {
            vip.address == address
                && vip.port.is_none_or(|port| port == frontend.port && same_protocol)
        })
    };
    let rows =
        cache.foreign_load_balancers(address).filter(|row| ovnkube::service_of(row).is_none());
    let is_omitted = |name: Name| {
        state.services.is_malformed(&name)
            || (state.is_excerpt && state.services.object(&name).is_none())
    };
    let owners = cache.load_balancers.owners().take_while(|_| state.may_omit_services());
    let frozen = owners
        .filter(|owner| owner.name.parse().is_ok_and(is_omitted))
        .flat_map(|owner| cache.load_balancers.owned_by(owner));
    rows.chain(frozen.map(|(_, row)| row))
        .filter(covers)
        .map(|row| format!("the load balancer {:?} of another owner", row.name))
        .min()
}

/// Who refuses traffic to a `Local` address on the nodes that have no endpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refuser {
    /// This Service, with one VIP that has no port and lies beneath those that have.
    ThisForAllPorts,
    /// A Service that shares the address, in the same way.
    AnotherForAllPorts,
    /// This Service, port by port, because the address has other uses.
    ThisByPort,
}

pub fn refuser(subject: Subject, frontend: &Frontend, address: IpAddr, cache: &Cache) -> Refuser {
    let Subject { name, state, settings, .. } = subject;
    let proxied = |service: &Service| {
        service.ingress.iter().any(|ingress| ingress.address == address && ingress.proxied)
    };
    let foreign =
        cache.foreign_load_balancers(address).any(|row| ovnkube::service_of(row).is_none());
    if foreign
        || state.node_at(address).is_some()
        || state.services_at(address).any(|(_, other)| proxied(other) || !settings.serves(other))
    {
        return Refuser::ThisByPort;
    }
    let also_refuses = |other: &Name| {
        Subject::served(other, state, settings).is_some_and(|other| {
            let local = other.service.external_policy == TrafficPolicy::Local
                && state.doubt(other.name).is_none();
            local
                && frontends::Frontends::of(other, Some(cache))
                    .granted
                    .iter()
                    .any(|f| f.address == Some(address) && f.kind != Kind::ClusterIp)
        })
    };
    match frontend.kind != Kind::ClusterIp
        && state.services_at(address).any(|(other, _)| other < name && also_refuses(other))
    {
        true => Refuser::AnotherForAllPorts,
        false => Refuser::ThisForAllPorts,
    }
}
