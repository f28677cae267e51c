//! What is ignored or in conflict.

use std::net::IpAddr;

use itertools::Itertools;

use super::Subject;
use super::backends::{Candidates, Rule};
use super::routes::Route;
use super::rows::LONGEST_AFFINITY;
use crate::nbdb::Text;
use crate::net::Family;
use crate::settings::Served;
use crate::topology::Topology;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Warning {
    #[error("{frontend} is not served: it goes to {winner}")]
    Conflict { frontend: String, winner: String },
    #[error("external IP {address} is not served: {why}")]
    ExternalIpRefused { address: IpAddr, why: String },
    #[error("{0} is not served: the Service has no {family} cluster IP", family = Family::of(*.0))]
    WrongFamily(IpAddr),
    #[error("spec.loadBalancerSourceRanges: {0:?} is not a CIDR, so it allows nobody")]
    InvalidSourceRange(Text),
    #[error(
        "the affinity timeout of {0} s is cut to {LONGEST_AFFINITY} s, the longest that OVN allows"
    )]
    AffinityClamped(u32),
    #[error("topology hints are ignored, because some ready endpoints have none")]
    HintsIncomplete,
    #[error("topology hints are ignored, because of --feature-gates")]
    HintsOff,
    #[error("no hint names zone {0}, so its nodes use all ready endpoints")]
    NoHintForZone(Text),
    #[error(
        "its ingress IPs refuse everyone on nodes whose management or external port is not in NB, \
         because source ranges cannot be enforced there"
    )]
    Unguarded,
    #[error(
        "it is not served, because its namespace is on a user-defined network; \
         remove its service-proxy-name label"
    )]
    OwnNetwork,
    #[error("handing it over is unsafe: {0}")]
    UnsafeHandOver(&'static str),
}

impl Warning {
    /// The `reason` of its Event.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Conflict { .. } => "AddressConflict",
            Self::ExternalIpRefused { .. } => "ExternalIPRefused",
            Self::WrongFamily(_) => "AddressFamilyMismatch",
            Self::InvalidSourceRange(_) | Self::Unguarded => "SourceRangeIgnored",
            Self::OwnNetwork => "HandOverRefused",
            Self::UnsafeHandOver(_) => "HandOverUnsafe",
            Self::AffinityClamped(_) => "AffinityTimeoutClamped",
            Self::HintsIncomplete | Self::HintsOff | Self::NoHintForZone(_) => "HintsIgnored",
        }
    }
}

/// The warnings that depend neither on rivals nor on the topology.
pub fn general(subject: Subject) -> impl Iterator<Item = Warning> {
    let service = subject.service;
    let hazard = match (subject.name.namespace.as_str(), subject.name.name.as_str()) {
        ("default", "kubernetes") => Some("the agent can lock itself out of the API server"),
        ("kube-system", "kube-dns") | ("openshift-dns", "dns-default") => {
            Some("KubeVirt and user-defined networks need ovnkube's rows for it")
        }
        _ => None,
    };
    let foreign = service.addresses().filter(|&address| !service.has_family(Family::of(address)));
    let ports = service.ports.iter().cartesian_product(service.cluster_ips.iter());
    let hints = ports.into_iter().find_map(|(port, &address)| {
        match Candidates::of(subject, port, Family::of(address)).fallback() {
            Rule::HintsIncomplete(_) => Some(Warning::HintsIncomplete),
            Rule::HintsOff => Some(Warning::HintsOff),
            _ => None,
        }
    });
    (foreign.map(Warning::WrongFamily))
        .chain(service.source_ranges.invalid.iter().cloned().map(Warning::InvalidSourceRange))
        .chain(
            service
                .affinity
                .filter(|&seconds| seconds > LONGEST_AFFINITY)
                .map(Warning::AffinityClamped),
        )
        .chain(hints)
        .chain(
            hazard
                .filter(|_| subject.settings.services == Served::Labelled)
                .map(Warning::UnsafeHandOver),
        )
}

pub fn of_routes(routes: &[Route], topology: &Topology) -> impl Iterator<Item = Warning> {
    let by = |rule| routes.iter().filter(move |route| route.selection.rule == rule);
    let unhinted = topology
        .zones
        .iter()
        .filter(move |(_, sites)| by(Rule::NoHintHere).any(|route| !route.on.of(sites).is_empty()));
    unhinted
        .map(|(zone, _)| Warning::NoHintForZone(zone.clone()))
        .chain(by(Rule::Unguarded).next().map(|_| Warning::Unguarded))
}
