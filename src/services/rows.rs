//! Writes routes as load balancers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use compact_str::{ToCompactString, format_compact};
use itertools::Itertools;

use super::backends::Rule;
use super::claims::{self, Refuser};
use super::routes::{Clients, Route, Scope};
use super::{Subject, owner};
use crate::nbdb::diff::Attached;
use crate::nbdb::models::LoadBalancer;
use crate::nbdb::{Cache, Map, Set, Text};
use crate::net::{Family, Protocol};
use crate::settings::SelectionMethod;
use crate::topology::{Datapaths, Grouping, Side, Sites, Topology, address_variable};

/// OVN's limit on `affinity_timeout`.
pub const LONGEST_AFFINITY: u32 = 65_535;

/// What the VIPs of one row have in common, and so what names it. Backends are no part of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// None for VIPs without a port.
    protocol: Option<Protocol>,
    family: Family,
    scope: Scope,
    clients: Clients,
    form: Form,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Form {
    Plain,
    /// The VIPs are template variables, which stand for each node's own addresses.
    Template,
    /// On a gateway router whose own node is a backend.
    Host,
    /// `Local` addresses on the nodes without an endpoint.
    Refuse,
}

/// A row in the making: its datapaths, and each VIP's backends.
type Draft = (Datapaths, BTreeMap<Text, Text>);

struct Drafts<'a> {
    subject: Subject<'a>,
    topology: &'a Topology,
    cache: &'a Cache,
    /// VIPs with one key need several rows if their datapaths differ.
    rows: BTreeMap<Key, Vec<Draft>>,
}

pub fn load_balancers(
    subject: Subject,
    routes: &[Route],
    topology: &Topology,
    cache: &Cache,
) -> Vec<Attached<LoadBalancer>> {
    let mut drafts = Drafts { subject, topology, cache, rows: BTreeMap::new() };
    for route in routes {
        match route.selection.rule {
            Rule::NoLocalEndpoint => drafts.refuse(route),
            _ => drafts.serve(route.clone()),
        }
    }
    drafts.finish()
}

impl Drafts<'_> {
    /// The router of a node that is itself a backend gets a row of its own.
    fn serve(&mut self, mut route: Route) {
        let (topology, selection) = (self.topology, route.selection.clone());
        let hosts: BTreeSet<_> = selection
            .backends
            .iter()
            .filter_map(|backend| topology.site_at(backend.ip()))
            .collect();
        for site in hosts {
            if let Some(own) =
                route.split_off(&topology.all.of(&Sites::only(site)).on(Side::Router))
            {
                let backends = list(&own.backends_at(topology, site, Side::Router));
                self.place(Route { scope: Scope::Node(site), ..own }, Form::Host, backends);
            }
        }
        self.place(route, Form::Plain, list(&selection.backends));
    }

    /// Gives a route its VIPs. Templates would silently lose affinity.
    fn place(&mut self, mut route: Route, form: Form, backends: Text) {
        let (topology, frontend) = (self.topology, route.frontend);
        if let Some(socket) = frontend.socket() {
            return self.add(key(&route, form), route.on, [socket.to_compact_string()], backends);
        }
        let literal = match self.subject.service.affinity.is_some()
            || matches!(route.scope, Scope::Node(_))
        {
            true => &route.on.switches | &route.on.routers,
            false => topology.untemplated.clone(),
        };
        for site in literal.iter() {
            if let Some(own) = route.split_off(&topology.all.of(&Sites::only(site))) {
                let vips =
                    route.sockets_at(topology, site).map(|socket| socket.to_compact_string());
                self.add(
                    Key { scope: Scope::Node(site), ..key(&own, form) },
                    own.on,
                    vips,
                    backends.clone(),
                );
            }
        }
        let variables = (0..topology.most_addresses(frontend.family))
            .map(|index| address_variable(frontend.family, index));
        let vips = variables.map(|variable| format_compact!("^{variable}:{}", frontend.port));
        self.add(key(&route, Form::Template), route.on, vips, backends);
    }

    /// A NodePort needs no row for this: a gateway router drops what is sent to its own address.
    fn refuse(&mut self, route: &Route) {
        let Some(socket) = route.frontend.socket() else { return };
        let key = key(route, Form::Refuse);
        match self.refuser(route, socket.ip()) {
            Refuser::AnotherForAllPorts => {}
            Refuser::ThisByPort => {
                self.add(key, route.on.clone(), [socket.to_compact_string()], Text::default())
            }
            Refuser::ThisForAllPorts => {
                let all = &self.topology.all;
                let on = if route.clients == Clients::Outside {
                    all.on(Side::Router)
                } else {
                    all.clone()
                };
                self.add(
                    Key { protocol: None, ..key },
                    on,
                    [socket.ip().to_compact_string()],
                    Text::default(),
                );
            }
        }
    }

    fn refuser(&self, route: &Route, address: IpAddr) -> Refuser {
        match self.topology.site_at(address) {
            Some(_) => Refuser::ThisByPort,
            None => claims::refuser(self.subject, &route.frontend, address, self.cache),
        }
    }

    /// A row that no datapath needs is left out, unless there are no datapaths at all.
    fn add(
        &mut self,
        key: Key,
        on: Datapaths,
        vips: impl IntoIterator<Item = Text>,
        backends: Text,
    ) {
        let mut vips = vips.into_iter().map(|vip| (vip, backends.clone())).peekable();
        if vips.peek().is_none() || (on.is_empty() && !self.topology.all.is_empty()) {
            return;
        }
        let drafts = self.rows.entry(key).or_default();
        match drafts.iter_mut().find(|(datapaths, _)| *datapaths == on) {
            Some((_, present)) => present.extend(vips),
            None => drafts.push((on, vips.collect())),
        }
    }

    fn finish(mut self) -> Vec<Attached<LoadBalancer>> {
        let external_ids = owner(self.subject.name).external_ids();
        let mut rows = Vec::new();
        for (key, drafts) in std::mem::take(&mut self.rows) {
            let grouping = if matches!(key.scope, Scope::Node(_)) {
                Grouping::Never
            } else {
                Grouping::Allowed
            };
            for (index, (on, vips)) in drafts.into_iter().enumerate() {
                let mut row = |name, vips: Vec<(Text, Text)>, skip_snat| {
                    let row = LoadBalancer {
                        name,
                        protocol: key.protocol.map(|protocol| protocol.keyword().into()),
                        vips: vips.into_iter().collect(),
                        options: self.options(key, skip_snat),
                        selection_fields: self.selection_fields(key),
                        external_ids: external_ids.clone(),
                    };
                    rows.push(Attached { row, to: self.topology.attach(&on, grouping) });
                };
                // The node answers a router's masquerade address only, so a host row cannot skip
                // it.
                let keeps_source = key.clients == Clients::Outside && key.form != Form::Host;
                // A router masquerades its own TCP reset, which is then lost, unless told not to.
                let must_skip = |(_, backends): &(Text, Text)| {
                    keeps_source || (backends.is_empty() && key.clients != Clients::Inside)
                };
                let (skipping, masqueraded): (Vec<_>, Vec<_>) =
                    vips.into_iter().partition(must_skip);
                let name = self.name(key, index);
                if masqueraded.is_empty() {
                    row(name, skipping, true);
                    continue;
                }
                if !skipping.is_empty() {
                    row(format_compact!("{name}_reject"), skipping, true);
                }
                row(name, masqueraded, false);
            }
        }
        rows
    }

    fn name(&self, key: Key, index: usize) -> Text {
        let protocol = key.protocol.map_or("ip", Protocol::keyword);
        let (scope, place) = match key.scope {
            Scope::Cluster => ("cluster", None),
            Scope::Zone(at) => ("zone:", self.topology.zones.keys().nth(at)),
            Scope::Node(at) => ("node:", Some(&self.topology.sites[at].name)),
        };
        let clients = match key.clients {
            Clients::All => "",
            Clients::Inside => "_inside",
            Clients::Outside => "_outside",
            Clients::Forwarded => "_forwarded",
        };
        let form = match key.form {
            Form::Plain => "",
            Form::Template => "_nodeport",
            Form::Host => "_host",
            Form::Refuse => "_refuse",
        };
        let (service, version, place) =
            (self.subject.name, key.family.version(), place.map_or("", |place| place));
        let mut name =
            format_compact!("{service}_{protocol}{version}_{scope}{place}{clients}{form}");
        if index > 0 {
            name += &format!("_{}", index + 1);
        }
        name
    }

    /// With `dp_hash` a cached flow names an OpenFlow group, whose number ovn-controller may have
    /// given to another row since. With these fields it names the backend.
    fn selection_fields(&self, key: Key) -> Set<Text> {
        if self.subject.settings.selection_method != SelectionMethod::Hash
            || key.form == Form::Refuse
        {
            return Set::default();
        }
        let fields = match key.family {
            Family::IPv4 => ["ip_src", "ip_dst", "tp_src", "tp_dst"],
            Family::IPv6 => ["ipv6_src", "ipv6_dst", "tp_src", "tp_dst"],
        };
        let allowed = |field: &Text| self.cache.selection_fields.contains(field);
        fields.into_iter().map(Text::const_new).filter(allowed).collect()
    }

    fn options(&self, key: Key, skip_snat: bool) -> Map {
        let flag = |name, on: bool| on.then(|| (name, Text::const_new("true")));
        let serves = key.form != Form::Refuse;
        let affinity = self.subject.service.affinity.filter(|_| serves);
        let hairpin = self
            .topology
            .hairpin_address(key.family)
            .filter(|_| serves && key.clients != Clients::Outside);
        let options = [
            flag("reject", true),
            // Otherwise every router answers ARP for a VIP that is on its link.
            Some(("neighbor_responder", "none".into())),
            flag("skip_snat", skip_snat),
            // This moves a UDP client off a backend that is gone. It would break draining TCP
            // connections.
            flag("ct_flush", serves && key.protocol == Some(Protocol::Udp)),
            flag("template", key.form == Form::Template),
            (key.form == Form::Template)
                .then(|| ("address-family", format_compact!("ipv{}", key.family.version()))),
            hairpin.map(|address| ("hairpin_snat_ip", address.to_compact_string())),
            affinity.map(|seconds| {
                ("affinity_timeout", seconds.min(LONGEST_AFFINITY).to_compact_string())
            }),
        ];
        options.into_iter().flatten().collect()
    }
}

fn key(route: &Route, form: Form) -> Key {
    let Route { frontend, scope, clients, .. } = *route;
    Key {
        protocol: Some(frontend.service_port.protocol),
        family: frontend.family,
        scope,
        clients,
        form,
    }
}

fn list(backends: &[SocketAddr]) -> Text {
    backends.iter().format(",").to_string().as_str().into()
}
