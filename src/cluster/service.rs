//! Services.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;
use itertools::Itertools;
use serde::Deserialize;

use crate::egress::api::EgressAnnotations;
use crate::handover::api::{HandOverMetadata, Phase};
use crate::idling::api::Idling;
use crate::kube::Labels;
use crate::kube::object::{self, Invalid, Kind, Metadata, each, raw_object, word};
use crate::ovnkube::keys::LOCAL_FALLBACK_ANNOTATION;
use crate::pools::api::{Draining, GrantRecord, PoolAnnotations};
use crate::services::api::{ForwardingMode, TrafficControls};
use crate::settings::Served;
use crate::util::net::{self, Family, Protocol};
use crate::util::text::cut_short;
use crate::util::{Text, parse_bool};

pub const PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";
const SOURCE_RANGES_ANNOTATION: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
const HINT_ANNOTATIONS: [&str; 2] =
    ["service.kubernetes.io/topology-aware-hints", "service.kubernetes.io/topology-mode"];
pub const EJECTION_ANNOTATION: &str = "ovn-nb-agent/eject-dead-nodes";
pub const ALWAYS_PROGRAMMED_ANNOTATION: &str = "ovn-nb-agent/always-programmed";
pub const FAILOVER_ANNOTATION: &str = "ovn-nb-agent/failover-order";
/// The most nodes that are read from [`FAILOVER_ANNOTATION`]. The agent writes fewer, and corrects what others
/// write.
const MAX_FAILOVER_ORDER: usize = 8;
const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;

#[derive(Debug, Clone, PartialEq)]
pub struct Service {
    /// The creation time, in seconds since 1970. A Service of unknown age counts as the youngest.
    pub created: i64,
    pub proxy: Proxy,
    pub hand_over: HandOverMetadata,
    pub kind: ServiceType,
    /// A Service has at most one cluster IP of each family, and none if it is headless or an `ExternalName`.
    pub cluster_ips: Box<[IpAddr]>,
    pub ports: Box<[ServicePort]>,
    pub external_ips: Box<[IpAddr]>,
    /// The ingress IPs. If they are from one of the agent's pools, these are exactly those that were granted.
    pub ingress: Box<[Ingress]>,
    pub internal_policy: TrafficPolicy,
    pub external_policy: TrafficPolicy,
    /// Whether, under the external policy `Local`, a node without an endpoint serves as under `Cluster`.
    pub has_local_fallback: bool,
    pub idling: Idling,
    /// The timeout of `ClientIP` affinity, in seconds.
    pub affinity: Option<u32>,
    /// The Service's selector, which is kept only if the Service has affinity.
    pub affinity_selector: Option<Box<Labels>>,
    pub asks_for_hints: bool,
    pub has_selector: bool,
    pub source_ranges: SourceRanges,
    pub health_check_node_port: Option<u16>,
    /// Whether the Service drops the endpoints of ejected nodes. `None` means that its annotation cannot be read.
    pub follows_ejections: Option<bool>,
    /// Whether the Service has rows on every node. `None` means that its annotation cannot be read.
    pub is_always_programmed: Option<bool>,
    /// The Service's announcer or egress host, and then the standbys.
    pub failover_order: Box<[Text]>,
    pub egress: Option<Box<EgressAnnotations>>,
    /// Few Services have these, so read them through [`Self::controls`].
    pub(super) controls: Option<Box<TrafficControls>>,
    /// Every `LoadBalancer` has these, and so does a former one that still has the agent's annotations.
    pub pool: Option<Box<PoolAnnotations>>,
}

/// Whom the `service-proxy-name` label gives the Service to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Proxy {
    Default,
    Ours,
    Other,
}

impl Proxy {
    pub const ALL: [Self; 3] = [Self::Default, Self::Ours, Self::Other];

    pub fn is_agent(self, served: Served) -> bool {
        self == Self::Ours || (self == Self::Default && served == Served::All)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ServiceType {
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalName,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TrafficPolicy {
    Cluster,
    Local,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServicePort {
    pub name: Text,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ingress {
    pub address: IpAddr,
    /// `ipMode: Proxy`: traffic must really go through the load balancer.
    pub proxied: bool,
    /// The ports that the status mentions, each with whether it was accepted on this address.
    pub ports: BTreeMap<(Protocol, u16), bool>,
}

impl Ingress {
    /// Whether the status lists the ports that the Service has got here, and this is not among them.
    pub fn lacks_port(&self, protocol: Protocol, port: u16) -> bool {
        !self.ports.is_empty() && self.ports.get(&(protocol, port)) != Some(&true)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SourceRanges {
    pub valid: Box<[IpNet]>,
    pub invalid: Box<[Text]>,
}

impl Service {
    /// Whether the agent is asked to have rows and rules for the Service. In a hand-over ovnkube has them too.
    pub fn is_served_by_agent(&self, served: Served) -> bool {
        let is_preparing = self.hand_over.phase == Some(Phase::Preparing);
        self.proxy.is_agent(served) || (self.proxy == Proxy::Default && is_preparing)
    }

    pub fn controls(&self) -> &TrafficControls {
        static NONE: LazyLock<TrafficControls> = LazyLock::new(TrafficControls::default);
        self.controls.as_deref().unwrap_or(&NONE)
    }

    /// Whether the Service asks for ports besides those of `spec.ports`.
    pub fn has_port_ranges(&self) -> bool {
        !self.controls().port_ranges.is_empty()
    }

    pub fn has_family(&self, family: Family) -> bool {
        self.cluster_ips.iter().any(|&address| family.has(address))
    }

    /// The Service's ingress IPs and external IPs, served or not.
    pub fn exposed_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.ingress_ips().chain(self.external_ips.iter().copied())
    }

    pub fn ingress_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.ingress.iter().map(|ingress| ingress.address)
    }

    /// The ingress IPs that the Service's status lists, whatever the agent has granted.
    pub fn shown_ingress_ips(&self) -> Vec<IpAddr> {
        let overwritten = self.pool.as_ref().and_then(|pool| pool.overwritten_with.clone());
        overwritten.unwrap_or_else(|| self.ingress_ips().collect())
    }

    /// Whether the Service has addresses or ports for outside clients.
    pub fn is_exposed(&self) -> bool {
        !self.ingress.is_empty() || !self.external_ips.is_empty() || self.has_node_ports()
    }

    pub fn has_node_ports(&self) -> bool {
        self.ports.iter().any(|port| port.node_port.is_some())
    }

    /// Whether the Service's ingress IPs are from one of the agent's pools.
    pub fn is_assigned(&self) -> bool {
        self.pool.as_ref().is_some_and(|annotations| annotations.is_assigned())
    }

    /// The `IPAddressPool` that the ingress IPs are recorded to be from.
    pub fn metallb_pool(&self) -> Option<&Text> {
        self.pool.as_ref()?.metallb_pool()
    }

    /// The node that is recorded as answering ARP and NDP for the ingress IPs.
    pub fn announcer(&self) -> Option<&str> {
        self.pool.as_ref()?.announcer.as_deref()
    }

    /// The record of a recent move of the ingress IPs, if there is one.
    pub fn draining(&self) -> Option<&Draining> {
        Some(&self.pool.as_ref()?.draining).filter(|record| !record.is_empty())
    }

    pub fn asks_for_direct_return(&self) -> bool {
        self.controls().forwarding_mode == ForwardingMode::Dsr
    }

    /// Whether the Service has outside clients, and the policy `Local` for them.
    pub fn is_externally_local(&self) -> bool {
        self.external_policy == TrafficPolicy::Local && self.is_exposed()
    }
}

raw_object!(spec: Spec, status: Option<Status>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    r#type: Option<Text>,
    #[serde(rename = "clusterIP")]
    cluster_ip: Option<Text>,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Option<Vec<Text>>,
    #[serde(rename = "externalIPs")]
    external_ips: Option<Vec<Text>>,
    ports: Option<Vec<RawPort>>,
    internal_traffic_policy: Option<Text>,
    external_traffic_policy: Option<Text>,
    session_affinity: Option<Text>,
    session_affinity_config: Option<AffinityConfig>,
    load_balancer_source_ranges: Option<Vec<Text>>,
    health_check_node_port: Option<i64>,
    #[serde(rename = "loadBalancerIP")]
    load_balancer_ip: Option<Text>,
    load_balancer_class: Option<Text>,
    ip_family_policy: Option<Text>,
    selector: Option<BTreeMap<Text, Text>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawPort {
    name: Option<Text>,
    protocol: Option<Text>,
    port: i64,
    node_port: Option<i64>,
}

#[derive(Deserialize)]
struct AffinityConfig {
    #[serde(rename = "clientIP")]
    client_ip: Option<ClientIpConfig>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClientIpConfig {
    timeout_seconds: Option<std::num::NonZeroU32>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    load_balancer: Option<LoadBalancerStatus>,
    conditions: Option<Vec<Condition>>,
}

#[derive(Deserialize)]
struct Condition {
    r#type: Text,
    message: Option<Text>,
}

#[derive(Deserialize)]
struct LoadBalancerStatus {
    ingress: Option<Vec<RawIngress>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawIngress {
    ip: Option<Text>,
    ip_mode: Option<Text>,
    ports: Option<Vec<PortStatus>>,
}

#[derive(Deserialize)]
struct PortStatus {
    port: i64,
    protocol: Option<Text>,
    error: Option<Text>,
}

impl Kind for Service {
    const KIND: &'static str = "Service";
    const GROUP: &'static str = "";
    const PLURAL: &'static str = "services";
    type Raw = Raw;

    fn parse(Raw { metadata, spec, status }: Raw) -> Result<Self, Invalid> {
        let kind = service_type(spec.r#type.as_deref())?;
        let is_load_balancer = kind == ServiceType::LoadBalancer;
        let status = status.unwrap_or_default();
        let grant = recorded_grant(&status);

        let mut ingress: Vec<Ingress> = Vec::new();
        let mut overwritten_with = None;
        if is_load_balancer {
            ingress = shown_ingress(status)?;
            // Another controller may have overwritten the status. The addresses that were granted still count.
            if let Some(granted) = grant.as_ref().map(|grant| &grant.addresses)
                && !granted.is_empty()
                && !ingress.iter().map(|entry| &entry.address).eq(granted)
            {
                overwritten_with = Some(ingress.iter().map(|entry| entry.address).collect());
                ingress = granted.iter().map(|&address| entry_for(address, &ingress)).collect();
            }
        }

        let has_selector = spec.selector.as_ref().is_some_and(|selector| !selector.is_empty());
        let affinity = affinity(spec.session_affinity, spec.session_affinity_config)?;
        let affinity_selector =
            if affinity.is_some() { spec.selector.clone().map(Box::new) } else { None };

        let listed_ranges = spec.load_balancer_source_ranges.filter(|ranges| !ranges.is_empty());
        let pool = PoolAnnotations {
            is_restricted: listed_ranges.is_some()
                || metadata.list(SOURCE_RANGES_ANNOTATION).next().is_some(),
            class: spec.load_balancer_class,
            needs_both_families: spec.ip_family_policy.as_deref() == Some("RequireDualStack"),
            selector: spec.selector.unwrap_or_default(),
            grant,
            overwritten_with,
            ..PoolAnnotations::parse(&metadata, spec.load_balancer_ip.as_deref())
        };

        let source_ranges = if !is_load_balancer {
            SourceRanges::default()
        } else if let Some(ranges) = listed_ranges {
            source_ranges(ranges.into_iter())
        } else if pool.is_assigned() {
            // The annotation is for whoever provides the load balancer, and kube-proxy ignores it.
            source_ranges(metadata.list(SOURCE_RANGES_ANNOTATION).map(Text::from))
        } else {
            SourceRanges::default()
        };
        let is_pool_user = is_load_balancer
            || pool.is_assigned()
            || pool.announcer.is_some()
            || pool.shown_pool.is_some();
        let pool = if is_pool_user { Some(Box::new(pool)) } else { None };

        Ok(Self {
            created: metadata.created(),
            follows_ejections: switch(&metadata, EJECTION_ANNOTATION, true),
            is_always_programmed: switch(&metadata, ALWAYS_PROGRAMMED_ANNOTATION, false),
            failover_order: failover_order(&metadata),
            egress: EgressAnnotations::parse(&metadata),
            controls: TrafficControls::parse(&metadata),
            pool,
            proxy: proxy(&metadata),
            hand_over: HandOverMetadata::parse(&metadata),
            has_local_fallback: metadata.annotation(LOCAL_FALLBACK_ANNOTATION).is_some(),
            idling: Idling::parse(&metadata),
            kind,
            has_selector,
            cluster_ips: cluster_ips(kind, spec.cluster_ip, spec.cluster_ips)?,
            ports: each(spec.ports, |port| service_port(kind, port))?,
            external_ips: each(spec.external_ips, |ip| object::address("spec.externalIPs", &ip))?,
            ingress: ingress.into(),
            internal_policy: policy("spec.internalTrafficPolicy", spec.internal_traffic_policy)?,
            external_policy: policy("spec.externalTrafficPolicy", spec.external_traffic_policy)?,
            affinity,
            affinity_selector,
            asks_for_hints: asks_for_hints(&metadata),
            source_ranges,
            health_check_node_port: optional_port(
                "spec.healthCheckNodePort",
                spec.health_check_node_port,
            )?,
        })
    }
}

fn proxy(metadata: &Metadata) -> Proxy {
    match metadata.label(PROXY_LABEL) {
        None => Proxy::Default,
        Some(crate::util::AGENT) => Proxy::Ours,
        Some(_) => Proxy::Other,
    }
}

/// Reads an annotation that is `true` or `false`.
fn switch(metadata: &Metadata, annotation: &str, default: bool) -> Option<bool> {
    match metadata.annotation(annotation) {
        Some(text) => parse_bool(text.trim()),
        None => Some(default),
    }
}

fn failover_order(metadata: &Metadata) -> Box<[Text]> {
    metadata.list(FAILOVER_ANNOTATION).take(MAX_FAILOVER_ORDER).map(cut_short).collect()
}

/// The first of [`HINT_ANNOTATIONS`] that has a value decides.
fn asks_for_hints(metadata: &Metadata) -> bool {
    let mut modes = HINT_ANNOTATIONS.iter().filter_map(|key| metadata.annotation(key));
    let mode = modes.find(|mode| !mode.is_empty());
    mode.is_some_and(|mode| !mode.eq_ignore_ascii_case("disabled"))
}

/// The grant that the status's conditions record. A grant that names its pool wins over one that does not.
fn recorded_grant(status: &Status) -> Option<GrantRecord> {
    let grants = status.conditions.iter().flatten().filter_map(|condition| {
        GrantRecord::parse(&condition.r#type, condition.message.as_deref().unwrap_or_default())
    });
    grants.max_by_key(|grant| grant.pool.is_some())
}

fn service_type(text: Option<&str>) -> Result<ServiceType, Invalid> {
    use ServiceType::*;
    let words = [
        ("ClusterIP", ClusterIp),
        ("NodePort", NodePort),
        ("LoadBalancer", LoadBalancer),
        ("ExternalName", ExternalName),
    ];
    word("spec.type", text, &words)
}

fn cluster_ips(
    kind: ServiceType,
    one: Option<Text>,
    many: Option<Vec<Text>>,
) -> Result<Box<[IpAddr]>, Invalid> {
    let (field, given) = match many.filter(|many| !many.is_empty()) {
        Some(many) => ("spec.clusterIPs", many),
        None => ("spec.clusterIP", one.into_iter().filter(|ip| !ip.is_empty()).collect()),
    };
    if kind == ServiceType::ExternalName || given == ["None"] {
        return Ok([].into());
    }
    let addresses: Box<[IpAddr]> = each(Some(given), |ip| object::address(field, &ip))?;
    match *addresses {
        [] => Err(Invalid::new(field, "missing; give one, or save the Service from the cluster")),
        [_] => Ok(addresses),
        [first, second] if Family::of(first) != Family::of(second) => Ok(addresses),
        _ => Err(Invalid::new(field, "give at most one address of each family")),
    }
}

fn service_port(kind: ServiceType, raw: RawPort) -> Result<ServicePort, Invalid> {
    let node_port = if kind == ServiceType::ClusterIp { None } else { raw.node_port };
    Ok(ServicePort {
        name: raw.name.unwrap_or_default(),
        protocol: object::protocol("spec.ports.protocol", raw.protocol.as_deref())?,
        port: object::port("spec.ports.port", raw.port)?,
        node_port: optional_port("spec.ports.nodePort", node_port)?,
    })
}

fn optional_port(field: &str, number: Option<i64>) -> Result<Option<u16>, Invalid> {
    match number {
        None | Some(0) => Ok(None),
        Some(number) => object::port(field, number).map(Some),
    }
}

/// The entries of `status.loadBalancer.ingress`. An entry with only a host name is skipped.
fn shown_ingress(status: Status) -> Result<Vec<Ingress>, Invalid> {
    const FIELD: &str = "status.loadBalancer.ingress";
    let entries = status.load_balancer.and_then(|load_balancer| load_balancer.ingress);
    let mut ingress = Vec::new();
    for raw in entries.unwrap_or_default() {
        let Some(ip) = raw.ip.filter(|ip| !ip.is_empty()) else { continue };
        ingress.push(Ingress {
            address: object::address(FIELD, &ip)?,
            proxied: word(FIELD, raw.ip_mode.as_deref(), &[("VIP", false), ("Proxy", true)])?,
            ports: raw.ports.into_iter().flatten().filter_map(shown_port).collect(),
        });
    }
    Ok(ingress)
}

/// A port of an ingress entry, with whether it was accepted. The API server does not validate these, and another
/// controller's mistake must not make the Service malformed.
fn shown_port(status: PortStatus) -> Option<((Protocol, u16), bool)> {
    let protocol = object::protocol("protocol", status.protocol.as_deref()).ok()?;
    let number = u16::try_from(status.port).unwrap_or(0);
    Some(((protocol, number), status.error.is_none()))
}

fn entry_for(address: IpAddr, entries: &[Ingress]) -> Ingress {
    let present = entries.iter().find(|entry| entry.address == address);
    present.cloned().unwrap_or(Ingress { address, proxied: false, ports: BTreeMap::new() })
}

fn policy(field: &str, text: Option<Text>) -> Result<TrafficPolicy, Invalid> {
    let words = [("Cluster", TrafficPolicy::Cluster), ("Local", TrafficPolicy::Local)];
    word(field, text.as_deref(), &words)
}

fn affinity(mode: Option<Text>, config: Option<AffinityConfig>) -> Result<Option<u32>, Invalid> {
    let words = [("None", false), ("ClientIP", true)];
    let has_affinity = word("spec.sessionAffinity", mode.as_deref(), &words)?;
    if !has_affinity {
        return Ok(None);
    }
    let seconds = config.and_then(|config| config.client_ip?.timeout_seconds);
    Ok(Some(seconds.map_or(DEFAULT_AFFINITY_SECONDS, u32::from)))
}

fn source_ranges(entries: impl Iterator<Item = Text>) -> SourceRanges {
    let parse = |entry: Text| {
        net::parse_cidr(&entry).map(|range| range.trunc()).ok_or_else(|| cut_short(&entry))
    };
    let (valid, invalid): (Vec<_>, Vec<_>) = entries.map(parse).partition_result();
    SourceRanges { valid: valid.into(), invalid: invalid.into() }
}
