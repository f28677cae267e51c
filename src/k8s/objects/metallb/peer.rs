//! `BGPPeer` and `BFDProfile`

use std::net::{IpAddr, Ipv4Addr};

use k8s_openapi::jiff::SignedDuration;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::resource::Spec;
use crate::base::Text;
use crate::k8s::object::{self, Invalid};
use crate::k8s::objects::password::Password;
use crate::k8s::selector::Selectors;

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BgpPeer {
    #[serde(rename = "myASN")]
    pub my_asn: u32,
    /// 0 is none.
    #[serde(rename = "peerASN")]
    pub peer_asn: u32,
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

    /// Its address or its interface.
    pub fn neighbor(&self) -> String {
        let interface = || self.interface.as_deref().unwrap_or_default().into();
        self.peer_address.map_or_else(interface, |address| address.to_string())
    }

    /// Whether its session has this address's family.
    pub fn carries(&self, address: IpAddr) -> bool {
        self.dual_stack_address_family
            || self.peer_address.is_none_or(|own| own.is_ipv4() == address.is_ipv4())
    }

    /// The hold time and the keepalive time. One gives the other.
    pub fn timers(&self) -> Option<(SignedDuration, SignedDuration)> {
        let hold = self.hold_time.or(self.keepalive_time.map(|it| it.saturating_mul(3)))?;
        Some((hold, self.keepalive_time.unwrap_or(hold / 3)))
    }

    fn mistake(&self) -> Option<(&'static str, &'static str)> {
        let has_one_asn = (self.peer_asn == 0) == self.dynamic_asn.is_some();
        let has_one_neighbor = self.peer_address.is_some() != self.interface.is_some();
        let is_hold_time = |hold: SignedDuration| matches!(hold.as_secs(), 0 | 3..=65_535);
        let (hold, keepalive) = self.timers().unwrap_or_default();
        [
            (self.my_asn == 0, "myASN", "it is missing"),
            (!has_one_asn, "peerASN", "give either this or dynamicASN"),
            (!has_one_neighbor, "peerAddress", "give either this or interface"),
            (self.ebgp_multi_hop && self.is_internal(), "ebgpMultiHop", "the peer is in this AS"),
            (!is_hold_time(hold), "holdTime", "give 0, or between 3 and 65535 s"),
            (keepalive > hold || keepalive.is_negative(), "keepaliveTime", "it must fit holdTime"),
            (
                self.password.is_some() && self.password_secret.is_some(),
                "password",
                "passwordSecret is set too",
            ),
        ]
        .into_iter()
        .find_map(|(is_wrong, field, why)| is_wrong.then_some((field, why)))
    }
}

impl Spec for BgpPeer {
    const KIND: &'static str = "BGPPeer";
    const PLURAL: &'static str = "bgppeers";
    const VERSION: &'static str = "v1beta2";
    /// `disableMP` asks for what is always so: a session has only its own family.
    const FOLLOWED: &'static str = "myASN peerASN dynamicASN peerAddress interface sourceAddress \
        peerPort holdTime keepaliveTime connectTime routerID nodeSelectors password passwordSecret \
        bfdProfile enableGracefulRestart ebgpMultiHop vrf dualStackAddressFamily disableMP";

    fn parse(spec: Value) -> Result<Self, Invalid> {
        let mut peer: Self = object::spec(spec)?;
        peer.password_secret.take_if(|secret| secret.name.is_empty());
        object::names("spec.interface", &peer.interface)?;
        object::names("spec.vrf", &peer.vrf)?;
        object::within("spec.connectTime", peer.connect_time.map(|it| it.as_secs()), 1..=65_535)?;
        match peer.mistake() {
            Some((field, why)) => Err(Invalid::new(format_args!("spec.{field}"), why)),
            None => Ok(peer),
        }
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
        object::within("spec.minimumTtl", timers.minimum_ttl, 1..=254).map(|()| timers)
    }
}
