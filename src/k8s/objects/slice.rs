//! EndpointSlices.

use std::net::IpAddr;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::base::Text;
use crate::base::net::{Family, Protocol};
use crate::k8s::object::{self, Invalid, Kind, MIRRORED_SERVICE_LABEL, Metadata, raw_object, word};

const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";
const NETWORK_ANNOTATION: &str = "k8s.ovn.org/endpointslice-network";

/// A slice of type `FQDN`, or of a headless Service, is empty.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct EndpointSlice {
    pub ports: Box<[SlicePort]>,
    pub endpoints: Box<[Endpoint]>,
    /// For a mirror, the network that its addresses are on.
    pub network: Option<Box<str>>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct SlicePort {
    pub name: Text,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub address: IpAddr,
    pub condition: Condition,
    pub node: Option<Text>,
    hints: Option<Box<Hints>>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Hints {
    zones: Box<[Text]>,
    nodes: Box<[Text]>,
}

/// From best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Condition {
    Ready,
    /// Serving and terminating.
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

    fn parse(raw: Raw) -> Result<Self, Invalid> {
        if raw.address_type.as_deref() == Some("FQDN")
            || raw.metadata.label(HEADLESS_LABEL).is_some()
        {
            return Ok(Self::default());
        }
        let families = [("IPv4", Family::IPv4), ("IPv6", Family::IPv6)];
        let family =
            raw.address_type.map(|text| word("addressType", Some(&text), &families)).transpose()?;
        let mirrored = raw.metadata.label(MIRRORED_SERVICE_LABEL);
        let network =
            mirrored.map(|_| raw.metadata.annotation(NETWORK_ANNOTATION).unwrap_or("?").into());
        // A mirror leaves an endpoint that is no Pod empty.
        let is_empty =
            |it: &RawEndpoint| mirrored.is_some() && it.addresses.iter().flatten().next().is_none();
        let endpoints = raw.endpoints.into_iter().flatten().filter(|it| !is_empty(it));
        Ok(Self {
            network,
            ports: raw.ports.into_iter().flatten().filter_map(port).try_collect()?,
            endpoints: endpoints.map(|raw| endpoint(family, raw)).try_collect()?,
        })
    }
}

/// A port with no number gives nothing.
fn port(raw: RawPort) -> Option<Result<SlicePort, Invalid>> {
    let parse = |number| {
        Ok(SlicePort {
            name: raw.name.unwrap_or_default(),
            protocol: object::protocol("ports.protocol", raw.protocol.as_deref())?,
            port: object::port("ports.port", number)?,
        })
    };
    raw.port.filter(|&number| number != 0).map(parse)
}

fn endpoint(family: Option<Family>, raw: RawEndpoint) -> Result<Endpoint, Invalid> {
    const FIELD: &str = "endpoints.addresses";
    let address =
        object::address(FIELD, raw.addresses.iter().flatten().next().map_or("", |first| first))?;
    if let Some(family) = family.filter(|family| !family.has(address)) {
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
    Ok(Endpoint { address, condition, node: raw.node_name, hints })
}
