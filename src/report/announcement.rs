//! How a Service's addresses from an `IPAddressPool` are announced, and why not.

use std::collections::BTreeMap;
use std::fmt;

use ipnet::IpNet;
use itertools::{Itertools, chain};
use serde::{Deserialize, Serialize};

use super::style::{BAD, PLAIN, say};
use crate::base::Name;
use crate::base::settings::Settings;
use crate::base::text::some_of;
use crate::bgp::{Bgp, Route};
use crate::egress::EgressServices;
use crate::election::{Advertised, Rejection};
use crate::k8s::{State, succession};
use crate::services::Endpoints;

const MOST_NODES: usize = 8;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Announcement {
    l2_advertisements: Vec<Name>,
    bgp: Vec<BgpRoute>,
    /// Why no node announces it.
    pub not_announced: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct BgpRoute {
    prefix: IpNet,
    advertisement: Name,
    peers: Vec<Name>,
    nodes: Vec<String>,
    standby: Option<String>,
    /// Nodes by the reason.
    passed_over: BTreeMap<String, Vec<String>>,
}

/// With the egress hosts as they are recorded.
pub fn recorded_bgp<'a>(
    state: &'a State,
    settings: &'a Settings,
    egress: &'a EgressServices,
) -> Option<Bgp<'a>> {
    let hosts = |name| {
        let host = egress.request(name)?.host.as_deref().filter(|it| state.node(it).is_some())?;
        Some(succession(host, &state.services.get(name)?.failover_order))
    };
    Bgp::new(state, settings, egress, &Default::default(), |name| hosts(name).unwrap_or_default())
}

impl Announcement {
    pub fn of<'a>(
        name: &Name,
        bgp: &mut Bgp<'a>,
        state: &'a State,
        settings: &Settings,
    ) -> Option<Self> {
        let (name, service) = (&state.services.object(name)?.name, state.services.get(name)?);
        let (advertised, routes) =
            (Advertised::of(name, service, state, settings)?, bgp.routes(name, service));
        let is_served = Endpoints::as_served(name, service, state, settings).any_serves();
        let not_announced = if routes.iter().any(|route| !route.nodes.is_empty()) {
            None
        } else if advertised.l2.is_empty() && advertised.bgp.is_empty() {
            Some(format!("no advertisement covers it and its pool {}", advertised.pool_name))
        } else if !is_served && service.announcer().is_none() {
            Some(Rejection::NotServed.to_string())
        } else if advertised.l2.is_empty() {
            let invalid = || "its advertisements cannot be used; see their Events".into();
            Some(routes.first().map_or_else(invalid, |route| route.rejected.to_string()))
        } else {
            None
        };
        Some(Self {
            l2_advertisements: advertised.l2.iter().map(|&(name, _)| name.clone()).collect(),
            bgp: routes.iter().map(|route| BgpRoute::of(route, bgp)).collect(),
            not_announced,
        })
    }
}

impl BgpRoute {
    fn of(route: &Route, bgp: &Bgp) -> Self {
        let peers = chain(&route.nodes, &route.standby)
            .flat_map(|node| bgp.peers(node, route.advertisement, route.prefix.addr()));
        Self {
            prefix: route.prefix,
            advertisement: route.name.clone(),
            peers: peers.sorted().dedup().cloned().collect(),
            nodes: route.nodes.iter().map(|&node| node.into()).collect(),
            standby: route.standby.map(String::from),
            passed_over: route.rejected.by_reason(),
        }
    }
}

impl fmt::Display for Announcement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for BgpRoute { prefix, advertisement, peers, nodes, standby, passed_over } in &self.bgp {
            let (from, to) = (some_of(nodes, MOST_NODES), some_of(peers, MOST_NODES));
            let way = if nodes.is_empty() {
                "from no node".into()
            } else {
                format!("from {from} to {to}")
            };
            say!(f, PLAIN, "  BGP, by {advertisement}: {prefix} {way}")?;
            if let Some(standby) = standby {
                say!(f, PLAIN, "    standby, at a worse preference: {standby}")?;
            }
            for (why, nodes) in passed_over {
                say!(f, PLAIN, "    passed over: {} ({why})", some_of(nodes, MOST_NODES))?;
            }
        }
        if !self.l2_advertisements.is_empty() {
            say!(f, PLAIN, "  ARP and NDP, by {}", some_of(&self.l2_advertisements, MOST_NODES))?;
        }
        self.not_announced.iter().try_for_each(|why| say!(f, BAD, "  not announced: {why}"))
    }
}
