//! The line of each key in a document. An outline is read only when a message must name a line.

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
    Mapping(Vec<Entry>),
}

pub struct Entry {
    key: String,
    line: usize,
    value: Outline,
}

impl Outline {
    /// The line of the last key on a path, counted from 1.
    pub fn line_of(&self, path: &[Step]) -> Option<usize> {
        let (step, rest) = path.split_first()?;
        match (self, step) {
            (Self::List(items), Step::Index(index)) => items.get(*index)?.line_of(rest),
            (Self::Mapping(entries), Step::Key(key)) => {
                let entry = entries.iter().find(|entry| entry.key == *key)?;
                entry.value.line_of(rest).or(Some(entry.line))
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
        let mut items = Vec::new();
        while let Some(item) = from.next_element::<Self>()? {
            items.push(item);
        }
        Ok(Self::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut from: A) -> Result<Self, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, value)) = from.next_entry::<Spanned<String>, Self>()? {
            let line = key.defined.line() as usize;
            entries.push(Entry { key: key.value, line, value });
        }
        Ok(Self::Mapping(entries))
    }
}
