//! `BGPPeer` and `BFDProfile`

use std::net::{IpAddr, Ipv4Addr};

use k8s_openapi::jiff::SignedDuration;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::resource::Spec;
use crate::kube::Selectors;
use crate::kube::object::{self, Invalid};
use crate::pools::api::password::Password;
use crate::util::Text;

const KEEPALIVES_PER_HOLD_TIME: i32 = 3;

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BgpPeer {
    #[serde(rename = "myASN")]
    pub my_asn: u32,
    /// An AS number of 0 means that none is set.
    #[serde(rename = "peerASN")]
    pub peer_asn: u32,
    /// The AS number that this session alone shows in place of `my_asn`.
    #[serde(rename = "localASN")]
    pub local_asn: Option<u32>,
    #[serde(rename = "dynamicASN")]
    pub dynamic_asn: Option<DynamicAsn>,
    pub peer_address: Option<IpAddr>,
    pub interface: Option<Text>,
    pub source_address: Option<IpAddr>,
    pub peer_port: Option<u16>,
    hold_time: Option<SignedDuration>,
    keepalive_time: Option<SignedDuration>,
    pub connect_time: Option<SignedDuration>,
    #[serde(rename = "routerID")]
    pub router_id: Option<Ipv4Addr>,
    pub node_selectors: Selectors,
    pub password: Option<Password>,
    pub password_secret: Option<SecretReference>,
    pub bfd_profile: Option<Text>,
    pub enable_graceful_restart: bool,
    pub ebgp_multi_hop: bool,
    pub vrf: Option<Text>,
    pub dual_stack_address_family: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DynamicAsn {
    Internal,
    External,
}

/// MetalLB and frr-k8s each look in their own namespace, whatever this says.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SecretReference {
    pub name: Text,
    pub namespace: Text,
}

impl BgpPeer {
    pub fn is_internal(&self) -> bool {
        self.peer_asn == self.my_asn || self.dynamic_asn == Some(DynamicAsn::Internal)
    }

    /// The peer's address, or else its interface.
    pub fn neighbor(&self) -> String {
        match self.peer_address {
            Some(address) => address.to_string(),
            None => self.interface.as_deref().unwrap_or_default().into(),
        }
    }

    /// Whether the peer's session has this address's family.
    pub fn carries(&self, address: IpAddr) -> bool {
        self.dual_stack_address_family
            || self.peer_address.is_none_or(|own| own.is_ipv4() == address.is_ipv4())
    }

    /// The hold time and the keepalive time. If only one is set, the other follows from it.
    pub fn timers(&self) -> Option<(SignedDuration, SignedDuration)> {
        let hold = match self.hold_time {
            Some(hold) => hold,
            None => self.keepalive_time?.saturating_mul(KEEPALIVES_PER_HOLD_TIME),
        };
        Some((hold, self.keepalive_time.unwrap_or(hold / KEEPALIVES_PER_HOLD_TIME)))
    }

    fn validate(&self) -> Result<(), Invalid> {
        let invalid = |field: &str, why: &str| Err(Invalid::new(format_args!("spec.{field}"), why));
        if self.my_asn == 0 {
            return invalid("myASN", "it is missing");
        }
        let has_peer_asn = self.peer_asn != 0;
        if has_peer_asn == self.dynamic_asn.is_some() {
            return invalid("peerASN", "give either this or dynamicASN");
        }
        if self.peer_address.is_some() == self.interface.is_some() {
            return invalid("peerAddress", "give either this or interface");
        }
        if self.ebgp_multi_hop && self.is_internal() {
            return invalid("ebgpMultiHop", "the peer is in this AS");
        }
        // FRR would refuse the node's whole configuration.
        if self.local_asn.is_some() && self.is_internal() {
            return invalid("localASN", "the peer is in this AS");
        }
        let (hold, keepalive) = self.timers().unwrap_or_default();
        if !matches!(hold.as_secs(), 0 | 3..=65_535) {
            return invalid("holdTime", "give 0, or between 3 and 65535 s");
        }
        if keepalive > hold || keepalive.is_negative() {
            return invalid("keepaliveTime", "it must fit holdTime");
        }
        if self.password.is_some() && self.password_secret.is_some() {
            return invalid("password", "passwordSecret is set too");
        }
        Ok(())
    }
}

impl Spec for BgpPeer {
    const KIND: &'static str = "BGPPeer";
    const PLURAL: &'static str = "bgppeers";
    const VERSION: &'static str = "v1beta2";
    /// `disableMP` asks for what is always so: a session has only its own family.
    const FOLLOWED: &'static str = "myASN peerASN localASN dynamicASN peerAddress interface \
        sourceAddress peerPort holdTime keepaliveTime connectTime routerID nodeSelectors password passwordSecret \
        bfdProfile enableGracefulRestart ebgpMultiHop vrf dualStackAddressFamily disableMP";

    fn parse(spec: Value) -> Result<Self, Invalid> {
        let mut peer: Self = object::spec(spec)?;
        peer.password_secret.take_if(|secret| secret.name.is_empty());
        peer.local_asn.take_if(|asn| [0, peer.my_asn].contains(asn));
        object::names("spec.interface", &peer.interface)?;
        object::names("spec.vrf", &peer.vrf)?;
        let connect_seconds = peer.connect_time.map(|time| time.as_secs());
        object::within("spec.connectTime", connect_seconds, 1..=65_535)?;
        peer.validate()?;
        Ok(peer)
    }
}

/// The `spec` of a `BFDProfile`. frr-k8s has the same fields.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BfdTimers {
    receive_interval: Option<u32>,
    transmit_interval: Option<u32>,
    detect_multiplier: Option<u32>,
    echo_interval: Option<u32>,
    echo_mode: bool,
    passive_mode: bool,
    minimum_ttl: Option<u32>,
}

impl Spec for BfdTimers {
    const KIND: &'static str = "BFDProfile";
    const PLURAL: &'static str = "bfdprofiles";
    const FOLLOWED: &'static str = "receiveInterval transmitInterval detectMultiplier echoInterval \
        echoMode passiveMode minimumTtl";

    fn parse(spec: Value) -> Result<Self, Invalid> {
        let timers: Self = object::spec(spec)?;
        object::within("spec.receiveInterval", timers.receive_interval, 10..=60_000)?;
        object::within("spec.transmitInterval", timers.transmit_interval, 10..=60_000)?;
        object::within("spec.echoInterval", timers.echo_interval, 10..=60_000)?;
        object::within("spec.detectMultiplier", timers.detect_multiplier, 2..=255)?;
        object::within("spec.minimumTtl", timers.minimum_ttl, 1..=254)?;
        Ok(timers)
    }
}
