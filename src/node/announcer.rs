//! Answers ARP and NDP for the addresses that this node announces.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, UdpSocket};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::Context;
use nix::sys::socket::LinkAddr;
use socket2::{Domain, SockFilter, SockRef, Socket, Type};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::announced::Addresses;
use super::frames::{self, ADVERTISEMENT, ARP, ICMPV6, IPV6, Mac, SOLICITATION};
use crate::base::timing::Backoff;

/// Announcements are repeated quickly after a change, and slowly for ever: a former announcer that
/// was cut off may answer once more when it returns.
const REPEAT: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));

/// How long a node gives way to another's announcement. One alone may be stale, so that time grows
/// with how long the other has been repeating it.
const LEAST_WAY: Duration = Duration::from_secs(1);
const MOST_WAY: Duration = Duration::from_secs(15);

/// A packet socket. Bound to its interface, it sends and receives like any datagram socket.
type Packets = tokio::net::UdpSocket;

#[derive(Default)]
pub struct Announcer(Option<Running>);

struct Running {
    link: LinkAddr,
    addresses: watch::Sender<Addresses>,
    /// Memberships of the multicast groups in which solicitations arrive.
    groups: Vec<UdpSocket>,
    task: AbortOnDropHandle<io::Result<()>>,
}

impl Announcer {
    pub fn reconcile(&mut self, interface: &str, addresses: &Addresses) -> anyhow::Result<()> {
        let mut links = nix::ifaddrs::getifaddrs()?.filter(|link| link.interface_name == interface);
        let link = links.find_map(|link| link.address?.as_link_addr().copied());
        let link = link.with_context(|| {
            format!("cannot announce addresses: there is no interface {interface}")
        })?;
        let running = match self
            .0
            .take()
            .filter(|running| running.link == link && !running.task.is_finished())
        {
            Some(running) => self.0.insert(running),
            None => self.0.insert(
                Running::start(link)
                    .with_context(|| format!("cannot announce addresses on {interface}"))?,
            ),
        };
        let changed = running
            .addresses
            .send_if_modified(|old| std::mem::replace(old, addresses.clone()) != *addresses);
        if changed
            || running.groups.len() != addresses.keys().filter(|address| address.is_ipv6()).count()
        {
            let groups = addresses.keys().filter_map(|address| match address {
                IpAddr::V6(address) => Some(join(frames::solicited_node(*address), link)),
                IpAddr::V4(_) => None,
            });
            running.groups = groups
                .collect::<Result<_, _>>()
                .context("cannot listen for neighbour solicitations")?;
        }
        Ok(())
    }
}

fn join(group: std::net::Ipv6Addr, link: LinkAddr) -> io::Result<UdpSocket> {
    let socket = UdpSocket::from(Socket::new(Domain::IPV6, Type::DGRAM, None)?);
    socket.join_multicast_v6(&group, link.ifindex() as u32).map(|()| socket)
}

impl Running {
    fn start(link: LinkAddr) -> io::Result<Self> {
        let (arp, ndp) = (open(link, ARP)?, open(link, IPV6)?);
        let (addresses, watched) = watch::channel(Addresses::new());
        let task = tokio::spawn(serve(arp, ndp, link.addr().unwrap_or_default(), watched));
        Ok(Self { link, addresses, groups: Vec::new(), task: AbortOnDropHandle::new(task) })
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
    mut addresses: watch::Receiver<Addresses>,
) -> io::Result<()> {
    // A frame that cannot be sent is asked for again, or announced again.
    let send = |frame: Vec<u8>| {
        let socket = if frame[12..14] == ARP.to_be_bytes() { &arp } else { &ndp };
        SockRef::from(socket).send(&frame).ok();
    };
    let (mut repeat, mut due) = (REPEAT, Instant::now());
    // The addresses that are left to another node, each with the start and the end of that.
    let mut left = HashMap::<IpAddr, Range<Instant>>::new();
    loop {
        let heard = tokio::select! {
            frame = receive(&arp) => frame?,
            frame = receive(&ndp) => frame?,
            Ok(()) = addresses.changed() => {
                left.retain(|address, _| addresses.borrow().get(address) == Some(&true));
                (repeat, due) = (REPEAT, Instant::now());
                continue;
            }
            () = tokio::time::sleep_until(due) => {
                left.retain(|_, time| time.end > due);
                for &address in addresses.borrow().keys().filter(|it| !left.contains_key(it)) {
                    send(frames::announcement(own, address));
                }
                due = left.values().map(|time| time.end).fold(Instant::now() + repeat.next(), Ord::min);
                continue;
            }
        };
        let addresses = addresses.borrow();
        match frames::claim(&heard, own).and_then(|it| addresses.get_key_value(&it)) {
            Some((&address, true)) => {
                let now = Instant::now();
                let time = left.entry(address).or_insert(now..now);
                time.end = now + (3 * (now - time.start)).clamp(LEAST_WAY, MOST_WAY);
                due = due.min(time.end);
            }
            // Neighbours have just been told otherwise.
            Some((_, false)) => {
                repeat = REPEAT;
                due = due.min(Instant::now() + repeat.next());
            }
            None => {}
        }
        let is_ours = |address| addresses.contains_key(&address) && !left.contains_key(&address);
        frames::answer(&heard, own, is_ours).map(send);
    }
}

async fn receive(socket: &Packets) -> io::Result<Vec<u8>> {
    let mut frame = [0; 128];
    let size = socket.recv(&mut frame).await?;
    Ok(frame[..size].to_vec())
}
