//! What a host does with the traffic for a Service that reaches it before OVN.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use ipnet::IpNet;
use itertools::chain;
use serde::{Deserialize, Serialize};

use crate::cluster::Node;
use crate::egress;
use crate::services::path::{self, NodeFacts, Path, Paths, RangeReplies};
use crate::services::{HashOf, Model, Restricted, StillAsked};
use crate::util::RangesId;
use crate::util::net::{Destination, Family};
use crate::util::ports::{ANY_PORT, PortRanges};

/// Outside clients fall into this many shares, by their addresses.
pub const SHARES: usize = 64;

/// A user-defined network's number, or `None` for the default network.
pub type NetworkId = Option<u16>;

/// What the host does with the traffic for one address and port.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct HostFrontend {
    /// How many of the [`SHARES`] of what arrives on the gateway bridge are passed unchanged to
    /// the gateway router.
    pub steered_shares: usize,
    /// What the host does with all other traffic that arrives, on any interface.
    pub from_outside: Forwarding,
    pub from_host: Forwarding,
    /// The only clients allowed, where the host and not OVN sees them.
    pub sources: Option<RangesId>,
    /// The timeout of affinity in seconds, where the host chooses among the backends.
    pub affinity: Option<u32>,
    /// What picks the backend, where the host must pick the same one as every other host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub consistent_hash: Option<HashOf>,
    /// The ports of a frontend that is for ranges. Its key and its targets have no port.
    #[serde(default, skip_serializing_if = "PortRanges::is_empty")]
    pub port_ranges: PortRanges,
    pub network: NetworkId,
    /// The base-2 logarithm of the number of the Service's elements. Only a large Service has this.
    pub size_class: Option<u8>,
}

/// A Service with more elements than this is large.
const MAX_SMALL_SERVICE: usize = 1000;

/// One Service's frontends on a host, and the lists of source ranges that they name.
#[derive(Default)]
pub struct HostFrontends {
    pub frontends: Vec<(Destination, HostFrontend)>,
    pub source_ranges: BTreeMap<RangesId, Rc<[IpNet]>>,
    /// A Service has one list for each family, which is thus digested only once.
    ids: BTreeMap<Family, RangesId>,
}

impl HostFrontends {
    /// The frontends of a Service that the agent serves, on the node `name`. `egress` is the Service's own, if it has one.
    pub fn serving(model: &Model, egress: Option<&egress::Model>, name: &str, node: &Node) -> Self {
        let mut all = Self::default();
        let network = model.network.and_then(|network| network.id);
        if model.network.is_some() && network.is_none() {
            // ovn-kubernetes has not numbered the network yet, so there is no packet mark to route by.
            return all;
        }
        for served in &model.frontends {
            let family = served.frontend.family;
            let replies =
                egress.map_or(RangeReplies::Usual, |egress| egress.range_replies(name, family));
            let paths = path::on_host(model, served, NodeFacts::new(name, node), replies);
            let mut on_host = render_paths(paths);
            if on_host.only_filters() {
                continue;
            }
            on_host.network = network;
            if let Some(ranges) = &served.allowed_sources {
                on_host.sources = Some(all.add_ranges(family, ranges));
            }
            if on_host.targets().any(|&target| target != served.cluster_ip) {
                on_host.affinity = model.remembered_affinity();
                on_host.consistent_hash = model.consistent_hash;
            }
            if let Some(ranges) = &served.ranges {
                on_host.port_ranges = ranges.served.clone();
            }
            let destinations = served.frontend.destinations(node.node_port_addresses());
            all.frontends.extend(destinations.map(|destination| (destination, on_host.clone())));
            if replies == RangeReplies::ThroughThisHost
                && let (Some(egress), Some(address)) = (egress, served.frontend.address)
                && !served.frontend.kind.is_internal()
            {
                all.steer_reply_ports(address, &on_host.port_ranges, egress);
            }
        }
        all.with_size_class()
    }

    /// Steers the ports of some ranges that are also target ports. A pod's replies from those are not rerouted, so in
    /// shared gateway mode they pass only the gateway router.
    fn steer_reply_ports(&mut self, address: IpAddr, ranges: &PortRanges, egress: &egress::Model) {
        for &(protocol, port) in &egress.reply_ports {
            if ranges.contains(protocol, port) {
                let destination = Destination { socket: SocketAddr::new(address, port), protocol };
                self.frontends.push((
                    destination,
                    HostFrontend { steered_shares: SHARES, ..HostFrontend::default() },
                ));
            }
        }
    }

    /// The frontends of another proxy's Service, at which the host only drops barred clients.
    pub fn filtering(restricted: impl IntoIterator<Item = Restricted>) -> Self {
        let mut all = Self::default();
        for (destination, ranges) in restricted {
            let sources = Some(all.add_ranges(Family::of(destination.socket.ip()), &ranges));
            all.frontends.push((destination, HostFrontend { sources, ..HostFrontend::default() }));
        }
        all.with_size_class()
    }

    /// Frontends at which the host drops every client.
    pub fn closed(destinations: impl IntoIterator<Item = Destination>) -> Self {
        let nobody = Rc::<[IpNet]>::default();
        Self::filtering(destinations.into_iter().map(|destination| (destination, nobody.clone())))
    }

    /// What a frozen Service keeps of the frontends and the lists that it has.
    pub fn while_frozen<'a>(
        present: impl Iterator<Item = (Destination, &'a HostFrontend)>,
        present_ranges: BTreeMap<RangesId, Rc<[IpNet]>>,
        asked: &StillAsked,
        node: &Node,
    ) -> Self {
        let mut all = Self::default();
        if asked.restrictions.is_none() {
            all.source_ranges = present_ranges;
        }
        for (destination, frontend) in present {
            let Destination { socket, protocol } = destination;
            if !asked.frontend(Some(socket.ip()), protocol, socket.port()) {
                continue;
            }
            let mut kept = frontend.clone();
            for forwarding in [&mut kept.from_outside, &mut kept.from_host] {
                if let Forwarding::Masqueraded(targets) | Forwarding::Kept(targets) = forwarding {
                    targets.retain(|target| asked.backend(target.ip(), &node.masquerade_subnets));
                }
            }
            if let Some(restrictions) = &asked.restrictions {
                let allowed = restrictions.sources_for(destination);
                kept.sources =
                    allowed.map(|ranges| all.add_ranges(Family::of(socket.ip()), ranges));
                if socket.port() == ANY_PORT {
                    kept.port_ranges = restrictions.ranges[&socket.ip()].served.clone();
                }
            }
            all.frontends.push((destination, kept));
        }
        all
    }

    fn add_ranges(&mut self, family: Family, ranges: &Rc<[IpNet]>) -> RangesId {
        let id = *self.ids.entry(family).or_insert_with(|| RangesId::new(ranges));
        self.source_ranges.insert(id, ranges.clone());
        id
    }

    fn with_size_class(mut self) -> Self {
        let size: usize = self.frontends.iter().map(|(_, frontend)| frontend.element_count()).sum();
        if size > MAX_SMALL_SERVICE {
            for (_, frontend) in &mut self.frontends {
                frontend.size_class = Some(size.ilog2() as u8);
            }
        }
        self
    }
}

impl HostFrontend {
    /// Estimates how many nftables elements the frontend takes.
    fn element_count(&self) -> usize {
        const BESIDES_TARGETS_AND_SHARES: usize = 3;
        let keys = self.port_ranges.iter().count().max(1);
        keys * BESIDES_TARGETS_AND_SHARES + self.targets().count() + self.steered_shares % SHARES
    }

    pub fn targets(&self) -> impl Iterator<Item = &SocketAddr> {
        chain(self.from_outside.targets(), self.from_host.targets()).flatten()
    }

    /// Whether the host forwards nothing, and at most enforces source ranges.
    pub fn only_filters(&self) -> bool {
        self.from_outside == Forwarding::Untouched && self.from_host == Forwarding::Untouched
    }

    pub fn without_dnat(&self) -> Self {
        let strip = |forwarding: &Forwarding| match forwarding.targets() {
            Some([_, ..]) => Forwarding::Untouched,
            _ => forwarding.clone(),
        };
        Self {
            from_outside: strip(&self.from_outside),
            from_host: strip(&self.from_host),
            ..self.clone()
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum Forwarding {
    #[default]
    Untouched,
    /// The traffic goes untranslated to the node's switch, instead of to its gateway router.
    ViaManagementPort,
    /// The traffic is masqueraded and goes to one of these targets. It is rejected if there is none.
    Masqueraded(Vec<SocketAddr>),
    /// The traffic keeps its source and goes to one of these targets. It is rejected if there is none.
    Kept(Vec<SocketAddr>),
}

impl Forwarding {
    /// The targets of the DNAT, or `None` if the destination is not translated.
    pub fn targets(&self) -> Option<&[SocketAddr]> {
        match self {
            Self::Untouched | Self::ViaManagementPort => None,
            Self::Masqueraded(targets) | Self::Kept(targets) => Some(targets),
        }
    }
}

/// Renders the paths of one frontend.
fn render_paths(paths: Paths) -> HostFrontend {
    let Paths { from_host, from_outside } = paths;
    let steered_shares = match &from_outside {
        Path::GatewayRouter => SHARES,
        Path::Split { pods, hosts } => (SHARES * pods / (pods + hosts.len())).max(1),
        Path::Untouched
        | Path::Switch
        | Path::HostMasquerade(_)
        | Path::HostDnatKeepingSource(_)
        | Path::HostRejects => 0,
    };
    let unsteered = |path: &Path| match path {
        Path::Untouched | Path::GatewayRouter => Forwarding::Untouched,
        Path::Switch => Forwarding::ViaManagementPort,
        Path::HostMasquerade(targets) => Forwarding::Masqueraded(targets.clone()),
        Path::HostDnatKeepingSource(targets) | Path::Split { hosts: targets, .. } => {
            Forwarding::Kept(targets.clone())
        }
        Path::HostRejects => Forwarding::Masqueraded(Vec::new()),
    };
    // Only what arrives on the gateway bridge can be steered. Clients on other interfaces go the host's own way.
    let on_other_interfaces =
        if from_outside == Path::GatewayRouter { &from_host } else { &from_outside };
    HostFrontend {
        steered_shares,
        from_outside: unsteered(on_other_interfaces),
        from_host: unsteered(&from_host),
        ..HostFrontend::default()
    }
}
