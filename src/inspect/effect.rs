//! What the load balancers in NB do to traffic, whoever made them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;

use itertools::Itertools;

use crate::nbdb::models::LoadBalancer;
use crate::nbdb::{Cache, Map, Uuid, Vip};
use crate::services::path::{Rejecter, Source};
use crate::services::{Backend, shares_in};
use crate::topology::{Datapaths, NodeSet, Side, Topology};
use crate::util::net::Protocol;
use crate::util::ports::ANY_PORT;
use crate::util::text::{percent, some_of};
use crate::writer::rows::View;
use crate::writer::rows::placements::Placement;

/// How many backends a message lists.
const MAX_BACKENDS: usize = 5;

/// The [`Effects`] of each network, worked out when they are first needed.
#[derive(Default)]
pub struct EffectsByNetwork<'a>(HashMap<&'a str, Effects<'a>>);

impl<'a> EffectsByNetwork<'a> {
    pub fn for_network(&mut self, view: View<'a>) -> &Effects<'a> {
        self.0.entry(&view.topology.prefix).or_insert_with(|| Effects::new(view))
    }
}

/// An index of the VIPs on the switches and routers of one network.
pub struct Effects<'a> {
    view: View<'a>,
    literal: HashMap<Vip, Vec<Entry<'a>>>,
    /// The VIPs whose address is a template variable, by port, each with the name of its variable.
    templated: HashMap<u16, Vec<(&'a str, Entry<'a>)>>,
    /// The template variables of each node, in the order of the topology's nodes.
    variables: Vec<Option<&'a Map>>,
}

/// One VIP of a row, with the datapaths that the row is attached to.
struct Entry<'a> {
    uuid: Uuid,
    row: &'a LoadBalancer,
    on: Datapaths,
    backends: &'a str,
}

/// A row that serves a VIP on one datapath.
pub struct Hit<'a> {
    pub uuid: Uuid,
    pub row: &'a LoadBalancer,
    backends: &'a str,
}

impl Hit<'_> {
    fn slots(&self) -> Vec<Backend> {
        let backends = self.backends.split(',').filter_map(|backend| Vip::parse(backend.trim()));
        backends
            .map(|Vip { address, port }| Backend { address, port: port.unwrap_or(ANY_PORT) })
            .collect()
    }
}

/// How NB differs from a placement on one datapath.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Difference {
    /// The names of several rows that all serve it.
    Contested(Vec<String>),
    Other(String),
}

/// The datapaths that each switch or router of a network stands for, by its UUID.
fn datapaths_by_uuid(topology: &Topology) -> HashMap<Uuid, Datapaths> {
    let mut datapaths = HashMap::new();
    for (index, node) in topology.nodes.iter().enumerate() {
        let own = topology.all.on_nodes(&NodeSet::only(index));
        if let Some(switch) = node.switch {
            datapaths.insert(switch, own.on(Side::Switch));
        }
        if let Some(router) = node.router {
            datapaths.insert(router, own.on(Side::Router));
        }
    }
    if let Some(router) = topology.management_router() {
        datapaths.insert(router, topology.all.on(Side::Switch));
    }
    datapaths
}

/// The datapaths that a load balancer or a group reaches through those of `holders` that refer to it.
fn attached_datapaths(cache: &Cache, holders: &HashMap<Uuid, Datapaths>, row: Uuid) -> Datapaths {
    let parents = cache.parents(row).iter().filter_map(|parent| holders.get(parent));
    parents.fold(Datapaths::default(), Datapaths::with)
}

/// Splits a VIP of the form `^VARIABLE:PORT` into the variable's name and the port.
fn parse_template_vip(key: &str) -> Option<(&str, u16)> {
    let (variable, port) = key.strip_prefix('^')?.rsplit_once(':')?;
    Some((variable, port.parse().ok()?))
}

impl<'a> Effects<'a> {
    fn new(view: View<'a>) -> Self {
        let View { cache, topology, .. } = view;
        // A holder is a switch, router or group that can refer to load balancers.
        let mut holders = datapaths_by_uuid(topology);
        let mut rows = BTreeSet::<Uuid>::new();
        let mut groups = BTreeSet::<Uuid>::new();
        for &uuid in holders.keys() {
            if let Some(switch) = cache.switches.get(uuid) {
                rows.extend(&switch.load_balancer);
                groups.extend(&switch.load_balancer_group);
            } else if let Some(router) = cache.routers.get(uuid) {
                rows.extend(&router.load_balancer);
                groups.extend(&router.load_balancer_group);
            }
        }
        for uuid in groups {
            if let Some(group) = cache.groups.get(uuid) {
                rows.extend(&group.load_balancer);
            }
            let datapaths = attached_datapaths(cache, &holders, uuid);
            holders.insert(uuid, datapaths);
        }

        let variables = topology.nodes.iter().map(|node| {
            let (_, row) = cache.template_vars.named(node.chassis.as_ref()?)?;
            Some(&row.variables)
        });
        let mut effects = Self {
            view,
            literal: HashMap::new(),
            templated: HashMap::new(),
            variables: variables.collect(),
        };
        for uuid in rows {
            let Some(row) = cache.load_balancers.get(uuid) else { continue };
            for (key, backends) in row.vips.iter() {
                let on = attached_datapaths(cache, &holders, uuid);
                let entry = Entry { uuid, row, on, backends };
                if let Some(vip) = Vip::parse(key) {
                    effects.literal.entry(vip).or_default().push(entry);
                } else if let Some((variable, port)) = parse_template_vip(key) {
                    effects.templated.entry(port).or_default().push((variable, entry));
                }
            }
        }
        effects
    }

    /// The rows that serve a socket on one datapath. A VIP without a port counts only where no VIP has the port.
    pub fn serving(
        &self,
        socket: SocketAddr,
        protocol: Protocol,
        node: usize,
        side: Side,
    ) -> Vec<Hit<'a>> {
        let variable = |name| self.variables[node]?.get(name);
        let literal =
            |port| self.literal.get(&Vip { address: socket.ip(), port }).into_iter().flatten();
        let templated = self.templated.get(&socket.port()).into_iter().flatten();
        let templated = templated.filter(|(name, _)| {
            variable(name).and_then(Vip::parse).is_some_and(|vip| vip.address == socket.ip())
        });
        let exact = literal(Some(socket.port())).chain(templated.map(|(_, entry)| entry));
        let exact = exact
            .filter(|entry| entry.row.protocol.as_deref().unwrap_or("tcp") == protocol.keyword());
        let hit = |entry: &Entry<'a>| {
            if !entry.on.has(node, side) {
                return None;
            }
            let backends = match entry.backends.strip_prefix('^') {
                Some(name) => variable(name).unwrap_or_default(),
                None => entry.backends,
            };
            Some(Hit { uuid: entry.uuid, row: entry.row, backends })
        };
        let hits = exact.filter_map(hit).collect_vec();
        if hits.is_empty() { literal(None).filter_map(hit).collect() } else { hits }
    }

    /// Each way in which NB differs from the placement, with the nodes on which it does.
    pub fn differences(&self, placement: &Placement) -> HashMap<Difference, BTreeSet<usize>> {
        let mut differences = HashMap::<_, BTreeSet<_>>::new();
        for (node, side) in placement.on.iter() {
            for socket in placement.sockets_at(self.view.topology, node) {
                let hits = self.serving(socket, placement.served.frontend.protocol(), node, side);
                if let Some(difference) = self.difference(placement, &hits, node, side) {
                    differences.entry(difference).or_default().insert(node);
                }
            }
        }
        if let Some((node, difference)) = self.management_difference(placement) {
            differences.entry(difference).or_default().insert(node);
        }
        differences
    }

    fn management_difference(&self, placement: &Placement) -> Option<(usize, Difference)> {
        let (node, vip) = placement.management_vip(self.view.topology)?;
        let desired = shares_in(placement.selection.slots());
        let hits = self.serving(vip, placement.served.frontend.protocol(), node, Side::Switch);
        if hits.iter().any(|hit| shares_in(&hit.slots()) == desired) {
            return None;
        }
        let desired = some_of(desired.keys(), MAX_BACKENDS);
        let text = format!("no row gives {desired} to the clients whom the host sends to {vip}");
        Some((node, Difference::Other(text)))
    }

    fn difference(
        &self,
        placement: &Placement,
        hits: &[Hit],
        node: usize,
        side: Side,
    ) -> Option<Difference> {
        let topology = self.view.topology;
        let (slots, keeps_source) = match side {
            Side::Switch => (placement.selection.slots().to_vec(), false),
            Side::Router => {
                let on_router = placement.on_router(topology, node);
                (on_router.slots, on_router.source == Source::Kept)
            }
        };
        let desired = shares_in(&slots);
        let describe = |shares: &BTreeMap<Backend, f64>| {
            if shares.is_empty() {
                "a refusal".into()
            } else {
                some_of(shares.keys(), MAX_BACKENDS)
            }
        };
        let clients = if side == Side::Switch { "pods" } else { "outside clients" };
        let hit = match hits {
            [] if placement.rejecter(topology) == Some(Rejecter::Host) => return None,
            [] => {
                let text =
                    format!("no row serves {clients}, who should get {}", describe(&desired));
                return Some(Difference::Other(text));
            }
            [hit] => hit,
            _ => {
                let names = hits.iter().map(|hit| hit.row.name.to_string()).sorted();
                return Some(Difference::Contested(names.collect()));
            }
        };
        let found = shares_in(&hit.slots());
        let wrong_share =
            found.iter().zip(desired.values()).find(|((_, share), desired)| share != desired);
        let is_set = |option| hit.row.options.get(option) == Some("true");
        let text = if !found.keys().eq(desired.keys()) {
            format!("{clients} get {}, and should get {}", describe(&found), describe(&desired))
        } else if let Some(((backend, &share), &desired)) = wrong_share {
            format!(
                "{backend} gets {} of the connections of {clients}, and should get {}",
                percent(share),
                percent(desired)
            )
        } else if desired.is_empty() && !is_set("reject") {
            format!("{clients} are not refused, though there is no backend")
        } else if keeps_source && !is_set("skip_snat") {
            "outside clients are masqueraded, and should keep their address".into()
        } else {
            return None;
        };
        Some(Difference::Other(text))
    }
}

impl std::fmt::Display for Difference {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Contested(rows) => write!(f, "several rows serve it: {}", rows.join(", ")),
            Self::Other(text) => f.write_str(text),
        }
    }
}
