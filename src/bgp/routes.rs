//! From which nodes each Service's addresses are advertised.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;

use super::sessions::{self, Session};
use crate::base::settings::{MetalLbSettings, Settings};
use crate::base::{Name, Text};
use crate::egress::EgressServices;
use crate::election::{Advertised, Rejected, Rejection, unfit_to_announce};
use crate::k8s::frr::FrrConfiguration;
use crate::k8s::metallb::{BgpAdvertisement, Community};
use crate::k8s::{ObjectEvent, Service, State};
use crate::services::{Endpoints, frozen_reason};

pub struct Bgp<'a> {
    pub(super) state: &'a State,
    settings: &'a Settings,
    pub(super) metallb: &'a MetalLbSettings,
    pub(super) sessions: BTreeMap<&'a str, Vec<Session<'a>>>,
    /// For each advertisement whose aliases are all known.
    pub(super) communities: HashMap<&'a Name, BTreeSet<Community>>,
    /// For the addresses that egress services leave with, the host and then its standbys.
    egress_hosts: HashMap<IpAddr, Vec<&'a str>>,
    pub warnings: Vec<ObjectEvent>,
}

/// What one advertisement makes of one address.
pub struct Route<'a> {
    pub prefix: IpNet,
    pub name: &'a Name,
    pub advertisement: &'a BgpAdvertisement,
    pub nodes: Vec<&'a str>,
    /// The node that advertises it at a worse preference.
    pub standby: Option<&'a str>,
    pub rejected: Rejected<'a>,
}

impl<'a> Bgp<'a> {
    /// Nothing without `--metallb`. `succession` gives an egress service's host and standbys.
    pub fn new(
        state: &'a State,
        settings: &'a Settings,
        egress: &'a EgressServices,
        succession: impl Fn(&'a Name) -> Vec<&'a str>,
    ) -> Option<Self> {
        let (metallb, mut warnings) = (settings.metallb.as_ref()?, Vec::new());
        let mut egress_hosts = HashMap::new();
        for (name, _) in egress.requests() {
            let hosts = succession(name);
            let service = state.services.get(name).filter(|_| !hosts.is_empty());
            let addresses = service.into_iter().flat_map(Service::ingress_ips);
            egress_hosts.extend(addresses.map(|address| (address, hosts.clone())));
        }
        Some(Self {
            sessions: sessions::by_node(state, &mut warnings),
            communities: communities(state, &mut warnings),
            state,
            settings,
            metallb,
            egress_hosts,
            warnings,
        })
    }

    pub fn routes(&mut self, name: &'a Name, service: &'a Service) -> Vec<Route<'a>> {
        let Self { state, settings, .. } = *self;
        let advertised = Advertised::of(name, service, state, settings);
        let Some(advertised) = advertised.filter(|it| !it.bgp.is_empty()) else {
            return Vec::new();
        };
        let endpoints = Endpoints::new(name, service, state, settings.gates);
        let is_frozen = frozen_reason(name, state).is_some();
        let (is_served, entry_nodes) = match is_frozen {
            true => (true, None),
            false => (endpoints.any_serves(), endpoints.entry_nodes(service)),
        };
        let mut routes = Vec::new();
        for (address, &(name, advertisement)) in
            service.ingress_ips().cartesian_product(&advertised.bgp)
        {
            let prefix = advertisement.prefix_of(address);
            if !self.communities.contains_key(name)
                || !self.fits_pool(name, prefix, address, &advertised)
            {
                continue;
            }
            let hosts = self.egress_hosts.get(&address);
            let rejection = |node_name: &'a str, node| match hosts {
                _ if !advertised.selects(&advertisement.targets, node) => {
                    Some(Rejection::NotSelected)
                }
                _ if self.peers(node_name, advertisement, address).next().is_none() => {
                    Some(Rejection::NoPeer)
                }
                Some(hosts) => {
                    (!hosts.iter().take(2).contains(&node_name)).then_some(Rejection::NotEgressHost)
                }
                None if is_frozen => {
                    (!self.has_advertised(node_name, prefix)).then_some(Rejection::Frozen)
                }
                None if !is_served => Some(Rejection::NotServed),
                None => entry_nodes
                    .as_ref()
                    .filter(|it| !it.contains(node_name))
                    .map(|_| Rejection::NoEndpoint),
            };
            let (mut nodes, mut rejected) = (Vec::new(), Rejected::default());
            for (Name { name, .. }, node) in state.nodes.iter() {
                match unfit_to_announce(node, settings).or_else(|| rejection(name, node)) {
                    Some(why) => rejected.0.entry(why).or_default().push(name),
                    None => nodes.push(name.as_str()),
                }
            }
            let standby =
                nodes.extract_if(.., |node| hosts.is_some_and(|it| it[0] != *node)).next();
            routes.push(Route { prefix, name, advertisement, nodes, standby, rejected });
        }
        routes
    }

    /// The sessions of a node in which an advertisement has this address advertised.
    pub fn peers(
        &self,
        node: &str,
        advertisement: &BgpAdvertisement,
        address: IpAddr,
    ) -> impl Iterator<Item = &'a Name> {
        let sessions = self.sessions.get(node).into_iter().flatten();
        sessions
            .filter(move |it| advertisement.is_for(&it.name.name) && it.peer.carries(address))
            .map(|it| it.name)
    }

    /// An aggregate that reaches past the pool's range would draw traffic for others' addresses.
    fn fits_pool(
        &mut self,
        name: &Name,
        prefix: IpNet,
        address: IpAddr,
        advertised: &Advertised,
    ) -> bool {
        let range_of = |address| advertised.pool.and_then(|pool| pool.range_of(address));
        let (range, ends) = (range_of(address), [prefix.network(), prefix.broadcast()]);
        if ends[0] == ends[1] || (range.is_some() && ends.map(range_of) == [range; 2]) {
            return true;
        }
        let (length, pool) = (prefix.prefix_len(), advertised.pool_name);
        let part = range.map_or_else(|| address.to_string(), |range| range.to_string());
        let message = format_args!("it leaves out {part} of pool {pool}, which fills no /{length}");
        let warning = ObjectEvent::invalid(&self.state.metallb.bgp_advertisements, name, message);
        self.warnings.push(warning);
        false
    }

    fn has_advertised(&self, node: &str, prefix: IpNet) -> bool {
        let name = FrrConfiguration::name_for(node, &self.metallb.frr_k8s_namespace);
        self.state.metallb.frr_configurations.get(&name).is_some_and(|it| it.advertises(prefix))
    }
}

/// An advertisement with an unknown alias is left out, since that may stand for `no-export`.
fn communities<'a>(
    state: &'a State,
    warnings: &mut Vec<ObjectEvent>,
) -> HashMap<&'a Name, BTreeSet<Community>> {
    let (resources, advertisements) =
        (&state.metallb.communities, &state.metallb.bgp_advertisements);
    let mut aliases = HashMap::new();
    for (name, resource) in resources.oldest_first() {
        for alias in &resource.communities {
            if *aliases.entry(&alias.name).or_insert(alias.value) != alias.value {
                let message =
                    format_args!("{:?} has another value already, which stays", alias.name);
                warnings.push(ObjectEvent::invalid(resources, name, message));
            }
        }
    }
    let value =
        |text: &Text| aliases.get(text).map_or_else(|| text.to_string().try_into(), |&it| Ok(it));
    let mut resolved = HashMap::new();
    for (name, advertisement) in advertisements.specs() {
        match advertisement.communities.iter().map(value).try_collect() {
            Ok(communities) => drop(resolved.insert(name, communities)),
            Err(why) => {
                let message = format_args!("it advertises nothing, because {why}, and no alias");
                warnings.push(ObjectEvent::invalid(advertisements, name, message));
            }
        }
    }
    resolved
}
