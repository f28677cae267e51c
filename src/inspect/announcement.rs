//! How a Service's addresses from an `IPAddressPool` are announced, and why not.

use std::collections::BTreeMap;
use std::fmt;

use ipnet::IpNet;
use itertools::{Itertools, chain};
use serde::{Deserialize, Serialize};

use super::style::{BAD, PLAIN, say};
use crate::cluster::State;
use crate::failover::election::{Advertised, Rejection};
use crate::pools::bgp::{Bgp, Route};
use crate::services::Endpoints;
use crate::settings::Settings;
use crate::util::Name;
use crate::util::text::some_of;

const MAX_NODES: usize = 8;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Announcement {
    l2_advertisements: Vec<Name>,
    bgp: Vec<BgpRoute>,
    /// The reason, if no node announces the Service.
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
    /// The nodes that do not announce the prefix, grouped by the reason.
    passed_over: BTreeMap<String, Vec<String>>,
}

impl Announcement {
    /// Whether some node advertises the Service by BGP.
    pub fn has_route(&self) -> bool {
        self.bgp.iter().any(|route| !route.nodes.is_empty())
    }

    pub fn new<'a>(
        name: &Name,
        bgp: &mut Bgp<'a>,
        state: &'a State,
        settings: &Settings,
    ) -> Option<Self> {
        // `bgp` keeps the name, so it needs the state's own copy, which lives long enough.
        let name = &state.services.object(name)?.name;
        let service = state.services.get(name)?;
        let advertised = Advertised::find(name, service, state, settings)?;
        let routes = bgp.routes(name, service);
        let is_served = Endpoints::as_served(name, service, state, settings).expects_clients();
        let not_announced = if routes.iter().any(|route| !route.nodes.is_empty()) {
            None
        } else if advertised.l2.is_empty() && advertised.bgp.is_empty() {
            Some(format!("no advertisement covers it and its pool {}", advertised.pool_name))
        } else if !is_served && service.announcer().is_none() {
            Some(Rejection::NotServed.to_string())
        } else if advertised.l2.is_empty() {
            match routes.first() {
                Some(route) => Some(route.rejected.to_string()),
                None => Some("its advertisements cannot be used; see their Events".into()),
            }
        } else {
            None
        };
        Some(Self {
            l2_advertisements: advertised.l2.iter().map(|&(name, _)| name.clone()).collect(),
            bgp: routes.iter().map(|route| BgpRoute::new(route, bgp)).collect(),
            not_announced,
        })
    }
}

impl BgpRoute {
    fn new(route: &Route, bgp: &Bgp) -> Self {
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
            let from = some_of(nodes, MAX_NODES);
            let to = some_of(peers, MAX_NODES);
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
                say!(f, PLAIN, "    passed over: {} ({why})", some_of(nodes, MAX_NODES))?;
            }
        }
        if !self.l2_advertisements.is_empty() {
            say!(f, PLAIN, "  ARP and NDP, by {}", some_of(&self.l2_advertisements, MAX_NODES))?;
        }
        if let Some(why) = &self.not_announced {
            say!(f, BAD, "  not announced: {why}")?;
        }
        Ok(())
    }
}
