//! The units of work, and the owners under which their rows are stored.

use std::fmt;

use compact_str::ToCompactString;

use crate::base::settings::Names;
use crate::base::{Name, Text};
use crate::nbdb::models::{
    Acl, AddressSet, LogicalRouterPort, LogicalRouterStaticRoute, LogicalSwitchPort, PortGroup, Qos,
};
use crate::nbdb::{Condition, KIND_KEY, Model, Owner};
use crate::topology::ovnkube;
use crate::topology::stored::SOURCE_RANGE_GROUP;

const SERVICE_KIND: &str = "Service";
pub const EGRESS_KIND: &str = "EgressService";
const SHARED_KIND: &str = "Cluster";
pub const NETWORK_KIND: &str = "Network";

pub fn service_owner(name: &Name) -> Owner {
    Owner { kind: SERVICE_KIND.into(), name: name.to_compact_string() }
}

pub fn egress_owner(name: &Name) -> Owner {
    Owner { kind: EGRESS_KIND.into(), name: name.to_compact_string() }
}

/// The owner of the rows that all Services share.
pub fn topology_owner() -> Owner {
    Owner { kind: SHARED_KIND.into(), name: "topology".into() }
}

/// The owner of the rows that the Services of a user-defined network share.
pub fn network_owner(network: &str) -> Owner {
    Owner { kind: NETWORK_KIND.into(), name: network.into() }
}

/// The owner of the rows that all egress services share.
pub fn shared_egress_owner() -> Owner {
    Owner { kind: SHARED_KIND.into(), name: "egress".into() }
}

/// Limits the large tables to the rows that the agent needs.
pub fn monitor_conditions(names: &Names) -> Vec<(&'static str, Condition)> {
    let ours = |kind: &str| Condition::Marked(KIND_KEY, kind.into());
    vec![
        (Acl::TABLE, ours(SERVICE_KIND)),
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
pub enum Work {
    Groups,
    Nodes,
    NoReroute,
    Network(Text),
    Egress(Name),
    Service(Name),
    /// Rows that are marked as the agent's, for an owner that cannot exist.
    Stray(Box<Owner>),
    Sweep,
}

impl Work {
    pub const SHARED: [Self; 4] = [Self::Groups, Self::Nodes, Self::NoReroute, Self::Sweep];

    /// The work that keeps this owner's rows.
    pub fn of(owner: &Owner) -> Self {
        match (owner.kind.as_str(), owner.name.parse()) {
            (SERVICE_KIND, Ok(name)) => Self::Service(name),
            (EGRESS_KIND, Ok(name)) => Self::Egress(name),
            (NETWORK_KIND, _) => Self::Network(owner.name.clone()),
            _ if *owner == shared_egress_owner() => Self::NoReroute,
            _ if *owner == topology_owner() => Self::Nodes,
            _ => Self::Stray(Box::new(owner.clone())),
        }
    }

    /// The Service that it is for.
    pub fn service(&self) -> Option<&Name> {
        match self {
            Self::Service(name) | Self::Egress(name) => Some(name),
            _ => None,
        }
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Groups => f.write_str("Shared groups"),
            Self::Nodes => f.write_str("Rows of nodes"),
            Self::Service(name) => write!(f, "Service {name}"),
            Self::NoReroute => f.write_str("Shared egress policies"),
            Self::Network(name) => write!(f, "Network {name}"),
            Self::Egress(name) => write!(f, "Egress service {name}"),
            Self::Stray(owner) => write!(f, "Rows marked {:?}", owner.to_string()),
            Self::Sweep => f.write_str("Unused groups"),
        }
    }
}
