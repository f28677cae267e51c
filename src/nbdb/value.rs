//! The values that a column can hold, and their form on the wire.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use foldhash::HashSet;
use itertools::Itertools;
use ovsdb::schema::Atomic;
use serde::de::value::{BoolDeserializer, I64Deserializer, StrDeserializer, U64Deserializer};
use serde::de::{self, DeserializeOwned, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
pub use uuid::Uuid;

/// A string that needs no allocation while it is short.
pub type Text = compact_str::CompactString;

/// A column of any number of distinct atoms.
pub type Set<T> = BTreeSet<T>;

/// A column of string pairs. A cache has very many, so each is one allocation, which clones share.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Map(Arc<[(Text, Text)]>);

impl Map {
    /// The value under `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        let at = self.0.binary_search_by(|(other, _)| other.as_str().cmp(key)).ok()?;
        let (_, value) = &self.0[at];
        Some(value.as_str())
    }

    /// The pairs, in the order of their keys.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// Whether there is no pair.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// This map with `key` set to `value`.
    pub fn with(&self, key: &str, value: &str) -> Self {
        [(key, value)].into_iter().chain(self.iter()).collect()
    }

    fn sorted(mut pairs: Vec<(Text, Text)>) -> Self {
        pairs.sort_by(|(left, _), (right, _)| left.cmp(right));
        pairs.dedup_by(|(later, _), (earlier, _)| later == earlier);
        Self(pairs.into())
    }
}

/// Of two pairs with the same key, the first stays.
impl<K: Into<Text>, V: Into<Text>> FromIterator<(K, V)> for Map {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self::sorted(pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

/// A column of a few distinct strings. Like a [`Map`], it is one allocation, which clones share.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct SharedSet(Arc<[Text]>);

impl SharedSet {
    /// The members, in order.
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(Text::as_str)
    }
}

impl<T: Into<Text>> FromIterator<T> for SharedSet {
    fn from_iter<I: IntoIterator<Item = T>>(members: I) -> Self {
        Self(members.into_iter().map(T::into).sorted().dedup().collect())
    }
}

/// The values seen in one message, so that equal ones become one allocation.
#[derive(Default)]
pub struct Interner {
    maps: HashSet<Map>,
    sets: HashSet<SharedSet>,
}

impl Interner {
    pub(super) fn map(&mut self, map: &mut Map) {
        intern(map, &mut self.maps);
    }

    pub(super) fn set(&mut self, set: &mut SharedSet) {
        intern(set, &mut self.sets);
    }
}

fn intern<T: Clone + Eq + Hash>(value: &mut T, known: &mut HashSet<T>) {
    match known.get(value) {
        Some(same) => value.clone_from(same),
        None => {
            known.insert(value.clone());
        }
    }
}

/// A column's type, as far as decoding depends on it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Shape {
    One(Atomic),
    Optional(Atomic),
    Set(Atomic),
    Map(Atomic, Atomic),
}

/// A value that can stand alone in a column or be a member of a set.
pub trait Atom: Clone + Default + Ord + DeserializeOwned {
    const ATOMIC: Atomic;

    fn outgoing(&self) -> impl Serialize;
}

macro_rules! plain_atoms {
    ($($type:ty => $atomic:ident),*) => {$(
        impl Atom for $type {
            const ATOMIC: Atomic = Atomic::$atomic;

            fn outgoing(&self) -> impl Serialize {
                self
            }
        }
    )*};
}
plain_atoms!(Text => String, i64 => Integer, bool => Boolean);

impl Atom for Uuid {
    const ATOMIC: Atomic = Atomic::Uuid;

    fn outgoing(&self) -> impl Serialize {
        ovsdb::protocol::Uuid::from(*self)
    }
}

/// The whole value of a column.
pub trait Datum: Default + PartialEq {
    const SHAPE: Shape;

    fn decode<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error>;

    fn encode<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error>;

    /// Takes in the column's entry of a monitor's `modify`.
    fn modify(&mut self, difference: Self) {
        *self = difference;
    }
}

impl<T: Atom> Datum for T {
    const SHAPE: Shape = Shape::One(T::ATOMIC);

    fn decode<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Option::decode(from)?.ok_or_else(|| de::Error::custom("a column lacks its value"))
    }

    fn encode<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.outgoing().serialize(to)
    }
}

impl<T: Atom> Datum for Option<T> {
    const SHAPE: Shape = Shape::Optional(T::ATOMIC);

    fn decode<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Ok(from.deserialize_any(Atoms(PhantomData))?.pop())
    }

    fn encode<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Some(atom) => atom.encode(to),
            None => Set::<T>::new().encode(to),
        }
    }
}

impl<T: Atom> Datum for Set<T> {
    const SHAPE: Shape = Shape::Set(T::ATOMIC);

    fn decode<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Ok(from.deserialize_any(Atoms(PhantomData))?.into_iter().collect())
    }

    fn encode<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        ovsdb::protocol::Set(self.iter().map(Atom::outgoing).collect()).serialize(to)
    }

    fn modify(&mut self, difference: Self) {
        for atom in difference {
            if !self.remove(&atom) {
                self.insert(atom);
            }
        }
    }
}

impl Datum for SharedSet {
    const SHAPE: Shape = Shape::Set(Atomic::String);

    fn decode<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Ok(from.deserialize_any(Atoms::<Text>(PhantomData))?.into_iter().collect())
    }

    fn encode<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        ovsdb::protocol::Set(self.iter().collect()).serialize(to)
    }

    fn modify(&mut self, difference: Self) {
        let old: Set<&str> = self.iter().collect();
        let toggled: Set<&str> = difference.iter().collect();
        *self = old.symmetric_difference(&toggled).copied().collect();
    }
}

impl Datum for Map {
    const SHAPE: Shape = Shape::Map(Atomic::String, Atomic::String);

    fn decode<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match Deserialize::deserialize(from)? {
            (Tag::Map, pairs) => Ok(Self::sorted(pairs)),
            _ => Err(de::Error::custom("expected a map")),
        }
    }

    fn encode<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        ovsdb::protocol::Map::from(self.iter().collect::<BTreeMap<_, _>>()).serialize(to)
    }

    fn modify(&mut self, difference: Self) {
        // A pair that the map already has is removed, and any other pair is set.
        let kept = self.iter().filter(|(key, _)| difference.get(key).is_none());
        let changed = difference.iter().filter(|&(key, value)| self.get(key) != Some(value));
        *self = kept.chain(changed).collect();
    }
}

/// A column of numbers by name.
pub type Numbers = BTreeMap<Text, i64>;

impl Datum for Numbers {
    const SHAPE: Shape = Shape::Map(Atomic::String, Atomic::Integer);

    fn decode<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match <(Tag, Vec<(Text, i64)>)>::deserialize(from)? {
            (Tag::Map, pairs) => Ok(pairs.into_iter().collect()),
            _ => Err(de::Error::custom("expected a map")),
        }
    }

    fn encode<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        ovsdb::protocol::Map::from(self.clone()).serialize(to)
    }

    fn modify(&mut self, difference: Self) {
        for (key, value) in difference {
            if self.remove(&key) != Some(value) {
                self.insert(key, value);
            }
        }
    }
}

/// Gives a [`Datum`] its wire form under serde.
pub struct Wire<T>(pub T);

impl<'de, T: Datum> Deserialize<'de> for Wire<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        T::decode(from).map(Self)
    }
}

impl<T: Datum> Serialize for Wire<&T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.0.encode(to)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Tag {
    Uuid,
    Set,
    Map,
}

/// Reads a set, which the server writes as a bare atom when it has one member.
struct Atoms<T>(PhantomData<T>);

type Few<T> = smallvec::SmallVec<[T; 1]>;

fn single_atom<'de, T: Atom, D: Deserializer<'de>>(from: D) -> Result<Few<T>, D::Error> {
    T::deserialize(from).map(|atom| Few::from_buf([atom]))
}

impl<'de, T: Atom> Visitor<'de> for Atoms<T> {
    type Value = Few<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a {} or a set of them", T::ATOMIC)
    }

    fn visit_str<E: de::Error>(self, atom: &str) -> Result<Few<T>, E> {
        single_atom(StrDeserializer::new(atom))
    }

    fn visit_bool<E: de::Error>(self, atom: bool) -> Result<Few<T>, E> {
        single_atom(BoolDeserializer::new(atom))
    }

    fn visit_i64<E: de::Error>(self, atom: i64) -> Result<Few<T>, E> {
        single_atom(I64Deserializer::new(atom))
    }

    fn visit_u64<E: de::Error>(self, atom: u64) -> Result<Few<T>, E> {
        single_atom(U64Deserializer::new(atom))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<Few<T>, A::Error> {
        let atoms = match pair.next_element()? {
            Some(Tag::Uuid) => pair.next_element()?.map(|atom| Few::from_buf([atom])),
            Some(Tag::Set) => {
                let members = pair.next_element::<Vec<Wire<T>>>()?;
                members.map(|members| members.into_iter().map(|Wire(atom)| atom).collect())
            }
            Some(Tag::Map) | None => None,
        };
        atoms.ok_or_else(|| de::Error::custom("expected a set or a UUID"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read<T: Datum>(json: &str) -> T {
        serde_json::from_str::<Wire<T>>(json).unwrap().0
    }

    fn modified<T: Datum>(old: &str, difference: &str) -> String {
        let mut value: T = read(old);
        value.modify(read(difference));
        serde_json::to_string(&Wire(&value)).unwrap()
    }

    #[test]
    fn a_set_is_modified_by_symmetric_difference() {
        let set = modified::<Set<Text>>(r#"["set",["a","b"]]"#, r#"["set",["b","c"]]"#);
        assert_eq!(set, r#"["set",["a","c"]]"#);
        assert_eq!(modified::<SharedSet>(r#"["set",["b","a"]]"#, r#"["set",["b","c"]]"#), set);
        assert_eq!(modified::<Set<Text>>(r#""a""#, r#""a""#), r#"["set",[]]"#);
    }

    #[test]
    fn in_a_map_the_same_pair_removes_and_another_value_replaces() {
        let old = r#"["map",[["a","1"],["b","2"],["c","3"]]]"#;
        let map = modified::<Map>(old, r#"["map",[["a","1"],["b","9"],["d","4"]]]"#);
        assert_eq!(map, r#"["map",[["b","9"],["c","3"],["d","4"]]]"#);
    }

    #[test]
    fn an_optional_column_carries_its_new_value() {
        assert_eq!(modified::<Option<Text>>(r#""tcp""#, r#""udp""#), r#""udp""#);
        assert_eq!(modified::<Option<Text>>(r#""tcp""#, r#"["set",[]]"#), r#"["set",[]]"#);
    }

    #[test]
    fn bad_shapes_are_errors() {
        for json in ["[]", r#"["set"]"#, r#"["uuid","x"]"#, r#"["map",[]]"#, "{}", "1.5", "null"] {
            assert!(serde_json::from_str::<Wire<Set<Uuid>>>(json).is_err(), "{json}");
        }
    }
}
