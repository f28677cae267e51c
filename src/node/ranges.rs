//! Lists of subnets that many frontends or pods share, such as a Service's source ranges.
//!
//! Each distinct list is one chain, to which a verdict map leads. So the rules grow with the ports plus the
//! ranges, where a set of both would grow with their product.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt::{self, Display};

use ipnet::IpNet;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::chains::keyword;
use super::script::{HOST, Script};
use crate::base::net::Family;

/// A digest of a list. Tenants write the lists, so it must be hard to find two with the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RangesId(u64);

impl RangesId {
    pub fn of(ranges: &[IpNet]) -> Self {
        Self(u64::from_be_bytes(Sha256::digest(ranges.iter().join(",")).as_chunks().0[0]))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RangesChain {
    /// Drops all other clients.
    Sources(RangesId),
    /// Keeps traffic to these destinations from its source NAT.
    Except(RangesId),
}

impl Display for RangesChain {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Sources(RangesId(id)) => write!(f, "sources_{id:x}"),
            Self::Except(RangesId(id)) => write!(f, "except_{id:x}"),
        }
    }
}

/// The chains that the kernel has, each with the number of elements that lead to it.
#[derive(Debug, Default)]
pub struct RangesChains(BTreeMap<RangesChain, usize>);

impl RangesChains {
    pub fn acquire(&mut self, chain: RangesChain, ranges: &[IpNet], script: &mut Script) {
        match self.0.entry(chain) {
            Entry::Occupied(mut users) => *users.get_mut() += 1,
            Entry::Vacant(users) => {
                users.insert(1);
                add_chain(chain, ranges, script);
            }
        }
    }

    /// Call it once the script has deleted the element.
    pub fn release(&mut self, chain: RangesChain, script: &mut Script) {
        let Entry::Occupied(mut users) = self.0.entry(chain) else { return };
        *users.get_mut() -= 1;
        if *users.get() == 0 {
            users.remove();
            script.line(format!("flush chain {HOST} {chain}\ndelete chain {HOST} {chain}"));
        }
    }
}

fn add_chain(chain: RangesChain, ranges: &[IpNet], script: &mut Script) {
    let name = chain.to_string();
    let (field, verdict, otherwise) = match chain {
        RangesChain::Sources(_) => ("saddr", "return", Some("drop")),
        RangesChain::Except(_) => ("daddr", "accept", None),
    };
    script.line(format!("add chain {HOST} {name}"));
    for family in Family::BOTH {
        let subnets = merged(family, ranges).iter().join(", ");
        if !subnets.is_empty() {
            script.rule(
                HOST,
                &name,
                format!("{} {field} {{ {subnets} }} {verdict}", keyword(family)),
            );
        }
    }
    if let Some(verdict) = otherwise {
        script.rule(HOST, &name, verdict);
    }
}

/// The subnets of one family. nftables refuses intervals that overlap.
pub fn merged(family: Family, subnets: &[IpNet]) -> Vec<IpNet> {
    IpNet::aggregate(&subnets.iter().copied().filter(|subnet| family.has(subnet.addr())).collect())
}
