//! Reads values under one budget for the whole input, and refuses a key that is given twice.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

const FREE: usize = 4_000_000;
const BYTES_FOR_A_VALUE: usize = 4;
const MOST: usize = 20_000_000;
/// How many values a mapping counts as, and how many bytes of a string count as one.
const MAPPING: usize = 4;
const STRING_BYTES: usize = 64;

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
        let limit = MOST.min(FREE + self.bytes / BYTES_FOR_A_VALUE);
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
        self.spend(text.len() / STRING_BYTES).map(|()| text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut from: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| from.next_element_seed(&mut *self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut from: A) -> Result<Value, A::Error> {
        self.spend(MAPPING - 1)?;
        let mut map = Map::new();
        while let Some(key) = from.next_key::<String>()? {
            self.spend(key.len() / STRING_BYTES)?;
            if map.contains_key(&key) {
                return Err(A::Error::custom(format_args!("the key {key:?} is given twice")));
            }
            map.insert(key, from.next_value_seed(&mut *self)?);
        }
        Ok(map.into())
    }
}
