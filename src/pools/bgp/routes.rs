//! From which nodes each Service's addresses are advertised.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;

use super::sessions::{self, Session};
use crate::cluster::{Node, Service, State};
use crate::egress::{EgressServices, ovnkubes_host};
use crate::failover::api::succession;
use crate::failover::election::reachability::Reachability;
use crate::failover::election::{Advertised, Eligibility, Rejected, Rejection, Verdict};
use crate::kube::ObjectEvent;
use crate::pools::api::PoolApi;
use crate::pools::api::metallb::frr::FrrConfiguration;
use crate::pools::api::metallb::{BgpAdvertisement, Community};
use crate::services::{Endpoints, is_frozen_for_addresses};
use crate::settings::{MetalLbSettings, Settings};
use crate::util::{Name, Text};

pub struct Bgp<'a> {
    pub(super) state: &'a State,
    settings: &'a Settings,
    pub(super) metallb: &'a MetalLbSettings,
    pub(super) sessions: BTreeMap<&'a str, Vec<Session<'a>>>,
    /// The communities of each advertisement whose aliases are all known.
    pub(super) communities: HashMap<&'a Name, BTreeSet<Community>>,
    /// For the addresses that egress services leave with, the host and then its standbys.
    egress_hosts: HashMap<IpAddr, Vec<&'a str>>,
    eligibility: Eligibility<'a>,
    /// The nodes whose verdict is not that they serve.
    doubted: HashMap<&'a str, Verdict>,
    /// The Services whose move is held back. Their prefixes stay on the nodes that advertise them now.
    pub held: Vec<&'a Service>,
    pub warnings: Vec<ObjectEvent>,
}

/// What one advertisement makes of one address.
pub struct Route<'a> {
    pub prefix: IpNet,
    pub name: &'a Name,
    pub advertisement: &'a BgpAdvertisement,
    pub nodes: Vec<&'a str>,
    /// The node that advertises the prefix at a worse preference.
    pub standby: Option<&'a str>,
    pub rejected: Rejected<'a>,
    /// Whether the address has left its pool, so that the advertisement may not be meant for it. Each peer
    /// then keeps the prefixes that it has, and gets no new one.
    pub is_kept: bool,
}

impl<'a> Bgp<'a> {
    /// The result is `None` without `--metallb`. `succession` gives an egress service's host and standbys.
    pub fn new(
        state: &'a State,
        settings: &'a Settings,
        egress: &'a EgressServices,
        reachability: &Reachability,
        succession: impl Fn(&'a Name) -> Vec<&'a str>,
    ) -> Option<Self> {
        let metallb = settings.metallb.as_ref()?;
        let mut warnings = Vec::new();
        let mut egress_hosts = HashMap::new();
        for (name, _) in egress.requests() {
            let hosts = succession(name);
            if !hosts.is_empty()
                && let Some(service) = state.services.get(name)
            {
                for address in service.ingress_ips() {
                    egress_hosts.insert(address, hosts.clone());
                }
            }
        }
        let verdicts = state
            .linux_nodes()
            .map(|node| (node, Verdict::for_node(node, &state.liveness, reachability)));
        Some(Self {
            eligibility: Eligibility::new(state, settings),
            doubted: verdicts.filter(|&(_, verdict)| verdict != Verdict::Serving).collect(),
            sessions: sessions::by_node(state, &mut warnings),
            communities: communities(state, &mut warnings),
            state,
            settings,
            metallb,
            egress_hosts,
            held: Vec::new(),
            warnings,
        })
    }

    /// The decision for the recorded egress hosts, rather than for a new election.
    pub fn as_recorded(
        state: &'a State,
        settings: &'a Settings,
        egress: &'a EgressServices,
    ) -> Option<Self> {
        let hosts = |name| {
            let host =
                egress.request(name)?.host.as_deref().filter(|host| state.node(host).is_some())?;
            Some(succession(host, &state.services.get(name)?.failover_order))
        };
        let reachability = &Reachability::default();
        Self::new(state, settings, egress, reachability, |name| hosts(name).unwrap_or_default())
    }

    pub fn routes(&mut self, name: &'a Name, service: &'a Service) -> Vec<Route<'a>> {
        let Self { state, settings, .. } = *self;
        let Some(advertised) = Advertised::find(name, service, state, settings) else {
            return Vec::new();
        };
        if advertised.bgp.is_empty() {
            return Vec::new();
        }
        // While its input is in doubt, a Service keeps the routes that it has and gets no others.
        let is_frozen = is_frozen_for_addresses(name, state, settings);
        let is_served =
            is_frozen || Endpoints::as_served(name, service, state, settings).expects_clients();
        let mut routes = Vec::new();
        for (address, &(advertisement_name, advertisement)) in
            service.ingress_ips().cartesian_product(&advertised.bgp)
        {
            let prefix = advertisement.prefix_of(address);
            let may_add = match advertised.pool {
                Some(_) => self.fits_pool(advertisement_name, prefix, address, &advertised),
                None => prefix == address.into() && !advertisement.targets.selects_pools_by_label(),
            };
            let has_left_pool = advertised.pool.is_none_or(|pool| !pool.contains(address));
            let has_unknown_alias = !self.communities.contains_key(advertisement_name);
            if has_unknown_alias || !(may_add || has_left_pool) {
                continue;
            }
            let hosts = self.egress_hosts.get(&address);
            let own_nodes = self.eligibility.serving(name);
            let only_keeps_routes = !may_add || (is_frozen && hosts.is_none());
            // The route of a `Local` Service must follow its pods, even if it is only kept.
            let follows_pods = !may_add
                && !is_frozen
                && hosts.is_none()
                && own_nodes.is_some()
                && self.sessions.keys().any(|node| self.has_advertised(node, prefix));
            let rejection = |node_name: &'a str, node| {
                if let Some(why) = self.eligibility.unfitness(node_name, node, PoolApi::MetalLb) {
                    Some(why)
                } else if !advertised.selects(&advertisement.targets, node) {
                    Some(Rejection::NotSelected)
                } else if self.peers(node_name, advertisement, address).next().is_none() {
                    Some(Rejection::NoPeer)
                } else if only_keeps_routes
                    && !follows_pods
                    && !self.has_advertised(node_name, prefix)
                {
                    Some(Rejection::Frozen)
                } else if self.eligibility.bypasses_ranges(node_name, address) {
                    Some(Rejection::BypassesRanges)
                } else if let Some(hosts) = hosts {
                    // The election has chosen the hosts among the nodes that serve every holder.
                    let is_host_or_first_standby = hosts.iter().take(2).contains(&node_name);
                    if is_host_or_first_standby { None } else { Some(Rejection::NotEgressHost) }
                } else if !is_served {
                    Some(Rejection::NotServed)
                } else if own_nodes.is_some_and(|nodes| !nodes.contains(node_name)) {
                    Some(Rejection::NoEndpoint)
                } else if !self.eligibility.serves_every_holder(node_name, address) {
                    Some(Rejection::Sharing)
                } else {
                    None
                }
            };
            let mut nodes = Vec::new();
            let mut rejected = Rejected::default();
            for (Name { name, .. }, node) in state.nodes.iter() {
                match rejection(name, node) {
                    Some(why) => rejected.nodes.entry(why).or_default().push(name),
                    None => nodes.push(name.as_str()),
                }
            }
            // A route that is only kept could not come back, so it stays until a node with an endpoint has it too.
            let has_route = |node: &&str| self.has_advertised(node, prefix);
            if !may_add && own_nodes.is_none_or(|serving| !serving.iter().any(has_route)) {
                for why in [Rejection::NotServed, Rejection::NoEndpoint] {
                    let Some(unserved) = rejected.nodes.get_mut(&why) else { continue };
                    nodes.extend(unserved.extract_if(.., |node| self.has_advertised(node, prefix)));
                }
                rejected.nodes.retain(|_, nodes| !nodes.is_empty());
            }
            let standby = match hosts {
                Some(hosts) => nodes.extract_if(.., |node| hosts[0] != *node).next(),
                None => {
                    self.pass_over_doubted(&mut nodes, prefix, &mut rejected);
                    self.keep_ovnkubes_egress_host(&mut nodes, name, &mut rejected);
                    // A route that is only kept could not come back after a split or a drain.
                    if !only_keeps_routes {
                        self.pass_over_split_off(&mut nodes, name, &mut rejected);
                        self.pass_over_drained(&mut nodes, &mut rejected);
                    }
                    None
                }
            };
            routes.push(Route {
                prefix,
                name: advertisement_name,
                advertisement,
                nodes,
                standby,
                rejected,
                is_kept: !may_add,
            });
        }
        routes
    }

    /// As in an election, a faltering node gets no new prefix and a failed one loses its own, unless no
    /// better node is left.
    fn pass_over_doubted(
        &self,
        nodes: &mut Vec<&'a str>,
        prefix: IpNet,
        rejected: &mut Rejected<'a>,
    ) {
        let is_doubted = |node: &str| {
            self.doubted.get(node).is_some_and(|verdict| {
                !verdict.keeps_addresses() || !self.has_advertised(node, prefix)
            })
        };
        let has_better = nodes.iter().any(|node| !is_doubted(node));
        let is_dropped = |node: &mut &str| {
            is_doubted(node) && (has_better || !self.has_advertised(node, prefix))
        };
        for node in nodes.extract_if(.., is_dropped) {
            rejected.nodes.entry(Rejection::NotServing).or_default().push(node);
        }
    }

    /// The replies to an egress service that ovnkube serves must come to its host, if that can advertise at all.
    fn keep_ovnkubes_egress_host(
        &self,
        nodes: &mut Vec<&'a str>,
        service: &Name,
        rejected: &mut Rejected<'a>,
    ) {
        let host = ovnkubes_host(service, self.state, self.settings);
        let Some(host) = host.filter(|host| nodes.contains(host)) else { return };
        for node in nodes.extract_if(.., |node| *node != host) {
            rejected.nodes.entry(Rejection::NotEgressHost).or_default().push(node);
        }
    }

    /// A node that a split parts from all endpoints would lose its share of the traffic, so it gets none
    /// while another node is left.
    fn pass_over_split_off(
        &self,
        nodes: &mut Vec<&'a str>,
        service: &Name,
        rejected: &mut Rejected<'a>,
    ) {
        let is_split_off = |node: &str| self.state.is_split_from_endpoints(node, [service]);
        pass_over_unless_all(nodes, is_split_off, Rejection::SplitOff, rejected);
    }

    fn pass_over_drained(&self, nodes: &mut Vec<&'a str>, rejected: &mut Rejected<'a>) {
        let is_drained = |node: &str| self.state.node(node).is_some_and(Node::is_drained);
        pass_over_unless_all(nodes, is_drained, Rejection::Drained, rejected);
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
            .filter(move |session| {
                advertisement.is_for(&session.name.name) && session.peer.carries(address)
            })
            .map(|session| session.name)
    }

    /// Applies MetalLB's rule from `validateBGPAdvPerPool`: an aggregate may be as large as the largest subnet
    /// within the pool's range. An aggregate at the range's end then reaches a little past it.
    fn fits_pool(
        &mut self,
        name: &Name,
        prefix: IpNet,
        address: IpAddr,
        advertised: &Advertised,
    ) -> bool {
        let range = advertised.pool.and_then(|pool| pool.range_of(address));
        if prefix == address.into()
            || range.is_some_and(|range| range.shortest_prefix() <= prefix.prefix_len())
        {
            return true;
        }
        let length = prefix.prefix_len();
        let pool = advertised.pool_name;
        let part = range.map_or_else(|| address.to_string(), |range| range.to_string());
        let message = format_args!("it leaves out {part} of pool {pool}, which fills no /{length}");
        let warning = ObjectEvent::invalid(&self.state.metallb.bgp_advertisements, name, message);
        self.warnings.push(warning);
        false
    }

    fn has_advertised(&self, node: &str, prefix: IpNet) -> bool {
        let name = FrrConfiguration::name_for(node, &self.metallb.frr_k8s_namespace);
        let present = self.state.metallb.frr_configurations.get(&name);
        present.is_some_and(|configuration| configuration.advertises(prefix))
    }
}

/// Rejects the nodes that are worse than the others, unless none is better.
fn pass_over_unless_all<'a>(
    nodes: &mut Vec<&'a str>,
    is_worse: impl Fn(&str) -> bool,
    why: Rejection,
    rejected: &mut Rejected<'a>,
) {
    if nodes.iter().all(|node| is_worse(node)) {
        return;
    }
    for node in nodes.extract_if(.., |node| is_worse(node)) {
        rejected.nodes.entry(why).or_default().push(node);
    }
}

/// An advertisement with an unknown alias is left out, since that may stand for `no-export`.
fn communities<'a>(
    state: &'a State,
    warnings: &mut Vec<ObjectEvent>,
) -> HashMap<&'a Name, BTreeSet<Community>> {
    let resources = &state.metallb.communities;
    let advertisements = &state.metallb.bgp_advertisements;
    let mut aliases = HashMap::new();
    for (name, resource) in resources.oldest_first() {
        for alias in &resource.communities {
            let oldest_value = *aliases.entry(&alias.name).or_insert(alias.value);
            if oldest_value != alias.value {
                let message =
                    format_args!("{:?} has another value already, which stays", alias.name);
                warnings.push(ObjectEvent::invalid(resources, name, message));
            }
        }
    }
    let resolve = |text: &Text| match aliases.get(text) {
        Some(&community) => Ok(community),
        None => Community::try_from(text.to_string()),
    };
    let mut resolved = HashMap::new();
    for (name, advertisement) in advertisements.specs() {
        match advertisement.communities.iter().map(resolve).try_collect() {
            Ok(communities) => {
                resolved.insert(name, communities);
            }
            Err(why) => {
                let message = format_args!("it advertises nothing, because {why}, and no alias");
                warnings.push(ObjectEvent::invalid(advertisements, name, message));
            }
        }
    }
    resolved
}
