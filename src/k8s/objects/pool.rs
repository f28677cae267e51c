//! Antrea's `ExternalIPPool`, and what a Service says in order to use one.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value;

use crate::base::Text;
use crate::base::net::{self, Family};
use crate::base::parse_bool;
use crate::k8s::Selector;
use crate::k8s::object::{self, Invalid, Kind, Metadata, raw_object};

const POOL_ANNOTATION: &str = "service.antrea.io/external-ip-pool";
const SHARE_ANNOTATION: &str = "service.antrea.io/allow-shared-load-balancer-ip";
const ADDRESSES_ANNOTATION: &str = "ovn-nb-agent/load-balancer-ips";
pub const ANNOUNCER_ANNOTATION: &str = "ovn-nb-agent/announcer";
/// The condition that annotations a Service's ingress IPs as the agent's to release.
pub const ASSIGNED_CONDITION: &str = "ovn-nb-agent/AddressAssigned";

const AUTO_ASSIGN_ANNOTATION: &str = "ovn-nb-agent/auto-assign";
const NAMESPACES_ANNOTATION: &str = "ovn-nb-agent/namespaces";
pub const SHARE_ACROSS_ANNOTATION: &str = "ovn-nb-agent/share-across-namespaces";

const MOST_RANGES: usize = 10_000;
const MOST_REQUESTED: usize = 16;

#[derive(Debug, Clone, PartialEq)]
pub struct Pool {
    pub created: i64,
    /// Its ranges in order, without those that cannot be read. Overlapping ones are merged.
    pub ranges: Vec<Range>,
    /// Why it gives out no new address, if so. Its holders keep theirs.
    pub error: Option<Invalid>,
    pub node_selector: Selector,
    pub auto_assign: bool,
    /// If not empty, the only namespaces that may use it.
    pub namespaces: BTreeSet<Text>,
    pub shares_across_namespaces: bool,
    pub deleting: bool,
    pub finalizers: Vec<String>,
    /// The total and the used, as its status has them.
    pub usage: Option<(i64, i64)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Range {
    pub first: IpAddr,
    pub last: IpAddr,
}

impl Range {
    pub fn overlaps(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }

    /// The number of addresses, as far as a status can count.
    pub fn size(self) -> i64 {
        let bits = |address| match address {
            IpAddr::V4(v4) => v4.to_bits().into(),
            IpAddr::V6(v6) => v6.to_bits(),
        };
        i64::try_from(bits(self.last) - bits(self.first)).unwrap_or(i64::MAX).saturating_add(1)
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}

impl Pool {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.overlap(Range { first: address, last: address }).is_some()
    }

    /// The first of its ranges that has an address in common with `other`.
    pub fn overlap(&self, other: Range) -> Option<Range> {
        let at = self.ranges.partition_point(|range| range.last < other.first);
        self.ranges.get(at).copied().filter(|range| range.overlaps(other))
    }

    pub fn ranges_of(&self, family: Family) -> &[Range] {
        let (v4, v6) = self.ranges.split_at(self.ranges.partition_point(|it| it.first.is_ipv4()));
        if family == Family::IPv4 { v4 } else { v6 }
    }
}

raw_object!(spec: Option<Value>, status: Option<Value>);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    ip_ranges: Vec<RawRange>,
    node_selector: Option<Selector>,
}

#[derive(Deserialize)]
struct RawRange {
    cidr: Option<Text>,
    start: Option<Text>,
    end: Option<Text>,
}

impl Kind for Pool {
    const KIND: &'static str = "ExternalIPPool";
    const GROUP: &'static str = "crd.antrea.io";
    const VERSION: &'static str = "v1beta1";
    const PLURAL: &'static str = "externalippools";
    const NAMESPACED: bool = false;
    const CUSTOM: bool = true;
    type Raw = Raw;

    fn parse(Raw { metadata, spec, status }: Raw) -> Result<Self, Invalid> {
        let mut errors = Vec::new();
        let spec: Spec = object::spec(spec.unwrap_or_default())
            .map_err(|why| errors.push(why))
            .unwrap_or_default();
        errors.extend(object::at_most("spec.ipRanges", spec.ip_ranges.len(), MOST_RANGES).err());
        let ranges = spec
            .ip_ranges
            .iter()
            .enumerate()
            .filter_map(|(at, raw)| range(at, raw).map_err(|why| errors.push(why)).ok());
        let mut ranges = ranges.sorted().collect_vec();
        ranges.dedup_by(|next, kept| {
            let overlaps = kept.overlaps(*next);
            if overlaps {
                errors.push(Invalid::new("spec.ipRanges", format_args!("{kept} overlaps {next}")));
                kept.last = kept.last.max(next.last);
            }
            overlaps
        });
        let mut flag = |key| metadata.flag(key).map_err(|why| errors.push(why)).unwrap_or_default();
        let usage = |field: &str| status.as_ref()?["usage"][field].as_i64();
        Ok(Self {
            created: metadata.created(),
            ranges,
            node_selector: spec.node_selector.unwrap_or_default(),
            auto_assign: flag(AUTO_ASSIGN_ANNOTATION),
            namespaces: metadata.list(NAMESPACES_ANNOTATION).map(Text::from).collect(),
            shares_across_namespaces: flag(SHARE_ACROSS_ANNOTATION),
            deleting: metadata.deletion_timestamp.is_some(),
            usage: usage("total").zip(usage("used")),
            finalizers: metadata.finalizers.unwrap_or_default(),
            error: errors.into_iter().next(),
        })
    }
}

/// A CIDR leaves out its first address, and for IPv4 its last.
fn range(at: usize, raw: &RawRange) -> Result<Range, Invalid> {
    let field = &format!("spec.ipRanges[{at}]");
    let range = match raw {
        RawRange { cidr: Some(text), start: None, end: None } => {
            let cidr = object::cidr(field, text)?;
            let last = match cidr.broadcast() {
                IpAddr::V4(last) => IpAddr::V4(last.to_bits().saturating_sub(1).into()),
                last => last,
            };
            let first = net::offset(cidr.network(), 1).filter(|&first| first <= last);
            Range {
                first: first.ok_or_else(|| {
                    Invalid::new(field, format_args!("{cidr} is too small; use start and end"))
                })?,
                last,
            }
        }
        RawRange { cidr: None, start: Some(start), end: Some(end) } => {
            Range { first: object::address(field, start)?, last: object::address(field, end)? }
        }
        _ => return Err(Invalid::new(field, "give either cidr, or start and end")),
    };
    match range {
        Range { first, last } if Family::of(first) != Family::of(last) => {
            Err(Invalid::new(field, format_args!("{range} mixes families")))
        }
        Range { first, last } if first > last => {
            Err(Invalid::new(field, format_args!("{range} is reversed")))
        }
        _ => Ok(range),
    }
}

/// What a Service says of pools, and what the agent has noted on it.
#[derive(Debug, Clone, PartialEq)]
pub struct PoolAnnotations {
    pub pool: Option<Text>,
    /// The particular addresses that it asks for.
    pub addresses: Result<Vec<IpAddr>, Invalid>,
    pub allows_sharing: bool,
    pub class: Option<Text>,
    pub needs_both_families: bool,
    pub selector: BTreeMap<Text, Text>,
    /// Whether its status has the [`ASSIGNED_CONDITION`].
    pub assigned: bool,
    pub announcer: Option<Text>,
}

impl PoolAnnotations {
    /// From a Service's metadata and its `spec.loadBalancerIP`.
    pub(super) fn of(metadata: &Metadata, load_balancer_ip: Option<&str>) -> Self {
        let field = format!("annotation {ADDRESSES_ANNOTATION}");
        let count = metadata.list(ADDRESSES_ANNOTATION).count();
        let listed = metadata.list(ADDRESSES_ANNOTATION).map(|text| object::address(&field, text));
        let single = load_balancer_ip
            .filter(|ip| !ip.is_empty())
            .map(|ip| object::address("spec.loadBalancerIP", ip));
        Self {
            pool: metadata
                .annotation(POOL_ANNOTATION)
                .filter(|pool| !pool.is_empty())
                .map(Text::from),
            addresses: object::at_most(&field, count, MOST_REQUESTED)
                .and_then(|()| single.into_iter().chain(listed).try_collect()),
            allows_sharing: metadata.annotation(SHARE_ANNOTATION).and_then(parse_bool)
                == Some(true),
            class: None,
            needs_both_families: false,
            selector: BTreeMap::new(),
            assigned: false,
            announcer: metadata.annotation(ANNOUNCER_ANNOTATION).map(Text::from),
        }
    }
}
