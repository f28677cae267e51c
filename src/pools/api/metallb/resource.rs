//! What MetalLB's advertisements, peers, profiles and communities have in common.

use std::fmt::Debug;

use serde_json::{Value, json};

use crate::kube::object::{Invalid, Kind, Metadata, at_most, raw_object};

pub const GROUP: &str = "metallb.io";
/// While a resource's `spec` is wrong, this has the last good one, for any part that starts meanwhile.
pub const LAST_GOOD_SPEC_ANNOTATION: &str = "ovn-nb-agent/last-good-spec";
/// The limit for each list in a `spec`.
const MAX_ENTRIES: usize = 1000;

pub trait Spec: Clone + Debug + PartialEq + Send + Sync + 'static {
    const KIND: &'static str;
    const PLURAL: &'static str;
    const VERSION: &'static str = "v1beta1";
    /// The fields that the agent follows, with spaces between.
    const FOLLOWED: &'static str;

    fn parse(spec: Value) -> Result<Self, Invalid>;
}

#[derive(Debug, Clone, PartialEq)]
pub struct Resource<T> {
    pub created: i64,
    /// The `spec` in force, which is the last good one while there is an error.
    pub spec: Option<T>,
    /// The `spec` in force, as JSON.
    pub spec_json: Option<String>,
    /// The value of [`LAST_GOOD_SPEC_ANNOTATION`].
    pub recorded: Option<String>,
    pub error: Option<Invalid>,
    /// The fields that the agent does not follow.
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
        let recorded = metadata.annotation(LAST_GOOD_SPEC_ANNOTATION).map(String::from);
        let (good, error) = match parse_spec(spec) {
            Ok(good) => (Some(good), None),
            Err(error) => {
                let last = metadata.json(LAST_GOOD_SPEC_ANNOTATION).ok().flatten();
                (last.and_then(|spec| parse_spec(spec).ok()), Some(error))
            }
        };
        let (spec, spec_json) = good.unzip();
        Ok(Self { created: metadata.created(), spec, spec_json, recorded, error, ignored })
    }
}

/// Gives the parsed `spec`, and its JSON.
fn parse_spec<T: Spec>(spec: Value) -> Result<(T, String), Invalid> {
    for (key, value) in fields(&spec) {
        let entries = value.as_array().map_or(0, Vec::len);
        at_most(&format!("spec.{key}"), entries, MAX_ENTRIES)?;
    }
    let json = spec.to_string();
    Ok((T::parse(spec)?, json))
}

impl<T> Resource<T> {
    /// What [`LAST_GOOD_SPEC_ANNOTATION`] should be.
    pub fn desired_record(&self) -> Option<&String> {
        if self.error.is_some() { self.spec_json.as_ref() } else { None }
    }
}

/// Go's clients write some of the fields that are unset, and MetalLB takes them for absent.
pub fn without_empty_fields(spec: Option<Value>) -> Value {
    let mut spec = spec.unwrap_or(json!({}));
    if let Some(fields) = spec.as_object_mut() {
        fields.retain(|key, value| {
            let is_empty_secret = key == "passwordSecret" && *value == json!({});
            !value.is_null() && *value != "" && !is_empty_secret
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
