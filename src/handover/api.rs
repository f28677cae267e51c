//! What Kubernetes stores of a hand-over and of an uninstall.

use std::collections::BTreeMap;

use crate::kube::object::{Invalid, Kind, Metadata, raw_object};
use crate::util::{Text, parse_bool};

/// The agent's label on a Service that is changing proxies. It is a label so that such Services can
/// be listed and watched.
pub const PHASE_LABEL: &str = "ovn-nb-agent/hand-over-phase";
/// With this annotation a user asks for a hand-over (`true`) or a hand-back (`false`).
pub const HAND_OVER_ANNOTATION: &str = "ovn-nb-agent/hand-over";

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
    /// From the agent to ovnkube.
    Back,
}

/// What a Service's labels and annotations mean for a hand-over.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct HandOverMetadata {
    pub phase: Option<Phase>,
    pub request: Option<Direction>,
    pub is_request_invalid: bool,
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
    pub fn parse(metadata: &Metadata) -> Self {
        let phases = [Phase::Requested, Phase::Preparing, Phase::Leaving, Phase::Returning];
        let phase = metadata.label(PHASE_LABEL);
        let annotation = metadata.annotation(HAND_OVER_ANNOTATION);
        let request = match annotation.and_then(|text| parse_bool(text.trim())) {
            Some(true) => Some(Direction::Over),
            Some(false) => Some(Direction::Back),
            None => None,
        };
        Self {
            phase: phases.into_iter().find(|known| Some(known.word()) == phase),
            request,
            is_request_invalid: annotation.is_some() && request.is_none(),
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
