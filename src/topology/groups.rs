//! The load balancer groups through which rows are attached.

use compact_str::format_compact;

use super::{Datapaths, Side, Sites, Topology};
use crate::nbdb::models::LoadBalancerGroup;
use crate::nbdb::{Cache, GROUP_PREFIX, Slot, TOKEN_GROUP, Text, Uuid};
use crate::ovnkube;
use crate::settings::Served;

/// ovnkube detaches any other group from its switches and routers.
const OVNKUBE_GROUPS: [&str; 3] =
    ["clusterLBGroup", "clusterSwitchLBGroup", "clusterRouterLBGroup"];

const SIDES: [(Side, &str); 2] = [(Side::Switch, "switches"), (Side::Router, "routers")];

#[derive(Debug, Clone, PartialEq)]
pub struct Group {
    pub name: Text,
    pub uuid: Uuid,
    pub datapaths: Datapaths,
}

impl Group {
    pub fn is_ours(&self) -> bool {
        self.name.starts_with(GROUP_PREFIX)
    }

    pub fn slot(&self) -> Slot {
        Slot::of::<LoadBalancerGroup>(self.uuid, "load_balancer")
    }
}

/// The groups to use, the widest first.
pub fn choose(topology: &Topology, cache: &Cache, served: Served) -> Vec<Group> {
    let borrowed: Vec<_> =
        OVNKUBE_GROUPS.iter().filter_map(|name| borrow(name, topology, cache)).collect();
    let ovnkube_serves =
        || cache.load_balancers.iter().any(|(_, row)| ovnkube::service_of(row).is_some());
    if !borrowed.is_empty() && (served == Served::Labelled || ovnkube_serves()) {
        return borrowed;
    }
    let zones = topology.zones.iter().map(|(zone, sites)| (format!("zone_{zone}_"), sites.clone()));
    let unzoned = topology.zones.values().fold(topology.every_site(), |rest, zone| &rest - zone);
    let unzoned =
        (!unzoned.is_empty() && !topology.zones.is_empty()).then(|| ("unzoned_".into(), unzoned));
    let scopes = [(String::new(), topology.every_site())].into_iter().chain(zones).chain(unzoned);
    let own = |scope: &str, sites: &Sites, (side, plural)| {
        let name = format_compact!("{GROUP_PREFIX}{scope}{plural}");
        let uuid = cache.groups.named(&name).map_or_else(Uuid::new_v4, |(uuid, _)| uuid);
        Group { name, uuid, datapaths: topology.all.of(sites).on(side) }
    };
    scopes.flat_map(|(scope, sites)| SIDES.map(|side| own(&scope, &sites, side))).collect()
}

/// The zone whose group has this name.
pub fn zone_in(name: &str) -> Option<&str> {
    Some(name.strip_prefix(GROUP_PREFIX)?.strip_prefix("zone_")?.rsplit_once('_')?.0)
}

fn borrow(name: &str, topology: &Topology, cache: &Cache) -> Option<Group> {
    let (uuid, _) = cache.groups.named(name)?;
    let has = |datapath: Option<Uuid>| {
        datapath.is_some_and(|row| cache.parents(uuid).binary_search(&row).is_ok())
    };
    let datapaths = Datapaths {
        switches: Sites::matching(topology.sites.iter().map(|site| has(site.switch))),
        routers: Sites::matching(topology.sites.iter().map(|site| has(site.router))),
    };
    Some(Group { name: name.into(), uuid, datapaths })
}

/// The agent's groups in NB, but for the writer's token.
pub fn ours(cache: &Cache) -> impl Iterator<Item = (Uuid, &LoadBalancerGroup)> {
    cache.groups.iter().filter(|(_, row)| row.is_ours() && row.name != TOKEN_GROUP)
}
