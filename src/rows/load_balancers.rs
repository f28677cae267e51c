//! Writes routes as load balancers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use compact_str::{ToCompactString, format_compact};
use itertools::Itertools;

use super::groups::{Groups, slots};
use super::routes::{Route, Scope};
use super::work::service_owner;
use crate::base::Text;
use crate::base::net::{Family, Protocol};
use crate::base::settings::SelectionMethod;
use crate::k8s::FrontendKind;
use crate::nbdb::diff::{Attached, Wanted};
use crate::nbdb::models::{LoadBalancer, LogicalRouter};
use crate::nbdb::{Map, SharedSet, Slot};
use crate::services::{Clients, Model};
use crate::topology::stored::address_variable;
use crate::topology::{Datapaths, NodeSet, Side, Topology};

/// A row that refuses an ingress IP's port is on nearly every router and fits no group, so each new
/// node costs a reference for each. An NB with more nodes than this leaves that to the helpers.
const MOST_NODES_WITH_REFUSALS: usize = 16;

/// What the VIPs of one row have in common, and so what names it. Backends are no part of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// None for VIPs without a port.
    protocol: Option<Protocol>,
    family: Family,
    scope: Scope,
    clients: Clients,
    form: Form,
    omits_affinity: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Form {
    Plain,
    /// The VIPs are template variables, which stand for each node's own addresses.
    Template,
    /// On a gateway router that must reach its own node as a backend.
    Host,
    /// For the outside clients that a host passes to a user-defined network. It is on the
    /// distributed router, which would masquerade the replies if the switch had translated.
    Management,
    /// `Local` addresses on the nodes without an endpoint.
    Refuse,
}

/// A row in the making: its datapaths, and each VIP's backends.
type Draft = (Datapaths, BTreeMap<Text, Text>);

struct Drafts<'a> {
    model: &'a Model<'a>,
    topology: &'a Topology,
    groups: &'a Groups,
    selection_method: SelectionMethod,
    /// The keys that version 0.1.0 gave some of these rows.
    former_keys: BTreeMap<Key, Key>,
    /// VIPs with one key need several rows if their datapaths differ.
    rows: BTreeMap<Key, Vec<Draft>>,
}

pub fn of(
    model: &Model,
    routes: &[Route],
    topology: &Topology,
    groups: &Groups,
    selection_method: SelectionMethod,
) -> Wanted {
    let (former_keys, rows) = Default::default();
    let mut drafts = Drafts { model, topology, groups, selection_method, former_keys, rows };
    for route in routes {
        drafts.add_management_vip(route);
        if route.is_local_refusal {
            drafts.refuse(route);
            continue;
        }
        let mut route = route.clone();
        if route.served.avoids_router_affinity
            && let Some(on_routers) = route.split_off(&topology.all.on(Side::Router))
        {
            drafts.serve(Route { omits_affinity: true, ..on_routers });
        }
        drafts.serve(route);
    }
    drafts.finish()
}

impl Drafts<'_> {
    /// The router of a node that is itself a backend gets a row of its own.
    fn serve(&mut self, mut route: Route) {
        let (topology, selection) = (self.topology, route.selection.clone());
        let hosts = selection.backends.iter().filter_map(|backend| topology.node_at(backend.ip()));
        for node in hosts.collect::<BTreeSet<_>>() {
            let router = topology.all.of(&NodeSet::only(node)).on(Side::Router);
            let Some(own) = route.split_off(&router) else { continue };
            let own = Route { scope: Scope::Node(node), ..own };
            let backends = list(&own.backends_at(topology, node, Side::Router));
            if own.keeps_source(topology, node) {
                self.former_keys.insert(key(&own, Form::Plain), key(&own, Form::Host));
                self.place(own, Form::Plain, backends);
            } else {
                self.place(own, Form::Host, backends);
            }
        }
        self.place(route, Form::Plain, list(&selection.backends));
    }

    fn add_management_vip(&mut self, route: &Route) {
        if let Some((node, vip)) = route.management_vip(self.topology) {
            let switch = self.topology.all.of(&NodeSet::only(node)).on(Side::Switch);
            let (vip, backends) = (vip.to_compact_string(), list(&route.selection.backends));
            self.add(key(route, Form::Management), switch, [vip], backends);
        }
    }

    /// Gives a route its VIPs. Templates would silently lose affinity.
    fn place(&mut self, mut route: Route, form: Form, backends: Text) {
        let (topology, frontend) = (self.topology, route.served.frontend);
        if let Some(socket) = frontend.socket() {
            return self.add(key(&route, form), route.on, [socket.to_compact_string()], backends);
        }
        let literal = match self.model.affinity.is_some() || matches!(route.scope, Scope::Node(_)) {
            true => &route.on.switches | &route.on.routers,
            false => topology.untemplated.clone(),
        };
        for node in literal.iter() {
            if let Some(own) = route.split_off(&topology.all.of(&NodeSet::only(node))) {
                let vips =
                    route.sockets_at(topology, node).map(|socket| socket.to_compact_string());
                self.add(
                    Key { scope: Scope::Node(node), ..key(&own, form) },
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

    /// Where there is no row, the node helper refuses. A NodePort never has one: a gateway router
    /// drops what is sent to its own address.
    fn refuse(&mut self, route: &Route) {
        let (frontend, all) = (route.served.frontend, &self.topology.all);
        let Some(socket) = frontend.socket() else { return };
        let by_port = key(route, Form::Refuse);
        let for_all_ports = Key { protocol: None, ..by_port };
        if route.served.owns_address {
            // A VIP without a port lies beneath those that have one, so it can be everywhere.
            let on = match route.clients {
                Clients::Outside => all.on(Side::Router),
                _ if self.model.only_on_switches.is_some() => all.on(Side::Switch),
                _ => all.clone(),
            };
            self.add(for_all_ports, on, [socket.ip().to_compact_string()], Text::default());
        } else if frontend.kind != FrontendKind::IngressIp
            || self.topology.nodes.len() <= MOST_NODES_WITH_REFUSALS
        {
            self.former_keys.insert(by_port, for_all_ports);
            self.add(by_port, route.on.clone(), [socket.to_compact_string()], Text::default());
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

    fn finish(mut self) -> Wanted {
        let external_ids = service_owner(self.model.name).external_ids();
        let mut rows = Vec::new();
        for (key, drafts) in std::mem::take(&mut self.rows) {
            for (index, (on, vips)) in drafts.into_iter().enumerate() {
                // A node that joined a group would get a row that is meant for another. But northd
                // recomputes when a row goes that was attached without one.
                let to = || match key.scope {
                    _ if key.form == Form::Management
                        && let Some(router) = self.topology.management_router() =>
                    {
                        vec![Slot::of::<LogicalRouter>(router, "load_balancer")]
                    }
                    Scope::Node(_) if !self.topology.is_one_node_zone => {
                        slots(self.topology, &on, "load_balancer").collect()
                    }
                    _ => self.groups.attach(self.topology, &on),
                };
                let mut row = |name, vips: Vec<(Text, Text)>, skip_snat| {
                    let row = LoadBalancer {
                        name,
                        protocol: key.protocol.map(|protocol| protocol.keyword().into()),
                        vips: vips.into_iter().collect(),
                        options: self.options(key, skip_snat),
                        selection_fields: self.selection_fields(key),
                        external_ids: external_ids.clone(),
                    };
                    rows.push(Attached { row, to: to() });
                };
                // The node answers a router's masquerade address only, so a host row cannot skip
                // it. With `skip_snat`, a distributed router leaves replies untranslated.
                let keeps_source = key.clients == Clients::Outside
                    && !matches!(key.form, Form::Host | Form::Management);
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
        let former =
            self.former_keys.iter().map(|(&new, &old)| (self.name(new, 0), self.name(old, 0)));
        Wanted { load_balancers: rows, former_names: former.collect(), ..Wanted::default() }
    }

    fn name(&self, key: Key, index: usize) -> Text {
        let protocol = key.protocol.map_or("ip", Protocol::keyword);
        let (scope, place) = match key.scope {
            Scope::Cluster => ("cluster", None),
            Scope::Zone(at) => ("zone:", self.topology.zones.keys().nth(at)),
            Scope::Node(at) => ("node:", Some(&self.topology.nodes[at].name)),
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
            Form::Management => "_management",
            Form::Refuse => "_refuse",
        };
        let (service, version, place) =
            (self.model.name, key.family.version(), place.map_or("", |place| place));
        let mut name =
            format_compact!("{service}_{protocol}{version}_{scope}{place}{clients}{form}");
        if key.omits_affinity {
            name += "_stateless";
        }
        if index > 0 {
            name += &format!("_{}", index + 1);
        }
        name
    }

    /// With `dp_hash` a cached flow names an OpenFlow group, whose number ovn-controller may have
    /// given to another row since. With these fields it names the backend.
    fn selection_fields(&self, key: Key) -> SharedSet {
        if self.selection_method != SelectionMethod::Hash || key.form == Form::Refuse {
            return SharedSet::default();
        }
        let fields = match key.family {
            Family::IPv4 => ["ip_src", "ip_dst", "tp_src", "tp_dst"],
            Family::IPv6 => ["ipv6_src", "ipv6_dst", "tp_src", "tp_dst"],
        };
        let allowed = |field: &Text| self.topology.selection_fields.contains(field);
        fields.into_iter().map(Text::const_new).filter(allowed).collect()
    }

    fn options(&self, key: Key, skip_snat: bool) -> Map {
        let flag = |name, on: bool| on.then(|| (name, Text::const_new("true")));
        let serves = key.form != Form::Refuse;
        let affinity = self.model.affinity.filter(|_| serves && !key.omits_affinity);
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
            affinity.map(|seconds| ("affinity_timeout", seconds.to_compact_string())),
        ];
        options.into_iter().flatten().collect()
    }
}

fn key(route: &Route, form: Form) -> Key {
    let (frontend, scope, clients) = (route.served.frontend, route.scope, route.clients);
    Key {
        protocol: Some(frontend.protocol()),
        family: frontend.family,
        scope,
        clients,
        form,
        omits_affinity: route.omits_affinity,
    }
}

fn list(backends: &[SocketAddr]) -> Text {
    backends.iter().format(",").to_string().as_str().into()
}
