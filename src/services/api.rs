//! The annotations with which a Service's owner controls its traffic: weights, hashing, direct server return, port
//! ranges and checks.
//!
//! An invalid value gives way to the last valid one. Every agent must agree on that one, even after a restart, so the
//! leader records it on the Service.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use hyper::http::uri::PathAndQuery;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::kube::object::{Invalid, Metadata, split_list};
use crate::util::net::Protocol;
use crate::util::ports::{PortRange, PortRanges};
use crate::util::text::cut_short;
use crate::util::{Text, is_name, parse_bool};

// Of several spellings of one annotation, the first that an object has counts.
pub const BACKENDS_ANNOTATION: &str = "ovn-nb-agent/backends";
const ALGORITHM_ANNOTATIONS: [&str; 2] =
    ["ovn-nb-agent/lb-algorithm", "service.cilium.io/lb-algorithm"];
const FORWARDING_MODE_ANNOTATIONS: [&str; 2] =
    ["ovn-nb-agent/forwarding-mode", "service.cilium.io/forwarding-mode"];
pub const PORTS_ANNOTATION: &str = "ovn-nb-agent/ports";
const WHOLE_IP_ANNOTATIONS: [&str; 2] = ["ovn-nb-agent/wholeIP", "networking.cozystack.io/wholeIP"];
pub const HEALTH_CHECK_ANNOTATION: &str = "ovn-nb-agent/health-check";
const WEIGHT_ANNOTATIONS: [&str; 2] = ["ovn-nb-agent/weight", "service.cilium.io/weight"];

pub const LAST_VALID_ANNOTATION: &str = "ovn-nb-agent/last-valid";
pub const FAILING_ANNOTATION: &str = "ovn-nb-agent/failing-endpoints";

/// The weight of an endpoint whose slice gives none, as in Cilium.
pub const DEFAULT_WEIGHT: u16 = 100;

const MAX_VALUE_BYTES: usize = 2048;
const MAX_SHARES: usize = 16;
const MAX_PORT_RANGES: usize = 64;

/// What a Service's annotations ask for.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct TrafficControls {
    /// The Services whose endpoints take the place of this one's own, sorted by name. The list is empty if none do.
    pub shares: Vec<Share>,
    pub algorithm: Algorithm,
    pub forwarding_mode: ForwardingMode,
    /// The ports that are served besides those of `spec.ports`.
    pub port_ranges: PortRanges,
    pub health_check: Option<HealthCheck>,
    /// The endpoints that the leader has recorded as failing their check, sorted.
    pub failing: Vec<IpAddr>,
    /// The values that count, by their annotations. Each is the present one or, if that is invalid, the last valid one.
    pub in_force: BTreeMap<Text, Text>,
    pub recorded: LastValid,
    pub errors: Vec<Invalid>,
}

/// One Service's part of another's connections.
#[derive(Debug, Clone, PartialEq)]
pub struct Share {
    pub service: Text,
    pub weight: u16,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Algorithm {
    #[default]
    Random,
    Maglev,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ForwardingMode {
    #[default]
    Snat,
    /// Direct server return.
    Dsr,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum HealthCheck {
    Tcp,
    Http { path: Text },
}

/// The JSON in [`LAST_VALID_ANNOTATION`]. Tenants can write it, so its values are parsed like the annotations.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LastValid {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<Text, Text>,
    /// The weights of the Service's EndpointSlices, by their names.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub weights: BTreeMap<Text, u16>,
}

/// The weight that an EndpointSlice gives each of its endpoints.
#[derive(Debug, Clone, PartialEq)]
pub struct SliceWeight {
    pub slice: Text,
    pub value: Result<u16, Invalid>,
}

impl SliceWeight {
    /// Returns `None` if the slice has no such annotation.
    pub fn parse(metadata: &Metadata) -> Option<Box<Self>> {
        let (key, text) = first_given(metadata, &WEIGHT_ANNOTATIONS)?;
        let value = weight(text.trim()).map_err(|problem| {
            Invalid::new(
                format_args!("annotation {key} of EndpointSlice {}", metadata.name),
                problem,
            )
        });
        Some(Box::new(Self { slice: metadata.name.clone(), value }))
    }

    /// The slice's weight or, if that is invalid, the one that its Service has `recorded`.
    pub fn in_force(&self, recorded: &LastValid) -> Option<u16> {
        match self.value {
            Ok(weight) => Some(weight),
            Err(_) => recorded.weights.get(&self.slice).copied(),
        }
    }
}

impl TrafficControls {
    /// Returns `None` if the Service has none of these annotations.
    pub fn parse(metadata: &Metadata) -> Option<Box<Self>> {
        let failing = metadata.list(FAILING_ANNOTATION).filter_map(|text| text.parse().ok());
        let mut controls = Self {
            failing: failing.sorted().collect(),
            recorded: metadata.json(LAST_VALID_ANNOTATION).ok().flatten().unwrap_or_default(),
            ..Self::default()
        };
        controls.shares =
            controls.read(metadata, &[BACKENDS_ANNOTATION], shares).unwrap_or_default();
        controls.algorithm =
            controls.read(metadata, &ALGORITHM_ANNOTATIONS, algorithm).unwrap_or_default();
        controls.forwarding_mode = controls
            .read(metadata, &FORWARDING_MODE_ANNOTATIONS, forwarding_mode)
            .unwrap_or_default();
        controls.health_check = controls.read(metadata, &[HEALTH_CHECK_ANNOTATION], health_check);
        let ranges = if metadata.annotation(PORTS_ANNOTATION).is_some() {
            controls.read(metadata, &[PORTS_ANNOTATION], port_ranges)
        } else {
            controls.read(metadata, &WHOLE_IP_ANNOTATIONS, whole_ip)
        };
        controls.port_ranges = ranges.unwrap_or_default();
        if controls == Self::default() { None } else { Some(Box::new(controls)) }
    }

    /// Whether the leader has recorded that this endpoint fails the Service's check.
    pub fn is_failing(&self, address: IpAddr) -> bool {
        self.health_check.is_some() && self.failing.binary_search(&address).is_ok()
    }

    /// Reads one annotation, and notes its value or its error. The record knows it by the first of its `spellings`.
    fn read<T>(
        &mut self,
        metadata: &Metadata,
        spellings: &[&str],
        parse: fn(&str) -> Result<T, String>,
    ) -> Option<T> {
        let parse = |text: &str| {
            if text.len() > MAX_VALUE_BYTES {
                return Err(format!(
                    "its {} bytes pass the limit of {MAX_VALUE_BYTES}",
                    text.len()
                ));
            }
            Ok((Text::from(text), parse(text.trim())?))
        };
        let (key, given) = first_given(metadata, spellings)?;
        let (text, value) = match parse(given) {
            Ok(parsed) => parsed,
            Err(problem) => {
                self.errors.push(Invalid::annotation(key, problem));
                parse(self.recorded.annotations.get(spellings[0])?).ok()?
            }
        };
        self.in_force.insert(spellings[0].into(), text);
        Some(value)
    }
}

fn first_given<'a>(metadata: &'a Metadata, spellings: &[&'a str]) -> Option<(&'a str, &'a str)> {
    spellings.iter().find_map(|&key| Some((key, metadata.annotation(key)?)))
}

fn weight(text: &str) -> Result<u16, String> {
    text.parse().map_err(|_| format!("{:?} is not a weight from 0 to 65535", cut_short(text)))
}

/// The entries of a list, of which there must be at least one and at most `limit`.
fn entries(text: &str, limit: usize) -> Result<Vec<&str>, String> {
    let entries = split_list(text).collect_vec();
    match entries.len() {
        0 => Err("it is empty".into()),
        count if count > limit => Err(format!("{count} entries pass the limit of {limit}")),
        _ => Ok(entries),
    }
}

/// Reads `stable=90,canary=10`.
fn shares(text: &str) -> Result<Vec<Share>, String> {
    let mut weights = BTreeMap::new();
    for entry in entries(text, MAX_SHARES)? {
        let Some((service, number)) = entry.split_once('=').filter(|(service, _)| is_name(service))
        else {
            return Err(format!(
                "{entry:?} is not SERVICE=WEIGHT, for a Service of this namespace"
            ));
        };
        if weights.insert(Text::from(service), weight(number)?).is_some() {
            return Err(format!("it names {service} twice"));
        }
    }
    Ok(weights.into_iter().map(|(service, weight)| Share { service, weight }).collect())
}

fn algorithm(text: &str) -> Result<Algorithm, String> {
    match text.to_lowercase().as_str() {
        "random" => Ok(Algorithm::Random),
        "maglev" => Ok(Algorithm::Maglev),
        _ => Err(format!("{text:?} is neither random nor maglev")),
    }
}

fn forwarding_mode(text: &str) -> Result<ForwardingMode, String> {
    match text.to_lowercase().as_str() {
        "snat" => Ok(ForwardingMode::Snat),
        "dsr" => Ok(ForwardingMode::Dsr),
        _ => Err(format!("{text:?} is neither snat nor dsr")),
    }
}

/// Reads `all`, or a list such as `udp/10000-20000,tcp/5060`.
fn port_ranges(text: &str) -> Result<PortRanges, String> {
    if text.eq_ignore_ascii_case("all") {
        return Ok(PortRanges::all());
    }
    let parse = |entry: &str| {
        port_range(entry).ok_or_else(|| {
            format!("{entry:?} is not like tcp/5060 or udp/10000-20000, with ports from 1 to 65535")
        })
    };
    entries(text, MAX_PORT_RANGES)?.into_iter().map(parse).collect()
}

fn port_range(text: &str) -> Option<PortRange> {
    let (keyword, numbers) = text.split_once('/')?;
    let protocol = Protocol::ALL
        .into_iter()
        .find(|protocol| protocol.keyword().eq_ignore_ascii_case(keyword))?;
    let (first, last) = numbers.split_once('-').unwrap_or((numbers, numbers));
    let range = PortRange { protocol, first: first.parse().ok()?, last: last.parse().ok()? };
    if range.first == 0 || range.first > range.last {
        return None;
    }
    Some(range)
}

fn whole_ip(text: &str) -> Result<PortRanges, String> {
    match parse_bool(text) {
        Some(true) => Ok(PortRanges::all()),
        Some(false) => Ok(PortRanges::default()),
        None => Err(format!("{text:?} is neither true nor false")),
    }
}

/// Reads `tcp` or `http:/healthz`.
fn health_check(text: &str) -> Result<HealthCheck, String> {
    if text.eq_ignore_ascii_case("tcp") {
        return Ok(HealthCheck::Tcp);
    }
    // `http://host/path` would look as if the check went to that host.
    let path =
        text.strip_prefix("http:").filter(|path| path.starts_with('/') && !path.starts_with("//"));
    match path {
        Some(path) if path.parse::<PathAndQuery>().is_ok() => {
            Ok(HealthCheck::Http { path: path.into() })
        }
        _ => Err(format!("{text:?} is neither tcp nor http: with a path, as in http:/healthz")),
    }
}

impl fmt::Display for HealthCheck {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp => f.write_str("tcp"),
            Self::Http { path } => write!(f, "http:{path}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The controls in words, and then the errors.
    fn read(annotations: &[(&str, &str)]) -> String {
        let annotations = annotations.iter().map(|&(key, value)| (key.into(), value.into()));
        let metadata = Metadata { annotations: Some(annotations.collect()), ..Metadata::default() };
        let controls = TrafficControls::parse(&metadata).unwrap_or_default();
        let mut words = Vec::new();
        words.extend(
            controls.shares.iter().map(|share| format!("{}={}", share.service, share.weight)),
        );
        if controls.algorithm == Algorithm::Maglev {
            words.push("maglev".into());
        }
        words.push(controls.port_ranges.to_string());
        words.extend(controls.health_check.iter().map(ToString::to_string));
        words.extend(controls.errors.iter().map(|error| format!("! {}", error.problem)));
        words.iter().filter(|word| !word.is_empty()).join(" ")
    }

    #[test]
    fn each_value_is_read_or_refused_with_its_cause() {
        const ALL: &str = "1-65535/TCP, 1-65535/UDP, 1-65535/SCTP";
        let too_long = "a".repeat(3000);
        let too_many = (1..=65).map(|port| format!("tcp/{port}")).join(",");
        for (key, value, expected) in [
            (BACKENDS_ANNOTATION, "stable=90, canary=10\n", "canary=10 stable=90"),
            (BACKENDS_ANNOTATION, "", "! it is empty"),
            (BACKENDS_ANNOTATION, "a=1,a=2", "! it names a twice"),
            (BACKENDS_ANNOTATION, "other/a=1", "! \"other/a=1\" is not SERVICE=WEIGHT"),
            (BACKENDS_ANNOTATION, "a=10%", "! \"10%\" is not a weight"),
            (BACKENDS_ANNOTATION, "a=65536", "! \"65536\" is not a weight"),
            (BACKENDS_ANNOTATION, &too_long, "! its 3000 bytes pass the limit"),
            ("service.cilium.io/lb-algorithm", "Maglev", "maglev"),
            ("service.cilium.io/lb-algorithm", "ring", "! \"ring\" is neither"),
            (PORTS_ANNOTATION, "all", ALL),
            (PORTS_ANNOTATION, "UDP/10-20,tcp/5060,udp/15-30", "5060/TCP, 10-30/UDP"),
            (PORTS_ANNOTATION, "udp/20-10", "! \"udp/20-10\" is not like"),
            (PORTS_ANNOTATION, "tcp/0", "! \"tcp/0\" is not like"),
            (PORTS_ANNOTATION, "80", "! \"80\" is not like"),
            (PORTS_ANNOTATION, &too_many, "! 65 entries pass the limit"),
            ("networking.cozystack.io/wholeIP", "true", ALL),
            (HEALTH_CHECK_ANNOTATION, "tcp", "tcp"),
            (HEALTH_CHECK_ANNOTATION, "http:/healthz?deep=1", "http:/healthz?deep=1"),
            (HEALTH_CHECK_ANNOTATION, "http://169.254.169.254/", "! \"http://169"),
            (HEALTH_CHECK_ANNOTATION, "http:/a HTTP/1.1\r\nX: y", "! \"http:/a HTTP"),
        ] {
            let found = read(&[(key, value)]);
            let is_error = expected.starts_with('!');
            assert!(
                found == expected || (is_error && found.starts_with(expected)),
                "{value}: {found}"
            );
        }
    }

    #[test]
    fn the_agents_spelling_wins_and_a_record_counts_only_for_an_invalid_value() {
        let record = (LAST_VALID_ANNOTATION, r#"{"annotations": {"ovn-nb-agent/ports": "tcp/1"}}"#);
        let forged =
            (LAST_VALID_ANNOTATION, r#"{"annotations": {"ovn-nb-agent/ports": "1 || 1"}}"#);
        let borrowed = ("service.cilium.io/lb-algorithm", "maglev");
        let whole = ("networking.cozystack.io/wholeIP", "true");
        for (annotations, expected) in [
            (&[borrowed, ("ovn-nb-agent/lb-algorithm", "random")][..], ""),
            (&[whole, (PORTS_ANNOTATION, "tcp/2")], "2/TCP"),
            (&[whole, (PORTS_ANNOTATION, "")], "! it is empty"),
            (&[record], ""),
            (&[record, (PORTS_ANNOTATION, "tcp/2")], "2/TCP"),
            (&[record, (PORTS_ANNOTATION, "")], "1/TCP ! it is empty"),
            (&[forged, (PORTS_ANNOTATION, "")], "! it is empty"),
        ] {
            assert_eq!(read(annotations), expected, "{annotations:?}");
        }
    }
}
