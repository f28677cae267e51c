//! What all kinds of object share, and the functions that parse their fields.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::util::text::cut_short;
use crate::util::{Name, Text, is_name, net, parse_bool};

/// What is wrong with an object.
#[derive(Debug, Clone, PartialEq, Eq, Hash, thiserror::Error)]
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
    /// A field selector for the objects that are of interest.
    const FIELDS: Option<&'static str> = None;

    /// The fields that are read, as the API spells them.
    type Raw: DeserializeOwned + AsRef<Metadata>;

    fn parse(raw: Self::Raw) -> Result<Self, Invalid>;

    /// The name of the object that this one belongs to, as an EndpointSlice does to its Service.
    fn parent(_: &Metadata) -> Option<Text> {
        None
    }

    /// When the change happened that led to this version of the object, if the kind records that.
    fn trigger_time(_: &Metadata) -> Option<Timestamp> {
        None
    }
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

    /// The creation time in seconds since 1970. An object of unknown age counts as the youngest.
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

    /// Reads an annotation that is a list.
    pub fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        split_list(self.annotation(key).unwrap_or_default())
    }

    /// Reads an annotation that holds JSON.
    pub fn json<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Invalid> {
        let Some(text) = self.annotation(key) else { return Ok(None) };
        let value: serde_json::Value = serde_json::from_str(text)
            .map_err(|error| Invalid::annotation(key, format_args!("not JSON: {error}")))?;
        let parsed: T = serde_path_to_error::deserialize(value)
            .map_err(|error| Invalid::annotation(key, error))?;
        Ok(Some(parsed))
    }
}

/// The entries of a list that has commas or spaces between them, or is in JSON.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    let is_separator = |c: char| c.is_whitespace() || "[],\"".contains(c);
    text.split(is_separator).filter(|entry| !entry.is_empty())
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
pub(crate) use raw_object;

/// An object that was read, whether or not it made sense.
#[derive(Debug, Clone)]
pub struct Object<K> {
    pub name: Name,
    pub uid: Text,
    pub version: Text,
    /// See [`Kind::trigger_time`].
    pub triggered: Option<Timestamp>,
    /// See [`Kind::parent`]. It is known even if the rest is malformed.
    pub parent: Option<Text>,
    pub value: Result<K, Box<Invalid>>,
}

impl<K> Object<K> {
    pub fn map<T>(self, convert: impl Fn(K) -> T) -> Object<T> {
        let Self { name, uid, version, triggered, parent, value } = self;
        Object { name, uid, version, triggered, parent, value: value.map(convert) }
    }

    /// The object's `resourceVersion` as a number, which is higher for a later write to its kind.
    pub fn revision(&self) -> u64 {
        self.version.parse().unwrap_or(0)
    }
}

impl<K: Kind> Object<K> {
    pub fn parse(raw: K::Raw) -> Self {
        // Parsing consumes `raw`, so the metadata is copied first, with a placeholder for the value.
        let unparsed = Self::malformed(raw.as_ref(), Invalid::new("", ""));
        Self { value: K::parse(raw).map_err(Box::new), ..unparsed }
    }

    pub fn malformed(metadata: &Metadata, why: Invalid) -> Self {
        let given = metadata.namespace.as_deref().filter(|namespace| !namespace.is_empty());
        let namespace = if K::NAMESPACED { given.unwrap_or("default") } else { "" };
        Self {
            name: Name::new(namespace, &metadata.name),
            uid: metadata.uid.clone().unwrap_or_default(),
            triggered: K::trigger_time(metadata),
            version: metadata.resource_version.clone().unwrap_or_default(),
            parent: K::parent(metadata),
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
    match u16::try_from(number) {
        Ok(port) if port != 0 => Ok(port),
        _ => Err(Invalid::new(field, format_args!("{number} is not between 1 and 65535"))),
    }
}

pub fn at_most(field: &str, entries: usize, limit: usize) -> Result<(), Invalid> {
    if entries > limit {
        return Err(Invalid::new(
            field,
            format_args!("{entries} entries pass the limit of {limit}"),
        ));
    }
    Ok(())
}

/// Checks that a number, if it is given, lies in a range.
pub fn within<T: PartialOrd + Display>(
    field: &str,
    number: Option<T>,
    range: RangeInclusive<T>,
) -> Result<(), Invalid> {
    let Some(number) = number else { return Ok(()) };
    if range.contains(&number) {
        return Ok(());
    }
    let (min, max) = range.into_inner();
    Err(Invalid::new(field, format_args!("{number} is not between {min} and {max}")))
}

/// Checks that each text could be the name of an interface.
pub fn names<'a>(field: &str, texts: impl IntoIterator<Item = &'a Text>) -> Result<(), Invalid> {
    let Some(text) = texts.into_iter().find(|text| !is_name(text)) else { return Ok(()) };
    Err(Invalid::new(
        field,
        format_args!("{text:?} has more than letters, digits, '-', '_' and '.'"),
    ))
}

/// Reads a word from a fixed list, whose first entry is the default.
pub fn word<T: Copy>(field: &str, text: Option<&str>, words: &[(&str, T)]) -> Result<T, Invalid> {
    let (default, _) = words[0];
    let text = text.filter(|text| !text.is_empty()).unwrap_or(default);
    if let Some((_, value)) = words.iter().find(|(word, _)| *word == text) {
        return Ok(*value);
    }
    let known: Vec<_> = words.iter().map(|(word, _)| *word).collect();
    Err(Invalid::new(field, format_args!("{text:?} is not one of {}", known.join(", "))))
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
