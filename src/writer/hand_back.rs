//! Finds out when ovnkube serves a Service again. Until then the agent's rows stay, and follow the
//! endpoints, however long that takes.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;
use tracing::warn;

use super::rows::View;
use crate::cluster::State;
use crate::nbdb::models::LoadBalancer;
use crate::nbdb::{Error, Model, Replica};
use crate::ovnkube;
use crate::ovnkube::host_masquerade_address;
use crate::services::Resolved;
use crate::util::Name;
use crate::util::net::{Destination, Family, Protocol};
use crate::util::timing::Backoff;

/// ovnkube's rows are too many to monitor, and each query scans them, so few are asked for at once.
pub const MAX_SERVICES_PER_QUERY: usize = 50;
const POLL: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(2));

/// One entry of ovnkube's rows for a Service.
pub struct OvnkubeVip {
    protocol: Protocol,
    vip: String,
    backends: String,
}

pub type Vips = Vec<OvnkubeVip>;

/// The Services for which ovnkube's rows are awaited.
pub struct HandBack {
    /// A wait that lasts longer than this is reported.
    timeout: Duration,
    waiting: BTreeMap<Name, Wait>,
    has_changed: bool,
}

struct Wait {
    began: Instant,
    is_overdue: bool,
    next_poll: Instant,
    backoff: Backoff,
}

impl HandBack {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, waiting: BTreeMap::new(), has_changed: false }
    }

    pub fn set_waiting(&mut self, name: &Name, is_waiting: bool) {
        if !is_waiting {
            self.has_changed |= self.waiting.remove(name).is_some();
        } else if !self.waiting.contains_key(name) {
            let now = Instant::now();
            let wait = Wait { began: now, is_overdue: false, next_poll: now, backoff: POLL };
            self.waiting.insert(name.clone(), wait);
            self.has_changed = true;
        }
    }

    pub fn is_waiting(&self, name: &Name) -> bool {
        self.waiting.contains_key(name)
    }

    pub fn waiting(&self) -> BTreeSet<Name> {
        self.waiting.keys().cloned().collect()
    }

    /// Whether [`Self::waiting`] has changed since the last call.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    pub fn overdue(&self) -> usize {
        self.waiting.values().filter(|wait| wait.is_overdue).count()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.waiting.values().map(|wait| wait.next_poll).min()
    }

    /// The Services for which it is time to look at ovnkube's rows.
    pub fn take_due(&mut self) -> Vec<Name> {
        let now = Instant::now();
        let mut due: Vec<_> =
            self.waiting.iter_mut().filter(|(_, wait)| wait.next_poll <= now).collect();
        due.sort_by_key(|(_, wait)| wait.next_poll);
        due.truncate(MAX_SERVICES_PER_QUERY);
        for (name, wait) in &mut due {
            wait.next_poll = now + wait.backoff.next();
            if !wait.is_overdue && now - wait.began >= self.timeout {
                wait.is_overdue = true;
                warn!(
                    service = %name,
                    "Service {name}: ovnkube has had no current rows for it for {:?}; ours stay",
                    self.timeout
                );
            }
        }
        due.into_iter().map(|(name, _)| name.clone()).collect()
    }
}

/// What ovnkube has in NB for each of these Services.
pub async fn ovnkubes_vips(replica: &Replica, names: &[Name]) -> Result<Vec<Vips>, Error> {
    let conditions: Vec<_> = names.iter().map(ovnkube::rows_of_service).collect();
    let found = replica.select(LoadBalancer::TABLE, &conditions, &["vips", "protocol"]).await?;
    Ok(found.iter().map(|rows| rows.iter().flat_map(vips_in).collect()).collect())
}

fn vips_in(row: &Value) -> Vips {
    let protocol = Protocol::from_keyword(row["protocol"].as_str());
    // RFC 7047 spells a map as ["map", [[key, value], …]].
    let entries: Vec<(String, String)> =
        serde_json::from_value(row["vips"][1].clone()).unwrap_or_default();
    entries.into_iter().map(|(vip, backends)| OvnkubeVip { protocol, vip, backends }).collect()
}

/// Whether ovnkube's rows have none of the restricted ports that a Service has given up.
pub fn are_unpublished(name: &Name, vips: &Vips, view: View) -> bool {
    let freed = view.freed_ports(name);
    !vips.iter().any(|OvnkubeVip { protocol, vip, .. }| {
        let Ok(socket) = vip.parse::<SocketAddr>() else { return false };
        freed.contains(&Destination { socket, protocol: *protocol })
    })
}

/// Whether ovnkube's rows can take the place of the agent's. An ovnkube that has stalled may have rows
/// from before the hand-over, which lead to pods that are gone.
pub fn are_current(name: &Name, vips: &Vips, view: View) -> bool {
    let Resolved::Served(model) = view.resolve(name) else { return !vips.is_empty() };
    let endpoints = endpoint_addresses(name, view.state);
    let is_endpoint = |backend: &str| {
        let Ok(socket) = backend.parse::<SocketAddr>() else { return false };
        let family = Family::of(socket.ip());
        endpoints.contains(&socket.ip())
            || host_masquerade_address(&view.topology.masquerade_subnets, family) == socket.ip()
    };
    // ovnkube knows no port ranges, and no shares.
    let mut cluster_ips = model
        .frontends
        .iter()
        .filter(|served| served.frontend.kind.is_internal() && !served.frontend.is_for_ranges());
    let has_shares =
        view.state.controls_of(name).is_some_and(|controls| !controls.shares.is_empty());
    cluster_ips.all(|served| {
        let vip = served.cluster_ip.to_string();
        let lists: Vec<_> =
            vips.iter().filter(|entry| entry.vip == vip).map(|entry| &entry.backends).collect();
        let backends: Vec<_> = lists.iter().flat_map(|list| list.split_terminator(',')).collect();
        let backend_set = &served.inside.backend_set;
        let has_own_backends = !backend_set.otherwise.backends.is_empty() && !has_shares;
        let needs_backends = !backend_set.is_local && has_own_backends;
        let is_filled = !needs_backends || !backends.is_empty();
        !lists.is_empty() && is_filled && backends.into_iter().all(is_endpoint)
    })
}

fn endpoint_addresses(name: &Name, state: &State) -> HashSet<IpAddr> {
    let endpoints = state.own_slices_of(name).flat_map(|slice| &slice.endpoints);
    endpoints.map(|endpoint| endpoint.address).collect()
}
