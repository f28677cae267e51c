//! Lists of subnets that many frontends or pods share, such as a Service's source ranges.
//!
//! Each distinct list is one chain, to which a verdict map leads. So the rules grow with the ports plus the
//! ranges, where a set of both would grow with their product.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt::{self, Display};

use ipnet::IpNet;
use itertools::Itertools;

use super::script::keyword;
use super::script::{HOST, Script, Table};
use crate::util::RangesId;
use crate::util::net::Family;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RangesChain {
    /// The chain drops the clients that are not in the list. Each table that needs it has its own.
    Sources(Table, RangesId),
    /// The chain exempts traffic to the listed destinations from source NAT.
    Except(RangesId),
}

impl RangesChain {
    pub fn table(self) -> Table {
        match self {
            Self::Sources(table, _) => table,
            Self::Except(_) => HOST,
        }
    }
}

impl Display for RangesChain {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Sources(_, RangesId(id)) => write!(f, "sources_{id:x}"),
            Self::Except(RangesId(id)) => write!(f, "except_{id:x}"),
        }
    }
}

/// The chains that the kernel has, each with the number of elements that lead to it.
#[derive(Debug, Default)]
pub struct RangesChains {
    users: BTreeMap<RangesChain, usize>,
}

impl RangesChains {
    /// Counts one more element that leads to `chain`. For the first one, the script adds the chain.
    pub fn acquire(&mut self, chain: RangesChain, ranges: &[IpNet], script: &mut Script) {
        match self.users.entry(chain) {
            Entry::Occupied(mut users) => *users.get_mut() += 1,
            Entry::Vacant(users) => {
                users.insert(1);
                add_chain(chain, ranges, script);
            }
        }
    }

    /// Counts one element less, and deletes the chain after the last. The script must have deleted the element.
    pub fn release(&mut self, chain: RangesChain, script: &mut Script) {
        let Entry::Occupied(mut users) = self.users.entry(chain) else { return };
        *users.get_mut() -= 1;
        if *users.get() == 0 {
            users.remove();
            let table = chain.table();
            script.line(format!("flush chain {table} {chain}\ndelete chain {table} {chain}"));
        }
    }
}

fn add_chain(chain: RangesChain, ranges: &[IpNet], script: &mut Script) {
    let name = chain.to_string();
    let (field, verdict, otherwise) = match chain {
        RangesChain::Sources(..) => ("saddr", "return", Some("drop")),
        RangesChain::Except(_) => ("daddr", "accept", None),
    };
    let table = chain.table();
    script.line(format!("add chain {table} {name}"));
    for family in Family::BOTH {
        let subnets = merged(family, ranges).iter().join(", ");
        if !subnets.is_empty() {
            let rule = format!("{} {field} {{ {subnets} }} {verdict}", keyword(family));
            script.rule(table, &name, rule);
        }
    }
    if let Some(verdict) = otherwise {
        script.rule(table, &name, verdict);
    }
}

/// Merges the subnets of one family, because nftables refuses intervals that overlap.
pub fn merged(family: Family, subnets: &[IpNet]) -> Vec<IpNet> {
    IpNet::aggregate(&subnets.iter().copied().filter(|subnet| family.has(subnet.addr())).collect())
}
