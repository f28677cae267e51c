//! Finds out whether something on the nodes' link answers for an address, before that is granted.
//!
//! The leader has no right to send ARP itself. So it has its kernel resolve the address, by sending a
//! datagram there, and then reads the neighbour table.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::time::Duration;

use futures::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use crate::cluster::State;
use crate::util::links::host_subnets;
use crate::util::rtnetlink::Connection;

const DISCARD_PORT: u16 = 9;
const ANSWER_TIME: Duration = Duration::from_millis(300);
/// No address is granted while a round lasts, so a dump of the neighbour table must end.
const DUMP_TIMEOUT: Duration = Duration::from_secs(10);
/// An unanswered question holds a place in the neighbour table for 3 s, and that has room for 1,024.
const MAX_QUESTIONS: usize = 48;
/// How long a silence counts, and how often an address that a Service waits for is asked about again.
const VALIDITY: Duration = Duration::from_secs(10);

/// Each address that was asked about, with whether it was answered.
type Round = Vec<(IpAddr, bool)>;

#[derive(Default)]
pub struct AddressProbe {
    pub answered: HashSet<IpAddr>,
    /// The addresses for which nothing answered, each with the time of the question.
    silent: HashMap<IpAddr, Instant>,
    /// The addresses that Services had at the last decision. A node may answer for one a moment longer.
    granted: HashSet<IpAddr>,
    round: Option<AbortOnDropHandle<Round>>,
    next_recheck: Option<Instant>,
}

/// An entry of the neighbour table that has been resolved.
struct Neighbour {
    address: IpAddr,
    mac: Vec<u8>,
    /// Whether the neighbour has answered lately.
    is_reachable: bool,
}

impl AddressProbe {
    /// Takes the addresses that are about to be granted, and gives those that must wait for a round.
    /// While a Service `is_refused`, the answered addresses are asked about again.
    pub fn check(&mut self, new: Vec<IpAddr>, is_refused: bool, state: &State) -> HashSet<IpAddr> {
        let now = Instant::now();
        let holders = state.pool_users().filter(|(_, service)| service.is_assigned());
        let granted = holders.flat_map(|(_, service)| service.ingress_ips()).collect();
        let before = std::mem::replace(&mut self.granted, granted);
        self.silent.retain(|_, asked| now - *asked < VALIDITY);
        self.silent.extend(before.difference(&self.granted).map(|&freed| (freed, now)));

        let links = if new.is_empty() { Vec::new() } else { shared_links(state) };
        let mut waiting = new;
        waiting.retain(|address| {
            links.iter().any(|link| link.contains(address))
                && !self.granted.contains(address)
                && !self.silent.contains_key(address)
        });
        let mut asked = waiting.clone();
        if !is_refused || self.answered.is_empty() {
            self.next_recheck = None;
        } else if *self.next_recheck.get_or_insert(now + VALIDITY) <= now {
            self.next_recheck = Some(now + VALIDITY);
            asked.extend(fastrand::choose_multiple(&self.answered, MAX_QUESTIONS));
        }
        asked.truncate(MAX_QUESTIONS);
        if self.round.is_none() && !asked.is_empty() {
            let nodes = state.nodes.iter().flat_map(|(_, node)| node.every_address()).collect();
            let pools = state.pool_users().filter_map(|(_, service)| service.pool.as_ref());
            let former = pools.flat_map(|pool| &pool.last_granted).copied().collect();
            self.round = Some(AbortOnDropHandle::new(tokio::spawn(ask(asked, former, nodes))));
        }
        waiting.into_iter().collect()
    }

    /// Waits until another decision is due. Safe to cancel.
    pub async fn wait(&mut self) {
        let Some(round) = &mut self.round else {
            let Some(recheck) = self.next_recheck.filter(|&at| at > Instant::now()) else {
                return std::future::pending().await;
            };
            return sleep_until(recheck).await;
        };
        for (address, is_answered) in round.await.unwrap_or_default() {
            if is_answered {
                self.answered.insert(address);
            } else {
                self.answered.remove(&address);
                self.silent.insert(address, Instant::now());
            }
        }
        self.round = None;
    }
}

/// The links that this host is on together with a node.
fn shared_links(state: &State) -> Vec<IpNet> {
    let own = host_subnets().unwrap_or_default().into_iter().map(|(subnet, _)| subnet.trunc());
    own.filter(|subnet| state.nodes.iter().any(|(_, node)| node.links.contains(subnet))).collect()
}

/// A node may still answer for a `former` address, which a Service says that it had.
async fn ask(addresses: Vec<IpAddr>, former: HashSet<IpAddr>, nodes: HashSet<IpAddr>) -> Round {
    for &address in &addresses {
        let any: IpAddr = if address.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        // An address that cannot be sent to gets no entry, and so counts as silent.
        UdpSocket::bind((any, 0))
            .and_then(|socket| socket.send_to(&[], (address, DISCARD_PORT)))
            .ok();
    }
    sleep(ANSWER_TIME).await;
    let neighbours = neighbours().await.unwrap_or_else(|error| {
        warn!("cannot tell whether new addresses are in use on the nodes' network: {error:#}");
        Vec::new()
    });
    let own = host_subnets().unwrap_or_default();
    let is_in_use = |address| {
        own.iter().any(|(subnet, _)| subnet.addr() == address)
            || is_answered(address, &neighbours, &nodes, &former)
    };
    addresses.into_iter().map(|address| (address, is_in_use(address))).collect()
}

async fn neighbours() -> anyhow::Result<Vec<Neighbour>> {
    let kernel = Connection::open()?;
    let dump = kernel.handle.neighbours().get().execute().try_collect();
    let entries: Vec<_> = timeout(DUMP_TIMEOUT, dump).await??;
    Ok(entries.into_iter().filter_map(resolved).collect())
}

fn resolved(entry: NeighbourMessage) -> Option<Neighbour> {
    // The kernel makes NOARP entries by itself, for multicast and on interfaces without ARP.
    // Those that a routing daemon has learned, as over EVPN, are real neighbours.
    let is_learned = entry.header.flags.contains(NeighbourFlags::ExtLearned);
    if entry.header.state == NeighbourState::Noarp && !is_learned {
        return None;
    }
    let mut address = None;
    let mut mac = None;
    for attribute in entry.attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => {
                address = Some(ip.into())
            }
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => {
                address = Some(ip.into())
            }
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = Some(bytes),
            _ => {}
        }
    }
    let is_reachable = entry.header.state == NeighbourState::Reachable;
    Some(Neighbour { address: address?, mac: mac?, is_reachable })
}

/// An old entry with a node's MAC address is left over from when that node announced the address.
fn is_answered(
    address: IpAddr,
    neighbours: &[Neighbour],
    nodes: &HashSet<IpAddr>,
    former: &HashSet<IpAddr>,
) -> bool {
    neighbours.iter().filter(|entry| entry.address == address).any(|entry| {
        let has_node_mac =
            neighbours.iter().any(|other| other.mac == entry.mac && nodes.contains(&other.address));
        !has_node_mac || (entry.is_reachable && !former.contains(&address))
    })
}
