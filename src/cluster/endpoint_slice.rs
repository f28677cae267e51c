//! EndpointSlices.

use std::net::IpAddr;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::kube::object::{self, Invalid, Kind, Metadata, raw_object, word};
use crate::ovnkube::keys::{MIRRORED_NETWORK_ANNOTATION, MIRRORED_SERVICE_LABEL};
use crate::services::api::SliceWeight;
use crate::util::Text;
use crate::util::net::{Family, Protocol};

const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";
const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
const TRIGGER_ANNOTATION: &str = "endpoints.kubernetes.io/last-change-trigger-time";

/// Stands for the network of a mirror that names none, so that the mirror matches no network.
const UNNAMED_NETWORK: &str = "?";

/// The ports and endpoints of one slice. A slice of type `FQDN`, or of a headless Service, is empty.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct EndpointSlice {
    pub ports: Box<[SlicePort]>,
    pub endpoints: Box<[Endpoint]>,
    /// The user-defined network that the addresses are on, if the slice is one of ovn-kubernetes' mirrors.
    pub network: Option<Box<str>>,
    pub weight: Option<Box<SliceWeight>>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct SlicePort {
    pub name: Text,
    pub protocol: Protocol,
    /// A port with no number serves nothing. It is kept so that `explain` can say so.
    pub number: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub address: IpAddr,
    pub condition: Condition,
    pub is_terminating: bool,
    pub node: Option<Text>,
    hints: Option<Box<Hints>>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Hints {
    zones: Box<[Text]>,
    nodes: Box<[Text]>,
}

/// How fit an endpoint is for traffic. The variants are ordered from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Condition {
    Ready,
    /// The endpoint is terminating, but still serves.
    Draining,
    Unready,
}

impl Endpoint {
    pub fn for_zones(&self) -> &[Text] {
        self.hints.as_ref().map_or(&[], |hints| &hints.zones)
    }

    pub fn for_nodes(&self) -> &[Text] {
        self.hints.as_ref().map_or(&[], |hints| &hints.nodes)
    }
}

raw_object! {
    address_type: Option<Text>,
    ports: Option<Vec<RawPort>>,
    endpoints: Option<Vec<RawEndpoint>>,
}

#[derive(Deserialize)]
struct RawPort {
    name: Option<Text>,
    protocol: Option<Text>,
    port: Option<i64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawEndpoint {
    addresses: Option<Vec<Text>>,
    conditions: Option<Conditions>,
    node_name: Option<Text>,
    hints: Option<RawHints>,
}

impl RawEndpoint {
    fn first_address(&self) -> Option<&str> {
        self.addresses.as_ref()?.first().map(Text::as_str)
    }
}

#[derive(Default, Deserialize)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawHints {
    for_zones: Option<Vec<Named>>,
    for_nodes: Option<Vec<Named>>,
}

#[derive(Deserialize)]
struct Named {
    name: Text,
}

impl Kind for EndpointSlice {
    const KIND: &'static str = "EndpointSlice";
    const GROUP: &'static str = "discovery.k8s.io";
    const PLURAL: &'static str = "endpointslices";
    const LABELLED: Option<&'static str> = Some("!service.kubernetes.io/headless");
    type Raw = Raw;

    fn parent(metadata: &Metadata) -> Option<Text> {
        metadata
            .label(MIRRORED_SERVICE_LABEL)
            .or(metadata.label(SERVICE_NAME_LABEL))
            .map(Text::from)
    }

    fn trigger_time(metadata: &Metadata) -> Option<Timestamp> {
        metadata.annotation(TRIGGER_ANNOTATION)?.parse().ok()
    }

    fn parse(raw: Raw) -> Result<Self, Invalid> {
        if raw.address_type.as_deref() == Some("FQDN")
            || raw.metadata.label(HEADLESS_LABEL).is_some()
        {
            return Ok(Self::default());
        }
        let families = [("IPv4", Family::IPv4), ("IPv6", Family::IPv6)];
        let family = match &raw.address_type {
            Some(text) => Some(word("addressType", Some(text.as_str()), &families)?),
            None => None,
        };
        let is_mirror = raw.metadata.label(MIRRORED_SERVICE_LABEL).is_some();
        let network: Option<Box<str>> = if is_mirror {
            let name = raw.metadata.annotation(MIRRORED_NETWORK_ANNOTATION);
            Some(name.unwrap_or(UNNAMED_NETWORK).into())
        } else {
            None
        };
        // In a mirror, an endpoint that is not a Pod has no address. That does not make the slice malformed.
        let is_left_empty = |entry: &RawEndpoint| is_mirror && entry.first_address().is_none();
        let endpoints = raw.endpoints.into_iter().flatten().filter(|entry| !is_left_empty(entry));
        Ok(Self {
            network,
            weight: SliceWeight::parse(&raw.metadata),
            ports: raw
                .ports
                .into_iter()
                .flatten()
                .filter_map(|entry| port(entry).transpose())
                .try_collect()?,
            endpoints: endpoints.map(|entry| endpoint(family, entry)).try_collect()?,
        })
    }
}

/// Parses a port. A port with no number never makes its slice malformed, so it is skipped if its protocol is unknown.
fn port(raw: RawPort) -> Result<Option<SlicePort>, Invalid> {
    let name = raw.name.unwrap_or_default();
    let protocol = object::protocol("ports.protocol", raw.protocol.as_deref());
    match raw.port {
        None | Some(0) => {
            Ok(protocol.ok().map(|protocol| SlicePort { name, protocol, number: None }))
        }
        Some(number) => Ok(Some(SlicePort {
            name,
            protocol: protocol?,
            number: Some(object::port("ports.port", number)?),
        })),
    }
}

fn endpoint(family: Option<Family>, raw: RawEndpoint) -> Result<Endpoint, Invalid> {
    const FIELD: &str = "endpoints.addresses";
    let address = object::address(FIELD, raw.first_address().unwrap_or_default())?;
    if let Some(family) = family
        && !family.has(address)
    {
        return Err(Invalid::new(FIELD, format_args!("{address} is not an {family} address")));
    }
    let Conditions { ready, serving, terminating } = raw.conditions.unwrap_or_default();
    let condition = match (ready, serving, terminating) {
        (None | Some(true), _, _) => Condition::Ready,
        (_, None | Some(true), Some(true)) => Condition::Draining,
        _ => Condition::Unready,
    };
    let names =
        |list: Option<Vec<Named>>| list.into_iter().flatten().map(|named| named.name).collect();
    let hints = raw
        .hints
        .map(|raw| Box::new(Hints { zones: names(raw.for_zones), nodes: names(raw.for_nodes) }));
    let is_terminating = terminating == Some(true);
    Ok(Endpoint { address, condition, is_terminating, node: raw.node_name, hints })
}
