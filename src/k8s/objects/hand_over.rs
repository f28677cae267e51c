//! What Kubernetes stores of a hand-over and of an uninstall.

use std::collections::BTreeMap;

use crate::base::{Text, parse_bool};
use crate::k8s::object::{Invalid, Kind, Metadata, raw_object};

/// The agent's label on a Service that is changing proxies. It is a label so that such Services can
/// be listed and watched.
pub const PHASE_LABEL: &str = "ovn-nb-agent/hand-over-phase";
/// With this annotation a user asks for a hand-over (`true`) or a hand-back (`false`).
pub const HAND_OVER_ANNOTATION: &str = "ovn-nb-agent/hand-over";
const FALLBACK_ANNOTATION: &str = "traffic-policy.network.alpha.openshift.io/local-with-fallback";
/// ovnkube's `unidling.HasIdleAt` takes an annotation of any domain that ends so.
const IDLED_SUFFIX: &str = "/idled-at";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Requested,
    Preparing,
    Leaving,
    Returning,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// From ovnkube to the agent.
    Over,
    Back,
}

/// What a Service's labels and annotations mean for a hand-over.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct HandOverMetadata {
    pub phase: Option<Phase>,
    pub request: Option<Direction>,
    pub is_request_invalid: bool,
    pub is_idled: bool,
    pub has_local_fallback: bool,
}

impl Phase {
    pub fn word(self) -> &'static str {
        match self {
            Self::Requested => "Requested",
            Self::Preparing => "Preparing",
            Self::Leaving => "Leaving",
            Self::Returning => "Returning",
        }
    }
}

impl HandOverMetadata {
    pub(super) fn parse(metadata: &Metadata) -> Self {
        let phases = [Phase::Requested, Phase::Preparing, Phase::Leaving, Phase::Returning];
        let phase = metadata.label(PHASE_LABEL);
        let request = metadata.annotation(HAND_OVER_ANNOTATION).map(|text| parse_bool(text.trim()));
        let mut annotations = metadata.annotations.iter().flat_map(BTreeMap::keys);
        Self {
            phase: phases.into_iter().find(|known| Some(known.word()) == phase),
            request: match request.flatten() {
                Some(true) => Some(Direction::Over),
                Some(false) => Some(Direction::Back),
                None => None,
            },
            is_request_invalid: request == Some(None),
            is_idled: annotations.any(|key| key.ends_with(IDLED_SUFFIX)),
            has_local_fallback: metadata.annotation(FALLBACK_ANNOTATION).is_some(),
        }
    }
}

raw_object!(data: Option<BTreeMap<Text, Text>>);

/// A Service that has [`PHASE_LABEL`], for an agent that does not watch all Services.
#[derive(Debug, Clone, PartialEq)]
pub struct MovingService;

impl Kind for MovingService {
    const KIND: &'static str = "Service";
    const GROUP: &'static str = "";
    const PLURAL: &'static str = "services";
    const LABELLED: Option<&'static str> = Some(PHASE_LABEL);
    type Raw = Raw;

    fn parse(_: Raw) -> Result<Self, Invalid> {
        Ok(Self)
    }
}

/// How far an uninstall has come. It is kept in a ConfigMap that Helm does not manage, so that a
/// rollback meets no field that the uninstall has changed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum UninstallStep {
    /// Every part works on, but nothing is handed over.
    HandingBack,
    /// Every part removes what it has made, and then idles.
    Cleaning,
}

impl UninstallStep {
    pub const CONFIG_MAP: &str = "ovn-nb-agent-uninstall";
    pub const KEY: &str = "step";

    pub fn word(self) -> &'static str {
        match self {
            Self::HandingBack => "HandingBack",
            Self::Cleaning => "Cleaning",
        }
    }
}

impl Kind for UninstallStep {
    const KIND: &'static str = "ConfigMap";
    const GROUP: &'static str = "";
    const PLURAL: &'static str = "configmaps";
    const FIELDS: Option<&'static str> = Some("metadata.name=ovn-nb-agent-uninstall");
    type Raw = Raw;

    fn parse(Raw { data, .. }: Raw) -> Result<Self, Invalid> {
        let word = data.unwrap_or_default().remove(Self::KEY).unwrap_or_default();
        if word == Self::Cleaning.word() { Ok(Self::Cleaning) } else { Ok(Self::HandingBack) }
    }
}
