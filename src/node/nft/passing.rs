//! Keeps the table of `rules/passing.nft` in the kernel.
//!
//! The table is changed in place, even after a restart, because its sets remember which connections are this node's.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::rc::Rc;

use itertools::{Itertools, iproduct};
use tokio::time::Instant;

use super::fixed_rules::hex;
use super::monitor::Monitor;
use super::script::{Element, PASSING, Script, apply, keyword};
use crate::node::plan::{Passing, Slot};
use crate::pools::api::MAX_RING;
use crate::services::HashOf;
use crate::services::direct::SLOTS;
use crate::util::conntrack::Tuple;
use crate::util::metrics::Metrics;
use crate::util::net::Family;

/// The most connections that each of the table's sets holds. This is the kernel's usual `nf_conntrack_max`.
pub const MAX_CONNECTIONS: usize = 262_144;

// A mark is one of these kinds, plus a slot. It stays on a packet that is passed on, so it lies far from ovnkube's marks.
const FIRST: u32 = 0x10_0000;
const NEXT: u32 = FIRST | SLOTS as u32;
const DRAIN: u32 = FIRST | (2 * SLOTS) as u32;

/// A packet with this TTL has no hop left. Clients' own packets start at 64 or more, and arrive with far more than this.
const LAST_TTL: usize = 20;

/// The sets and maps that say where packets go.
const PATH_SETS: [&str; 4] = ["frontends", "by_flow", "by_client", "own_slots"];
const PATH_MAPS: [&str; 2] = ["targets", "hops"];

/// The two sets of recent connections, in the order in which a new table fills them.
const RECENT_SETS: [&str; 2] = ["recent_a", "recent_b"];

#[derive(Default)]
pub struct PassingTable {
    /// This is `None` while the table's contents are unknown, or there is none.
    written: Option<Written>,
    is_absent: bool,
}

/// What one read of conntrack has found of this node's own connections.
pub struct Connections {
    pub open: Rc<BTreeSet<Tuple>>,
    pub read_start: Instant,
}

struct Written {
    bridge: String,
    watched: BTreeSet<IpAddr>,
    /// Where packets go. This is `None` while the sets have what an earlier run has left.
    paths: Option<BTreeMap<IpAddr, Passing>>,
    /// The connections from conntrack. This is `None` until they are first written in this run.
    connections: Option<Rc<BTreeSet<Tuple>>>,
    /// The set of recent connections that is being filled, and then the other one.
    recent: [&'static str; 2],
    /// When the two last changed places, unless the other one has been emptied since.
    swapped: Option<Instant>,
    monitor: Monitor,
}

impl PassingTable {
    pub async fn remove(&mut self) -> anyhow::Result<()> {
        self.written = None;
        if !self.is_absent {
            let mut script = Script::default();
            script.remove([PASSING]);
            apply(&script.text).await?;
            self.is_absent = true;
        }
        Ok(())
    }

    /// Has the rules note this node's connections to these addresses. Returns those that are new.
    pub async fn watch(
        &mut self,
        bridge: &str,
        addresses: &BTreeMap<IpAddr, Passing>,
    ) -> anyhow::Result<Vec<IpAddr>> {
        let planned: BTreeSet<_> = addresses.keys().copied().collect();
        let was_absent = std::mem::take(&mut self.is_absent);
        let Some(written) = self.written.take().filter(|written| written.bridge == bridge) else {
            let mut declared = Written::declare(bridge, planned).await?;
            if was_absent {
                declared.paths = Some(BTreeMap::new());
            }
            self.written = Some(declared);
            return Ok(addresses.keys().copied().collect());
        };
        let new = planned.difference(&written.watched).copied().collect_vec();
        let gone = written.watched.difference(&planned).copied();
        let mut script = Script::default();
        script.delete_elements(gone.map(address_element).collect());
        script.add_elements(new.iter().copied().map(address_element).collect());
        self.written = Some(Written { watched: planned, ..written.after(script).await? });
        Ok(new)
    }

    /// Whether it is known where the table passes packets. If not, the next update replaces all of that.
    pub fn knows_paths(&self) -> bool {
        self.written.as_ref().is_some_and(|written| written.paths.is_some())
    }

    /// Whether the table is known to be absent, or [its paths are known](Self::knows_paths).
    pub fn is_known(&self) -> bool {
        self.is_absent || self.knows_paths()
    }

    /// Writes where packets go, and which connections conntrack has. The addresses must be [watched](Self::watch).
    /// Until conntrack has been read, the connections that an earlier run has found stay.
    pub async fn update(
        &mut self,
        addresses: &BTreeMap<IpAddr, Passing>,
        read: Option<&Connections>,
    ) -> anyhow::Result<()> {
        let Some(mut written) = self.written.take() else { return Ok(()) };
        let mut script = Script::default();
        if written.paths.is_none() {
            script.flush_in_passing("set", &PATH_SETS);
            script.flush_in_passing("map", &PATH_MAPS);
            script.flush_in_passing("set", &["addresses"]);
            script.add_elements(written.watched.iter().copied().map(address_element).collect());
        }
        let present = written.paths.replace(addresses.clone()).unwrap_or_default();
        script.change_addresses(&present, addresses);

        if let Some(Connections { open: connections, read_start }) = read {
            if written.connections.is_none() {
                script.flush_in_passing("set", &["tracked"]);
            }
            let present = written.connections.replace(connections.clone()).unwrap_or_default();
            if !Rc::ptr_eq(&present, connections) {
                script.change_connections(&present, connections);
            }
            // The idle set was filled before this read began, so `tracked` now has those of its connections that are open.
            if written.swapped.take_if(|swapped| *swapped <= *read_start).is_some() {
                script.flush_in_passing("set", &[written.recent[1]]);
            }
        }
        self.written = Some(written.after(script).await?);
        Ok(())
    }

    /// Has the rules note connections in the other set from now on. This comes just before a read of conntrack.
    pub async fn swap_recent(&mut self) -> anyhow::Result<()> {
        // If the last read was given up, the other set has yet to be emptied.
        let is_due = |written: &mut Written| written.swapped.is_none();
        let Some(mut written) = self.written.take_if(is_due) else { return Ok(()) };
        written.recent.reverse();
        let mut script = Script::default();
        script.remember_in(written.recent[0]);
        let written = written.after(script).await?;
        self.written = Some(Written { swapped: Some(Instant::now()), ..written });
        Ok(())
    }

    /// Waits until something else may have changed the table. Safe to cancel.
    pub async fn wait_for_damage(&mut self, metrics: &Metrics) {
        let Some(written) = &self.written else { return std::future::pending().await };
        written.monitor.wait_for_damage(metrics).await;
        self.written = None;
    }
}

impl Written {
    async fn declare(bridge: &str, watched: BTreeSet<IpAddr>) -> anyhow::Result<Self> {
        let script = |is_afresh: bool| {
            let mut script = Script::default();
            if is_afresh {
                script.remove([PASSING]);
            }
            script.passing_table(bridge);
            script.remember_in(RECENT_SETS[0]);
            script.add_elements(watched.iter().copied().map(address_element).collect());
            script.text
        };
        // The table of another release, or for another bridge, may not take these declarations.
        if apply(&script(false)).await.is_err() {
            apply(&script(true)).await?;
        }
        let monitor = open_monitor().await?;
        Ok(Self {
            bridge: bridge.into(),
            watched,
            paths: None,
            connections: None,
            recent: RECENT_SETS,
            swapped: None,
            monitor,
        })
    }

    async fn after(self, script: Script) -> anyhow::Result<Self> {
        if script.text.is_empty() {
            return Ok(self);
        }
        // The monitor would take the script for damage. If the table is flushed meanwhile, the next does not open.
        drop(self.monitor);
        apply(&script.text).await?;
        Ok(Self { monitor: open_monitor().await?, ..self })
    }
}

async fn open_monitor() -> anyhow::Result<Monitor> {
    Monitor::open(PASSING, "ingress4").await
}

impl Script {
    fn passing_table(&mut self, bridge: &str) {
        self.line(format!("add table {PASSING}\nflush table {PASSING}"));
        for hops in 1..=MAX_RING {
            let chain = format!("hops_{hops}");
            self.line(format!("add chain {PASSING} {chain}"));
            self.rule(PASSING, &chain, format_args!("ip ttl set {}", LAST_TTL + hops));
            self.rule(PASSING, &chain, format_args!("ip6 hoplimit set {}", LAST_TTL + hops));
        }
        for family in Family::BOTH {
            let mut values = vec![
                ("$V", family.version().to_string()),
                ("$IP", keyword(family).into()),
                ("$BRIDGE", bridge.into()),
                ("$CONNECTION", connection_key(family).into()),
                ("$MAX_CONNECTIONS", MAX_CONNECTIONS.to_string()),
                ("$LAST_TTL", LAST_TTL.to_string()),
                ("$MAX_PASSED_TTL", (LAST_TTL + MAX_RING).to_string()),
                ("$TO_SLOT", format!("mod {SLOTS} seed 1 offset {FIRST}")),
                ("$KIND", hex(FIRST | NEXT | DRAIN)),
                ("$FIRST_NODE", hex(FIRST)),
                ("$NEXT_NODE", hex(NEXT)),
                ("$DRAIN", hex(DRAIN)),
            ];
            values.extend(header_fields(family).map(|(name, field)| (name, field.into())));
            self.include(PASSING, include_str!("rules/passing.nft"), &values);
        }
    }

    fn remember_in(&mut self, set: &str) {
        for family in Family::BOTH {
            let version = family.version();
            let chain = format!("remember{version}");
            self.line(format!("flush chain {PASSING} {chain}"));
            self.rule(
                PASSING,
                &chain,
                format_args!("update @{set}{version} {{ {} }}", connection_key(family)),
            );
        }
    }

    fn flush_in_passing(&mut self, kind: &str, names: &[&str]) {
        for (name, family) in iproduct!(names, Family::BOTH) {
            self.line(format!("flush {kind} {PASSING} {name}{}", family.version()));
        }
    }

    fn change_addresses(
        &mut self,
        present: &BTreeMap<IpAddr, Passing>,
        desired: &BTreeMap<IpAddr, Passing>,
    ) {
        let elements_not_in = |these: &BTreeMap<IpAddr, Passing>,
                               those: &BTreeMap<IpAddr, Passing>| {
            let differing =
                these.iter().filter(|&(address, passing)| those.get(address) != Some(passing));
            differing
                .flat_map(|(&address, passing)| elements(address, passing))
                .collect::<BTreeSet<_>>()
        };
        let old = elements_not_in(present, desired);
        let new = elements_not_in(desired, present);
        self.delete_elements(old.difference(&new).cloned().collect());
        self.add_elements(new.difference(&old).cloned().collect());
    }

    fn change_connections(&mut self, present: &BTreeSet<Tuple>, desired: &BTreeSet<Tuple>) {
        let element = |Tuple { source, destination }: &Tuple| {
            let [client, frontend] = [source, destination].map(|socket| as_number(socket.ip()));
            let key =
                format!("{client:#x} . {frontend:#x} . {} . {}", source.port(), destination.port());
            Element::new(PASSING, "tracked", Family::of(source.ip()), key)
        };
        // The rules may have deleted an element, and deleting a missing one would fail the transaction.
        let closed = present.difference(desired).map(element).collect_vec();
        self.add_elements(closed.clone());
        self.delete_elements(closed);
        self.add_elements(desired.difference(present).map(element).collect());
    }
}

/// A connection is the client's address, the frontend's address, and then their ports. The ports are read from after a
/// plain IP header, because nft gives a type to any raw field that starts the transport header.
fn connection_key(family: Family) -> &'static str {
    match family {
        Family::IPv4 => "@nh,96,32 . @nh,128,32 . @nh,160,16 . @nh,176,16",
        Family::IPv6 => "@nh,64,128 . @nh,192,128 . @nh,320,16 . @nh,336,16",
    }
}

/// How the rules name the fields that differ between the families. An ICMP error quotes a reply after its own 8 bytes.
fn header_fields(family: Family) -> [(&'static str, &'static str); 9] {
    match family {
        Family::IPv4 => [
            ("$TTL", "ip ttl"),
            ("$QUOTED_CONNECTION", "@th,192,32 . @th,160,32 . @th,240,16 . @th,224,16"),
            ("$FIRST_FRAGMENT", "ip frag-off & 0x3fff == 0x2000"),
            ("$LATER_FRAGMENT", "ip frag-off & 0x1fff != 0"),
            ("$DATAGRAM_NUMBER", "ip id"),
            ("$ERROR", "icmp type { destination-unreachable, time-exceeded }"),
            ("$QUOTED_PROTOCOL", "@th,136,8"),
            ("$QUOTED_CLIENT", "@th,192,32"),
            ("$QUOTED_PORT", "@th,240,16"),
        ],
        Family::IPv6 => [
            ("$TTL", "ip6 hoplimit"),
            ("$QUOTED_CONNECTION", "@th,256,128 . @th,128,128 . @th,400,16 . @th,384,16"),
            ("$FIRST_FRAGMENT", "frag frag-off 0"),
            ("$LATER_FRAGMENT", "frag frag-off != 0"),
            ("$DATAGRAM_NUMBER", "frag id"),
            ("$ERROR", "icmpv6 type { destination-unreachable, packet-too-big, time-exceeded }"),
            ("$QUOTED_PROTOCOL", "@th,112,8"),
            ("$QUOTED_CLIENT", "@th,256,128"),
            ("$QUOTED_PORT", "@th,400,16"),
        ],
    }
}

fn as_number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn address_element(address: IpAddr) -> Element {
    Element::new(PASSING, "addresses", Family::of(address), address)
}

fn elements(address: IpAddr, passing: &Passing) -> Vec<Element> {
    let family = Family::of(address);
    let by_mark =
        |set, mark: u32| Element::new(PASSING, set, family, format_args!("{address} . {mark:#x}"));
    let target = |mark, node: IpAddr| by_mark("targets", mark).to(node.to_string());
    let hops = |kind, hops: usize| by_mark("hops", kind).to(format!("jump hops_{hops}"));

    let mut elements = Vec::new();
    match passing {
        Passing::Drain(hop) => elements.extend([target(DRAIN, hop.address), hops(DRAIN, hop.hops)]),
        Passing::Direct { ports, hash, ring_length, slots } => {
            let by_hash = if *hash == HashOf::Client { "by_client" } else { "by_flow" };
            elements.push(Element::new(PASSING, by_hash, family, address));
            for range in ports.iter() {
                let key = format!("{address} . {} . {}", range.protocol.keyword(), range.numbers());
                elements.push(Element::new(PASSING, "frontends", family, key));
            }
            elements.extend([hops(FIRST, ring_length + 1), hops(NEXT, *ring_length)]);
            for (slot, &Slot { first, next }) in (0..).zip(slots.iter()) {
                elements.push(match first {
                    Some(node) => target(FIRST + slot, node),
                    None => by_mark("own_slots", FIRST + slot),
                });
                elements.extend(next.map(|node| target(NEXT + slot, node)));
            }
        }
    }
    elements
}
