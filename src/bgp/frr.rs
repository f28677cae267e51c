//! Renders sessions and routes as one `FRRConfiguration` for each node.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ipnet::IpNet;
use itertools::{Itertools, chain};
use k8s_openapi::jiff::SignedDuration;

use super::routes::Bgp;
use super::sessions::Session;
use crate::base::settings::MetalLbSettings;
use crate::base::{AGENT, Name, Text};
use crate::k8s::frr::{
    self, Allowed, BfdProfile, FrrConfiguration, Neighbor, RawConfig, Router, ToAdvertise,
    WithCommunity, WithLocalPref,
};
use crate::k8s::metallb::{Community, SecretReference};
use crate::k8s::{ObjectEvent, Password, Selector};

const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
/// frr-k8s numbers the entries of a route map from 1.
const FIRST_STANDBY_ENTRY: usize = 50_000;

/// How a prefix is advertised to one peer, with all advertisements taken together.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Attributes {
    /// Otherwise the node is only a standby for it.
    is_active: bool,
    /// 0 is none.
    local_pref: u32,
    communities: BTreeSet<Community>,
}

type Prefixes = BTreeMap<IpNet, Attributes>;

/// For the nodes that have a session.
pub fn configurations(bgp: &mut Bgp) -> BTreeMap<Name, FrrConfiguration> {
    let (mut advertised, Bgp { state, metallb, .. }) = (prefixes_by_session(bgp), &*bgp);
    let mut configurations = BTreeMap::new();
    for (&node, sessions) in &bgp.sessions {
        let with_prefixes = sessions.iter().map(|&session| {
            (session, advertised.remove(&(node, session.name)).unwrap_or_default())
        });
        let sessions = with_prefixes.collect_vec();
        let hostname = state.node(node).and_then(|it| it.labels.get(HOSTNAME_LABEL));
        let raw_config = sessions.iter().map(|(it, prefixes)| standby_lines(it, prefixes)).join("");
        let configuration = FrrConfiguration {
            node_selector: Selector::of_label(HOSTNAME_LABEL, hostname.map_or(node, |it| it)),
            bgp: frr::Bgp {
                routers: routers(&sessions, metallb),
                bfd_profiles: profiles(&sessions),
            },
            raw: (!raw_config.is_empty()).then_some(RawConfig { raw_config }),
        };
        configurations
            .insert(FrrConfiguration::name_for(node, &metallb.frr_k8s_namespace), configuration);
    }
    configurations
}

/// Those that exist and must go. A malformed Node keeps what it has.
pub fn unwanted<'a>(bgp: &Bgp<'a>, wanted: &BTreeMap<Name, FrrConfiguration>) -> Vec<&'a Name> {
    let Bgp { state, metallb, .. } = *bgp;
    let malformed = state.nodes.names().filter(|node| state.nodes.is_malformed(node));
    let kept: BTreeSet<_> = malformed
        .map(|it| FrrConfiguration::name_for(&it.name, &metallb.frr_k8s_namespace))
        .collect();
    let present = state.metallb.frr_configurations.names();
    present.filter(|name| !wanted.contains_key(name) && !kept.contains(name)).collect()
}

/// By node and peer. Of several local preferences for one prefix, the highest counts.
fn prefixes_by_session<'a>(bgp: &mut Bgp<'a>) -> HashMap<(&'a str, &'a Name), Prefixes> {
    let (mut all, mut contested) = (HashMap::<_, Prefixes>::new(), BTreeSet::new());
    let state = bgp.state;
    for (name, service) in state.pool_users().filter(|(_, service)| service.is_assigned()) {
        for route in bgp.routes(name, service) {
            let local_pref = route.advertisement.local_pref;
            for &node in chain(&route.nodes, &route.standby) {
                for peer in bgp.peers(node, route.advertisement, route.prefix.addr()) {
                    if route.is_kept {
                        if let Some(present) = present_attributes(bgp, node, peer, route.prefix) {
                            let prefixes = all.entry((node, peer)).or_default();
                            prefixes.entry(route.prefix).or_insert(present);
                        }
                        continue;
                    }
                    let attributes =
                        all.entry((node, peer)).or_default().entry(route.prefix).or_default();
                    if local_pref != 0 && ![0, local_pref].contains(&attributes.local_pref) {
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
    all
}

/// How a node's `FRRConfiguration` advertises a prefix to a peer now, if it does.
fn present_attributes(bgp: &Bgp, node: &str, peer: &Name, prefix: IpNet) -> Option<Attributes> {
    let peer = bgp.sessions.get(node)?.iter().find(|session| session.name == peer)?.peer;
    let name = FrrConfiguration::name_for(node, &bgp.metallb.frr_k8s_namespace);
    let routers = &bgp.state.metallb.frr_configurations.get(&name)?.bgp.routers;
    let neighbors = &routers.iter().find(|router| router.vrf == peer.vrf)?.neighbors;
    let is_peer =
        |it: &&Neighbor| it.address == peer.peer_address && it.interface == peer.interface;
    let ToAdvertise { allowed, with_local_pref, with_community } =
        &neighbors.iter().find(is_peer)?.to_advertise;
    let has_prefix = |prefixes: &[IpNet]| prefixes.binary_search(&prefix).is_ok();
    if !has_prefix(&allowed.prefixes) {
        return None;
    }
    let preference = with_local_pref.iter().find(|it| has_prefix(&it.prefixes));
    let communities = with_community.iter().filter(|it| has_prefix(&it.prefixes));
    Some(Attributes {
        is_active: true,
        local_pref: preference.map_or(0, |it| it.local_pref),
        communities: communities.filter_map(|it| it.community.clone().try_into().ok()).collect(),
    })
}

fn routers(sessions: &[(Session, Prefixes)], settings: &MetalLbSettings) -> Vec<Router> {
    let mut by_vrf = BTreeMap::<_, Router>::new();
    for (session, prefixes) in sessions.iter().sorted_by_key(|(session, _)| session.name) {
        let (peer, router) = (session.peer, by_vrf.entry(&session.peer.vrf).or_default());
        (router.asn, router.id, router.vrf) =
            (peer.my_asn, router.id.or(peer.router_id), peer.vrf.clone());
        router.prefixes = router.prefixes.iter().merge(prefixes.keys()).dedup().copied().collect();
        router.neighbors.push(neighbor(session, prefixes, settings));
    }
    by_vrf.into_values().collect()
}

fn profiles(sessions: &[(Session, Prefixes)]) -> Vec<BfdProfile> {
    let used = sessions.iter().filter_map(|(it, _)| it.peer.bfd_profile.as_ref().zip(it.bfd));
    let by_name = BTreeMap::from_iter(used).into_iter();
    by_name
        .map(|(name, timers)| BfdProfile { name: name.clone(), timers: timers.clone() })
        .collect()
}

/// The Secrets that the configurations name, and that the agent has to make, each with its password.
pub fn secret_copies<'a>(bgp: &Bgp<'a>) -> BTreeMap<Name, &'a Password> {
    let copy = |session: &Session<'a>| Some((secret_of(session, bgp.metallb)?, session.password?));
    let needs_copies = bgp.metallb.namespace != bgp.metallb.frr_k8s_namespace;
    bgp.sessions.values().flatten().filter(|_| needs_copies).filter_map(copy).collect()
}

/// frr-k8s reads Secrets only in its own namespace, so one from elsewhere has a copy there.
fn secret_of(session: &Session, settings: &MetalLbSettings) -> Option<Name> {
    let secret = session.password.and(session.peer.password_secret.as_ref())?;
    if settings.namespace == settings.frr_k8s_namespace {
        return Some(Name::new(&settings.namespace, &secret.name));
    }
    Some(FrrConfiguration::name_for(&secret.name, &settings.frr_k8s_namespace))
}

fn neighbor(session: &Session, prefixes: &Prefixes, settings: &MetalLbSettings) -> Neighbor {
    let peer = session.peer;
    let secret = secret_of(session, settings);
    let time = |time: SignedDuration| Text::from(format!("{}s", time.as_secs()));
    let (hold_time, keepalive_time) = peer.timers().map(|(a, b)| (time(a), time(b))).unzip();
    Neighbor {
        asn: Some(peer.peer_asn).filter(|&asn| asn != 0),
        dynamic_asn: peer.dynamic_asn,
        address: peer.peer_address,
        interface: peer.interface.clone(),
        source_address: peer.source_address,
        port: peer.peer_port.filter(|&port| port != 0),
        password: session.password.filter(|_| secret.is_none()).cloned(),
        password_secret: secret.map(|Name { namespace, name }| SecretReference { name, namespace }),
        hold_time,
        keepalive_time,
        connect_time: peer.connect_time.map(time),
        ebgp_multi_hop: peer.ebgp_multi_hop,
        bfd_profile: peer.bfd_profile.clone().filter(|_| session.bfd.is_some()),
        enable_graceful_restart: peer.enable_graceful_restart,
        dual_stack_address_family: peer.dual_stack_address_family,
        to_advertise: to_advertise(session, prefixes),
    }
}

/// A local preference is not sent to another AS.
fn to_advertise(session: &Session, prefixes: &Prefixes) -> ToAdvertise {
    let active =
        || prefixes.iter().filter(|(_, it)| it.is_active).map(|(&prefix, it)| (prefix, it));
    let preferences = (active().map(|(prefix, it)| (it.local_pref, prefix)))
        .filter(|&(local_pref, _)| local_pref != 0 && session.peer.is_internal());
    let communities =
        active().flat_map(|(prefix, it)| it.communities.iter().map(move |it| (it, prefix)));
    ToAdvertise {
        allowed: Allowed { prefixes: active().map(|(prefix, _)| prefix).collect() },
        with_local_pref: (grouped(preferences))
            .map(|(local_pref, prefixes)| WithLocalPref { local_pref, prefixes })
            .collect(),
        with_community: (grouped(communities))
            .map(|(it, prefixes)| WithCommunity { community: it.to_string(), prefixes })
            .collect(),
    }
}

/// frr-k8s has no field for a worse preference that reaches another AS. So a standby's prefixes get
/// entries of their own at the end of the neighbour's route map. Every router prefers the host's
/// origin, IGP, to theirs, and does not balance between the two.
fn standby_lines(Session { peer, .. }: &Session, prefixes: &Prefixes) -> String {
    let id = chain([peer.neighbor().as_str()], peer.vrf.as_deref()).join("-");
    let waiting = prefixes.iter().filter(|(_, attributes)| !attributes.is_active);
    let alike = grouped(waiting.map(|(&prefix, it)| ((prefix.addr().is_ipv6(), it), prefix)));
    let mut lines = Vec::new();
    for (entry, ((is_ipv6, attributes), prefixes)) in (FIRST_STANDBY_ENTRY..).zip(alike) {
        let (ip, list) = (if is_ipv6 { "ipv6" } else { "ip" }, format!("{AGENT}-{id}-{entry}"));
        let numbered = prefixes.iter().zip(1..);
        lines.extend(
            numbered.map(|(it, seq)| format!("{ip} prefix-list {list} seq {seq} permit {it}")),
        );
        lines.push(format!("route-map {id}-out permit {entry}"));
        lines.push(format!(" match {ip} address prefix-list {list}"));
        lines.push(" set origin incomplete".into());
        if attributes.local_pref != 0 && peer.is_internal() {
            lines.push(format!(" set local-preference {}", attributes.local_pref));
        }
        let (large, standard): (Vec<&Community>, _) =
            attributes.communities.iter().partition(|it| matches!(it, Community::Large(_)));
        for (kind, values) in [("community", standard), ("large-community", large)] {
            let values = values.iter().join(" ").replace("large:", "");
            lines.extend((!values.is_empty()).then(|| format!(" set {kind} {values} additive")));
        }
        lines.push("exit".into());
    }
    lines.iter().map(|line| format!("{line}\n")).join("")
}

fn grouped<K: Ord>(
    pairs: impl Iterator<Item = (K, IpNet)>,
) -> impl Iterator<Item = (K, Vec<IpNet>)> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    pairs.for_each(|(key, prefix)| groups.entry(key).or_default().push(prefix));
    groups.into_iter()
}
