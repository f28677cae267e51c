//! The tie-breakers are two hosts outside the ring: the gateway and the API server.
//!
//! A node that has lost many others probes them, to tell whether the fault is its own.

use std::cmp::Ordering;
use std::net::SocketAddr;

use super::members::{Id, Member};
use super::peer::{DEAD, Peer};

#[derive(Default)]
pub struct TieBreakers {
    pub gateway: Option<Peer>,
    pub api_server: Option<Peer>,
}

/// How many voters a process has lost.
#[derive(Clone, Copy)]
pub struct Loss {
    pub voters: usize,
    pub silent: usize,
    pub has_lost_control_plane: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Standing {
    /// The process may eject the nodes that it has lost.
    Majority,
    /// The process ejects no more nodes, but keeps its addresses.
    Doubtful,
    /// The others live, and will take over this node's addresses.
    CutOff,
}

impl Loss {
    pub fn is_half_or_more(self) -> bool {
        2 * self.silent >= self.voters.max(1)
    }
}

impl TieBreakers {
    pub fn set_gateway(&mut self, socket: Option<SocketAddr>) {
        if self.gateway.as_ref().map(|gateway| gateway.member.socket) != socket {
            self.gateway = socket.map(|socket| Peer::new(Id::GATEWAY, Member::outside(socket)));
        }
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.gateway.iter_mut().chain(&mut self.api_server)
    }

    /// Decides what a loss means for this process. A tie-breaker that has never answered has no say.
    pub fn standing(&self, loss: Loss) -> Standing {
        let gateway = self.gateway.as_ref().filter(|gateway| gateway.has_answered);
        // The death of a control plane node would explain the loss of the API server.
        let is_api_server_cut_off = !loss.has_lost_control_plane
            && self.api_server.as_ref().is_some_and(|server| server.silence() >= DEAD);
        let is_cut_off = is_api_server_cut_off || gateway.is_some_and(Peer::is_suspect);
        let silent_against_half = (2 * loss.silent).cmp(&loss.voters.max(1));
        match silent_against_half {
            Ordering::Less => Standing::Majority,
            _ if is_cut_off => Standing::CutOff,
            // The gateway breaks the tie.
            Ordering::Equal if gateway.is_some() => Standing::Majority,
            Ordering::Equal | Ordering::Greater => Standing::Doubtful,
        }
    }
}
