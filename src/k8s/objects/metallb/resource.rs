//! What MetalLB's advertisements, peers, profiles and communities have in common.

use std::fmt::Debug;

use serde_json::{Value, json};

use crate::k8s::object::{Invalid, Kind, Metadata, at_most, raw_object};

pub const GROUP: &str = "metallb.io";
/// For each list in a `spec`.
const MOST_ENTRIES: usize = 1000;

pub trait Spec: Clone + Debug + PartialEq + Send + Sync + 'static {
    const KIND: &'static str;
    const PLURAL: &'static str;
    const VERSION: &'static str = "v1beta1";
    /// The fields that are followed, with spaces between.
    const FOLLOWED: &'static str;

    fn parse(spec: Value) -> Result<Self, Invalid>;
}

#[derive(Debug, Clone, PartialEq)]
pub struct Resource<T> {
    pub created: i64,
    /// While there is an error, the last good one that this process saw.
    pub spec: Option<T>,
    pub error: Option<Invalid>,
    /// The fields that are not followed.
    pub ignored: Vec<String>,
}

raw_object!(spec: Option<Value>);

impl<T: Spec> Kind for Resource<T> {
    const KIND: &'static str = T::KIND;
    const GROUP: &'static str = GROUP;
    const VERSION: &'static str = T::VERSION;
    const PLURAL: &'static str = T::PLURAL;
    const CUSTOM: bool = true;
    type Raw = Raw;

    fn parse(Raw { metadata, spec }: Raw) -> Result<Self, Invalid> {
        let spec = without_empty_fields(spec);
        let ignored = ignored_fields(&spec, T::FOLLOWED);
        let is_bounded = fields(&spec).try_for_each(|(key, value)| {
            at_most(&format!("spec.{key}"), value.as_array().map_or(0, Vec::len), MOST_ENTRIES)
        });
        let spec = is_bounded.and_then(|()| T::parse(spec));
        Ok(Self {
            created: metadata.created(),
            error: spec.clone().err(),
            spec: spec.ok(),
            ignored,
        })
    }
}

/// Go's clients write some of the fields that are unset, and MetalLB takes them for absent.
pub fn without_empty_fields(spec: Option<Value>) -> Value {
    let mut spec = spec.unwrap_or(json!({}));
    if let Some(fields) = spec.as_object_mut() {
        fields.retain(|key, value| {
            !value.is_null() && *value != "" && (key != "passwordSecret" || *value != json!({}))
        });
    }
    spec
}

pub fn ignored_fields(spec: &Value, followed: &str) -> Vec<String> {
    let ignored = fields(spec).filter(|(key, _)| !followed.split(' ').any(|field| field == *key));
    ignored.map(|(key, _)| format!("spec.{key}")).collect()
}

fn fields(spec: &Value) -> impl Iterator<Item = (&String, &Value)> {
    spec.as_object().into_iter().flatten()
}
