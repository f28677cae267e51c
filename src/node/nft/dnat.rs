//! The chains and maps with which a host picks a frontend's backend.
//!
//! A frontend leads to the chain for its number of backends, which draws an index and looks up the frontend
//! and that index. With affinity the lookup gives the backend's id, which is remembered for the client. A backend
//! with a larger weight has several indexes.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt::{self, Display};
use std::hash::{BuildHasher, Hash};
use std::net::SocketAddr;

use foldhash::quality::FixedState;

use super::fixed_rules::{KEEP_SOURCE, MASQUERADE, RANGES_SUFFIX};
use super::script::{Element, Script, Table, key_of, keyword};
use crate::services::HashOf;
use crate::util::net::Family;

/// A client who finds no room is placed by a hash of its address alone.
const MAX_REMEMBERED_CLIENTS: usize = 262_144;

/// Picks a target for all frontends that have this many, from a map of the same name. The chains
/// cannot share one, because `nft` fails to add a rule for a map that it has read from the kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DnatChain {
    pub table: Table,
    pub origin: &'static str,
    pub family: Family,
    pub source: Source,
    pub pick: Pick,
    /// Whether the frontends are for port ranges, so that only their address is looked up and translated.
    pub is_for_ranges: bool,
    pub targets: usize,
}

/// How a chain picks among the targets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pick {
    Random,
    /// A client keeps its target until it has been silent for this many seconds.
    Affinity(u32),
    Hash(HashOf),
}

/// What happens to the source address of a connection that the host translates.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Masquerade,
    Keep,
    /// The source is left to ovnkube's rules for a user-defined network, which need the whole packet mark.
    Network,
}

/// The map of the clients whose affinity has one timeout, each with its backend's id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientMap {
    pub table: Table,
    pub family: Family,
    pub timeout: u32,
}

impl Display for DnatChain {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let source = format!("{:?}", self.source).to_lowercase();
        let pick = match self.pick {
            Pick::Random => "random".to_owned(),
            Pick::Affinity(timeout) => format!("affinity{timeout}"),
            Pick::Hash(HashOf::Flow) => "byflow".to_owned(),
            Pick::Hash(HashOf::Client) => "byclient".to_owned(),
        };
        let ranges = if self.is_for_ranges { RANGES_SUFFIX } else { "" };
        write!(
            f,
            "{}{ranges}{}_{source}_{pick}_{}",
            self.origin,
            self.family.version(),
            self.targets
        )
    }
}

impl Display for ClientMap {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "clients{}_{}", self.family.version(), self.timeout)
    }
}

impl DnatChain {
    /// The elements that give the frontend `key` its targets. For port ranges, the key is the address.
    pub fn elements(self, key: &str, targets: &[SocketAddr]) -> Vec<Element> {
        let Self { table, origin, family, .. } = self;
        let mut elements = Vec::new();
        let mut ids = HashMap::new();
        let mut taken_ids = HashSet::new();
        for (index, target) in targets.iter().enumerate() {
            let mut value = if self.is_for_ranges {
                target.ip().to_string()
            } else {
                format!("{} . {}", target.ip(), target.port())
            };
            if let Pick::Affinity(_) = self.pick {
                let id = *ids.entry(target).or_insert_with(|| backend_id(target, &mut taken_ids));
                let set = format!("by_id_{origin}");
                let by_id = Element::new(table, &set, family, format!("{key} . {id}"));
                elements.push(by_id.to(value));
                value = id.to_string();
            }
            elements.push(Element {
                table,
                set: self.to_string(),
                key: format!("{key} . {index}"),
                value: Some(value),
            });
        }
        elements
    }
}

/// Gives a backend an id that is not `taken`. It is a hash, so it stays the same while other backends come and go.
fn backend_id(backend: &SocketAddr, taken: &mut HashSet<u32>) -> u32 {
    let mut ids = (0..).map(|attempt: u32| priority_id((backend, attempt)));
    ids.find(|&id| taken.insert(id)).unwrap_or_default()
}

/// A number for a value, to be carried in a packet's priority, since `nft` cannot chain lookups. The top bit
/// sets it apart from real priorities, and queueing disciplines read the four lowest.
pub fn priority_id(value: impl Hash) -> u32 {
    const TOP_BIT: u32 = 0x8000_0000;
    const QDISC_BITS: u32 = 0xf;
    let hash = FixedState::default().hash_one(value) as u32;
    (hash | TOP_BIT) & !QDISC_BITS
}

/// The DNAT chains and client maps that the kernel has.
#[derive(Debug, Default)]
pub struct DnatChains {
    chains: BTreeSet<DnatChain>,
    pub client_maps: BTreeSet<ClientMap>,
}

impl DnatChains {
    /// Adds a chain to the script, unless the kernel has it.
    pub fn require(&mut self, chain: DnatChain, script: &mut Script) {
        if !self.chains.insert(chain) {
            return;
        }
        let DnatChain { table, origin, family, source, pick, is_for_ranges, targets } = chain;
        let ip = keyword(family);
        let key = if is_for_ranges { format!("{ip} daddr") } else { key_of(family) };
        let name = chain.to_string();
        script.line(format!("add chain {table} {name}"));
        match source {
            Source::Masquerade => {
                script.rule(table, &name, format!("meta mark set meta mark | {MASQUERADE:#x}"))
            }
            Source::Keep => {
                script.rule(table, &name, format!("meta mark set meta mark | {KEEP_SOURCE:#x}"))
            }
            Source::Network => {}
        }
        let indexed = format!("{key} . numgen random mod 1");
        let index = match pick {
            Pick::Random => format!("numgen random mod {targets}"),
            Pick::Hash(HashOf::Flow) => format!("jhash {ip} saddr . th sport mod {targets} seed 1"),
            Pick::Hash(HashOf::Client) | Pick::Affinity(_) => {
                format!("jhash {ip} saddr mod {targets} seed 1")
            }
        };
        let Pick::Affinity(timeout) = pick else {
            let (target, dnat) = if is_for_ranges {
                (format!("{ip} daddr"), format!("dnat {ip}"))
            } else {
                (format!("{ip} daddr . th dport"), format!("dnat {ip} addr . port"))
            };
            script.map(table, &name, &indexed, &target);
            script.rule(table, &name, format!("{dnat} to {key} . {index} map @{name}"));
            return;
        };
        let clients = ClientMap { table, family, timeout };
        self.require_client_map(clients, script);
        script.map(table, &name, &indexed, "meta priority");
        let by_id = format!("by_id_{origin}{}", family.version());
        for rule in [
            format!("jump recall_{clients}"),
            // This jump returns if the client is new, or its backend is gone.
            format!("jump {by_id}"),
            format!("meta priority set {key} . {index} map @{name}"),
            format!("jump remember_{clients}"),
            format!("goto {by_id}"),
        ] {
            script.rule(table, &name, rule);
        }
    }

    /// Adds a client map and its two chains to the script, unless the kernel has them.
    ///
    /// The key is a hash, because `nft` 1.0.6 crashes on a dynamic map with a concatenated one. Two
    /// clients who share a hash still reach only their own frontends' backends.
    pub fn require_client_map(&mut self, clients: ClientMap, script: &mut Script) {
        if !self.client_maps.insert(clients) {
            return;
        }
        let ClientMap { table, family, timeout } = clients;
        let client =
            format!("jhash {} saddr . {} mod {} seed 3", keyword(family), key_of(family), u32::MAX);
        let entry = format!("@{clients} {{ {client} : meta priority }}");
        let value = format!(
            "meta priority; flags dynamic, timeout; timeout {timeout}s; size {MAX_REMEMBERED_CLIENTS}"
        );
        script.map(table, &clients.to_string(), "numgen random mod 1", &value);
        let recall = format!("recall_{clients}");
        let remember = format!("remember_{clients}");
        script.line(format!("add chain {table} {recall}\nadd chain {table} {remember}"));
        let look_up = format!("meta priority set {client} map @{clients} update {entry}");
        script.rule(table, &recall, look_up);
        // `update` renews an entry's time, but not its value.
        script.rule(table, &remember, format!("delete {entry}"));
        script.rule(table, &remember, format!("update {entry}"));
    }
}
