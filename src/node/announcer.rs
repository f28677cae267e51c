//! Answers ARP and NDP for the addresses that this node announces.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::net::{IpAddr, Ipv6Addr, UdpSocket};
use std::os::fd::AsRawFd;

use anyhow::Context;
use itertools::{Itertools, chain};
use nix::sys::socket::LinkAddr;
use socket2::{Domain, SockFilter, SockRef, Socket, Type};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::debug;

use super::frames::{self, ADVERTISEMENT, ARP, ICMPV6, IPV6, SOLICITATION};
use super::responder::{Duties, Responder};
use crate::base::links::link_address;
use crate::base::net::Mac;
use crate::base::timing::sleep_until_some;

/// A packet socket. Bound to its interface, it sends and receives like any datagram socket.
type Packets = tokio::net::UdpSocket;

#[derive(Default)]
pub struct Announcer(Option<Running>);

struct Running {
    link: LinkAddr,
    duties: watch::Sender<Duties>,
    /// For each address, a member of the multicast group in which its solicitations arrive.
    groups: HashMap<Ipv6Addr, UdpSocket>,
    task: AbortOnDropHandle<io::Result<()>>,
}

impl Announcer {
    pub fn reconcile(&mut self, interface: &str, duties: &Duties) -> anyhow::Result<()> {
        let link = link_address(interface)?.with_context(|| {
            format!("cannot announce addresses: there is no interface {interface}")
        })?;
        let running = match self.0.take() {
            Some(running) if running.link == link && !running.task.is_finished() => running,
            _ => Running::start(link)
                .with_context(|| format!("cannot announce addresses on {interface}"))?,
        };
        let running = self.0.insert(running);
        if *running.duties.borrow() != *duties {
            let before = running.duties.send_replace(duties.clone());
            for address in chain(before.keys(), duties.keys())
                .unique()
                .filter(|&it| before.get(it) != duties.get(it))
            {
                debug!(%address, interface, duty = ?duties.get(address), "the duty for an address has changed");
            }
        }
        running.join_groups(duties).context("cannot listen for neighbour solicitations")
    }
}

impl Running {
    fn start(link: LinkAddr) -> io::Result<Self> {
        let (arp, ndp) = (open(link, ARP)?, open(link, IPV6)?);
        let (duties, watched) = watch::channel(Duties::new());
        let task = tokio::spawn(serve(arp, ndp, link.addr().unwrap_or_default(), watched));
        Ok(Self { link, duties, groups: HashMap::new(), task: AbortOnDropHandle::new(task) })
    }

    fn join_groups(&mut self, duties: &Duties) -> io::Result<()> {
        self.groups.retain(|&address, _| duties.contains_key(&address.into()));
        for address in duties.keys() {
            let IpAddr::V6(address) = *address else { continue };
            let Entry::Vacant(entry) = self.groups.entry(address) else { continue };
            let socket = UdpSocket::from(Socket::new(Domain::IPV6, Type::DGRAM, None)?);
            socket
                .join_multicast_v6(&frames::solicited_node(address), self.link.ifindex() as u32)?;
            entry.insert(socket);
        }
        Ok(())
    }
}

fn open(link: LinkAddr, ether_type: u16) -> io::Result<Packets> {
    let socket = Socket::new(
        Domain::PACKET,
        Type::RAW.nonblocking(),
        Some(i32::from(ether_type.to_be()).into()),
    )?;
    nix::sys::socket::bind(socket.as_raw_fd(), &link)?;
    if ether_type == IPV6 {
        socket.attach_filter(&neighbour_discovery_only())?;
    }
    Packets::from_std(socket.into())
}

/// A classic BPF program, which spares the helper all other IPv6 traffic.
fn neighbour_discovery_only() -> [SockFilter; 7] {
    let load_byte = |offset| SockFilter::new(0x30, 0, 0, offset);
    let skip_unless = |value: u8, skip| SockFilter::new(0x15, 0, skip, value.into());
    let skip_if = |value: u8, skip| SockFilter::new(0x15, skip, 0, value.into());
    let keep_bytes = |count| SockFilter::new(0x06, 0, 0, count);
    [
        load_byte(20),
        skip_unless(ICMPV6, 4),
        load_byte(54),
        skip_if(ADVERTISEMENT, 1),
        skip_unless(SOLICITATION, 1),
        keep_bytes(128),
        keep_bytes(0),
    ]
}

async fn serve(
    arp: Packets,
    ndp: Packets,
    own: Mac,
    mut duties: watch::Receiver<Duties>,
) -> io::Result<()> {
    let mut responder = Responder::new(own, Instant::now());
    loop {
        let frames = tokio::select! {
            frame = receive(&arp) => Vec::from_iter(responder.hear(&frame?, Instant::now())),
            frame = receive(&ndp) => Vec::from_iter(responder.hear(&frame?, Instant::now())),
            () = sleep_until_some(responder.deadline()) => responder.announcements(Instant::now()),
            Ok(()) = duties.changed() => {
                responder.set_duties(duties.borrow().clone(), Instant::now());
                responder.announcements(Instant::now())
            }
        };
        for frame in frames {
            let socket = if frame[12..14] == ARP.to_be_bytes() { &arp } else { &ndp };
            // A frame that cannot be sent is asked for again, or announced again.
            SockRef::from(socket).send(&frame).ok();
        }
    }
}

async fn receive(socket: &Packets) -> io::Result<Vec<u8>> {
    let mut frame = [0; 128];
    let size = socket.recv(&mut frame).await?;
    Ok(frame[..size].to_vec())
}
