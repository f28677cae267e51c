//! The warnings about the parts of a Service that are ignored or in conflict.

use std::net::IpAddr;

use super::api::{BACKENDS_ANNOTATION, PORTS_ANNOTATION};
use super::slots::MAX_SLOTS;
use super::source_ranges::MAX_SOURCE_RANGES;
use crate::cluster::{ALWAYS_PROGRAMMED_ANNOTATION, EJECTION_ANNOTATION, UnknownNetwork};
use crate::kube::Invalid;
use crate::util::net::Family;
use crate::util::{Name, Text};

/// OVN's limit on `affinity_timeout`.
pub const MAX_AFFINITY: u32 = 65_535;

#[derive(Debug, Clone, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Warning {
    #[error("{frontend} is not served: it goes to {winner}")]
    Conflict { frontend: String, winner: String },
    #[error("external IP {address} is not served: {why}")]
    ExternalIpRefused { address: IpAddr, why: String },
    #[error("{0} is not served: the Service has no {family} cluster IP", family = Family::of(*.0))]
    WrongFamily(IpAddr),
    #[error("spec.loadBalancerSourceRanges: {0:?} is not a CIDR, so it allows nobody")]
    InvalidSourceRange(Text),
    #[error("it has {0} source ranges, and those after the first {MAX_SOURCE_RANGES} allow nobody")]
    TooManySourceRanges(usize),
    #[error("its {0} ingress IP is closed to all, because none of its source ranges is {0}; {all} opens it", all = .0.everything())]
    ClosedFamily(Family),
    #[error(
        "the affinity timeout of {0} s is cut to {MAX_AFFINITY} s, the longest that OVN allows"
    )]
    AffinityClamped(u32),
    #[error("topology hints are ignored, because some ready endpoints have none")]
    HintsIncomplete,
    #[error("topology hints are ignored, because of --feature-gates")]
    HintsOff,
    #[error(
        "topology hints are ignored, because the Service does not ask for them: its annotation \
         service.kubernetes.io/topology-aware-hints, or else topology-mode, must be set and not Disabled"
    )]
    HintsNotAskedFor,
    #[error("no hint names zone {0}, so its nodes use all ready endpoints")]
    NoHintForZone(Text),
    #[error(
        "its ingress IPs refuse everyone on nodes whose management or external port is not in NB, \
         because source ranges cannot be enforced there"
    )]
    Unenforced,
    #[error("it is not served, because the user-defined network of its namespace is unknown: {0}")]
    UnknownNetwork(UnknownNetwork),
    #[error(
        "in local gateway mode its pods do not see outside clients' addresses, because on a \
         user-defined network that needs a NodePort, and an NB for each node"
    )]
    SourceNotKept,
    #[error("annotation {EJECTION_ANNOTATION} is neither true nor false, so it counts as false")]
    InvalidEjectionAnnotation,
    #[error(
        "annotation {ALWAYS_PROGRAMMED_ANNOTATION} is neither true nor false, so it counts as true"
    )]
    InvalidProgrammingAnnotation,
    #[error("{0}; its last valid value stays in force, if it has had one")]
    InvalidControl(Invalid),
    #[error(
        "annotation {BACKENDS_ANNOTATION}: the share of {service} goes to the others, because {why}"
    )]
    ShareUnused { service: Text, why: String },
    #[error(
        "{0} of its backends get no connections, because weights and hashing have only {MAX_SLOTS} slots to give"
    )]
    TooFewSlots(usize),
    #[error("annotation {PORTS_ANNOTATION} is not served at {address}: {why}")]
    RangesRefused { address: IpAddr, why: String },
    #[error(
        "in shared gateway mode its pods do not see the clients of its port ranges at {address}, because the egress of {sharer} uses that address"
    )]
    RangesMasqueraded { address: IpAddr, sharer: Name },
    #[error("{address} is served without direct server return, because {why}")]
    NoDirectReturn { address: IpAddr, why: DirectObstacle },
    #[error(
        "the nodes {0} share no link with a node that has an endpoint, so they serve without direct server return"
    )]
    OffLink(String),
    #[error("handing it over is unsafe: {0}")]
    UnsafeHandOver(&'static str),
    #[error("it has {0} more warnings")]
    More(usize),
}

impl Warning {
    /// The `reason` of the warning's Event.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Conflict { .. } => "AddressConflict",
            Self::ExternalIpRefused { .. } => "ExternalIPRefused",
            Self::WrongFamily(_) => "AddressFamilyMismatch",
            Self::InvalidSourceRange(_) | Self::TooManySourceRanges(_) | Self::Unenforced => {
                "SourceRangeIgnored"
            }
            Self::ClosedFamily(_) => "FamilyClosed",
            Self::InvalidEjectionAnnotation
            | Self::InvalidProgrammingAnnotation
            | Self::InvalidControl(_) => "InvalidAnnotation",
            Self::ShareUnused { .. } => "ShareUnused",
            Self::NoDirectReturn { .. } | Self::OffLink(_) => "NoDirectServerReturn",
            Self::TooFewSlots(_) => "TooFewSlots",
            Self::RangesRefused { .. } => "PortRangesRefused",
            Self::More(_) => "TooManyWarnings",
            Self::UnknownNetwork(_) => "HandOverRefused",
            Self::SourceNotKept | Self::RangesMasqueraded { .. } => "SourceNotKept",
            Self::UnsafeHandOver(_) => "HandOverUnsafe",
            Self::AffinityClamped(_) => "AffinityTimeoutClamped",
            Self::HintsIncomplete
            | Self::HintsOff
            | Self::HintsNotAskedFor
            | Self::NoHintForZone(_) => "HintsIgnored",
        }
    }
}

/// Why a Service is served without direct server return.
#[derive(Debug, Clone, PartialEq, Eq, Hash, thiserror::Error)]
pub enum DirectObstacle {
    #[error("the Service is on a user-defined network")]
    UserNetwork,
    #[error("its endpoint {0} is on no node")]
    EndpointOffNodes(IpAddr),
    #[error("the replies to its egress come to its port ranges")]
    RangesWithEgress,
    #[error("a node or another Service has that address too")]
    SharedAddress,
    #[error("the Service has more than {0} ingress IPs and external IPs")]
    TooManyAddresses(usize),
}
