//! Namespaces, which are read only to learn which have a network of their own.

use crate::k8s::object::{Invalid, Kind, Metadata, raw_object};

const OWN_NETWORK_LABEL: &str = "k8s.ovn.org/primary-user-defined-network";

#[derive(Debug, Clone, PartialEq)]
pub struct Namespace {
    pub has_own_network: bool,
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
        Ok(Self { has_own_network: raw.metadata.label(OWN_NETWORK_LABEL).is_some() })
    }
}
