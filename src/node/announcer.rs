//! Answers ARP and NDP for the addresses that this node announces.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::Context;
use nix::sys::socket::LinkAddr;
use socket2::{Domain, SockFilter, SockRef, Socket, Type};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::frames::{self, ARP, ICMPV6, IPV6, Mac, SOLICITATION};
use crate::base::timing::Backoff;

/// Announcements are repeated quickly after a change, and slowly for ever: a former announcer that
/// was cut off may answer once more when it returns.
const REPEAT: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));

/// A packet socket. Bound to its interface, it sends and receives like any datagram socket.
type Packets = tokio::net::UdpSocket;

#[derive(Default)]
pub struct Announcer(Option<Running>);

struct Running {
    link: LinkAddr,
    addresses: watch::Sender<BTreeSet<IpAddr>>,
    /// Memberships of the multicast groups in which solicitations arrive.
    groups: Vec<UdpSocket>,
    task: AbortOnDropHandle<io::Result<()>>,
}

impl Announcer {
    pub fn reconcile(
        &mut self,
        interface: &str,
        addresses: &BTreeSet<IpAddr>,
    ) -> anyhow::Result<()> {
        if addresses.is_empty() {
            self.0 = None;
            return Ok(());
        }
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
            || running.groups.len() != addresses.iter().filter(|address| address.is_ipv6()).count()
        {
            let groups = addresses.iter().filter_map(|address| match address {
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
        let (addresses, watched) = watch::channel(BTreeSet::new());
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
        socket.attach_filter(&solicitations_only())?;
    }
    Packets::from_std(socket.into())
}

/// A classic BPF program, which spares the helper all other IPv6 traffic.
fn solicitations_only() -> [SockFilter; 6] {
    let load_byte = |offset| SockFilter::new(0x30, 0, 0, offset);
    let skip_unless = |value: u8, skip| SockFilter::new(0x15, 0, skip, value.into());
    let keep_bytes = |count| SockFilter::new(0x06, 0, 0, count);
    [
        load_byte(20),
        skip_unless(ICMPV6, 3),
        load_byte(54),
        skip_unless(SOLICITATION, 1),
        keep_bytes(128),
        keep_bytes(0),
    ]
}

async fn serve(
    arp: Packets,
    ndp: Packets,
    own: Mac,
    mut addresses: watch::Receiver<BTreeSet<IpAddr>>,
) -> io::Result<()> {
    // A frame that cannot be sent is asked for again, or announced again.
    let send = |frame: Vec<u8>| {
        let socket = if frame[12..14] == ARP.to_be_bytes() { &arp } else { &ndp };
        SockRef::from(socket).send(&frame).ok();
    };
    let (mut repeat, mut due) = (REPEAT, tokio::time::Instant::now());
    loop {
        let heard = tokio::select! {
            frame = receive(&arp) => frame?,
            frame = receive(&ndp) => frame?,
            Ok(()) = addresses.changed() => {
                (repeat, due) = (REPEAT, tokio::time::Instant::now());
                continue;
            }
            () = tokio::time::sleep_until(due) => {
                for &address in addresses.borrow().iter() {
                    send(frames::announcement(own, address));
                }
                due += repeat.next();
                continue;
            }
        };
        frames::answer(&heard, own, |address| addresses.borrow().contains(&address)).map(send);
    }
}

async fn receive(socket: &Packets) -> io::Result<Vec<u8>> {
    let mut frame = [0; 128];
    let size = socket.recv(&mut frame).await?;
    Ok(frame[..size].to_vec())
}
