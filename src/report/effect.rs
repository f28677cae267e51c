//! What the load balancers in NB do to traffic, whoever made them.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;

use itertools::{Itertools, chain};

use crate::base::net::Protocol;
use crate::base::text::some_of;
use crate::k8s::FrontendKind;
use crate::nbdb::models::LoadBalancer;
use crate::nbdb::{Map, Uuid, Vip};
use crate::rows::View;
use crate::rows::routes::Route;
use crate::topology::{Datapaths, NodeSet, Side};

/// Those of each network, worked out when they are first needed.
#[derive(Default)]
pub struct EffectsByNetwork<'a>(HashMap<&'a str, Effects<'a>>);

impl<'a> EffectsByNetwork<'a> {
    pub fn of(&mut self, view: View<'a>) -> &Effects<'a> {
        self.0.entry(&view.topology.prefix).or_insert_with(|| Effects::of(view))
    }
}

/// On one network.
pub struct Effects<'a> {
    view: View<'a>,
    literal: HashMap<Vip, Vec<Entry<'a>>>,
    /// By port, each with the name of its variable.
    templated: HashMap<u16, Vec<(&'a str, Entry<'a>)>>,
    /// Each node's template variables.
    variables: Vec<Option<&'a Map>>,
}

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
    fn backends(&self) -> BTreeSet<SocketAddr> {
        self.backends.split(',').filter_map(|backend| backend.trim().parse().ok()).collect()
    }
}

/// How NB differs from a route on one datapath.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Difference {
    /// The names of several rows that all serve it.
    Contested(Vec<String>),
    Other(String),
}

impl<'a> Effects<'a> {
    fn of(view: View<'a>) -> Self {
        let View { cache, topology, .. } = view;
        let mut places = HashMap::new();
        for (at, node) in topology.nodes.iter().enumerate() {
            let own = topology.all.of(&NodeSet::only(at));
            places.extend(
                [(node.switch, Side::Switch), (node.router, Side::Router)]
                    .into_iter()
                    .filter_map(|(uuid, side)| Some((uuid?, own.on(side)))),
            );
        }
        places.extend(topology.management_router().map(|it| (it, topology.all.on(Side::Switch))));
        let reach = |places: &HashMap<Uuid, Datapaths>, row| {
            cache
                .parents(row)
                .iter()
                .filter_map(|parent| places.get(parent))
                .fold(Datapaths::default(), Datapaths::with)
        };
        let references = |uuid: &Uuid| {
            let switch =
                cache.switches.get(*uuid).map(|it| (&it.load_balancer, &it.load_balancer_group));
            switch
                .or(cache.routers.get(*uuid).map(|it| (&it.load_balancer, &it.load_balancer_group)))
        };
        let (direct, groups): (Vec<_>, Vec<_>) = places.keys().filter_map(references).unzip();
        let groups =
            groups.into_iter().flatten().unique().map(|&it| (it, reach(&places, it))).collect_vec();
        let grouped =
            groups.iter().filter_map(|(uuid, _)| Some(&cache.groups.get(*uuid)?.load_balancer));
        let rows: BTreeSet<_> = chain(direct, grouped).flatten().copied().collect();
        places.extend(groups);

        let variables = topology
            .nodes
            .iter()
            .map(|node| Some(&cache.template_vars.named(node.chassis.as_ref()?)?.1.variables))
            .collect();
        let mut effects =
            Self { view, literal: HashMap::new(), templated: HashMap::new(), variables };
        for (uuid, row) in
            rows.into_iter().filter_map(|it| Some((it, cache.load_balancers.get(it)?)))
        {
            for (key, backends) in row.vips.iter() {
                let entry = Entry { uuid, row, on: reach(&places, uuid), backends };
                let template = key
                    .strip_prefix('^')
                    .and_then(|key| key.rsplit_once(':'))
                    .and_then(|(name, port)| Some((name, port.parse().ok()?)));
                match (Vip::parse(key), template) {
                    (Some(vip), _) => effects.literal.entry(vip).or_default().push(entry),
                    (_, Some((name, port))) => {
                        effects.templated.entry(port).or_default().push((name, entry))
                    }
                    _ => {}
                }
            }
        }
        effects
    }

    /// A VIP without a port counts only where none with the port does.
    pub fn serving(
        &self,
        socket: SocketAddr,
        protocol: Protocol,
        node: usize,
        side: Side,
    ) -> Vec<Hit<'a>> {
        let value = |name| self.variables[node]?.get(name);
        let literal =
            |port| self.literal.get(&Vip { address: socket.ip(), port }).into_iter().flatten();
        let templated = self.templated.get(&socket.port()).into_iter().flatten();
        let templated = templated.filter(|(name, _)| {
            value(name).and_then(Vip::parse).is_some_and(|vip| vip.address == socket.ip())
        });
        let exact = literal(Some(socket.port())).chain(templated.map(|(_, entry)| entry));
        let exact = exact
            .filter(|entry| entry.row.protocol.as_deref().unwrap_or("tcp") == protocol.keyword());
        let hit = |&Entry { uuid, row, ref on, backends }: &Entry<'a>| {
            let backends =
                backends.strip_prefix('^').map_or(backends, |name| value(name).unwrap_or_default());
            on.has(node, side).then_some(Hit { uuid, row, backends })
        };
        let hits = exact.filter_map(hit).collect_vec();
        if hits.is_empty() { literal(None).filter_map(hit).collect() } else { hits }
    }

    /// Where NB does something else than the route says, by what it does.
    pub fn differences(&self, route: &Route) -> HashMap<Difference, BTreeSet<usize>> {
        let mut differences = HashMap::<_, BTreeSet<_>>::new();
        for (node, side) in route.on.iter() {
            for socket in route.sockets_at(self.view.topology, node) {
                let hits = self.serving(socket, route.served.frontend.protocol(), node, side);
                if let Some(difference) = self.difference(route, &hits, node, side) {
                    differences.entry(difference).or_default().insert(node);
                }
            }
        }
        if let Some((node, difference)) = self.management_difference(route) {
            differences.entry(difference).or_default().insert(node);
        }
        differences
    }

    fn management_difference(&self, route: &Route) -> Option<(usize, Difference)> {
        let (node, vip) = route.management_vip(self.view.topology)?;
        let wanted: BTreeSet<_> = route.selection.backends.iter().copied().collect();
        let hits = self.serving(vip, route.served.frontend.protocol(), node, Side::Switch);
        (!hits.iter().any(|hit| hit.backends() == wanted)).then(|| {
            let wanted = some_of(&wanted, 5);
            let text = format!("no row gives {wanted} to the clients whom the host sends to {vip}");
            (node, Difference::Other(text))
        })
    }

    fn difference(
        &self,
        route: &Route,
        hits: &[Hit],
        node: usize,
        side: Side,
    ) -> Option<Difference> {
        let wanted: BTreeSet<_> =
            route.backends_at(self.view.topology, node, side).into_iter().collect();
        let text = |backends: &BTreeSet<SocketAddr>| {
            if backends.is_empty() { "a refusal".into() } else { some_of(backends, 5) }
        };
        let clients = if side == Side::Switch { "pods" } else { "outside clients" };
        let hit = match hits {
            // The node helper refuses those.
            [] if route.is_local_refusal
                && matches!(
                    route.served.frontend.kind,
                    FrontendKind::NodePort | FrontendKind::IngressIp
                ) =>
            {
                return None;
            }
            [] => {
                return Some(Difference::Other(format!(
                    "no row serves {clients}, who should get {}",
                    text(&wanted)
                )));
            }
            [hit] => hit,
            _ => {
                return Some(Difference::Contested(
                    hits.iter().map(|hit| hit.row.name.to_string()).sorted().collect(),
                ));
            }
        };
        let found = hit.backends();
        let is_set = |option| hit.row.options.get(option) == Some("true");
        let keeps_source = route.keeps_source(self.view.topology, node);
        Some(Difference::Other(if found != wanted {
            format!("{clients} get {}, and should get {}", text(&found), text(&wanted))
        } else if wanted.is_empty() && !is_set("reject") {
            format!("{clients} are not refused, though there is no backend")
        } else if side == Side::Router && !wanted.is_empty() && keeps_source && !is_set("skip_snat")
        {
            "outside clients are masqueraded, and should keep their address".into()
        } else {
            return None;
        }))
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
