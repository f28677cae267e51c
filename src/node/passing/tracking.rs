//! Reads this node's own connections from conntrack. A large table takes seconds, so that is done beside the loop.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use crate::node::nft::{Connections, MAX_CONNECTIONS};
use crate::util::conntrack::{self, Tuple};
use crate::util::ovs::OpenVswitch;
use crate::util::timing::Backoff;

/// How often conntrack is read. The rules remember a connection by themselves for twice as long.
const INTERVAL: Duration = Duration::from_secs(30);
const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));

pub struct Tracking {
    ovs: OpenVswitch,
    /// What the last read has found, if one has succeeded.
    pub connections: Option<Connections>,
    next_read: Option<Instant>,
    read: Option<Read>,
    retry: Backoff,
}

struct Read {
    started: Instant,
    task: AbortOnDropHandle<anyhow::Result<BTreeSet<Tuple>>>,
}

impl Tracking {
    pub fn new(ovs: OpenVswitch) -> Self {
        Self { ovs, connections: None, next_read: None, read: None, retry: RETRY }
    }

    pub fn stop(&mut self) {
        self.connections = None;
        self.next_read = None;
        self.abort_read();
    }

    pub fn abort_read(&mut self) {
        self.read = None;
    }

    /// Asks for a read, after the one that is under way.
    pub fn read_soon(&mut self) {
        self.next_read = Some(Instant::now());
    }

    pub fn next_read(&self) -> Option<Instant> {
        if self.read.is_some() { None } else { self.next_read }
    }

    pub fn is_read_due(&self) -> bool {
        self.next_read().is_some_and(|due| due <= Instant::now())
    }

    /// Reads the connections to `addresses`. The `moving` ones are about to move.
    pub fn start_read(&mut self, addresses: BTreeSet<IpAddr>, moving: BTreeSet<IpAddr>) {
        let started = Instant::now();
        self.next_read = Some(started + INTERVAL);
        let task = tokio::spawn(own_connections(self.ovs.clone(), addresses, moving));
        self.read = Some(Read { started, task: AbortOnDropHandle::new(task) });
    }

    /// Waits until a read ends, and returns when it started. Safe to cancel.
    pub async fn finish_read(&mut self) -> anyhow::Result<Instant> {
        let Some(Read { started, task }) = &mut self.read else {
            return std::future::pending().await;
        };
        let started = *started;
        let found = task.await.map_err(anyhow::Error::from).flatten();
        self.read = None;
        if found.is_ok() {
            self.retry.reset();
        } else {
            self.next_read = self.next_read.min(Some(Instant::now() + self.retry.next()));
        }
        self.connections = Some(Connections { open: found?.into(), read_start: started });
        Ok(started)
    }
}

async fn own_connections(
    ovs: OpenVswitch,
    addresses: BTreeSet<IpAddr>,
    moving: BTreeSet<IpAddr>,
) -> anyhow::Result<BTreeSet<Tuple>> {
    let mut found = BTreeSet::new();
    let note = |connection: conntrack::TcpConnection| {
        // The gateway bridge also tracks what this node only passes on, but does not translate that.
        let is_own =
            connection.has_dnat() && addresses.contains(&connection.original.destination.ip());
        if is_own && found.len() < MAX_CONNECTIONS {
            found.insert(connection.original);
        }
    };
    // The gateway bridge would take a later connection with a closed one's ports for this node's, before any rule sees it.
    let deletion = conntrack::delete_closed_from(&moving);
    let (read, deletion) = tokio::join!(conntrack::for_each_tcp_connection(&ovs, note), deletion);
    read?;
    if let Err(error) = deletion {
        warn!("cannot delete the conntrack entries of closed connections: {error:#}");
    }
    Ok(found)
}
