//! `IPAddressPool`

use serde::Deserialize;
use serde_json::Value;

use super::resource::{GROUP, ignored_fields, without_empty_fields};
use crate::kube::object::{self, Invalid, Kind, Metadata, raw_object};
use crate::pools::api::pool::{Pool, PoolApi, Range, ServiceAllocation};
use crate::pools::api::speaker_nodes::SPEAKER_NODES_ANNOTATION;
use crate::util::Text;

const FOLLOWED: &str = "addresses autoAssign avoidBuggyIPs serviceAllocation";
const FIELD: &str = "spec.addresses";

#[derive(Debug, Clone, PartialEq)]
pub struct IpAddressPool(pub Pool);

raw_object!(spec: Option<Value>, status: Option<Value>);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Addresses {
    addresses: Vec<Text>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Options {
    auto_assign: Option<bool>,
    #[serde(rename = "avoidBuggyIPs")]
    avoid_buggy_ips: bool,
    service_allocation: Option<ServiceAllocation>,
}

impl Kind for IpAddressPool {
    const KIND: &'static str = "IPAddressPool";
    const GROUP: &'static str = GROUP;
    const VERSION: &'static str = "v1beta1";
    const PLURAL: &'static str = "ipaddresspools";
    const CUSTOM: bool = true;
    type Raw = Raw;

    /// A mistake in a pool's options does not hide which addresses it has.
    fn parse(Raw { metadata, spec, status }: Raw) -> Result<Self, Invalid> {
        let spec = without_empty_fields(spec);
        let ranges = match object::spec(spec.clone()) {
            Ok(Addresses { addresses }) if addresses.is_empty() => {
                vec![Err(Invalid::new(FIELD, "it is empty"))]
            }
            Ok(Addresses { addresses }) => addresses.iter().enumerate().map(parse_range).collect(),
            Err(why) => vec![Err(why)],
        };
        let speaker_nodes = metadata.json(SPEAKER_NODES_ANNOTATION);
        let mut pool = Pool::new(metadata, FIELD, ranges, status);
        let ignored = ignored_fields(&spec, FOLLOWED);
        let speaker_nodes = speaker_nodes.unwrap_or_else(|why| {
            pool.error = Some(why);
            None
        });
        let options: Options = object::spec(spec).unwrap_or_else(|why| {
            pool.error = Some(why);
            Options::default()
        });
        Ok(Self(Pool {
            api: PoolApi::MetalLb,
            auto_assign: options.auto_assign != Some(false),
            avoids_buggy_ips: options.avoid_buggy_ips,
            reserved_for: options.service_allocation,
            ignored,
            speaker_nodes,
            ..pool
        }))
    }
}

/// A CIDR includes its first and its last address, unlike in an `ExternalIPPool`.
fn parse_range((index, text): (usize, &Text)) -> Result<Range, Invalid> {
    let field = &format!("{FIELD}[{index}]");
    let address = |text: &str| object::address(field, text.trim());
    match text.split_once('-') {
        Some((first, last)) => Range::new(field, address(first)?, address(last)?),
        None => {
            let cidr = object::cidr(field, text.trim())?;
            Range::new(field, cidr.network(), cidr.broadcast())
        }
    }
}
