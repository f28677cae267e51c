//! Writes placements as load balancers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use compact_str::{ToCompactString, format_compact};
use itertools::Itertools;

use super::groups::{Groups, column_refs};
use super::placements::{Placement, Scope};
use crate::nbdb::diff::{Attached, Desired};
use crate::nbdb::models::{LoadBalancer, LogicalRouter};
use crate::nbdb::{ColumnRef, Map, SharedSet};
use crate::ovnkube::hairpin_address;
use crate::services::path::{self, Rejecter, Source};
use crate::services::{Backend, Clients, HashOf, Model};
use crate::settings::SelectionMethod;
use crate::topology::stored::{address_variable, service_owner};
use crate::topology::{Datapaths, NodeSet, Side, Topology};
use crate::util::Text;
use crate::util::net::{Family, Protocol};
use crate::util::ports::ANY_PORT;

/// The most options that a row can have, so that their list is allocated once.
const MAX_OPTIONS: usize = 8;

/// What the VIPs of one row have in common, and so what names it. Backends are no part of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// VIPs without a port have no protocol.
    protocol: Option<Protocol>,
    families: Families,
    scope: Scope,
    clients: Clients,
    variant: Variant,
    omits_affinity: bool,
    /// Whether the VIPs stand for port ranges. They have no port, and `protocol` only says whose ports are hashed.
    is_for_ranges: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Families {
    One(Family),
    Both,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Variant {
    Plain,
    /// The VIPs are template variables, which stand for each node's own addresses.
    Template,
    /// The row is on a gateway router that must reach its own node as a backend.
    Host,
    /// The row serves the outside clients that a host passes to a user-defined network. It is on the
    /// distributed router, which would masquerade the replies if the switch had translated.
    Management,
    /// The row rejects the clients of `Local` addresses on the nodes without an endpoint.
    Reject,
}

impl Families {
    fn iter(self) -> impl Iterator<Item = Family> {
        Family::BOTH
            .into_iter()
            .filter(move |&family| self == Self::Both || self == Self::One(family))
    }
}

/// A row in the making.
struct Draft {
    on: Datapaths,
    /// Each VIP's backends.
    vips: BTreeMap<Text, Text>,
    /// Whether the connected networks get the row too. As under ovnkube, they get none for a NodePort.
    is_shared: bool,
}

struct Drafts<'a> {
    model: &'a Model<'a>,
    topology: &'a Topology,
    groups: &'a Groups,
    selection_method: SelectionMethod,
    /// Whether a row holds the VIPs of both families.
    joins_families: bool,
    /// The keys that earlier releases gave some of these rows.
    former_keys: BTreeMap<Key, Key>,
    /// VIPs with one key need several rows if their datapaths differ.
    rows: BTreeMap<Key, Vec<Draft>>,
}

/// The load balancers that a Service should have.
pub fn render(
    model: &Model,
    placements: &[Placement],
    topology: &Topology,
    groups: &Groups,
    selection_method: SelectionMethod,
) -> Desired {
    // For each change, northd reads every row of the changed row's group, so fewer rows are faster. A Service with
    // affinity keeps a row for each family, because Open vSwitch forgets the clients of a row that goes.
    let is_dual_stack = !model.frontends.iter().map(|served| served.frontend.family).all_equal();
    let mut drafts = Drafts {
        model,
        joins_families: is_dual_stack && model.affinity.is_none(),
        topology,
        groups,
        selection_method,
        former_keys: BTreeMap::new(),
        rows: BTreeMap::new(),
    };
    for placement in placements {
        drafts.add_management_vip(placement);
        if let Some(rejecter) = placement.rejecter(topology) {
            drafts.reject(placement, rejecter);
            continue;
        }
        let mut placement = placement.clone();
        if placement.served.avoids_router_affinity
            && let Some(on_routers) = placement.split_off(&topology.all.on(Side::Router))
        {
            drafts.serve(Placement { omits_affinity: true, ..on_routers });
        }
        drafts.serve(placement);
    }
    drafts.finish()
}

impl Drafts<'_> {
    /// Adds the rows that serve a placement. The router of a node that is itself a backend gets a row of its own.
    fn serve(&mut self, mut placement: Placement) {
        let topology = self.topology;
        let selection = placement.selection.clone();
        let hosts =
            selection.backends.iter().filter_map(|backend| topology.node_at(backend.address));
        for node in hosts.collect::<BTreeSet<_>>() {
            let router = topology.all.on_nodes(&NodeSet::only(node)).on(Side::Router);
            let Some(own) = placement.split_off(&router) else { continue };
            let own = Placement { scope: Scope::Node(node), ..own };
            let on_router = own.on_router(topology, node);
            let variant = match on_router.source {
                Source::Kept => {
                    self.former_keys.insert(key(&own, Variant::Plain), key(&own, Variant::Host));
                    Variant::Plain
                }
                Source::Masqueraded => Variant::Host,
            };
            self.place(own, variant, backend_list(&on_router.slots));
        }
        self.place(placement, Variant::Plain, backend_list(selection.slots()));
    }

    fn add_management_vip(&mut self, placement: &Placement) {
        if let Some((node, vip)) = placement.management_vip(self.topology) {
            let switch = self.topology.all.on_nodes(&NodeSet::only(node)).on(Side::Switch);
            let vip = vip.to_compact_string();
            let backends = backend_list(placement.selection.slots());
            self.add(key(placement, Variant::Management), switch, [vip], backends);
        }
    }

    /// Gives a placement its VIPs. A NodePort gets templates, except on the nodes that need literal addresses.
    fn place(&mut self, mut placement: Placement, variant: Variant, backends: Text) {
        let topology = self.topology;
        let frontend = placement.served.frontend;
        if let Some(socket) = frontend.socket() {
            let vips = [vip_key(socket)];
            self.add_shared(key(&placement, variant), placement.on, vips, backends);
            return;
        }
        // Templates would silently lose affinity.
        let avoids_templates =
            self.model.affinity.is_some() || matches!(placement.scope, Scope::Node(_));
        let literal = if avoids_templates {
            &placement.on.switches | &placement.on.routers
        } else {
            topology.untemplated.clone()
        };
        for node in literal.iter() {
            if let Some(own) = placement.split_off(&topology.all.on_nodes(&NodeSet::only(node))) {
                let vips =
                    placement.sockets_at(topology, node).map(|socket| socket.to_compact_string());
                let node_key = Key { scope: Scope::Node(node), ..key(&own, variant) };
                self.add(node_key, own.on, vips, backends.clone());
            }
        }
        let variables = (0..topology.max_addresses(frontend.family))
            .map(|index| address_variable(frontend.family, index));
        let vips = variables.map(|variable| format_compact!("^{variable}:{}", frontend.port));
        self.add(key(&placement, Variant::Template), placement.on, vips, backends);
    }

    /// Adds the VIP without backends that rejects a `Local` frontend's clients, if a row is to do that.
    fn reject(&mut self, placement: &Placement, rejecter: Rejecter) {
        let for_port = key(placement, Variant::Reject);
        let for_address = Key { protocol: None, ..for_port };
        match rejecter {
            Rejecter::Host => {}
            Rejecter::RowForPort(socket) => {
                self.former_keys.insert(for_port, for_address);
                self.add_shared(for_port, placement.on.clone(), [vip_key(socket)], Text::default());
            }
            Rejecter::RowForAddress(address) => {
                let all = &self.topology.all;
                let on = if placement.clients == Clients::Outside {
                    all.on(Side::Router)
                } else if self.model.only_on_switches.is_some() {
                    all.on(Side::Switch)
                } else {
                    all.clone()
                };
                self.add_shared(for_address, on, [address.to_compact_string()], Text::default());
            }
        }
    }

    /// Does what [`Self::add`] does, for VIPs that the pods of connected networks reach too.
    fn add_shared(&mut self, key: Key, on: Datapaths, vips: [Text; 1], backends: Text) {
        if let Some(draft) = self.add(key, on, vips, backends) {
            draft.is_shared = !draft.on.switches.is_empty();
        }
    }

    /// Adds VIPs to the draft with this key and these datapaths, and returns that draft.
    ///
    /// A row that no datapath needs is left out, unless there are no datapaths at all.
    fn add(
        &mut self,
        mut key: Key,
        on: Datapaths,
        vips: impl IntoIterator<Item = Text>,
        backends: Text,
    ) -> Option<&mut Draft> {
        let mut vips = vips.into_iter().map(|vip| (vip, backends.clone())).peekable();
        if vips.peek().is_none() || (on.is_empty() && !self.topology.all.is_empty()) {
            return None;
        }
        // A row of templates names its one family in an option. A joined VIP moves to another row while only one
        // family's slice has changed, and with `ct_flush` that would end its UDP flows.
        let needs_own_row = key.variant == Variant::Template || self.has_udp(key);
        if self.joins_families && !needs_own_row {
            let for_ipv4 = Key { families: Families::One(Family::IPv4), ..key };
            key.families = Families::Both;
            self.former_keys.insert(key, for_ipv4);
        }
        let drafts = self.rows.entry(key).or_default();
        let at = drafts.iter().position(|draft| draft.on == on).unwrap_or(drafts.len());
        if at == drafts.len() {
            drafts.push(Draft { on, vips: BTreeMap::new(), is_shared: false });
        }
        drafts[at].vips.extend(vips);
        Some(&mut drafts[at])
    }

    fn finish(mut self) -> Desired {
        let external_ids = service_owner(self.model.name).external_ids();
        let mut rows = Vec::new();
        for (key, drafts) in std::mem::take(&mut self.rows) {
            for (index, Draft { on, vips, is_shared }) in drafts.into_iter().enumerate() {
                let mut add_row = |name, vips: Vec<(Text, Text)>, skip_snat| {
                    let row = LoadBalancer {
                        name,
                        selection_fields: self.selection_fields(key, &vips),
                        protocol: key.protocol.map(|protocol| protocol.keyword().into()),
                        vips: vips.into_iter().collect(),
                        options: self.options(key, skip_snat),
                        external_ids: external_ids.clone(),
                    };
                    let mut to = self.attachments(key, &on);
                    if is_shared {
                        to.extend(self.groups.connect_columns());
                    }
                    rows.push(Attached { row, to });
                };
                // The node answers a router's masquerade address only, so a host row cannot skip
                // it. With `skip_snat`, a distributed router leaves replies untranslated.
                let keeps_source = path::source_at_pods(key.clients) == Source::Kept
                    && !matches!(key.variant, Variant::Host | Variant::Management);
                // A router masquerades its own TCP reset, which is then lost, unless told not to.
                let must_skip = |(_, backends): &(Text, Text)| {
                    keeps_source || (backends.is_empty() && key.clients != Clients::Inside)
                };
                let (skipping, masqueraded): (Vec<_>, Vec<_>) =
                    vips.into_iter().partition(must_skip);
                let name = self.name(key, index);
                if masqueraded.is_empty() {
                    add_row(name, skipping, true);
                    continue;
                }
                if !skipping.is_empty() {
                    add_row(format_compact!("{name}_reject"), skipping, true);
                }
                add_row(name, masqueraded, false);
            }
        }
        let former =
            self.former_keys.iter().map(|(&new, &old)| (self.name(new, 0), self.name(old, 0)));
        Desired { load_balancers: rows, former_names: former.collect(), ..Desired::default() }
    }

    /// The columns that must refer to a row, so that it is on these datapaths.
    fn attachments(&self, key: Key, on: &Datapaths) -> Vec<ColumnRef> {
        if key.variant == Variant::Management
            && let Some(router) = self.topology.management_router()
        {
            return vec![ColumnRef::of::<LogicalRouter>(router, "load_balancer")];
        }
        // A node that joined a group would get a row that is meant for another. But northd recomputes when a row
        // goes that was attached without a group, so a one-node zone, which no node joins, does use groups.
        if matches!(key.scope, Scope::Node(_)) && !self.topology.is_one_node_zone {
            return column_refs(self.topology, on, "load_balancer").collect();
        }
        self.groups.attach(self.topology, on)
    }

    fn name(&self, key: Key, index: usize) -> Text {
        let protocol =
            if key.is_for_ranges { "ranges" } else { key.protocol.map_or("ip", Protocol::keyword) };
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
            Clients::Fallback => "_fallback",
        };
        let variant = match key.variant {
            Variant::Plain => "",
            Variant::Template => "_nodeport",
            Variant::Host => "_host",
            Variant::Management => "_management",
            Variant::Reject => "_refuse",
        };
        let service = self.model.name;
        let version = key.families.iter().map(Family::version).format("");
        let place = place.map_or("", Text::as_str);
        let mut name =
            format_compact!("{service}_{protocol}{version}_{scope}{place}{clients}{variant}");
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
    fn selection_fields(&self, key: Key, vips: &[(Text, Text)]) -> SharedSet {
        let hashes_clients = self.model.hashes_clients();
        let hash = self.model.consistent_hash;
        // `dp_hash` rounds the number of buckets to a power of two, which would bend the weights. It also differs
        // from one kernel to the next.
        let needs_fields = hashes_clients || hash.is_some() || self.model.is_weighted;
        let uses_fields = self.selection_method == SelectionMethod::Hash || needs_fields;
        if !uses_fields || key.variant == Variant::Reject {
            return SharedSet::default();
        }
        let has_several_backends = vips.iter().any(|(_, backends)| backends.contains(','));
        let fields: &[&'static str] = match key.families {
            // A cached flow matches each hashed field. Without the ports, one flow serves many connections.
            // Any field keeps OVN from using `dp_hash`, even one that an IPv6 packet lacks.
            _ if !has_several_backends => &["ip_dst"],
            // A consistent hash leaves the destination out, so that a NodePort gives one answer on every node.
            _ if hash == Some(HashOf::Client) && self.can_hash_clients(key) => {
                &["ip_src", "ipv6_src"]
            }
            _ if hash.is_some() => &["ip_src", "ipv6_src", "tp_src"],
            Families::One(Family::IPv4) if hashes_clients => &["ip_src", "ip_dst"],
            // Where the schema lacks IPv6's fields, the ports spread the clients, and only the timeout holds them.
            Families::One(Family::IPv6) if hashes_clients && self.can_hash("ipv6_src") => {
                &["ipv6_src", "ipv6_dst"]
            }
            Families::One(Family::IPv4) => &["ip_src", "ip_dst", "tp_src", "tp_dst"],
            Families::One(Family::IPv6) => &["ipv6_src", "ipv6_dst", "tp_src", "tp_dst"],
            Families::Both => &["ip_src", "ip_dst", "ipv6_src", "ipv6_dst", "tp_src", "tp_dst"],
        };
        fields.iter().copied().filter(|field| self.can_hash(field)).map(Text::const_new).collect()
    }

    /// Whether the schema has the field for the source address of a row's clients.
    fn can_hash_clients(&self, key: Key) -> bool {
        key.families == Families::One(Family::IPv4) || self.can_hash("ipv6_src")
    }

    fn has_udp(&self, key: Key) -> bool {
        if key.is_for_ranges {
            return self.model.port_ranges().has_protocol(Protocol::Udp);
        }
        key.protocol == Some(Protocol::Udp)
    }

    fn can_hash(&self, field: &'static str) -> bool {
        self.topology.selection_fields.contains(&Text::const_new(field))
    }

    fn options(&self, key: Key, skip_snat: bool) -> Map {
        let serves = key.variant != Variant::Reject;
        let mut options: Vec<(Text, Text)> = Vec::with_capacity(MAX_OPTIONS);
        let mut set = |name: &'static str, value: Text| options.push((name.into(), value));
        set("reject", "true".into());
        // Without this option, every router answers ARP for a VIP that is on its link.
        set("neighbor_responder", "none".into());
        if skip_snat {
            set("skip_snat", "true".into());
        }
        // `ct_flush` moves a UDP client off a backend that is gone. It would break draining TCP connections.
        if serves && self.has_udp(key) {
            set("ct_flush", "true".into());
        }
        if key.variant == Variant::Template
            && let Families::One(family) = key.families
        {
            set("template", "true".into());
            set("address-family", format_compact!("ipv{}", family.version()));
        }
        if serves && key.clients != Clients::Outside {
            let subnets = &self.topology.masquerade_subnets;
            let addresses = key.families.iter().map(|family| hairpin_address(subnets, family));
            set("hairpin_snat_ip", addresses.format(" ").to_string().into());
        }
        let affinity = if self.can_hash_clients(key) {
            self.model.remembered_affinity()
        } else {
            self.model.affinity
        };
        if serves
            && !key.omits_affinity
            && let Some(seconds) = affinity
        {
            set("affinity_timeout", seconds.to_compact_string());
        }
        options.into_iter().collect()
    }
}

fn key(placement: &Placement, variant: Variant) -> Key {
    let frontend = placement.served.frontend;
    Key {
        protocol: Some(frontend.protocol()),
        families: Families::One(frontend.family),
        scope: placement.scope,
        clients: placement.clients,
        variant,
        omits_affinity: placement.omits_affinity,
        is_for_ranges: frontend.is_for_ranges(),
    }
}

/// Spells a frontend as a key of `Load_Balancer.vips`.
fn vip_key(socket: SocketAddr) -> Text {
    if socket.port() == ANY_PORT {
        socket.ip().to_compact_string()
    } else {
        socket.to_compact_string()
    }
}

/// Spells backends as a value of `Load_Balancer.vips`.
fn backend_list(backends: &[Backend]) -> Text {
    backends.iter().format(",").to_string().as_str().into()
}
