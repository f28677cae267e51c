//! Commands in nftables' syntax. Only parsed addresses and checked names enter the text.
//!
//! Sets are declared with `typeof`: those that newer releases of `nft` declare with `type` crash
//! the older ones that a host may have.

use std::fmt::Display;

use itertools::Itertools;

use crate::base::net::Family;

pub const HOST: &str = "inet ovn_nb_agent";
pub const BRIDGE: &str = "netdev ovn_nb_agent";
pub const TABLE_NAME: &str = "ovn_nb_agent";

/// The commands of one transaction.
#[derive(Default)]
pub struct Script(pub String);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Element {
    pub table: &'static str,
    pub set: String,
    pub key: String,
    pub value: Option<String>,
}

impl Element {
    pub fn new(table: &'static str, set: &str, family: Family, key: impl Display) -> Self {
        Self { table, set: format!("{set}{}", family.version()), key: key.to_string(), value: None }
    }

    pub fn to(self, value: String) -> Self {
        Self { value: Some(value), ..self }
    }
}

/// Deletes the helper's tables, whether or not they exist.
pub fn removal() -> String {
    [HOST, BRIDGE].map(|table| format!("add table {table}\ndelete table {table}\n")).concat()
}

impl Script {
    pub fn line(&mut self, line: String) {
        self.0.extend([&line, "\n"]);
    }

    pub fn rule(&mut self, table: &str, chain: &str, rule: impl Display) {
        self.line(format!("add rule {table} {chain} {rule}"));
    }

    pub fn set(&mut self, table: &str, name: &str, key: &str) {
        self.line(format!("add set {table} {name} {{ typeof {key}; }}"));
    }

    pub fn map(&mut self, name: &str, key: &str, value: &str) {
        self.line(format!("add map {HOST} {name} {{ typeof {key} : {value}; }}"));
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
