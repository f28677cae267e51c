//! Namespaces. The agent reads only those with a network of their own, unless pools select by label.

use crate::kube::Labels;
use crate::kube::object::{Invalid, Kind, Metadata, raw_object};
use crate::ovnkube::keys::OWN_NETWORK_LABEL;

#[derive(Debug, Clone, PartialEq)]
pub struct Namespace {
    pub labels: Labels,
}

impl Namespace {
    pub fn has_own_network(&self) -> bool {
        self.labels.contains_key(OWN_NETWORK_LABEL)
    }
}

raw_object!();

impl Kind for Namespace {
    const KIND: &'static str = "Namespace";
    const GROUP: &'static str = "";
    const PLURAL: &'static str = "namespaces";
    const NAMESPACED: bool = false;
    const LABELLED: Option<&'static str> = Some(OWN_NETWORK_LABEL);
    type Raw = Raw;

    fn parse(raw: Raw) -> Result<Self, Invalid> {
        Ok(Self { labels: raw.metadata.labels.unwrap_or_default() })
    }
}
