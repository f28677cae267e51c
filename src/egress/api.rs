//! The two ways of asking for an egress service: annotations, and the `EgressService` resource.

use ipnet::IpNet;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::kube::Selector;
use crate::kube::object::{self, Invalid, Kind, Metadata, raw_object};
use crate::ovnkube::keys::{
    EGRESS_HOST_ANNOTATION, EGRESS_HOST_LABEL_PREFIX, EGRESS_REQUEST_ANNOTATION,
};
use crate::util::Text;
use crate::util::net::{Family, complement};
use crate::util::text::cut_short;

const EXCEPT_ANNOTATION: &str = "ovn-nb-agent/egress-except";
const ONLY_ANNOTATION: &str = "ovn-nb-agent/egress-only";
const FAIL_CLOSED_ANNOTATION: &str = "ovn-nb-agent/egress-fail-closed";
pub const LAST_GOOD_ANNOTATION: &str = "ovn-nb-agent/egress-last-good";

/// An ovnkube with its own egress services on removes, at each change of a node, every label with its prefix that it
/// has not set (`syncNode` in `egressservice_cluster_node.go`). So beside it, the agent's labels have this one.
pub const OWN_LABEL_PREFIX: &str = "egress-service.ovn-nb-agent/";

const MAX_EXCEPTIONS: usize = 5000;
/// Rows and rules list what is left alone, and each of these entries adds up to an address's length to that list.
const MAX_ONLY: usize = 128;

pub fn is_host_label(key: &str) -> bool {
    key.starts_with(EGRESS_HOST_LABEL_PREFIX) || key.starts_with(OWN_LABEL_PREFIX)
}

/// All that an egress service asks for. Its JSON form is stored in [`LAST_GOOD_ANNOTATION`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EgressRequest {
    pub node_selector: Selector,
    #[serde(rename = "sourceIPBy")]
    pub source: SourceIpBy,
    #[serde(skip_serializing_if = "Text::is_empty")]
    pub network: Text,
    /// The CIDRs of `egress-except`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<IpNet>,
    /// The only destinations to steer. If the list is empty, all are steered.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub only: Vec<IpNet>,
    pub fail_closed: bool,
    /// Whether an `EgressService` asks, and not the annotation.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub by_resource: bool,
}

impl EgressRequest {
    /// All destinations to leave alone: those of `except`, and those that `only` does not have.
    pub fn left_alone(&self) -> Vec<IpNet> {
        let mut left_alone = self.except.clone();
        if !self.only.is_empty() {
            left_alone.extend(
                Family::BOTH
                    .into_iter()
                    .flat_map(|family| complement(family.everything(), &self.only)),
            );
        }
        left_alone
    }

    /// Fails if a list is too long. Tenants can write the record of the last good request, so that needs this too.
    pub fn check_limits(&self) -> Result<(), Invalid> {
        object::at_most(
            &format!("annotation {EXCEPT_ANNOTATION}"),
            self.except.len(),
            MAX_EXCEPTIONS,
        )?;
        object::at_most(&format!("annotation {ONLY_ANNOTATION}"), self.only.len(), MAX_ONLY)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum SourceIpBy {
    #[default]
    #[serde(rename = "LoadBalancerIP", alias = "")]
    LoadBalancerIp,
    Network,
}

/// The egress annotations of a Service.
#[derive(Debug, Clone, PartialEq)]
pub struct EgressAnnotations {
    pub request: Option<Result<EgressRequest, Invalid>>,
    pub host: Option<Text>,
    pub options: Result<EgressOptions, Invalid>,
    pub last_good: Option<EgressRequest>,
}

/// The part of a request that only annotations can give, even if an `EgressService` gives the rest.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct EgressOptions {
    /// The CIDRs of `egress-except`.
    pub except: Vec<IpNet>,
    pub only: Vec<IpNet>,
    pub fail_closed: bool,
}

impl EgressOptions {
    fn parse(metadata: &Metadata) -> Result<Self, Invalid> {
        let only = subnets(metadata, ONLY_ANNOTATION, MAX_ONLY)?;
        // An empty list could mean "steer nothing" as well as "steer everything".
        if only.is_empty() && metadata.annotation(ONLY_ANNOTATION).is_some() {
            return Err(Invalid::annotation(ONLY_ANNOTATION, "it is empty"));
        }
        Ok(Self {
            except: subnets(metadata, EXCEPT_ANNOTATION, MAX_EXCEPTIONS)?,
            only,
            fail_closed: metadata.flag(FAIL_CLOSED_ANNOTATION)?,
        })
    }
}

/// The JSON in [`EGRESS_REQUEST_ANNOTATION`].
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Annotated {
    node_selector: Option<Selector>,
}

impl EgressAnnotations {
    /// Returns `None` if the Service has no egress annotation.
    pub fn parse(metadata: &Metadata) -> Option<Box<Self>> {
        let keys = [
            EGRESS_REQUEST_ANNOTATION,
            EGRESS_HOST_ANNOTATION,
            EXCEPT_ANNOTATION,
            ONLY_ANNOTATION,
            FAIL_CLOSED_ANNOTATION,
            LAST_GOOD_ANNOTATION,
        ];
        if keys.iter().all(|key| metadata.annotation(key).is_none()) {
            return None;
        }
        let request = match metadata.json::<Annotated>(EGRESS_REQUEST_ANNOTATION) {
            Ok(None) => None,
            Ok(Some(Annotated { node_selector })) => Some(Ok(EgressRequest {
                node_selector: node_selector.unwrap_or_default(),
                ..Default::default()
            })),
            Err(why) => Some(Err(why)),
        };
        Some(Box::new(Self {
            request,
            host: metadata.name_in(EGRESS_HOST_ANNOTATION),
            options: EgressOptions::parse(metadata),
            last_good: metadata.json(LAST_GOOD_ANNOTATION).ok().flatten(),
        }))
    }
}

fn subnets(metadata: &Metadata, key: &str, limit: usize) -> Result<Vec<IpNet>, Invalid> {
    let field = format!("annotation {key}");
    object::at_most(&field, metadata.list(key).count(), limit)?;
    metadata.list(key).map(|text| Ok(object::cidr(&field, text)?.trunc())).try_collect()
}

#[derive(Debug, Clone, PartialEq)]
pub struct EgressService {
    pub request: Result<EgressRequest, Invalid>,
    pub host: Option<Text>,
}

raw_object!(spec: Option<Value>, status: Option<Value>);

impl Kind for EgressService {
    const KIND: &'static str = "EgressService";
    const GROUP: &'static str = "k8s.ovn.org";
    const PLURAL: &'static str = "egressservices";
    const CUSTOM: bool = true;
    type Raw = Raw;

    fn parse(Raw { spec, status, .. }: Raw) -> Result<Self, Invalid> {
        let host = status
            .as_ref()
            .and_then(|status| status["host"].as_str())
            .filter(|host| !host.is_empty());
        Ok(Self {
            request: spec.map_or(Ok(EgressRequest::default()), object::spec),
            host: host.map(cut_short),
        })
    }
}
