//! What every typed row can do, and the macro that derives it from a list of columns.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{MapAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::value::{Shape, Text};

/// The name under which a server offers the northbound database.
pub const DATABASE: &str = "OVN_Northbound";

/// Some of a model's columns.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Columns(u32);

impl Columns {
    /// Takes one flag for each of a model's columns, in order. A column's position is its bit.
    pub(super) fn matching(flags: impl IntoIterator<Item = bool>) -> Self {
        Self(flags.into_iter().enumerate().map(|(at, flag)| u32::from(flag) << at).sum())
    }

    pub(super) fn has(self, at: usize) -> bool {
        (self.0 >> at) & 1 == 1
    }

    /// Whether no column is included.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The names that these columns have in `M`.
    pub fn names<M: Model>(self) -> impl Iterator<Item = &'static str> {
        let columns = M::COLUMNS.iter().enumerate();
        columns.filter(move |(at, _)| self.has(*at)).map(|(_, (name, _))| *name)
    }
}

/// A row of one table, limited to the columns that the agent uses.
pub trait Model: Clone + Default {
    /// The table's name.
    const TABLE: &'static str;

    #[doc(hidden)]
    const COLUMNS: &'static [(&'static str, Shape)];

    /// The columns in which two rows differ.
    fn differences(&self, other: &Self) -> Columns;

    #[doc(hidden)]
    fn decode<'de, A: MapAccess<'de>>(&mut self, name: &str, from: &mut A) -> Result<(), A::Error>;

    #[doc(hidden)]
    fn encode<S: SerializeMap>(&self, columns: Columns, to: &mut S) -> Result<(), S::Error>;

    #[doc(hidden)]
    fn modify(&mut self, difference: Self, columns: Columns);
}

/// A row of which only some columns are given.
#[derive(Debug, Clone, PartialEq)]
pub struct Partial<M> {
    pub row: M,
    pub columns: Columns,
}

impl<M: Model> Serialize for Partial<&M> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut map = to.serialize_map(None)?;
        self.row.encode(self.columns, &mut map)?;
        map.end()
    }
}

impl<'de, M: Model> Deserialize<'de> for Partial<M> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(RowVisitor(PhantomData))
    }
}

struct RowVisitor<M>(PhantomData<M>);

impl<'de, M: Model> Visitor<'de> for RowVisitor<M> {
    type Value = Partial<M>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a row of {}", M::TABLE)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut from: A) -> Result<Partial<M>, A::Error> {
        let mut row = M::default();
        let mut columns = Columns::default();
        while let Some(name) = from.next_key::<Text>()? {
            row.decode(&name, &mut from)?;
            let this_column =
                Columns::matching(M::COLUMNS.iter().map(|&(column, _)| column == name));
            columns.0 |= this_column.0;
        }
        Ok(Partial { row, columns })
    }
}

/// The column that a field stands for: its own name, unless one is given.
macro_rules! column_name {
    ($field:ident) => {
        stringify!($field)
    };
    ($field:ident $column:literal) => {
        $column
    };
}

/// Declares a struct and makes it the [`Model`] of a table.
macro_rules! model {
    ($name:ident = $table:literal { $($field:ident $(as $column:literal)?: $type:ty),* $(,)? }) => {
        #[doc = concat!("A row of `", $table, "`.")]
        #[derive(Debug, Clone, Default, PartialEq)]
        #[non_exhaustive]
        pub struct $name {$(
            #[doc = concat!("The `", column_name!($field $($column)?), "` column.")]
            pub $field: $type,
        )*}

        const _: () = {
            use serde::{de, ser};
            use $crate::nbdb::model::{Columns, Model};
            use $crate::nbdb::value::{Datum, Shape, Wire};

            impl Model for $name {
                const TABLE: &'static str = $table;
                const COLUMNS: &'static [(&'static str, Shape)] =
                    &[$((column_name!($field $($column)?), <$type>::SHAPE)),*];

                fn differences(&self, other: &Self) -> Columns {
                    Columns::matching([$(self.$field != other.$field),*])
                }

                fn decode<'de, A>(&mut self, name: &str, from: &mut A) -> Result<(), A::Error>
                where
                    A: de::MapAccess<'de>,
                {
                    match name {
                        $(column_name!($field $($column)?) => {
                            self.$field = from.next_value::<Wire<$type>>()?.0;
                        })*
                        _ => {
                            from.next_value::<de::IgnoredAny>()?;
                        }
                    }
                    Ok(())
                }

                fn encode<S>(&self, columns: Columns, to: &mut S) -> Result<(), S::Error>
                where
                    S: ser::SerializeMap,
                {
                    let mut given = (0..).map(|at| columns.has(at));
                    $(if given.next() == Some(true) {
                        to.serialize_entry(column_name!($field $($column)?), &Wire(&self.$field))?;
                    })*
                    Ok(())
                }

                fn modify(&mut self, difference: Self, columns: Columns) {
                    let mut given = (0..).map(|at| columns.has(at));
                    $(if given.next() == Some(true) {
                        self.$field.modify(difference.$field);
                    })*
                }
            }
        };
    };
}

pub(super) use {column_name, model};
