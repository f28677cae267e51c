//! The probes and datagrams on their way. Nothing blocks, so a tick is one wake-up.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use etherparse::PacketBuilder;
use nix::libc::IPPROTO_RAW;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use super::members::Id;
use super::message::MAX_BYTES;
use super::neighbour_probe::NeighbourProbe;
use super::ticks::{SECOND, Ticks};
use crate::util::Text;
use crate::util::links::source_towards;

/// A flood must not keep a tick from ending.
const MAX_DATAGRAMS: usize = 2000;
const BUFFER_BYTES: usize = 1 << 20;
const HOP_LIMIT: u8 = 64;
const SUBSCRIPTION_LIFE: Ticks = 3 * SECOND;

pub struct Sockets {
    udp: UdpSocket,
    probes: Vec<Probe>,
    /// The processes that listen in, each with how long it still does.
    subscribers: HashMap<SocketAddr, Ticks>,
    /// The interface that leads to the gateway. Only a node's agent knows one.
    pub gateway_interface: Option<Text>,
    /// The gateway, once it has answered TCP. That shows more than ARP does, so it alone counts from then on.
    gateway_with_tcp: Option<IpAddr>,
    neighbour_probe: Option<NeighbourProbe>,
}

struct Probe {
    peer: Id,
    target: SocketAddr,
    socket: Socket,
    age: Ticks,
}

impl Sockets {
    pub fn bind(port: u16) -> io::Result<Self> {
        let udp = match Socket::new(Domain::IPV6, Type::DGRAM, None) {
            Ok(socket) => {
                // The host's default may keep IPv4 from such a socket (`bindv6only` in ipv6(7)).
                socket.set_only_v6(false)?;
                socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
                socket.into()
            }
            Err(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))?,
        };
        udp.set_nonblocking(true)?;
        // Only a node agent may pass the host's limits, and only it sends and receives much.
        setsockopt(&udp, sockopt::RcvBufForce, &BUFFER_BYTES).ok();
        setsockopt(&udp, sockopt::SndBufForce, &BUFFER_BYTES).ok();
        // A lost zone takes ten sockets for each of its nodes.
        let (_, max_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, max_files, max_files)?;
        Ok(Self {
            udp,
            probes: Vec::new(),
            subscribers: HashMap::new(),
            gateway_interface: None,
            gateway_with_tcp: None,
            neighbour_probe: None,
        })
    }

    /// Starts a TCP handshake with the target. It fails only if the fault is this process's.
    pub fn probe(&mut self, peer: Id, target: SocketAddr) -> io::Result<()> {
        if peer == Id::GATEWAY && self.gateway_with_tcp != Some(target.ip()) {
            // A probe that cannot be sent is unanswered, and the next one opens its socket anew.
            self.probe_neighbour(target).ok();
        }
        let socket = Socket::new(Domain::for_address(target), Type::STREAM.nonblocking(), None)?;
        socket.set_linger(Some(Duration::ZERO))?;
        if let Err(error) = socket.connect(&target.into())
            && error.kind() == ErrorKind::AddrNotAvailable
        {
            return Err(error);
        }
        self.probes.push(Probe { peer, target, socket, age: 0 });
        Ok(())
    }

    fn probe_neighbour(&mut self, gateway: SocketAddr) -> io::Result<()> {
        let Some(interface) = &self.gateway_interface else { return Ok(()) };
        let mut probe = match self.neighbour_probe.take() {
            Some(probe) if probe.gateway.ip() == gateway.ip() => probe,
            _ => NeighbourProbe::open(interface, gateway)?,
        };
        probe.ask()?;
        self.neighbour_probe = Some(probe);
        Ok(())
    }

    /// Ends a tick, and gives the probes that a kernel has answered with a handshake or a reset.
    pub fn take_answers(&mut self) -> Vec<(Id, SocketAddr)> {
        self.subscribers.retain(|_, life| {
            *life -= 1;
            *life > 0
        });
        let mut answers = Vec::new();
        self.probes.retain_mut(|Probe { peer, target, socket, age }| {
            let error = socket.take_error().ok().flatten().map(|error| error.kind());
            let is_answered = match error {
                Some(kind) => {
                    matches!(kind, ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset)
                }
                None => socket.peer_addr().is_ok(),
            };
            if is_answered {
                answers.push((*peer, *target));
            }
            *age += 1;
            !is_answered && error.is_none() && *age < SECOND
        });
        if let Some(&(_, gateway)) = answers.iter().find(|(peer, _)| *peer == Id::GATEWAY) {
            self.gateway_with_tcp = Some(gateway.ip());
            self.neighbour_probe = None;
        }
        if let Some(probe) = &mut self.neighbour_probe
            && probe.take_answer()
        {
            answers.push((Id::GATEWAY, probe.gateway));
        }
        answers
    }

    pub fn receive(&self) -> Vec<(Vec<u8>, SocketAddr)> {
        let mut buffer = [0; MAX_BYTES];
        let mut datagrams = Vec::new();
        while datagrams.len() < MAX_DATAGRAMS
            && let Ok((size, source)) = self.udp.recv_from(&mut buffer)
        {
            datagrams.push((buffer[..size].to_vec(), source));
        }
        datagrams
    }

    /// Ignores errors: a datagram that cannot be sent is as good as lost, and every message is repeated.
    pub fn send(&self, datagram: &[u8], to: SocketAddr) {
        self.udp.send_to(datagram, to).ok();
    }

    /// Sends a datagram through the gateway, even if its destination is on this node's own link.
    /// A raw socket routes to the address that it is given, whatever the packet's header says (raw(7)).
    pub fn relay(&self, datagram: &[u8], to: SocketAddr, gateway: IpAddr) -> io::Result<()> {
        let next_hop = SocketAddr::new(gateway, 0);
        let header = match (source_towards(SocketAddr::new(gateway, to.port()))?, to.ip()) {
            (IpAddr::V4(own), IpAddr::V4(to)) => {
                PacketBuilder::ipv4(own.octets(), to.octets(), HOP_LIMIT)
            }
            (IpAddr::V6(own), IpAddr::V6(to)) => {
                PacketBuilder::ipv6(own.octets(), to.octets(), HOP_LIMIT)
            }
            _ => return Err(ErrorKind::NetworkUnreachable.into()),
        };
        let mut packet = Vec::new();
        header.udp(to.port(), to.port()).write(&mut packet, datagram).map_err(io::Error::other)?;
        let raw = Socket::new(
            Domain::for_address(to),
            Type::RAW.nonblocking(),
            Some(IPPROTO_RAW.into()),
        )?;
        raw.send_to(&packet, &next_hop.into())?;
        Ok(())
    }

    pub fn subscribe(&mut self, subscriber: SocketAddr) {
        self.subscribers.insert(subscriber, SUBSCRIPTION_LIFE);
    }

    pub fn send_to_subscribers(&self, datagram: &[u8]) {
        for &subscriber in self.subscribers.keys() {
            self.send(datagram, subscriber);
        }
    }
}
