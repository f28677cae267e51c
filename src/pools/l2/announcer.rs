//! Answers ARP and NDP for the addresses that this node announces.
//!
//! Each interface has a thread of its own, so that no answer waits for the node agent's loops. A large Service
//! keeps the loops of all nodes busy at once, so no peer could answer in this node's name meanwhile.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, Ipv6Addr, UdpSocket};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Context;
use itertools::{Itertools, chain};
use nix::sys::socket::LinkAddr;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::{debug, warn};

use super::responder::{Duties, Responder};
use crate::failover::api::Liveness;
use crate::util::Text;
use crate::util::frames::{self, ARP, IPV6, MAX_FRAME_BYTES};
use crate::util::links::{host_macs, link_address, packet_socket};
use crate::util::net::Mac;
use crate::util::timing::sleep_until_some;

/// A packet socket. Bound to its interface, it sends and receives like any datagram socket.
type Packets = tokio::net::UdpSocket;

/// How long the thread goes on answering after the last call of [`Announcer::reconcile`]. A node agent that hangs
/// would not hear that an address has moved, so this is shorter than the 15 s for which it keeps its addresses.
const DUTIES_LIFE: Duration = Duration::from_secs(5);

pub struct Announcer {
    /// The liveness thread's findings. There are none without a cluster key.
    views: Option<watch::Receiver<Liveness>>,
    running: Option<Running>,
}

struct Running {
    link: LinkAddr,
    /// The thread ends once this sender is dropped.
    assignment: watch::Sender<Assignment>,
    /// For each address, a member of the multicast group in which its solicitations arrive.
    groups: HashMap<Ipv6Addr, UdpSocket>,
    thread: JoinHandle<io::Result<()>>,
}

/// What an interface's thread is to do.
struct Assignment {
    duties: Duties,
    /// The nodes that had ejected this one when the announcing loop decided these duties.
    ejectors: BTreeSet<Text>,
    /// The last time at which the announcing loop found these duties current.
    confirmed: Instant,
}

impl Assignment {
    /// Whether the thread may act on these duties. A busy or hung loop does not pass on a fence or an ejection, so
    /// `view` comes straight from the liveness thread.
    fn holds(&self, view: Option<&Liveness>, now: Instant) -> bool {
        if now - self.confirmed > DUTIES_LIFE {
            return false;
        }
        let Some(view) = view else { return true };
        let has_new_ejector = view.ejected_by.keys().any(|node| !self.ejectors.contains(node));
        !view.is_fenced && !has_new_ejector
    }
}

impl Announcer {
    pub fn new(views: Option<watch::Receiver<Liveness>>) -> Self {
        Self { views, running: None }
    }

    /// Sets or confirms the duties, which were decided while `ejectors` had ejected this node. Call it every second.
    pub fn reconcile(
        &mut self,
        interface: &str,
        duties: &Duties,
        ejectors: &BTreeSet<Text>,
    ) -> anyhow::Result<()> {
        let link = link_address(interface)?.with_context(|| {
            format!("cannot announce addresses: there is no interface {interface}")
        })?;
        if let Some(ended) = self.running.take_if(|running| running.thread.is_finished())
            && let Ok(Err(error)) = ended.thread.join()
        {
            warn!(interface, "stopped answering ARP and NDP, and starts again: {error}");
        }
        let running = match self.running.take() {
            Some(running) if running.link == link => running,
            _ => Running::start(link, self.views.clone())
                .with_context(|| format!("cannot announce addresses on {interface}"))?,
        };
        let running = self.running.insert(running);
        // The thread is woken only if the duties have changed.
        running.assignment.send_if_modified(|assignment| {
            assignment.confirmed = Instant::now();
            assignment.ejectors.clone_from(ejectors);
            let has_changed = assignment.duties != *duties;
            if has_changed {
                log_changes(interface, &assignment.duties, duties);
                assignment.duties = duties.clone();
            }
            has_changed
        });
        running.join_groups(duties).context("cannot listen for neighbour solicitations")
    }
}

fn log_changes(interface: &str, before: &Duties, now: &Duties) {
    for address in chain(before.keys(), now.keys()).unique() {
        if before.get(address) != now.get(address) {
            debug!(%address, interface, duty = ?now.get(address), "the duty for an address has changed");
        }
    }
}

impl Running {
    fn start(link: LinkAddr, views: Option<watch::Receiver<Liveness>>) -> io::Result<Self> {
        let arp = packet_socket(link, ARP)?;
        let ndp = packet_socket(link, IPV6)?;
        let own = link.addr().unwrap_or_default();
        let (assignment, watched) = watch::channel(Assignment {
            duties: Duties::new(),
            ejectors: BTreeSet::new(),
            confirmed: Instant::now(),
        });
        let thread = std::thread::Builder::new().name("announcer".into()).spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(serve(arp, ndp, own, watched, views))
        })?;
        Ok(Self { link, assignment, groups: HashMap::new(), thread })
    }

    fn join_groups(&mut self, duties: &Duties) -> io::Result<()> {
        self.groups.retain(|&address, _| duties.contains_key(&address.into()));
        for address in duties.keys() {
            let IpAddr::V6(address) = *address else { continue };
            let Entry::Vacant(entry) = self.groups.entry(address) else { continue };
            let socket = UdpSocket::from(Socket::new(Domain::IPV6, Type::DGRAM, None)?);
            let group = frames::solicited_node(address);
            socket.join_multicast_v6(&group, self.link.ifindex() as u32)?;
            entry.insert(socket);
        }
        Ok(())
    }
}

async fn serve(
    arp: Socket,
    ndp: Socket,
    own: Mac,
    mut assignment: watch::Receiver<Assignment>,
    views: Option<watch::Receiver<Liveness>>,
) -> io::Result<()> {
    let arp = Packets::from_std(arp.into())?;
    let ndp = Packets::from_std(ndp.into())?;
    let mut responder = Responder::new(own, Instant::now());
    loop {
        let frames = tokio::select! {
            frame = receive(&arp) => Vec::from_iter(responder.hear(&frame?, Instant::now())),
            frame = receive(&ndp) => Vec::from_iter(responder.hear(&frame?, Instant::now())),
            () = sleep_until_some(responder.deadline()) => responder.announcements(Instant::now()),
            changed = assignment.changed() => {
                if changed.is_err() {
                    return Ok(());
                }
                let duties = assignment.borrow_and_update().duties.clone();
                responder.host_macs = host_macs()?;
                responder.set_duties(duties, Instant::now());
                responder.announcements(Instant::now())
            }
        };
        let view = views.as_ref().map(watch::Receiver::borrow);
        if !assignment.borrow().holds(view.as_deref(), Instant::now()) {
            continue;
        }
        for frame in frames {
            let ether_type = u16::from_be_bytes([frame[12], frame[13]]);
            let socket = if ether_type == ARP { &arp } else { &ndp };
            // A frame that cannot be sent is asked for again, or announced again.
            SockRef::from(socket).send(&frame).ok();
        }
    }
}

async fn receive(socket: &Packets) -> io::Result<Vec<u8>> {
    let mut frame = [0; MAX_FRAME_BYTES];
    let size = socket.recv(&mut frame).await?;
    Ok(frame[..size].to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn duties_hold_until_they_expire_or_the_node_is_fenced_or_ejected() {
        let confirmed = Instant::now();
        let assignment =
            Assignment { duties: Duties::new(), ejectors: ["n2".into()].into(), confirmed };
        let ejected_by = |node: &str| Liveness {
            ejected_by: [(node.into(), [].into())].into(),
            ..Liveness::default()
        };
        let fenced = Liveness { is_fenced: true, ..Liveness::default() };
        for (case, view, seconds, expected) in [
            ("there is no cluster key", None, 5, true),
            ("the loop has hung", None, 6, false),
            ("the node is fenced", Some(fenced), 0, false),
            ("the loop knows of the ejection", Some(ejected_by("n2")), 0, true),
            ("it does not", Some(ejected_by("n3")), 0, false),
        ] {
            let now = confirmed + Duration::from_secs(seconds);
            assert_eq!(assignment.holds(view.as_ref(), now), expected, "{case}");
        }
    }
}
