//! Services.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;
use serde::Deserialize;

use super::egress::EgressAnnotations;
use super::grant::GrantRecord;
use super::hand_over::{HandOverMetadata, Phase};
use super::pool_request::PoolAnnotations;
use crate::base::net::{self, Family, Protocol};
use crate::base::settings::Served;
use crate::base::text::cut_short;
use crate::base::{Text, parse_bool};
use crate::k8s::object::{self, Invalid, Kind, Metadata, each, raw_object, word};
use crate::k8s::selector::Labels;

pub const PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";
const SOURCE_RANGES_ANNOTATION: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
const HINT_ANNOTATIONS: [&str; 2] =
    ["service.kubernetes.io/topology-aware-hints", "service.kubernetes.io/topology-mode"];
pub const EJECTION_ANNOTATION: &str = "ovn-nb-agent/eject-dead-nodes";
pub const FAILOVER_ANNOTATION: &str = "ovn-nb-agent/failover-order";
/// The agent writes fewer, and corrects what others write.
const LONGEST_FAILOVER_ORDER: usize = 8;
const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;

#[derive(Debug, Clone, PartialEq)]
pub struct Service {
    /// In seconds since 1970. A Service of unknown age counts as the youngest.
    pub created: i64,
    pub proxy: Proxy,
    pub hand_over: HandOverMetadata,
    pub kind: ServiceType,
    /// At most one for each family, and none if the Service is headless or an `ExternalName`.
    pub cluster_ips: Box<[IpAddr]>,
    pub ports: Box<[ServicePort]>,
    pub external_ips: Box<[IpAddr]>,
    /// If its addresses are from one of the agent's pools, exactly those that were granted.
    pub ingress: Box<[Ingress]>,
    pub internal_policy: TrafficPolicy,
    pub external_policy: TrafficPolicy,
    /// The timeout of `ClientIP` affinity, in seconds.
    pub affinity: Option<u32>,
    /// Its selector, if it has affinity too.
    pub affinity_selector: Option<Box<Labels>>,
    pub asks_for_hints: bool,
    pub has_selector: bool,
    pub source_ranges: SourceRanges,
    pub health_check_node_port: Option<u16>,
    /// Whether it drops the endpoints of ejected nodes, or nothing if its annotation cannot be read.
    pub follows_ejections: Option<bool>,
    /// Its announcer or egress host, and then the standbys.
    pub failover_order: Box<[Text]>,
    pub egress: Option<Box<EgressAnnotations>>,
    /// Present on every `LoadBalancer`, and on a former one that still has the agent's annotations.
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

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SourceRanges {
    pub valid: Box<[IpNet]>,
    pub invalid: Box<[Text]>,
}

impl Service {
    /// Whether the agent is asked to have rows and rules for it. In a hand-over ovnkube has them too.
    pub fn is_agents(&self, served: Served) -> bool {
        let is_preparing = self.hand_over.phase == Some(Phase::Preparing);
        self.proxy.is_agent(served) || (self.proxy == Proxy::Default && is_preparing)
    }

    pub fn has_family(&self, family: Family) -> bool {
        self.cluster_ips.iter().any(|&address| family.has(address))
    }

    /// Its ingress IPs and external IPs, served or not.
    pub fn exposed_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.ingress_ips().chain(self.external_ips.iter().copied())
    }

    pub fn ingress_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.ingress.iter().map(|ingress| ingress.address)
    }

    /// The ingress IPs that its status lists, whatever the agent has granted.
    pub fn shown_ingress_ips(&self) -> Vec<IpAddr> {
        let overwritten = self.pool.as_ref().and_then(|pool| pool.overwritten_with.clone());
        overwritten.unwrap_or_else(|| self.ingress_ips().collect())
    }

    /// Whether it has addresses or ports for outside clients.
    pub fn is_exposed(&self) -> bool {
        !self.ingress.is_empty() || !self.external_ips.is_empty() || self.has_node_ports()
    }

    pub fn has_node_ports(&self) -> bool {
        self.ports.iter().any(|port| port.node_port.is_some())
    }

    /// Whether its ingress IPs are from one of the agent's pools.
    pub fn is_assigned(&self) -> bool {
        self.pool.as_ref().is_some_and(|annotations| annotations.is_assigned())
    }

    /// The `IPAddressPool` that those are recorded to be from.
    pub fn metallb_pool(&self) -> Option<&Text> {
        self.pool.as_ref()?.metallb_pool()
    }

    /// The node that is recorded as answering for those.
    pub fn announcer(&self) -> Option<&str> {
        self.pool.as_ref()?.announcer.as_deref()
    }

    /// Whether its pods see outside clients' own addresses.
    pub fn keeps_client_address(&self) -> bool {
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
        let balanced = kind == ServiceType::LoadBalancer;
        let status = status.unwrap_or_default();
        let entries = status.load_balancer.and_then(|status| status.ingress).filter(|_| balanced);
        let mut ingress: Vec<_> =
            entries.into_iter().flatten().filter_map(ingress).try_collect()?;
        let grants = status.conditions.iter().flatten().filter_map(|condition| {
            GrantRecord::parse(&condition.r#type, condition.message.as_deref().unwrap_or_default())
        });
        let grant = grants.max_by_key(|grant| grant.pool.is_some());
        let mut overwritten_with = None;
        if let Some(granted) = grant.as_ref().map(|grant| &grant.addresses)
            && balanced
            && !granted.is_empty()
            && !ingress.iter().map(|entry| &entry.address).eq(granted)
        {
            overwritten_with = Some(ingress.iter().map(|entry| entry.address).collect());
            ingress = granted.iter().map(|&address| entry_for(address, &ingress)).collect();
        }
        let has_selector = spec.selector.as_ref().is_some_and(|it| !it.is_empty());
        let affinity = affinity(spec.session_affinity, spec.session_affinity_config)?;
        let affinity_selector = affinity.and_then(|_| spec.selector.clone()).map(Box::new);
        let listed_ranges = spec.load_balancer_source_ranges.filter(|ranges| !ranges.is_empty());
        let pool = PoolAnnotations {
            is_restricted: listed_ranges.is_some()
                || metadata.list(SOURCE_RANGES_ANNOTATION).next().is_some(),
            class: spec.load_balancer_class,
            needs_both_families: spec.ip_family_policy.as_deref() == Some("RequireDualStack"),
            selector: spec.selector.unwrap_or_default(),
            grant,
            overwritten_with,
            ..PoolAnnotations::of(&metadata, spec.load_balancer_ip.as_deref())
        };
        let hints = HINT_ANNOTATIONS
            .iter()
            .find_map(|key| metadata.annotation(key).filter(|v| !v.is_empty()));
        // The annotation is for whoever provides the load balancer, and kube-proxy ignores it.
        let annotated = metadata.list(SOURCE_RANGES_ANNOTATION).filter(|_| pool.is_assigned());
        let ranges = listed_ranges.unwrap_or_else(|| annotated.map(Text::from).collect());
        Ok(Self {
            created: metadata.created(),
            follows_ejections: metadata
                .annotation(EJECTION_ANNOTATION)
                .map_or(Some(true), |it| parse_bool(it.trim())),
            failover_order: metadata
                .list(FAILOVER_ANNOTATION)
                .take(LONGEST_FAILOVER_ORDER)
                .map(cut_short)
                .collect(),
            egress: EgressAnnotations::of(&metadata),
            pool: (balanced
                || pool.is_assigned()
                || pool.announcer.is_some()
                || pool.shown_pool.is_some())
            .then(|| Box::new(pool)),
            proxy: match metadata.label(PROXY_LABEL) {
                None => Proxy::Default,
                Some(crate::base::AGENT) => Proxy::Ours,
                Some(_) => Proxy::Other,
            },
            hand_over: HandOverMetadata::parse(&metadata),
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
            asks_for_hints: hints.is_some_and(|mode| !mode.eq_ignore_ascii_case("disabled")),
            source_ranges: source_ranges(ranges.into_iter().filter(|_| balanced)),
            health_check_node_port: optional_port(
                "spec.healthCheckNodePort",
                spec.health_check_node_port,
            )?,
        })
    }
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
    let node_port = raw.node_port.filter(|_| kind != ServiceType::ClusterIp);
    Ok(ServicePort {
        name: raw.name.unwrap_or_default(),
        protocol: object::protocol("spec.ports.protocol", raw.protocol.as_deref())?,
        port: object::port("spec.ports.port", raw.port)?,
        node_port: optional_port("spec.ports.nodePort", node_port)?,
    })
}

fn optional_port(field: &str, number: Option<i64>) -> Result<Option<u16>, Invalid> {
    number.filter(|&number| number != 0).map(|number| object::port(field, number)).transpose()
}

/// An entry with only a host name gives nothing.
fn ingress(raw: RawIngress) -> Option<Result<Ingress, Invalid>> {
    const FIELD: &str = "status.loadBalancer.ingress";
    let ip = raw.ip.filter(|ip| !ip.is_empty())?;
    let parse = || {
        Ok(Ingress {
            address: object::address(FIELD, &ip)?,
            proxied: word(FIELD, raw.ip_mode.as_deref(), &[("VIP", false), ("Proxy", true)])?,
            ports: each(raw.ports, |status| {
                let protocol = object::protocol(FIELD, status.protocol.as_deref())?;
                Ok(((protocol, u16::try_from(status.port).unwrap_or(0)), status.error.is_none()))
            })?,
        })
    };
    Some(parse())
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
    let on = word("spec.sessionAffinity", mode.as_deref(), &[("None", false), ("ClientIP", true)])?;
    let seconds = config.and_then(|config| config.client_ip?.timeout_seconds);
    Ok(on.then(|| seconds.map_or(DEFAULT_AFFINITY_SECONDS, u32::from)))
}

fn source_ranges(entries: impl Iterator<Item = Text>) -> SourceRanges {
    let parse = |entry: Text| {
        net::parse_cidr(&entry).map(|range| range.trunc()).ok_or_else(|| cut_short(&entry))
    };
    let (valid, invalid): (Vec<_>, Vec<_>) = entries.map(parse).partition_result();
    SourceRanges { valid: valid.into(), invalid: invalid.into() }
}
