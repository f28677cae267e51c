//! `ServiceL2Status`, `ServiceBGPStatus` and `ConfigurationState`, as far as the agent has written them.

use serde_json::Value;

use super::frr::MANAGED;
use super::resource::GROUP;
use crate::kube::object::{Invalid, Kind, Metadata, raw_object};

raw_object!(status: Option<Value>);

/// A kind of object that has nothing but a status.
pub trait StatusKind: Kind {
    /// The status as JSON. Text takes a fraction of a [`Value`]'s memory, and there may be many.
    fn status(&self) -> &str;
}

macro_rules! status_kind {
    ($name:ident, $kind:literal, $plural:literal) => {
        #[derive(Debug, Clone, PartialEq)]
        pub struct $name(String);

        impl Kind for $name {
            const KIND: &'static str = $kind;
            const GROUP: &'static str = GROUP;
            const VERSION: &'static str = "v1beta1";
            const PLURAL: &'static str = $plural;
            const CUSTOM: bool = true;
            const LABELLED: Option<&'static str> = Some(MANAGED);
            type Raw = Raw;

            fn parse(raw: Raw) -> Result<Self, Invalid> {
                Ok(Self(raw.status.unwrap_or_default().to_string()))
            }
        }

        impl StatusKind for $name {
            fn status(&self) -> &str {
                &self.0
            }
        }
    };
}

status_kind!(ServiceL2Status, "ServiceL2Status", "servicel2statuses");
status_kind!(ServiceBgpStatus, "ServiceBGPStatus", "servicebgpstatuses");
status_kind!(ConfigurationState, "ConfigurationState", "configurationstates");
