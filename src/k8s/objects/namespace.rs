//! Namespaces. Only those with a network of their own are read, unless pools select by label.

use crate::k8s::object::{Invalid, Kind, Metadata, raw_object};
use crate::k8s::selector::Labels;

const OWN_NETWORK_LABEL: &str = "k8s.ovn.org/primary-user-defined-network";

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
