//! Commands in nftables' syntax. Only parsed addresses and checked names enter the text.
//!
//! Sets are declared with `typeof`: those that newer releases of `nft` declare with `type` crash
//! the older ones that a host may have.

use std::fmt::{self, Display};

use itertools::Itertools;

use crate::base::net::Family;

pub const HOST: Table = Table::Host;
pub const BRIDGE: Table = Table::Bridge;
pub const TABLE_NAME: &str = "ovn_nb_agent";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    Host,
    Bridge,
    /// The DNAT of the Services that are too large for one transaction. A restart fills a table with
    /// the next number while the last one goes on serving.
    Large(u32),
}

impl Table {
    /// The tables for large Services in what `nft list tables` prints, oldest first.
    pub fn large_ones_in(listing: &str) -> Vec<Self> {
        let prefix = format!("table {HOST}_large");
        let numbers = listing.lines().filter_map(|line| line.strip_prefix(&prefix)?.parse().ok());
        numbers.sorted().map(Self::Large).collect()
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Host => write!(f, "inet {TABLE_NAME}"),
            Self::Bridge => write!(f, "netdev {TABLE_NAME}"),
            Self::Large(number) => write!(f, "inet {TABLE_NAME}_large{number}"),
        }
    }
}

/// The commands of one transaction.
#[derive(Default)]
pub struct Script(pub String);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Element {
    pub table: Table,
    pub set: String,
    pub key: String,
    pub value: Option<String>,
}

impl Element {
    pub fn new(table: Table, set: &str, family: Family, key: impl Display) -> Self {
        Self { table, set: format!("{set}{}", family.version()), key: key.to_string(), value: None }
    }

    pub fn to(self, value: String) -> Self {
        Self { value: Some(value), ..self }
    }
}

impl Script {
    pub fn line(&mut self, line: String) {
        self.0.extend([&line, "\n"]);
    }

    pub fn rule(&mut self, table: Table, chain: &str, rule: impl Display) {
        self.line(format!("add rule {table} {chain} {rule}"));
    }

    pub fn set(&mut self, table: Table, name: &str, key: &str) {
        self.line(format!("add set {table} {name} {{ typeof {key}; }}"));
    }

    /// Deletes tables, whether or not they exist.
    pub fn remove(&mut self, tables: impl IntoIterator<Item = Table>) {
        for table in tables {
            self.line(format!("add table {table}\ndelete table {table}"));
        }
    }

    pub fn map(&mut self, table: Table, name: &str, key: &str, value: &str) {
        self.line(format!("add map {table} {name} {{ typeof {key} : {value}; }}"));
    }

    /// One command for each set.
    pub fn elements(&mut self, verb: &str, mut elements: Vec<Element>) {
        elements.sort();
        for same in elements.chunk_by(|a, b| (a.table, &a.set) == (b.table, &b.set)) {
            let text = |element: &Element| match element.value.as_ref().filter(|_| verb == "add") {
                Some(value) => format!("{} : {value}", element.key),
                None => element.key.clone(),
            };
            let Element { table, set, .. } = &same[0];
            self.line(format!(
                "{verb} element {table} {set} {{ {} }}",
                same.iter().map(text).join(", ")
            ));
        }
    }
}
