//! The keys by which NB is reconciled, and the rows that are monitored for them.

use std::fmt;

use crate::nbdb::models::{
    Acl, AddressSet, LogicalRouterPort, LogicalRouterStaticRoute, LogicalSwitchPort, Meter,
    PortGroup, Qos,
};
use crate::nbdb::{Condition, KIND_KEY, Model, Owner};
use crate::ovnkube::{self, Names};
use crate::services::on_demand::Trap;
use crate::topology::stored::{
    EGRESS_KIND, NETWORK_KIND, SERVICE_KIND, SHARED_KIND, SOURCE_RANGE_GROUP, shared_egress_owner,
    topology_owner, trap_sets_owner, traps_owner,
};
use crate::util::{Name, Text};

/// Limits the large tables to the rows that the agent needs.
pub fn monitor_conditions(names: &Names) -> Vec<(&'static str, Condition)> {
    let ours = |kind: &str| Condition::Marked(KIND_KEY, kind.into());
    vec![
        (Acl::TABLE, ours(SERVICE_KIND)),
        (Acl::TABLE, ours(SHARED_KIND)),
        (Meter::TABLE, ours(SERVICE_KIND)),
        (Meter::TABLE, ours(SHARED_KIND)),
        (Qos::TABLE, ours(EGRESS_KIND)),
        (AddressSet::TABLE, ours(SHARED_KIND)),
        (AddressSet::TABLE, ours(EGRESS_KIND)),
        (LogicalRouterStaticRoute::TABLE, ours(SHARED_KIND)),
        (LogicalRouterPort::TABLE, Condition::Named(ovnkube::join_port(names))),
        (PortGroup::TABLE, Condition::Named(SOURCE_RANGE_GROUP.into())),
        (PortGroup::TABLE, ours(NETWORK_KIND)),
        (LogicalSwitchPort::TABLE, ovnkube::not_a_pod_port()),
    ]
}

/// Rows that are decided and committed together, in the order in which a full sync takes them.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum ReconcileKey {
    Groups,
    Nodes,
    NoReroute,
    Network(Text),
    Traps,
    Egress(Name),
    Service(Name),
    /// A trap whose Service may have given up that address or NodePort.
    Trap(Trap),
    /// Rows that are marked as the agent's, for an owner that cannot exist.
    Stray(Box<Owner>),
    Sweep,
}

impl ReconcileKey {
    pub const SHARED: [Self; 5] =
        [Self::Groups, Self::Nodes, Self::NoReroute, Self::Traps, Self::Sweep];

    /// The key that reconciles this owner's rows.
    pub fn from_owner(owner: &Owner) -> Self {
        match (owner.kind.as_str(), owner.name.parse()) {
            (SERVICE_KIND, Ok(name)) => Self::Service(name),
            (EGRESS_KIND, Ok(name)) => Self::Egress(name),
            (NETWORK_KIND, _) => Self::Network(owner.name.clone()),
            _ if *owner == shared_egress_owner() => Self::NoReroute,
            _ if *owner == topology_owner() => Self::Nodes,
            _ if *owner == traps_owner() || *owner == trap_sets_owner() => Self::Traps,
            _ => Self::Stray(Box::new(owner.clone())),
        }
    }

    /// The Service that this key is for.
    pub fn service(&self) -> Option<&Name> {
        match self {
            Self::Service(name) | Self::Egress(name) => Some(name),
            _ => None,
        }
    }
}

impl fmt::Display for ReconcileKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Groups => f.write_str("Shared groups"),
            Self::Nodes => f.write_str("Rows of nodes"),
            Self::Service(name) => write!(f, "Service {name}"),
            Self::NoReroute => f.write_str("Shared egress policies"),
            Self::Network(name) => write!(f, "Network {name}"),
            Self::Egress(name) => write!(f, "Egress service {name}"),
            Self::Stray(owner) => write!(f, "Rows marked {:?}", owner.to_string()),
            Self::Traps => f.write_str("Shared rows of traps"),
            Self::Trap(Trap::Address(address)) => write!(f, "Trap for {address}"),
            Self::Trap(Trap::NodePort(family, port)) => {
                write!(f, "Trap for NodePort {port} ({family})")
            }
            Self::Sweep => f.write_str("Unused groups"),
        }
    }
}
