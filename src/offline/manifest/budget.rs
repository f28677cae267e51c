//! Reads values under one budget for the whole input, and refuses a key that is given twice.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// How many values even the smallest input may expand to.
const BASE_VALUES: usize = 4_000_000;
/// How many bytes of input allow one more value.
const INPUT_BYTES_PER_VALUE: usize = 4;
const MAX_VALUES: usize = 20_000_000;
/// How many values a mapping counts as.
const VALUES_PER_MAPPING: usize = 4;
/// How many bytes of a string count as one value.
const STRING_BYTES_PER_VALUE: usize = 64;

/// Bounds the memory that the input takes, since YAML aliases let a small file expand to any size.
#[derive(Debug, Default)]
pub struct Budget {
    bytes: usize,
    spent: usize,
}

impl Budget {
    /// Larger input may have more values.
    pub fn earn(&mut self, bytes: usize) {
        self.bytes += bytes;
    }

    pub fn check(&self) -> anyhow::Result<()> {
        let limit = MAX_VALUES.min(BASE_VALUES + self.bytes / INPUT_BYTES_PER_VALUE);
        anyhow::ensure!(
            self.spent <= limit,
            "with its aliases expanded, the input passes the limit of {limit} values"
        );
        Ok(())
    }

    fn spend<E: Error>(&mut self, values: usize) -> Result<(), E> {
        self.spent += values;
        self.check().map_err(E::custom)
    }
}

impl<'de> DeserializeSeed<'de> for &mut Budget {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        self.spend(1)?;
        from.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($visit:ident: $type:ty),*) => {$(
        fn $visit<E: Error>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for &mut Budget {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64);

    fn visit_unit<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Value, E> {
        self.spend(text.len() / STRING_BYTES_PER_VALUE)?;
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut from: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = from.next_element_seed(&mut *self)? {
            items.push(item);
        }
        Ok(Value::Array(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut from: A) -> Result<Value, A::Error> {
        // `deserialize` has already counted the mapping as one value.
        self.spend(VALUES_PER_MAPPING - 1)?;
        let mut map = Map::new();
        while let Some(key) = from.next_key::<String>()? {
            self.spend(key.len() / STRING_BYTES_PER_VALUE)?;
            if map.contains_key(&key) {
                return Err(A::Error::custom(format_args!("the key {key:?} is given twice")));
            }
            map.insert(key, from.next_value_seed(&mut *self)?);
        }
        Ok(map.into())
    }
}
