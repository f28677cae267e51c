//! The sets in which the host counts Services' traffic: `rules/traffic.nft` and `rules/count_*.nft`.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytes::Buf;
use itertools::iproduct;
use serde::{Deserialize, Serialize};

use super::elements::{self, CountingElement};
use super::fixed_rules::Layout;
use super::script::{BRIDGE, Element, HOST, Script, TRAFFIC, Table, apply, key_of, keyword};
use crate::cluster::Node;
use crate::node::plan::SHARES;
use crate::ovnkube::service_next_hop;
use crate::util::net::{Destination, Family, Protocol};

/// The most elements of each set.
const MAX_ELEMENTS: usize = 16_384;
/// A new table gets only so many elements of a set, since each holds its rules up.
const MAX_COPIED_ELEMENTS: usize = 1_000;

/// The packets that one element counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CounterKey {
    pub destination: Destination,
    pub counted: Counted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Counted {
    /// The packets that the host routes to the gateway router, for a cluster IP.
    ToRouter,
    /// The frames that arrive for a frontend which the gateway router serves.
    Steered,
    Rejected,
    /// The first packet of each connection that the host translates to this target.
    NewlyTranslated(SocketAddr),
    /// All packets that the clients of those connections send.
    Translated(SocketAddr),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counter {
    pub packets: u64,
    pub bytes: u64,
}

/// A kind of set, of which there is one for each family.
#[derive(Clone, Copy)]
struct CountingSet {
    table: Table,
    name: &'static str,
    /// Says what an element counts, from the target that its key may have after the destination.
    meaning: fn(Option<SocketAddr>) -> Option<Counted>,
}

const REJECTED: CountingSet =
    CountingSet { table: HOST, name: "rejected_packets", meaning: |_| Some(Counted::Rejected) };
const STEERED: CountingSet =
    CountingSet { table: BRIDGE, name: "steered_packets", meaning: |_| Some(Counted::Steered) };
const TO_ROUTER: CountingSet =
    CountingSet { table: TRAFFIC, name: "to_router", meaning: |_| Some(Counted::ToRouter) };
const TRANSLATED: CountingSet = CountingSet {
    table: TRAFFIC,
    name: "translated",
    meaning: |target| target.map(Counted::Translated),
};
const NEWLY_TRANSLATED: CountingSet = CountingSet {
    table: TRAFFIC,
    name: "newly_translated",
    meaning: |target| target.map(Counted::NewlyTranslated),
};

/// Keeps the table of `rules/traffic.nft` in the kernel.
#[derive(Default)]
pub struct TrafficTable {
    /// The next hops that the rules were last written with.
    written: Option<[IpAddr; 2]>,
}

impl TrafficTable {
    /// Writes the rules if they are new, or someone has deleted the table. The sets keep their elements.
    pub async fn require(&mut self, node: &Node) -> anyhow::Result<()> {
        let next_hops =
            Family::BOTH.map(|family| service_next_hop(&node.masquerade_subnets, family));
        if self.written == Some(next_hops) && TO_ROUTER.elements(Family::IPv4)?.is_some() {
            return Ok(());
        }
        let mut script = Script::default();
        script.line(format!("add table {TRAFFIC}\nflush table {TRAFFIC}"));
        for next_hop in next_hops {
            let mut values = values_for(Family::of(next_hop));
            values.push(("$NEXT_HOP", next_hop.to_string()));
            script.include(TRAFFIC, include_str!("rules/traffic.nft"), &values);
        }
        apply(&script.text).await?;
        self.written = Some(next_hops);
        Ok(())
    }

    pub async fn remove() -> anyhow::Result<()> {
        let mut script = Script::default();
        script.remove([TRAFFIC]);
        apply(&script.text).await
    }
}

pub fn read_all() -> io::Result<BTreeMap<CounterKey, Counter>> {
    let mut all = BTreeMap::new();
    let sets = [REJECTED, STEERED, TO_ROUTER, TRANSLATED, NEWLY_TRANSLATED];
    for (set, family) in iproduct!(sets, Family::BOTH) {
        all.extend(set.read(family)?);
    }
    Ok(all)
}

impl Script {
    pub(super) fn counting_rules(&mut self, layout: &Layout) {
        if !layout.counts_traffic {
            return;
        }
        for family in Family::BOTH {
            self.include(HOST, include_str!("rules/count_rejected.nft"), &values_for(family));
            if !layout.steering_ports.is_empty() {
                self.include(BRIDGE, include_str!("rules/count_steered.nft"), &values_for(family));
                self.count_steered(family, layout);
            }
        }
    }

    fn count_steered(&mut self, family: Family, layout: &Layout) {
        let key = key_of(family);
        let version = family.version();
        let mut count = |lookup: String| {
            self.rule(BRIDGE, "from_uplink", format!("{lookup}{version} goto count{version}"))
        };
        if layout.steering_ports.contains_key(&None) {
            for suffix in layout.set_suffixes() {
                count(format!("{key} @steered{suffix}"));
            }
            count(format!("{key} . jhash {} saddr mod {SHARES} seed 2 @shared", keyword(family)));
        }
        if layout.steering_ports.keys().any(Option::is_some) {
            for suffix in layout.set_suffixes() {
                count(format!("{key} @to_networks{suffix}"));
            }
        }
    }
}

/// The commands that give the sets of new tables the counts that the present ones have.
pub(super) fn copy_counts(layout: &Layout) -> String {
    if !layout.counts_traffic {
        return String::new();
    }
    if layout.steering_ports.is_empty() {
        REJECTED.copy()
    } else {
        REJECTED.copy() + &STEERED.copy()
    }
}

/// The commands that hook the gateway bridge's uplinks to `rules/count_steered.nft`.
pub(super) fn hook_uplinks(uplinks: &[String]) -> String {
    let mut script = Script::default();
    for (number, uplink) in uplinks.iter().enumerate() {
        let hook = format!("type filter hook ingress device \"{uplink}\" priority -10");
        script.line(format!("add chain {BRIDGE} uplink{number} {{ {hook}; }}"));
        script.rule(BRIDGE, &format!("uplink{number}"), "goto from_uplink");
    }
    script.text
}

impl CountingSet {
    fn copy(self) -> String {
        let mut elements = Vec::new();
        for family in Family::BOTH {
            let counters = self.read(family).unwrap_or_default().into_iter();
            for (key, Counter { packets, bytes }) in counters.take(MAX_COPIED_ELEMENTS) {
                let Destination { socket, protocol } = key.destination;
                let key = format!("{} . {} . {}", socket.ip(), protocol.keyword(), socket.port());
                let with_counter = format!("{key} counter packets {packets} bytes {bytes}");
                elements.push(Element::new(self.table, self.name, family, with_counter));
            }
        }
        let mut script = Script::default();
        script.add_elements(elements);
        script.text
    }

    fn read(self, family: Family) -> io::Result<Vec<(CounterKey, Counter)>> {
        let mut counters = Vec::new();
        for CountingElement { key, packets, bytes } in self.elements(family)?.unwrap_or_default() {
            if let Some(key) = self.parse_key(&key, family) {
                counters.push((key, Counter { packets, bytes }));
            }
        }
        Ok(counters)
    }

    fn elements(self, family: Family) -> io::Result<Option<Vec<CountingElement>>> {
        elements::list(self.table, &format!("{}{}", self.name, family.version()))
    }

    /// Each part of a concatenation is padded to four bytes.
    fn parse_key(self, mut key: &[u8], family: Family) -> Option<CounterKey> {
        let address = take_address(&mut key, family)?;
        let protocol = Protocol::from_number(key.try_get_u32().ok()?.to_be_bytes()[0])?;
        let socket = SocketAddr::new(address, take_port(&mut key)?);
        let target = take_address(&mut key, family).zip(take_port(&mut key)).map(SocketAddr::from);
        Some(CounterKey {
            destination: Destination { socket, protocol },
            counted: (self.meaning)(target)?,
        })
    }
}

fn take_address(key: &mut &[u8], family: Family) -> Option<IpAddr> {
    Some(match family {
        Family::IPv4 => Ipv4Addr::from(key.try_get_u32().ok()?).into(),
        Family::IPv6 => Ipv6Addr::from(key.try_get_u128().ok()?).into(),
    })
}

fn take_port(key: &mut &[u8]) -> Option<u16> {
    Some((key.try_get_u32().ok()? >> 16) as u16)
}

fn values_for(family: Family) -> Vec<(&'static str, String)> {
    vec![
        ("$VERSION", family.version().to_string()),
        ("$IP", keyword(family).to_owned()),
        ("$KEY", key_of(family)),
        ("$COUNTERS", format!("flags dynamic, timeout; timeout 15m; size {MAX_ELEMENTS}")),
    ]
}
