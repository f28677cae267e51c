//! Says for each frontend which backends it has on which datapaths, in as few pieces as can be.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::rc::Rc;

use itertools::Itertools;
use serde::Serialize;

use super::Subject;
use super::backends::{Candidates, Rule, Selection};
use super::frontends::{Frontend, Kind};
use crate::cluster::TrafficPolicy;
use crate::topology::{Datapaths, Side, Sites, Topology};

/// The nodes that share a choice of backends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// All that no narrower scope covers.
    Cluster,
    /// A zone, by its position in the topology.
    Zone(usize),
    /// A site, by its position in the topology.
    Node(usize),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Clients {
    All,
    /// Pods and nodes, which are short-circuited to the Cluster set.
    Inside,
    /// Outside clients of a `Local` Service, whose address is kept.
    Outside,
    /// Clients of the other frontends, whom a host passes to its gateway router by way of the
    /// cluster IP. The internal policy is not meant for them.
    Forwarded,
}

#[derive(Debug, Clone)]
pub struct Route<'a> {
    pub frontend: Frontend<'a>,
    pub clients: Clients,
    pub scope: Scope,
    pub on: Datapaths,
    pub selection: Rc<Selection>,
}

impl Route<'_> {
    /// Where it is reached on one site.
    pub fn sockets_at(&self, topology: &Topology, site: usize) -> impl Iterator<Item = SocketAddr> {
        let own = topology.sites[site]
            .node_port_addresses(self.frontend.family)
            .filter(|_| self.frontend.address.is_none());
        self.frontend
            .address
            .into_iter()
            .chain(own)
            .map(|address| SocketAddr::new(address, self.frontend.port))
    }

    /// Its backends as one datapath must name them. A gateway router shares its node's address,
    /// and reaches the node only under another.
    pub fn backends_at(&self, topology: &Topology, site: usize, side: Side) -> Vec<SocketAddr> {
        let host =
            topology.host_masquerade_address(self.frontend.family).filter(|_| side == Side::Router);
        let shared = topology.sites[site].gateway_address(self.frontend.family);
        let rename = |backend: &SocketAddr| match host.filter(|_| shared == Some(backend.ip())) {
            Some(host) => SocketAddr::new(host, backend.port()),
            None => *backend,
        };
        self.selection.backends.iter().map(rename).unique().collect()
    }

    /// Whether a site's router leaves the client's address alone. It cannot when its own node is a
    /// backend, because the node would answer past it.
    pub fn keeps_source(&self, topology: &Topology, site: usize) -> bool {
        self.clients == Clients::Outside
            && !self
                .selection
                .backends
                .iter()
                .any(|backend| topology.site_at(backend.ip()) == Some(site))
    }

    /// Moves some of the datapaths to a route of their own.
    pub(super) fn split_off(&mut self, datapaths: &Datapaths) -> Option<Self> {
        let on = self.on.take(datapaths);
        (!on.is_empty()).then(|| Self { on, selection: self.selection.clone(), ..*self })
    }
}

pub fn plan<'a>(
    subject: Subject<'a>,
    frontends: &[Frontend<'a>],
    topology: &Topology,
) -> Vec<Route<'a>> {
    let mut routes = Vec::new();
    for &frontend in frontends {
        let candidates = Candidates::of(subject, frontend.service_port, frontend.family);
        let guarded = frontend.allowed_sources(subject.service).is_some();
        let mut add = |clients, datapaths: &Datapaths, views: Vec<View>| {
            for (scope, sites, selection) in views {
                let mut route = Route {
                    frontend,
                    clients,
                    scope,
                    on: datapaths.of(&sites),
                    selection: selection.into(),
                };
                if guarded && !route.selection.backends.is_empty() {
                    let selection = Selection::none(Rule::Unguarded).into();
                    routes.extend(
                        route
                            .split_off(&topology.unguarded)
                            .map(|rest| Route { selection, ..rest }),
                    );
                }
                routes.push(route);
            }
        };
        match (frontend.policy(subject.service), frontend.kind) {
            (TrafficPolicy::Cluster, _) => {
                add(Clients::All, &topology.all, cluster_views(&candidates, topology))
            }
            (TrafficPolicy::Local, Kind::ClusterIp) if subject.service.is_exposed() => {
                add(
                    Clients::All,
                    &topology.all.on(Side::Switch),
                    local_views(&candidates, topology),
                );
                add(
                    Clients::Forwarded,
                    &topology.all.on(Side::Router),
                    cluster_views(&candidates, topology),
                );
            }
            (TrafficPolicy::Local, Kind::ClusterIp) => {
                add(Clients::All, &topology.all, local_views(&candidates, topology))
            }
            (TrafficPolicy::Local, _) => {
                add(
                    Clients::Inside,
                    &topology.all.on(Side::Switch),
                    cluster_views(&candidates, topology),
                );
                add(
                    Clients::Outside,
                    &topology.all.on(Side::Router),
                    local_views(&candidates, topology),
                );
            }
        }
    }
    routes
}

type View = (Scope, Sites, Selection);

/// The Cluster set of each node that a hint names, of each zone that one names, and of the rest.
fn cluster_views(candidates: &Candidates, topology: &Topology) -> Vec<View> {
    let hinted = candidates.ready().flat_map(|endpoint| endpoint.for_nodes());
    let nodes =
        hinted.filter_map(|node| topology.site(node)).collect::<BTreeSet<_>>().into_iter().map(
            |site| {
                (
                    Scope::Node(site),
                    Sites::only(site),
                    candidates.cluster(Some(&topology.sites[site].name), None),
                )
            },
        );
    let zones =
        topology.zones.iter().enumerate().filter(|_| candidates.fallback() == Rule::NoHintHere);
    let zones = zones.map(|(at, (zone, sites))| {
        (Scope::Zone(at), sites.clone(), candidates.cluster(None, Some(zone)))
    });
    let narrow = nodes
        .chain(zones)
        .filter(|(.., selection)| matches!(selection.rule, Rule::NodeHint | Rule::ZoneHint));
    partition(narrow, candidates.cluster(None, None), topology)
}

/// The Local set of each node that has one, and the empty one of the rest.
fn local_views(candidates: &Candidates, topology: &Topology) -> Vec<View> {
    let hosts =
        candidates.all.iter().filter_map(|(_, endpoint)| topology.site(endpoint.node.as_ref()?));
    let views = hosts.collect::<BTreeSet<_>>().into_iter().map(|site| {
        (Scope::Node(site), Sites::only(site), candidates.local(&topology.sites[site].name))
    });
    partition(
        views.filter(|(.., selection)| !selection.backends.is_empty()),
        Selection::none(Rule::NoLocalEndpoint),
        topology,
    )
}

/// Gives each site to the first view that has it, and those left over to `otherwise`.
fn partition(
    narrow: impl Iterator<Item = View>,
    otherwise: Selection,
    topology: &Topology,
) -> Vec<View> {
    let mut rest = topology.every_site();
    let mut views = Vec::new();
    for (scope, sites, selection) in narrow {
        let sites = &sites & &rest;
        rest = &rest - &sites;
        views.push((scope, sites, selection));
    }
    views.push((Scope::Cluster, rest, otherwise));
    views
}
