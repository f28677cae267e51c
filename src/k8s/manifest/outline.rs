//! The lines on which a document's keys stand. It is read only when one must be named.

use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

/// A key, or a position in a list.
#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    Key(String),
    Index(usize),
}

#[derive(Default)]
pub enum Outline {
    #[default]
    Scalar,
    List(Vec<Self>),
    Mapping(Vec<(String, usize, Self)>),
}

impl Outline {
    /// The line of the last key on a path, counted from 1.
    pub fn line_of(&self, path: &[Step]) -> Option<usize> {
        match (self, path.split_first()?) {
            (Self::List(items), (Step::Index(at), rest)) => items.get(*at)?.line_of(rest),
            (Self::Mapping(entries), (Step::Key(key), rest)) => {
                let (_, line, value) = entries.iter().find(|(its, ..)| its == key)?;
                value.line_of(rest).or(Some(*line))
            }
            _ => None,
        }
    }
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Self::Scalar)
    }
}

macro_rules! scalars {
    ($($visit:ident($($type:ty)?)),*) => {$(
        fn $visit<E: Error>(self $(, _: $type)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value")
    }

    scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));
    scalars!(visit_str(&str), visit_unit(), visit_none());

    fn visit_seq<A: SeqAccess<'de>>(self, mut from: A) -> Result<Self, A::Error> {
        std::iter::from_fn(|| from.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Self::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut from: A) -> Result<Self, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, value)) = from.next_entry::<Spanned<String>, Self>()? {
            entries.push((key.value, key.defined.line() as usize, value));
        }
        Ok(Self::Mapping(entries))
    }
}
