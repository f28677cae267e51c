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
use crate::util::links::link_address;
use crate::util::net::Mac;
use crate::util::timing::sleep_until_some;

/// A packet socket. Bound to its interface, it sends and receives like any datagram socket.
type Packets = tokio::net::UdpSocket;

/// A whole Ethernet frame. Neighbour discovery can have long options, and a frame that is cut does not parse.
const MAX_FRAME_BYTES: usize = 1514;

#[derive(Default)]
pub struct Announcer {
    running: Option<Running>,
}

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
        let running = match self.running.take() {
            Some(running) if running.link == link && !running.task.is_finished() => running,
            _ => Running::start(link)
                .with_context(|| format!("cannot announce addresses on {interface}"))?,
        };
        let running = self.running.insert(running);
        if *running.duties.borrow() != *duties {
            let before = running.duties.send_replace(duties.clone());
            for address in chain(before.keys(), duties.keys()).unique() {
                if before.get(address) != duties.get(address) {
                    debug!(%address, interface, duty = ?duties.get(address), "the duty for an address has changed");
                }
            }
        }
        running.join_groups(duties).context("cannot listen for neighbour solicitations")
    }
}

impl Running {
    fn start(link: LinkAddr) -> io::Result<Self> {
        let arp = open(link, ARP)?;
        let ndp = open(link, IPV6)?;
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
            let group = frames::solicited_node(address);
            socket.join_multicast_v6(&group, self.link.ifindex() as u32)?;
            entry.insert(socket);
        }
        Ok(())
    }
}

fn open(link: LinkAddr, ether_type: u16) -> io::Result<Packets> {
    let protocol = i32::from(ether_type.to_be());
    let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(protocol.into()))?;
    nix::sys::socket::bind(socket.as_raw_fd(), &link)?;
    if ether_type == IPV6 {
        socket.attach_filter(&neighbour_discovery_only())?;
    }
    Packets::from_std(socket.into())
}

/// A classic BPF program, which spares the node agent all other IPv6 traffic.
fn neighbour_discovery_only() -> [SockFilter; 7] {
    // These are the opcodes `BPF_LD | BPF_B | BPF_ABS`, `BPF_JMP | BPF_JEQ | BPF_K` and `BPF_RET | BPF_K`.
    const LOAD_BYTE: u16 = 0x30;
    const JUMP_IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    // The offsets count from the start of the Ethernet frame.
    const NEXT_HEADER_OFFSET: u32 = 20;
    const ICMP_TYPE_OFFSET: u32 = 54;

    let load_byte = |offset| SockFilter::new(LOAD_BYTE, 0, 0, offset);
    let skip_unless = |value: u8, skip| SockFilter::new(JUMP_IF_EQUAL, 0, skip, value.into());
    let skip_if = |value: u8, skip| SockFilter::new(JUMP_IF_EQUAL, skip, 0, value.into());
    let keep_bytes = |count| SockFilter::new(RETURN, 0, 0, count);
    [
        load_byte(NEXT_HEADER_OFFSET),
        skip_unless(ICMPV6, 4),
        load_byte(ICMP_TYPE_OFFSET),
        skip_if(ADVERTISEMENT, 1),
        skip_unless(SOLICITATION, 1),
        keep_bytes(MAX_FRAME_BYTES as u32),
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
