//! The address sets that list the traps of the Services that are idle or cold. They are the only record of that.

use std::net::IpAddr;

use compact_str::{ToCompactString, format_compact};
use itertools::{chain, iproduct};

use crate::nbdb::models::AddressSet;
use crate::nbdb::{Cache, Changes, ColumnRef, Members, Operation, Uuid};
use crate::services::on_demand::Trap;
use crate::topology::Topology;
use crate::topology::stored::trap_sets_owner;
use crate::util::Text;
use crate::util::net::Family;
use crate::util::text::digest;

/// Each of OVN's daemons reads a whole address set again when it changes, and a first packet waits for that. So the
/// cold addresses of the default network are spread over this many sets for each family.
const SHARDS: u8 = 32;

/// Without a mask, ovn-controller keeps the flows of a port that has left its set (`as_info_from_expr_const`).
const PORT_MASK: &str = "/65535";

/// How far a Service is on its way out of NB.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// The Service has its rows, but a new connection is trapped before it reaches them.
    Idle,
    /// The Service has no rows.
    Cold,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Contents {
    Addresses {
        shard: u8,
    },
    /// OVN reads the members of an address set as integers, so they can be ports too.
    NodePorts,
}

/// One address set of a network.
#[derive(Debug, Clone, Copy)]
pub struct TrapSet {
    pub stage: Stage,
    pub family: Family,
    pub contents: Contents,
}

/// The trap sets of one network.
#[derive(Clone, Copy)]
pub struct TrapSets<'a> {
    /// The network's [`Topology::prefix`].
    prefix: &'a str,
    cache: &'a Cache,
}

impl Stage {
    pub const BOTH: [Self; 2] = [Self::Idle, Self::Cold];

    /// What the names of the stage's sets start with.
    fn prefix(self) -> &'static str {
        match self {
            Self::Idle => "ovn_nb_agent_idle",
            Self::Cold => "ovn_nb_agent_cold",
        }
    }
}

impl<'a> TrapSets<'a> {
    pub fn new(topology: &'a Topology, cache: &'a Cache) -> Self {
        Self { prefix: &topology.prefix, cache }
    }

    pub fn all(self) -> impl Iterator<Item = TrapSet> {
        iproduct!(Stage::BOTH, Family::BOTH).flat_map(move |(stage, family)| {
            let addresses = (0..self.shards(stage)).map(|shard| Contents::Addresses { shard });
            chain(addresses, [Contents::NodePorts]).map(move |contents| TrapSet {
                stage,
                family,
                contents,
            })
        })
    }

    pub fn name(self, TrapSet { stage, family, contents }: TrapSet) -> Text {
        let mut name = format_compact!("{}_v{}_", stage.prefix(), family.version());
        match contents {
            Contents::Addresses { shard } => name += &shard.to_compact_string(),
            Contents::NodePorts => name += "ports",
        }
        if !self.prefix.is_empty() {
            name += &format!("_{}", digest(self.prefix));
        }
        name
    }

    /// Whether NB has the sets in which a trap could be listed.
    pub fn can_list(self, trap: Trap) -> bool {
        Stage::BOTH.into_iter().all(|stage| self.row_for(trap, stage).is_some())
    }

    pub fn lists(self, trap: Trap, stage: Stage) -> bool {
        self.row_for(trap, stage).is_some_and(|(_, row)| row.addresses.contains(&member(trap)))
    }

    /// Every trap that is listed, at either stage.
    pub fn listed(self) -> impl Iterator<Item = Trap> {
        self.all().flat_map(move |set| {
            let row = self.cache.address_sets.named(&self.name(set));
            let members = row.into_iter().flat_map(|(_, row)| &row.addresses);
            members.filter_map(move |member| parse_member(member, set.family))
        })
    }

    /// Lists a trap at the `desired` stage, and at no other.
    pub fn reconcile(self, trap: Trap, desired: Option<Stage>, changes: &mut Changes) {
        for stage in Stage::BOTH {
            let Some((uuid, row)) = self.row_for(trap, stage) else { continue };
            let member = member(trap);
            let is_desired = desired == Some(stage);
            if row.addresses.contains(&member) == is_desired {
                continue;
            }
            let column = ColumnRef::of::<AddressSet>(uuid, "addresses");
            let members = Members::Texts([member].into());
            if is_desired {
                changes.push(Operation::Add(column, members));
            } else {
                changes.push(Operation::Remove(column, members));
            }
        }
    }

    fn shards(self, stage: Stage) -> u8 {
        if stage == Stage::Cold && self.prefix.is_empty() { SHARDS } else { 1 }
    }

    fn row_for(self, trap: Trap, stage: Stage) -> Option<(Uuid, &'a AddressSet)> {
        let contents = match trap {
            Trap::Address(address) => {
                Contents::Addresses { shard: last_byte(address) % self.shards(stage) }
            }
            Trap::NodePort(..) => Contents::NodePorts,
        };
        let set = TrapSet { stage, family: trap.family(), contents };
        self.cache.address_sets.named(&self.name(set))
    }
}

pub fn has_trap_sets(cache: &Cache) -> bool {
    cache.address_sets.owned_by(&trap_sets_owner()).next().is_some()
}

/// The addresses of the cold Services of all networks.
pub fn cold_addresses(cache: &Cache) -> impl Iterator<Item = IpAddr> {
    let sets = cache.address_sets.owned_by(&trap_sets_owner()).map(|(_, set)| set);
    let cold = sets.filter(|set| set.name.starts_with(Stage::Cold.prefix()));
    cold.flat_map(|set| &set.addresses).filter_map(|member| member.parse().ok())
}

fn last_byte(address: IpAddr) -> u8 {
    match address {
        IpAddr::V4(address) => address.octets()[3],
        IpAddr::V6(address) => address.octets()[15],
    }
}

fn member(trap: Trap) -> Text {
    match trap {
        Trap::Address(address) => address.to_compact_string(),
        Trap::NodePort(_, port) => format_compact!("{port}{PORT_MASK}"),
    }
}

/// The trap that a member of one of this family's sets stands for.
pub fn parse_member(member: &str, family: Family) -> Option<Trap> {
    if let Ok(port) = member.trim_end_matches(PORT_MASK).parse() {
        return Some(Trap::NodePort(family, port));
    }
    let address = member.parse().ok()?;
    if family.has(address) { Some(Trap::Address(address)) } else { None }
}
