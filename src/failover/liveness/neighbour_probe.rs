//! Probes a gateway by ARP or NDP. A firewall may drop every TCP probe, but must answer those.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};

use socket2::Socket;

use crate::util::frames::{self, ARP, IPV6, MAX_FRAME_BYTES};
use crate::util::links::{link_address, packet_socket, source_towards};
use crate::util::net::Mac;

/// A flood must not keep a tick from ending.
const MAX_FRAMES: usize = 500;

pub struct NeighbourProbe {
    pub gateway: SocketAddr,
    socket: Socket,
    own_mac: Mac,
    own_address: IpAddr,
    /// Where the gateway last answered from. All nodes probe it when one dies, so they must not broadcast.
    gateway_mac: Option<Mac>,
    unanswered: u32,
}

impl NeighbourProbe {
    pub fn open(interface: &str, gateway: SocketAddr) -> io::Result<Self> {
        let link = link_address(interface)?.ok_or(ErrorKind::NotFound)?;
        Ok(Self {
            gateway,
            socket: packet_socket(link, if gateway.is_ipv4() { ARP } else { IPV6 })?,
            own_mac: link.addr().unwrap_or_default(),
            own_address: source_towards(gateway)?,
            gateway_mac: None,
            unanswered: 0,
        })
    }

    pub fn ask(&mut self) -> io::Result<()> {
        // A gateway that fails over may come back with another MAC.
        const QUESTIONS_PER_BROADCAST: u32 = 10;
        self.unanswered += 1;
        let is_broadcast_due = self.unanswered.is_multiple_of(QUESTIONS_PER_BROADCAST);
        let known_at = if is_broadcast_due { None } else { self.gateway_mac };
        let question =
            frames::question(self.own_mac, self.own_address, self.gateway.ip(), known_at);
        self.socket.send(&question.ok_or(ErrorKind::InvalidInput)?)?;
        Ok(())
    }

    /// Whether the gateway has been heard since the last call.
    pub fn take_answer(&mut self) -> bool {
        let mut frame = [0; MAX_FRAME_BYTES];
        let mut is_answered = false;
        for _ in 0..MAX_FRAMES {
            let Ok(size) = self.socket.read(&mut frame) else { break };
            if let Some((address, mac)) = frames::announced_address(&frame[..size])
                && address == self.gateway.ip()
            {
                self.gateway_mac = Some(mac);
                self.unanswered = 0;
                is_answered = true;
            }
        }
        is_answered
    }
}
