//! An address pool, which Antrea's `ExternalIPPool` and MetalLB's `IPAddressPool` both become.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use ipnet::{IpSubnets, Ipv4Subnets, Ipv6Subnets};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, json};

use super::speaker_nodes::SpeakerNodes;
use crate::kube::object::{self, Invalid, Metadata};
use crate::kube::{Labels, Selector, Selectors};
use crate::util::net::Family;
use crate::util::{Name, Text};

const MAX_RANGES: usize = 10_000;

/// Whose resource a pool is, and so by whose rules it is used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum PoolApi {
    #[default]
    Antrea,
    MetalLb,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pool {
    pub api: PoolApi,
    pub created: i64,
    pub labels: Labels,
    /// The pool's ranges, sorted by address, without those that cannot be read. Overlapping ones are merged.
    pub ranges: Vec<Range>,
    /// The pool's ranges in the order in which they are used up.
    pub order: Vec<Range>,
    /// Whether the pool leaves out the IPv4 addresses that end in .0 and .255.
    pub avoids_buggy_ips: bool,
    /// Why the pool gives out no new address, if so. Services keep the addresses that they hold.
    pub error: Option<Invalid>,
    /// The fields that the agent does not follow.
    pub ignored: Vec<String>,
    pub node_selector: Selector,
    pub auto_assign: bool,
    pub reserved_for: Option<ServiceAllocation>,
    pub shares_across_namespaces: bool,
    /// What the agent has recorded on an `IPAddressPool`.
    pub speaker_nodes: Option<SpeakerNodes>,
    pub deleting: bool,
    pub finalizers: Vec<String>,
    pub status: Value,
}

/// The Services that may use a pool.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ServiceAllocation {
    /// The pool with the lowest priority is tried first, but 0 comes last.
    pub priority: u32,
    pub namespaces: BTreeSet<Text>,
    pub namespace_selectors: Selectors,
    pub service_selectors: Selectors,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Range {
    pub first: IpAddr,
    pub last: IpAddr,
}

impl ServiceAllocation {
    pub fn admits_namespace(&self, name: &str, labels: &Labels) -> bool {
        if self.namespaces.contains(name) {
            return true;
        }
        if self.namespace_selectors.is_empty() {
            return self.namespaces.is_empty();
        }
        self.namespace_selectors.match_any(labels)
    }
}

impl Range {
    pub fn new(field: &str, first: IpAddr, last: IpAddr) -> Result<Self, Invalid> {
        let range = Self { first, last };
        if Family::of(first) != Family::of(last) {
            Err(Invalid::new(field, format_args!("{range} mixes families")))
        } else if first > last {
            Err(Invalid::new(field, format_args!("{range} is reversed")))
        } else {
            Ok(range)
        }
    }

    pub fn contains(self, address: IpAddr) -> bool {
        (self.first..=self.last).contains(&address)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }

    /// How far the range's last address is from its first.
    pub fn span(self) -> u128 {
        let bits = |address| match address {
            IpAddr::V4(v4) => v4.to_bits().into(),
            IpAddr::V6(v6) => v6.to_bits(),
        };
        bits(self.last) - bits(self.first)
    }

    /// The prefix length of the largest subnet that lies within the range.
    pub fn shortest_prefix(self) -> u8 {
        let subnets: IpSubnets = match (self.first, self.last) {
            (IpAddr::V4(first), IpAddr::V4(last)) => Ipv4Subnets::new(first, last, 0).into(),
            (IpAddr::V6(first), IpAddr::V6(last)) => Ipv6Subnets::new(first, last, 0).into(),
            _ => return u8::MAX,
        };
        subnets.map(|subnet| subnet.prefix_len()).min().unwrap_or(u8::MAX)
    }

    /// How many of the range's addresses end in .0 or .255.
    fn buggy_ips(self) -> i64 {
        let (IpAddr::V4(first), IpAddr::V4(last)) = (self.first, self.last) else { return 0 };
        let count_below = |end: i64| {
            let ending_in_0 = (end + 255) / 256;
            let ending_in_255 = end / 256;
            ending_in_0 + ending_in_255
        };
        count_below(i64::from(last.to_bits()) + 1) - count_below(first.to_bits().into())
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}

impl Pool {
    /// A pool with the ranges that were read from `field`, in that order.
    pub fn new(
        metadata: Metadata,
        field: &str,
        listed: Vec<Result<Range, Invalid>>,
        status: Option<Value>,
    ) -> Self {
        let too_many = object::at_most(field, listed.len(), MAX_RANGES).err();
        let (order, errors): (Vec<_>, Vec<_>) = listed.into_iter().partition_result();
        let mut error = too_many.or(errors.into_iter().next());
        let mut ranges = order.iter().copied().sorted().collect_vec();
        ranges.dedup_by(|next, kept| {
            let overlaps = kept.overlaps(*next);
            if overlaps {
                error.get_or_insert(Invalid::new(field, format_args!("{kept} overlaps {next}")));
                kept.last = kept.last.max(next.last);
            }
            overlaps
        });
        Self {
            created: metadata.created(),
            deleting: metadata.deletion_timestamp.is_some(),
            finalizers: metadata.finalizers.unwrap_or_default(),
            labels: metadata.labels.unwrap_or_default(),
            status: status.unwrap_or_default(),
            ranges,
            order,
            error,
            ..Self::default()
        }
    }

    /// A sort key. Of pools that overlap, the one with the least key has the addresses: the oldest that is not being
    /// deleted.
    pub fn precedence<'a>(&self, name: &'a Name) -> (bool, i64, &'a Name) {
        (self.deleting, self.created, name)
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        let is_buggy = matches!(address, IpAddr::V4(v4) if matches!(v4.octets()[3], 0 | 255));
        !(self.avoids_buggy_ips && is_buggy) && self.range_of(address).is_some()
    }

    pub fn range_of(&self, address: IpAddr) -> Option<Range> {
        self.overlap(Range { first: address, last: address })
    }

    /// The first of the pool's ranges that has an address in common with `other`.
    pub fn overlap(&self, other: Range) -> Option<Range> {
        let index = self.ranges.partition_point(|range| range.last < other.first);
        self.ranges.get(index).copied().filter(|range| range.overlaps(other))
    }

    pub fn ranges_of(&self, family: Family) -> &[Range] {
        let first_v6 = self.ranges.partition_point(|range| range.first.is_ipv4());
        let (v4, v6) = self.ranges.split_at(first_v6);
        if family == Family::IPv4 { v4 } else { v6 }
    }

    /// The number of the pool's addresses, as far as a status can count.
    pub fn size(&self, family: Family) -> i64 {
        let size = |range: &Range| {
            let avoided = if self.avoids_buggy_ips { range.buggy_ips() } else { 0 };
            i64::try_from(range.span()).unwrap_or(i64::MAX).saturating_add(1) - avoided
        };
        self.ranges_of(family).iter().map(size).fold(0, i64::saturating_add)
    }

    pub fn total(&self) -> i64 {
        self.size(Family::IPv4).saturating_add(self.size(Family::IPv6))
    }

    /// The status for this many held IPv4 and IPv6 addresses, unless the pool has that status already.
    pub fn new_status(&self, [v4, v6]: [i64; 2]) -> Option<Value> {
        let status = match self.api {
            PoolApi::Antrea => json!({"usage": {"total": self.total(), "used": v4 + v6}}),
            PoolApi::MetalLb => json!({
                "assignedIPv4": v4, "availableIPv4": self.size(Family::IPv4) - v4,
                "assignedIPv6": v6, "availableIPv6": self.size(Family::IPv6) - v6,
            }),
        };
        let differs = status.as_object()?.iter().any(|(key, value)| self.status[key] != *value);
        if differs { Some(status) } else { None }
    }
}
