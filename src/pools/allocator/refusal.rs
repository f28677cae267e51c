//! Why a Service does not get what it asks of a pool.

use std::net::IpAddr;

use crate::cluster::FrontendKind;
use crate::kube::Invalid;
use crate::util::net::Family;
use crate::util::{Name, Text};

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(Invalid),
    #[error("it names a pool, but its loadBalancerClass {0} gives it to another implementation")]
    OtherClass(Text),
    #[error("there is no {0} {1}")]
    UnknownPool(&'static str, Text),
    #[error("it asks for {0}, which is in no IPAddressPool")]
    InNoPool(IpAddr),
    #[error("its address {0} is in no IPAddressPool, so it is left to whoever gave it")]
    Foreign(IpAddr),
    #[error("it must ask for one address in each family that it has a cluster IP in")]
    OtherFamilies,
    #[error("it names no pool, and none that assigns unasked has an {0} address for it")]
    NoPool(Family),
    #[error("pool {0} gives it no address: {1}")]
    Closed(Name, String),
    #[error("pool {0} has no {1} range")]
    NoRange(Name, Family),
    #[error("pool {0} has no free {1} address")]
    Full(Name, Family),
    #[error("{0} is outside pool {1}")]
    Outside(IpAddr, Name),
    #[error("{0} is an address of node {1}")]
    OfNode(IpAddr, Text),
    #[error("{0} is the nodes' gateway")]
    OfGateway(IpAddr),
    #[error("something on the nodes' network answers ARP or NDP for {0}")]
    Answered(IpAddr),
    #[error("{address} is the {kind} of Service {holder}")]
    InUse { address: IpAddr, kind: FrontendKind, holder: Name },
    #[error("it asks for {0}, but has no cluster IP of that family")]
    WrongFamily(IpAddr),
    #[error("{address} is held by {holder} and cannot be shared: {why}")]
    Taken { address: IpAddr, holder: Name, why: String },
    #[error("port {port} on {address} is not served, because {holder} had it first")]
    PortInUse { address: IpAddr, port: String, holder: Name },
}

impl Refusal {
    /// The `reason` of the Event that reports this refusal.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Invalid(_)
            | Self::OfNode(..)
            | Self::OfGateway(_)
            | Self::Answered(_)
            | Self::InUse { .. }
            | Self::OtherClass(_)
            | Self::OtherFamilies
            | Self::WrongFamily(_) => "InvalidAddressRequest",
            Self::UnknownPool(..) | Self::NoPool(_) | Self::Closed(..) | Self::NoRange(..) => {
                "PoolUnavailable"
            }
            Self::Full(..) => "PoolFull",
            Self::Outside(..) | Self::InNoPool(_) | Self::Foreign(_) => "AddressOutsidePool",
            Self::Taken { .. } | Self::PortInUse { .. } => "SharingRefused",
        }
    }
}
