//! What all kinds of object share, and the helpers that parse their fields.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::base::net;
use crate::base::text::cut_short;
use crate::base::{Name, Text, is_name, parse_bool};

/// The label by which a slice names its Service.
const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
/// The same on a slice that ovn-kubernetes mirrors for a user-defined network.
pub const MIRRORED_SERVICE_LABEL: &str = "k8s.ovn.org/service-name";
const TRIGGER_ANNOTATION: &str = "endpoints.kubernetes.io/last-change-trigger-time";

/// What is wrong with an object.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct Invalid {
    pub field: String,
    pub problem: String,
}

impl Invalid {
    pub fn new(field: impl Display, problem: impl Display) -> Self {
        Self {
            field: cut_short(&field.to_string()).into(),
            problem: cut_short(&problem.to_string()).into(),
        }
    }

    pub fn annotation(key: &str, problem: impl Display) -> Self {
        Self::new(format_args!("annotation {key}"), problem)
    }
}

/// A kind of object that the agent reads.
pub trait Kind: Clone + Debug + PartialEq + Send + Sync + 'static {
    const KIND: &'static str;
    const GROUP: &'static str;
    const VERSION: &'static str = "v1";
    const PLURAL: &'static str;
    const NAMESPACED: bool = true;
    /// Whether the kind comes from a CRD, which may be absent.
    const CUSTOM: bool = false;
    /// A label selector for the objects that are of interest.
    const LABELLED: Option<&'static str> = None;
    /// A field selector for them.
    const FIELDS: Option<&'static str> = None;

    /// The fields that are read, as the API spells them.
    type Raw: DeserializeOwned + AsRef<Metadata>;

    fn parse(raw: Self::Raw) -> Result<Self, Invalid>;
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: Text,
    pub namespace: Option<Text>,
    pub uid: Option<Text>,
    pub resource_version: Option<Text>,
    pub creation_timestamp: Option<Timestamp>,
    pub deletion_timestamp: Option<Text>,
    pub finalizers: Option<Vec<String>>,
    pub labels: Option<BTreeMap<Text, Text>>,
    pub annotations: Option<BTreeMap<Text, Text>>,
}

impl Metadata {
    pub fn label(&self, key: &str) -> Option<&str> {
        Some(self.labels.as_ref()?.get(key)?)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        Some(self.annotations.as_ref()?.get(key)?)
    }

    /// Reads an annotation that names something, and so may be repeated in messages.
    pub fn name_in(&self, key: &str) -> Option<Text> {
        self.annotation(key).map(cut_short)
    }

    /// In seconds since 1970. An object of unknown age counts as the youngest.
    pub fn created(&self) -> i64 {
        self.creation_timestamp.map_or(i64::MAX, |time| time.as_second())
    }

    /// Reads an annotation that is true or false, and false if absent.
    pub fn flag(&self, key: &str) -> Result<bool, Invalid> {
        let text = self.annotation(key).unwrap_or("false");
        parse_bool(text.trim()).ok_or_else(|| {
            Invalid::annotation(key, format_args!("{text:?} is neither true nor false"))
        })
    }

    /// Reads an annotation that is a list, with commas or spaces between, or in JSON.
    pub fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        let is_separator = |c: char| c.is_whitespace() || "[],\"".contains(c);
        self.annotation(key)
            .unwrap_or_default()
            .split(is_separator)
            .filter(|entry| !entry.is_empty())
    }

    /// Reads an annotation that holds JSON.
    pub fn json<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Invalid> {
        let read = |text| {
            let value: serde_json::Value = serde_json::from_str(text)
                .map_err(|error| Invalid::annotation(key, format_args!("not JSON: {error}")))?;
            serde_path_to_error::deserialize(value).map_err(|error| Invalid::annotation(key, error))
        };
        self.annotation(key).map(read).transpose()
    }
}

/// Declares the [`Kind::Raw`] of a kind: its metadata and the given fields.
macro_rules! raw_object {
    ($($field:ident: $type:ty),* $(,)?) => {
        #[derive(serde::Deserialize)]
        #[serde(rename_all = "camelCase")]
        pub struct Raw {
            metadata: Metadata,
            $($field: $type,)*
        }

        impl AsRef<Metadata> for Raw {
            fn as_ref(&self) -> &Metadata {
                &self.metadata
            }
        }
    };
}
pub(super) use raw_object;

/// An object that was read, whether or not it made sense.
#[derive(Debug, Clone)]
pub struct Object<K> {
    pub name: Name,
    pub uid: Text,
    pub version: Text,
    /// For a slice, when the change behind it happened.
    pub triggered: Option<Timestamp>,
    /// For a slice, its Service. It is known even if the rest is malformed.
    pub service: Option<Text>,
    pub value: Result<K, Box<Invalid>>,
}

impl<K> Object<K> {
    pub(super) fn map<T>(self, convert: impl Fn(K) -> T) -> Object<T> {
        let Self { name, uid, version, triggered, service, value } = self;
        Object { name, uid, version, triggered, service, value: value.map(convert) }
    }

    /// Its `resourceVersion` as a number, which is higher for a later write to its kind.
    pub fn revision(&self) -> u64 {
        self.version.parse().unwrap_or(0)
    }
}

impl<K: Kind> Object<K> {
    pub fn parse(raw: K::Raw) -> Self {
        let unparsed = Self::malformed(raw.as_ref(), Invalid::new("", ""));
        Self { value: K::parse(raw).map_err(Box::new), ..unparsed }
    }

    pub fn malformed(metadata: &Metadata, why: Invalid) -> Self {
        let given = metadata.namespace.as_deref().filter(|namespace| !namespace.is_empty());
        let namespace = if K::NAMESPACED { given.unwrap_or("default") } else { "" };
        Self {
            name: Name::new(namespace, &metadata.name),
            uid: metadata.uid.clone().unwrap_or_default(),
            triggered: metadata.annotation(TRIGGER_ANNOTATION).and_then(|time| time.parse().ok()),
            version: metadata.resource_version.clone().unwrap_or_default(),
            service: metadata
                .label(MIRRORED_SERVICE_LABEL)
                .or(metadata.label(SERVICE_NAME_LABEL))
                .map(Text::from),
            value: Err(Box::new(why)),
        }
    }
}

pub fn address(field: &str, text: &str) -> Result<IpAddr, Invalid> {
    net::parse_address(text)
        .ok_or_else(|| Invalid::new(field, format_args!("{text:?} is not an IP address")))
}

pub fn cidr(field: &str, text: &str) -> Result<IpNet, Invalid> {
    net::parse_cidr(text).ok_or_else(|| Invalid::new(field, format_args!("{text:?} is not a CIDR")))
}

pub fn port(field: &str, number: i64) -> Result<u16, Invalid> {
    let port = u16::try_from(number).ok().filter(|&port| port != 0);
    port.ok_or_else(|| Invalid::new(field, format_args!("{number} is not between 1 and 65535")))
}

pub fn at_most(field: &str, entries: usize, limit: usize) -> Result<(), Invalid> {
    match entries <= limit {
        true => Ok(()),
        false => {
            Err(Invalid::new(field, format_args!("{entries} entries pass the limit of {limit}")))
        }
    }
}

pub fn within<T: PartialOrd + Display>(
    field: &str,
    number: Option<T>,
    range: RangeInclusive<T>,
) -> Result<(), Invalid> {
    let Some(number) = number.filter(|it| !range.contains(it)) else { return Ok(()) };
    let (least, most) = range.into_inner();
    Err(Invalid::new(field, format_args!("{number} is not between {least} and {most}")))
}

/// Refuses what could not be the name of an interface.
pub fn names<'a>(field: &str, texts: impl IntoIterator<Item = &'a Text>) -> Result<(), Invalid> {
    let Some(text) = texts.into_iter().find(|text| !is_name(text)) else { return Ok(()) };
    Err(Invalid::new(
        field,
        format_args!("{text:?} has more than letters, digits, '-', '_' and '.'"),
    ))
}

/// Reads a word from a fixed list, whose first entry is the default.
pub fn word<T: Copy>(field: &str, text: Option<&str>, words: &[(&str, T)]) -> Result<T, Invalid> {
    let text = text.filter(|text| !text.is_empty()).unwrap_or(words[0].0);
    words.iter().find(|(word, _)| *word == text).map(|(_, value)| *value).ok_or_else(|| {
        let words: Vec<_> = words.iter().map(|(word, _)| *word).collect();
        Invalid::new(field, format_args!("{text:?} is not one of {}", words.join(", ")))
    })
}

pub fn protocol(field: &str, text: Option<&str>) -> Result<net::Protocol, Invalid> {
    use net::Protocol::*;
    word(field, text, &[("TCP", Tcp), ("UDP", Udp), ("SCTP", Sctp)])
}

/// Parses each member of a list that may be absent.
pub fn each<T, U, C: FromIterator<U>>(
    list: Option<Vec<T>>,
    parse: impl FnMut(T) -> Result<U, Invalid>,
) -> Result<C, Invalid> {
    list.into_iter().flatten().map(parse).collect()
}

/// Reads the `spec` of a custom resource, which its CRD may not have checked.
pub fn spec<T: DeserializeOwned>(value: serde_json::Value) -> Result<T, Invalid> {
    serde_path_to_error::deserialize(value)
        .map_err(|error| Invalid::new(format_args!("spec.{}", error.path()), error.inner()))
}
