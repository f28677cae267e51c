//! The nodes as NB knows them, and how rows reach their switches and routers.

mod datapaths;
mod groups;
mod recall;
pub mod shared;
mod site;

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;

pub use self::datapaths::{Datapaths, Side, Sites};
use self::groups::Group;
pub use self::site::{Site, address_variable, door_port};
use crate::cluster::State;
use crate::nbdb::models::{LogicalRouter, LogicalSwitch, PortGroup};
use crate::nbdb::{Cache, Slot, Text, Uuid};
use crate::net::{self, Family};
use crate::settings::Settings;

/// The port group whose ACLs enforce `loadBalancerSourceRanges`.
pub const GUARD_GROUP: &str = "ovn_nb_agent_source_ranges";

const DEFAULT_MASQUERADE_SUBNETS: [&str; 2] = ["169.254.169.0/29", "fd69::/125"];

/// Whether the state lists every node, or only those that some manifests happen to give.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Census {
    Complete,
    Partial,
}

/// All that a Service's rows depend on, beyond the Services and their slices.
#[derive(Debug, Clone, Default)]
pub struct Topology {
    /// The nodes that have a switch or a gateway router in this database, by name.
    pub sites: Vec<Site>,
    /// The datapaths of all sites.
    pub all: Datapaths,
    pub zones: BTreeMap<Text, Sites>,
    /// The sites whose addresses cannot be template variables.
    pub untemplated: Sites,
    /// The datapaths on which no port is known through which source ranges could be enforced.
    pub unguarded: Datapaths,
    pub cluster_router: Option<Uuid>,
    /// Whether groups of the agent's wait to be emptied and deleted.
    pub has_unused_groups: bool,
    /// Whether some nodes are known only from NB.
    pub has_unknown_nodes: bool,
    guard_group: Uuid,
    groups: Vec<Group>,
    masquerade_subnets: Vec<IpNet>,
    most_addresses: [usize; 2],
    by_address: HashMap<IpAddr, usize>,
}

impl Topology {
    /// Joins the nodes with the database. A shared row that is missing gets a fresh UUID, under
    /// which [`shared::groups`] makes it.
    pub fn survey(state: &State, census: Census, cache: &Cache, settings: &Settings) -> Self {
        let names = &settings.names;
        let recalled = recall::unknown_nodes(state, census, cache, names);
        let known = state.nodes.iter().map(|(name, node)| (name.name.as_str(), node));
        let nodes = known.chain(recalled.iter().map(|(name, node)| (name.as_str(), node)));
        let sites = nodes.filter_map(|(name, node)| Site::find(name, node, cache, names));

        let mut topology = Self::of(sites.sorted_by(|a, b| a.name.cmp(&b.name)).collect());
        let remembered = if state.nodes.iter().next().is_none() {
            recall::masquerade_subnets(cache)
        } else {
            Vec::new()
        };
        let annotated =
            state.nodes.iter().flat_map(|(_, node)| node.masquerade_subnets.iter().copied());
        topology.masquerade_subnets =
            annotated.chain(remembered).chain(topology.masquerade_subnets).unique().collect();
        topology.has_unknown_nodes =
            !recalled.is_empty() || state.nodes.names().any(|name| state.nodes.is_malformed(name));
        topology.cluster_router = cache.routers.named(&names.cluster_router).map(|(uuid, _)| uuid);
        topology.guard_group =
            cache.port_groups.named(GUARD_GROUP).map_or_else(Uuid::new_v4, |(uuid, _)| uuid);
        topology.groups = groups::choose(&topology, cache, settings.services);
        let used = |uuid| topology.groups.iter().any(|group| group.uuid == uuid);
        topology.has_unused_groups = groups::ours(cache).any(|(uuid, _)| !used(uuid));
        topology
    }

    fn of(sites: Vec<Site>) -> Self {
        let having = |test: &dyn Fn(&Site) -> bool| Sites::matching(sites.iter().map(test));
        let in_zone =
            |zone: &Text| (zone.clone(), having(&|site| site.zone.as_ref() == Some(zone)));
        let addresses = sites
            .iter()
            .enumerate()
            .flat_map(|(at, site)| site.addresses.iter().map(move |a| (*a, at)));
        let most = |family| sites.iter().map(|site| site.node_port_addresses(family).count()).max();
        Self {
            all: Datapaths {
                switches: having(&|site| site.switch.is_some()),
                routers: having(&|site| site.router.is_some()),
            },
            zones: sites
                .iter()
                .filter_map(|site| site.zone.as_ref())
                .unique()
                .map(in_zone)
                .collect(),
            untemplated: having(&|site| site.chassis.is_none()),
            unguarded: Datapaths {
                switches: having(&|site| site.management_port.is_none()),
                routers: having(&|site| site.external_port.is_none()),
            },
            masquerade_subnets: DEFAULT_MASQUERADE_SUBNETS
                .into_iter()
                .filter_map(net::parse_cidr)
                .collect(),
            most_addresses: Family::BOTH.map(|family| most(family).unwrap_or(0)),
            by_address: addresses.collect(),
            sites,
            ..Self::default()
        }
    }

    pub fn gives_same_rows(&self, other: &Self) -> bool {
        let inputs = |t: &Self| (t.cluster_router, t.guard_group, t.masquerade_subnets.clone());
        self.sites == other.sites && self.groups == other.groups && inputs(self) == inputs(other)
    }

    pub fn site(&self, name: &str) -> Option<usize> {
        self.sites.binary_search_by(|site| site.name.as_str().cmp(name)).ok()
    }

    /// The site that has this node address.
    pub fn site_at(&self, address: IpAddr) -> Option<usize> {
        self.by_address.get(&address).copied()
    }

    pub fn every_site(&self) -> Sites {
        &self.all.switches | &self.all.routers
    }

    /// The most addresses of a family on which any site serves NodePorts.
    pub fn most_addresses(&self, family: Family) -> usize {
        self.most_addresses[family as usize]
    }

    /// The address under which a gateway router reaches its own node.
    pub fn host_masquerade_address(&self, family: Family) -> Option<IpAddr> {
        net::host_in(&self.masquerade_subnets, family, 2)
    }

    /// The source of traffic that a pod sends to itself through a Service. NetworkPolicy allows it.
    pub fn hairpin_address(&self, family: Family) -> Option<IpAddr> {
        net::host_in(&self.masquerade_subnets, family, 5)
    }

    /// Where source range ACLs hang.
    pub fn guard_slot(&self) -> Slot {
        Slot::of::<PortGroup>(self.guard_group, "acls")
    }

    /// Whether every shared row that Services hang on exists.
    pub fn is_built(&self, cache: &Cache) -> bool {
        cache.port_groups.get(self.guard_group).is_some()
            && self.groups.iter().all(|group| cache.groups.get(group.uuid).is_some())
    }

    /// The references that put a load balancer on exactly these datapaths: through each group
    /// whose datapaths all need it, and directly for the rest.
    pub fn attach(&self, needed: &Datapaths, grouping: Grouping) -> Vec<Slot> {
        let mut rest = needed.clone();
        let mut slots = Vec::new();
        for group in self.groups.iter().filter(|_| grouping == Grouping::Allowed) {
            if !group.datapaths.is_empty() && rest.contains(&group.datapaths) {
                rest.remove(&group.datapaths);
                slots.push(group.slot());
            }
        }
        slots.extend(self.slots(&rest, "load_balancer"));
        slots
    }

    /// A column of each of these datapaths.
    fn slots(&self, datapaths: &Datapaths, column: &'static str) -> impl Iterator<Item = Slot> {
        datapaths.iter().filter_map(move |(at, side)| match side {
            Side::Switch => Some(Slot::of::<LogicalSwitch>(self.sites[at].switch?, column)),
            Side::Router => Some(Slot::of::<LogicalRouter>(self.sites[at].router?, column)),
        })
    }
}

/// Whether a row may be attached through groups. One that is meant for a single node may not, or
/// a node that joined its group would get it too.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grouping {
    Allowed,
    Never,
}
