//! Renders sessions and routes as one `FRRConfiguration` for each node.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ipnet::IpNet;
use itertools::{Itertools, chain};
use k8s_openapi::jiff::SignedDuration;

use super::routes::Bgp;
use super::sessions::Session;
use crate::cluster::{Service, State};
use crate::kube::{ObjectEvent, Selector};
use crate::pools::api::Password;
use crate::pools::api::metallb::frr::{
    self, Allowed, BfdProfile, FrrConfiguration, Neighbor, RawConfig, Router, ToAdvertise,
    WithCommunity, WithLocalPref,
};
use crate::pools::api::metallb::{BgpPeer, Community, SecretReference};
use crate::settings::{MetalLbSettings, Settings};
use crate::util::{AGENT, Name, Text};

const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
/// frr-k8s numbers the entries of a route map from 1, so a standby's entries start far after those.
const FIRST_STANDBY_ENTRY: usize = 50_000;

/// How a prefix is advertised to one peer, with all advertisements taken together.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Attributes {
    /// Whether the node advertises the prefix itself, and not only as a standby.
    is_active: bool,
    /// A local preference of 0 means that none is set.
    local_pref: u32,
    communities: BTreeSet<Community>,
}

type Prefixes = BTreeMap<IpNet, Attributes>;

/// The desired configuration of each node that has a session.
pub fn configurations(bgp: &mut Bgp) -> BTreeMap<Name, FrrConfiguration> {
    let mut advertised = prefixes_by_session(bgp);
    keep_held_prefixes(bgp, &mut advertised);
    let Bgp { state, metallb, .. } = *bgp;
    let mut configurations = BTreeMap::new();
    for (&node, sessions) in &bgp.sessions {
        // frr-k8s refuses a node's whole configuration while a Secret that it names is missing. So a new session waits
        // for its Secret, and a running one keeps its password.
        let is_usable = |session: &&Session| {
            !lacks_secret(session, bgp) || present_neighbor(bgp, node, session.peer).is_some()
        };
        let with_prefixes = sessions.iter().filter(is_usable).map(|&session| {
            (session, advertised.remove(&(node, session.name)).unwrap_or_default())
        });
        let sessions = with_prefixes.collect_vec();
        let hostname: &str = match state.node(node).and_then(|node| node.labels.get(HOSTNAME_LABEL))
        {
            Some(label) => label,
            None => node,
        };
        let mut raw_config = String::new();
        for (session, prefixes) in &sessions {
            raw_config += &local_as_lines(session);
            raw_config += &standby_lines(session, prefixes);
        }
        let configuration = FrrConfiguration {
            node_selector: Selector::from_label(HOSTNAME_LABEL, hostname),
            bgp: frr::Bgp {
                routers: routers(node, &sessions, bgp),
                bfd_profiles: profiles(&sessions),
            },
            raw: if raw_config.is_empty() { None } else { Some(RawConfig { raw_config }) },
        };
        let name = FrrConfiguration::name_for(node, &metallb.frr_k8s_namespace);
        configurations.insert(name, configuration);
    }
    configurations
}

/// The configurations that exist and must go. A malformed Node keeps what it has.
pub fn obsolete<'a>(bgp: &Bgp<'a>, desired: &BTreeMap<Name, FrrConfiguration>) -> Vec<&'a Name> {
    let Bgp { state, metallb, .. } = *bgp;
    let malformed = state.nodes.names().filter(|node| state.nodes.is_malformed(node));
    let kept: BTreeSet<_> = malformed
        .map(|node| FrrConfiguration::name_for(&node.name, &metallb.frr_k8s_namespace))
        .collect();
    let present = state.metallb.frr_configurations.names();
    present.filter(|name| !desired.contains_key(name) && !kept.contains(name)).collect()
}

/// The prefixes to advertise, by node and peer. Of several local preferences for one prefix, the highest counts.
fn prefixes_by_session<'a>(bgp: &mut Bgp<'a>) -> HashMap<(&'a str, &'a Name), Prefixes> {
    let mut by_session = HashMap::<_, Prefixes>::new();
    let mut contested = BTreeSet::new();
    // How each peer gets a kept prefix now, for a node that is to take it over.
    let mut of_any_node = HashMap::new();
    let state = bgp.state;
    for (name, service) in state.pool_users().filter(|(_, service)| service.is_assigned()) {
        for route in bgp.routes(name, service) {
            let local_pref = route.advertisement.local_pref;
            for &node in chain(&route.nodes, &route.standby) {
                for peer in bgp.peers(node, route.advertisement, route.prefix.addr()) {
                    if route.is_kept {
                        let from = |node| present_attributes(bgp, node, peer, route.prefix);
                        let from_any = || {
                            let entry = of_any_node.entry((peer, route.prefix));
                            entry
                                .or_insert_with(|| bgp.sessions.keys().copied().find_map(from))
                                .clone()
                        };
                        if let Some(present) = from(node).or_else(from_any) {
                            let prefixes = by_session.entry((node, peer)).or_default();
                            prefixes.entry(route.prefix).or_insert(present);
                        }
                        continue;
                    }
                    let prefixes = by_session.entry((node, peer)).or_default();
                    let attributes = prefixes.entry(route.prefix).or_default();
                    let are_both_set = local_pref != 0 && attributes.local_pref != 0;
                    if are_both_set && local_pref != attributes.local_pref {
                        contested.insert(route.name);
                    }
                    attributes.is_active |= route.standby != Some(node);
                    attributes.local_pref = attributes.local_pref.max(local_pref);
                    attributes.communities.extend(&bgp.communities[route.name]);
                }
            }
        }
    }
    let message =
        "another advertisement has another localPref for its addresses; the higher counts";
    let warning = |name| ObjectEvent::invalid(&state.metallb.bgp_advertisements, name, message);
    bgp.warnings.extend(contested.into_iter().map(warning));
    by_session
}

/// Puts the prefixes of the held Services back where they are advertised now. A standby's entry stays as desired.
fn keep_held_prefixes<'a>(bgp: &Bgp<'a>, by_session: &mut HashMap<(&'a str, &'a Name), Prefixes>) {
    let of_services = bgp.held.iter().flat_map(|service| prefixes_of(service, bgp.state));
    let held: BTreeSet<IpNet> = of_services.collect();
    for (&node, sessions) in &bgp.sessions {
        for (session, &prefix) in sessions.iter().cartesian_product(&held) {
            let prefixes = by_session.entry((node, session.name)).or_default();
            if let Some(present) = present_attributes(bgp, node, session.name, prefix) {
                prefixes.insert(prefix, present);
            } else if prefixes.get(&prefix).is_some_and(|desired| desired.is_active) {
                prefixes.remove(&prefix);
            }
        }
    }
}

/// The prefixes that may draw a Service's traffic: its own addresses, and their aggregates.
fn prefixes_of(service: &Service, state: &State) -> BTreeSet<IpNet> {
    let mut prefixes = BTreeSet::new();
    for address in service.ingress_ips() {
        prefixes.insert(address.into());
        let advertisements = state.metallb.bgp_advertisements.specs();
        prefixes.extend(advertisements.map(|(_, advertisement)| advertisement.prefix_of(address)));
    }
    prefixes
}

/// The peers to which each node's present `FRRConfiguration` advertises an address of a Service.
pub fn advertised_to<'a>(
    bgp: &mut Bgp<'a>,
    name: &'a Name,
    service: &'a Service,
) -> BTreeMap<&'a str, BTreeSet<&'a Text>> {
    let mut by_node = BTreeMap::<_, BTreeSet<_>>::new();
    for route in bgp.routes(name, service) {
        for &node in &route.nodes {
            for peer in bgp.peers(node, route.advertisement, route.prefix.addr()) {
                if present_attributes(bgp, node, peer, route.prefix).is_some() {
                    by_node.entry(node).or_default().insert(&peer.name);
                }
            }
        }
    }
    by_node
}

/// The nodes that draw a Service's traffic under some configurations, by its own addresses or by aggregates.
pub fn advertisers<'a, 'c>(
    service: &Service,
    state: &'a State,
    settings: &Settings,
    configuration: impl Fn(&Name) -> Option<&'c FrrConfiguration>,
) -> BTreeSet<&'a str> {
    let Some(metallb) = &settings.metallb else { return BTreeSet::new() };
    let prefixes = prefixes_of(service, state);
    let advertises = |node: &&str| {
        let found = configuration(&FrrConfiguration::name_for(node, &metallb.frr_k8s_namespace));
        found.is_some_and(|found| prefixes.iter().any(|&prefix| found.advertises(prefix)))
    };
    state.linux_nodes().filter(advertises).collect()
}

/// A peer as a node's `FRRConfiguration` has it now.
fn present_neighbor<'a>(bgp: &Bgp<'a>, node: &str, peer: &BgpPeer) -> Option<&'a Neighbor> {
    let name = FrrConfiguration::name_for(node, &bgp.metallb.frr_k8s_namespace);
    let routers = &bgp.state.metallb.frr_configurations.get(&name)?.bgp.routers;
    let neighbors = &routers.iter().find(|router| router.vrf == peer.vrf)?.neighbors;
    neighbors.iter().find(|neighbor| {
        neighbor.address == peer.peer_address && neighbor.interface == peer.interface
    })
}

/// How a node's `FRRConfiguration` advertises a prefix to a peer now, if it does.
fn present_attributes(bgp: &Bgp, node: &str, peer: &Name, prefix: IpNet) -> Option<Attributes> {
    let peer = bgp.sessions.get(node)?.iter().find(|session| session.name == peer)?.peer;
    let ToAdvertise { allowed, with_local_pref, with_community } =
        &present_neighbor(bgp, node, peer)?.to_advertise;
    let has_prefix = |prefixes: &[IpNet]| prefixes.binary_search(&prefix).is_ok();
    if !has_prefix(&allowed.prefixes) {
        return None;
    }
    let preference = with_local_pref.iter().find(|group| has_prefix(&group.prefixes));
    let communities = with_community.iter().filter(|group| has_prefix(&group.prefixes));
    Some(Attributes {
        is_active: true,
        local_pref: preference.map_or(0, |group| group.local_pref),
        communities: communities
            .filter_map(|group| group.community.clone().try_into().ok())
            .collect(),
    })
}

fn routers(node: &str, sessions: &[(Session, Prefixes)], bgp: &Bgp) -> Vec<Router> {
    let mut by_vrf = BTreeMap::<_, Router>::new();
    for (session, prefixes) in sessions.iter().sorted_by_key(|(session, _)| session.name) {
        let peer = session.peer;
        let router = by_vrf.entry(&peer.vrf).or_default();
        router.asn = peer.my_asn;
        router.id = router.id.or(peer.router_id);
        router.vrf = peer.vrf.clone();
        router.prefixes = router.prefixes.iter().merge(prefixes.keys()).dedup().copied().collect();
        let mut neighbor = neighbor(session, prefixes, bgp.metallb);
        if lacks_secret(session, bgp)
            && let Some(present) = present_neighbor(bgp, node, peer)
        {
            neighbor.password = present.password.clone();
            neighbor.password_secret = present.password_secret.clone();
        }
        router.neighbors.push(neighbor);
    }
    by_vrf.into_values().collect()
}

fn profiles(sessions: &[(Session, Prefixes)]) -> Vec<BfdProfile> {
    let used = sessions
        .iter()
        .filter_map(|(session, _)| session.peer.bfd_profile.as_ref().zip(session.bfd));
    let by_name = BTreeMap::from_iter(used).into_iter();
    by_name
        .map(|(name, timers)| BfdProfile { name: name.clone(), timers: timers.clone() })
        .collect()
}

/// The Secrets that the configurations name, and that the agent has to make, each with its password.
pub fn secret_copies<'a>(bgp: &Bgp<'a>) -> BTreeMap<Name, &'a Password> {
    let mut copies = BTreeMap::new();
    if bgp.metallb.namespace == bgp.metallb.frr_k8s_namespace {
        return copies;
    }
    for session in bgp.sessions.values().flatten() {
        if let Some(secret) = secret_of(session, bgp.metallb)
            && let Some(password) = session.password
        {
            copies.insert(secret, password);
        }
    }
    copies
}

/// frr-k8s reads Secrets only in its own namespace, so one from elsewhere has a copy there.
fn secret_of(session: &Session, settings: &MetalLbSettings) -> Option<Name> {
    let secret = session.password.and(session.peer.password_secret.as_ref())?;
    if settings.namespace == settings.frr_k8s_namespace {
        return Some(Name::new(&settings.namespace, &secret.name));
    }
    Some(FrrConfiguration::name_for(&secret.name, &settings.frr_k8s_namespace))
}

/// Whether the agent has yet to make the copy of a session's Secret.
fn lacks_secret(session: &Session, bgp: &Bgp) -> bool {
    let Some(name) = secret_of(session, bgp.metallb) else { return false };
    let Some(secret) = bgp.state.metallb.secrets.get(&name) else { return true };
    !secret.is_copy && secret.password.as_ref().ok() != session.password
}

fn neighbor(session: &Session, prefixes: &Prefixes, settings: &MetalLbSettings) -> Neighbor {
    let peer = session.peer;
    let secret = secret_of(session, settings);
    let time = |time: SignedDuration| Text::from(format!("{}s", time.as_secs()));
    let (hold_time, keepalive_time) =
        peer.timers().map(|(hold, keepalive)| (time(hold), time(keepalive))).unzip();
    Neighbor {
        asn: if peer.peer_asn == 0 { None } else { Some(peer.peer_asn) },
        dynamic_asn: peer.dynamic_asn,
        address: peer.peer_address,
        interface: peer.interface.clone(),
        source_address: peer.source_address,
        port: peer.peer_port.filter(|&port| port != 0),
        password: if secret.is_some() { None } else { session.password.cloned() },
        password_secret: secret.map(|Name { namespace, name }| SecretReference { name, namespace }),
        hold_time,
        keepalive_time,
        connect_time: peer.connect_time.map(time),
        ebgp_multi_hop: peer.ebgp_multi_hop,
        bfd_profile: if session.bfd.is_some() { peer.bfd_profile.clone() } else { None },
        enable_graceful_restart: peer.enable_graceful_restart,
        dual_stack_address_family: peer.dual_stack_address_family,
        to_advertise: to_advertise(session, prefixes),
    }
}

fn to_advertise(session: &Session, prefixes: &Prefixes) -> ToAdvertise {
    let mut allowed = Vec::new();
    let mut by_local_pref = BTreeMap::<u32, Vec<IpNet>>::new();
    let mut by_community = BTreeMap::<Community, Vec<IpNet>>::new();
    for (&prefix, attributes) in prefixes {
        if !attributes.is_active {
            continue;
        }
        allowed.push(prefix);
        // A local preference is not sent to another AS.
        if attributes.local_pref != 0 && session.peer.is_internal() {
            by_local_pref.entry(attributes.local_pref).or_default().push(prefix);
        }
        for &community in &attributes.communities {
            by_community.entry(community).or_default().push(prefix);
        }
    }
    let with_local_pref = by_local_pref
        .into_iter()
        .map(|(local_pref, prefixes)| WithLocalPref { local_pref, prefixes })
        .collect();
    let with_community = by_community
        .into_iter()
        .map(|(community, prefixes)| WithCommunity { community: community.to_string(), prefixes })
        .collect();
    ToAdvertise { allowed: Allowed { prefixes: allowed }, with_local_pref, with_community }
}

/// Only recent versions of frr-k8s have a field for `localASN`, and the API server silently drops it for the others.
fn local_as_lines(Session { peer, .. }: &Session) -> String {
    let Some(local_asn) = peer.local_asn else { return String::new() };
    let asn = peer.my_asn;
    let vrf = peer.vrf.as_ref().map(|vrf| format!(" vrf {vrf}")).unwrap_or_default();
    let neighbor = peer.neighbor();
    format!(
        "router bgp {asn}{vrf}\n neighbor {neighbor} local-as {local_asn} no-prepend replace-as\nexit\n"
    )
}

/// frr-k8s has no field for a worse preference that reaches another AS. So a standby's prefixes get
/// entries of their own at the end of the neighbour's route map. Every router prefers the host's
/// origin, IGP, to theirs, and does not balance between the two.
fn standby_lines(Session { peer, .. }: &Session, prefixes: &Prefixes) -> String {
    let id = chain([peer.neighbor().as_str()], peer.vrf.as_deref()).join("-");
    // The prefixes of one family that have the same attributes share an entry.
    let mut alike = BTreeMap::<(bool, &Attributes), Vec<IpNet>>::new();
    for (&prefix, attributes) in prefixes {
        if !attributes.is_active {
            let is_ipv6 = prefix.addr().is_ipv6();
            alike.entry((is_ipv6, attributes)).or_default().push(prefix);
        }
    }
    let mut lines = Vec::new();
    for (entry, ((is_ipv6, attributes), prefixes)) in (FIRST_STANDBY_ENTRY..).zip(alike) {
        let ip = if is_ipv6 { "ipv6" } else { "ip" };
        let list = format!("{AGENT}-{id}-{entry}");
        for (prefix, seq) in prefixes.iter().zip(1..) {
            lines.push(format!("{ip} prefix-list {list} seq {seq} permit {prefix}"));
        }
        lines.push(format!("route-map {id}-out permit {entry}"));
        lines.push(format!(" match {ip} address prefix-list {list}"));
        lines.push(" set origin incomplete".into());
        if attributes.local_pref != 0 && peer.is_internal() {
            lines.push(format!(" set local-preference {}", attributes.local_pref));
        }
        let (large, standard): (Vec<&Community>, _) = attributes
            .communities
            .iter()
            .partition(|community| matches!(community, Community::Large(_)));
        for (kind, values) in [("community", standard), ("large-community", large)] {
            let values = values.iter().join(" ").replace("large:", "");
            if !values.is_empty() {
                lines.push(format!(" set {kind} {values} additive"));
            }
        }
        lines.push("exit".into());
    }
    lines.iter().map(|line| format!("{line}\n")).join("")
}
