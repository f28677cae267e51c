//! Antrea's `ExternalIPPool`.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::Deserialize;
use serde_json::Value;

use super::pool::{Pool, Range, ServiceAllocation};
use crate::kube::Selector;
use crate::kube::object::{self, Invalid, Kind, Metadata, raw_object};
use crate::util::{Text, net};

const AUTO_ASSIGN_ANNOTATION: &str = "ovn-nb-agent/auto-assign";
const NAMESPACES_ANNOTATION: &str = "ovn-nb-agent/namespaces";
pub const SHARE_ACROSS_ANNOTATION: &str = "ovn-nb-agent/share-across-namespaces";

#[derive(Debug, Clone, PartialEq)]
pub struct ExternalIpPool(pub Pool);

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

impl Kind for ExternalIpPool {
    const KIND: &'static str = "ExternalIPPool";
    const GROUP: &'static str = "crd.antrea.io";
    const VERSION: &'static str = "v1beta1";
    const PLURAL: &'static str = "externalippools";
    const NAMESPACED: bool = false;
    const CUSTOM: bool = true;
    type Raw = Raw;

    fn parse(Raw { metadata, spec, status }: Raw) -> Result<Self, Invalid> {
        let mut errors = Vec::new();
        let spec: Spec = or_default(object::spec(spec.unwrap_or_default()), &mut errors);
        let auto_assign = or_default(metadata.flag(AUTO_ASSIGN_ANNOTATION), &mut errors);
        let shares_across_namespaces =
            or_default(metadata.flag(SHARE_ACROSS_ANNOTATION), &mut errors);
        let namespaces: BTreeSet<_> =
            metadata.list(NAMESPACES_ANNOTATION).map(Text::from).collect();
        let ranges =
            spec.ip_ranges.iter().enumerate().map(|(index, raw)| parse_range(index, raw)).collect();
        let pool = Pool::new(metadata, "spec.ipRanges", ranges, status);
        Ok(Self(Pool {
            order: pool.ranges.clone(),
            node_selector: spec.node_selector.unwrap_or_default(),
            auto_assign,
            reserved_for: Some(ServiceAllocation { namespaces, ..Default::default() }),
            shares_across_namespaces,
            error: pool.error.or(errors.into_iter().next()),
            ..pool
        }))
    }
}

/// Notes an error and goes on with the default, so that one mistake does not hide the rest of a pool.
fn or_default<T: Default>(result: Result<T, Invalid>, errors: &mut Vec<Invalid>) -> T {
    result.unwrap_or_else(|error| {
        errors.push(error);
        T::default()
    })
}

/// A CIDR leaves out its first address, and for IPv4 its last.
fn parse_range(index: usize, raw: &RawRange) -> Result<Range, Invalid> {
    let field = &format!("spec.ipRanges[{index}]");
    match raw {
        RawRange { cidr: Some(text), start: None, end: None } => {
            let cidr = object::cidr(field, text)?;
            let last = match cidr.broadcast() {
                IpAddr::V4(last) => IpAddr::V4(last.to_bits().saturating_sub(1).into()),
                last => last,
            };
            let first = net::offset(cidr.network(), 1).filter(|&first| first <= last);
            let Some(first) = first else {
                return Err(Invalid::new(
                    field,
                    format_args!("{cidr} is too small; use start and end"),
                ));
            };
            Range::new(field, first, last)
        }
        RawRange { cidr: None, start: Some(start), end: Some(end) } => {
            Range::new(field, object::address(field, start)?, object::address(field, end)?)
        }
        _ => Err(Invalid::new(field, "give either cidr, or start and end")),
    }
}
