//! Commands in nftables' syntax. Only parsed addresses and checked names enter the text.
//!
//! Sets are declared with `typeof`: those that newer releases of `nft` declare with `type` crash
//! the older ones that a host may have.

use std::fmt::{self, Display};

use itertools::Itertools;

use crate::util::command::run_line;
use crate::util::net::Family;

pub const HOST: Table = Table::Host;
pub const BRIDGE: Table = Table::Bridge;
pub const PASSING: Table = Table::Passing;
pub const TRAFFIC: Table = Table::Traffic;
const TABLE_NAME: &str = "ovn_nb_agent";
// The others' monitor must not hear these two, so their names start differently.
const PASSING_TABLE_NAME: &str = "ovn-nb-agent-passing";
const TRAFFIC_TABLE_NAME: &str = "ovn-nb-agent-traffic";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    Host,
    Bridge,
    Passing,
    Traffic,
    /// The DNAT of the Services that are too large for one transaction. A restart fills a table with
    /// the next number while the last one goes on serving.
    Large(u32),
}

impl Table {
    /// What the table's name starts with.
    pub fn base_name(self) -> &'static str {
        match self {
            Self::Host | Self::Bridge | Self::Large(_) => TABLE_NAME,
            Self::Passing => PASSING_TABLE_NAME,
            Self::Traffic => TRAFFIC_TABLE_NAME,
        }
    }

    pub fn is_netdev(self) -> bool {
        matches!(self, Self::Bridge | Self::Passing)
    }

    /// The tables for large Services in what `nft list tables` prints, oldest first.
    pub fn large_ones_in(listing: &str) -> Vec<Self> {
        let prefix = format!("table {HOST}_large");
        let numbers = listing.lines().filter_map(|line| line.strip_prefix(&prefix)?.parse().ok());
        numbers.sorted().map(Self::Large).collect()
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let family = if self.is_netdev() { "netdev" } else { "inet" };
        write!(f, "{family} {}", self.base_name())?;
        if let Self::Large(number) = self {
            write!(f, "_large{number}")?;
        }
        Ok(())
    }
}

/// The commands of one transaction.
#[derive(Default)]
pub struct Script {
    pub text: String,
}

/// An element of a set or, if it has a value, of a map.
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

    /// Makes this the element of a map, which maps its key to `value`.
    pub fn to(self, value: String) -> Self {
        Self { value: Some(value), ..self }
    }
}

impl Script {
    pub fn line(&mut self, line: String) {
        self.text.push_str(&line);
        self.text.push('\n');
    }

    pub fn rule(&mut self, table: Table, chain: &str, rule: impl Display) {
        self.line(format!("add rule {table} {chain} {rule}"));
    }

    /// Adds a file's rules to `table`. nft's own variables will not do, since they cannot be part of a name.
    pub fn include(&mut self, table: Table, file: &str, values: &[(&str, String)]) {
        let mut rules = file.replace("$TABLE", &table.to_string());
        for (name, value) in values {
            rules = rules.replace(name, value);
        }
        self.line(rules);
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

    pub fn add_elements(&mut self, elements: Vec<Element>) {
        self.element_commands("add", elements, |element| match &element.value {
            Some(value) => format!("{} : {value}", element.key),
            None => element.key.clone(),
        });
    }

    pub fn delete_elements(&mut self, elements: Vec<Element>) {
        self.element_commands("delete", elements, |element| element.key.clone());
    }

    /// Writes one command for each set.
    fn element_commands(
        &mut self,
        verb: &str,
        mut elements: Vec<Element>,
        render: fn(&Element) -> String,
    ) {
        elements.sort();
        for of_one_set in elements.chunk_by(|a, b| a.table == b.table && a.set == b.set) {
            let Element { table, set, .. } = &of_one_set[0];
            let list = of_one_set.iter().map(render).join(", ");
            self.line(format!("{verb} element {table} {set} {{ {list} }}"));
        }
    }
}

pub fn keyword(family: Family) -> &'static str {
    match family {
        Family::IPv4 => "ip",
        Family::IPv6 => "ip6",
    }
}

/// The expression whose values are destinations.
pub fn key_of(family: Family) -> String {
    format!("{} daddr . meta l4proto . th dport", keyword(family))
}

pub async fn apply(script: &str) -> anyhow::Result<()> {
    run_line("nft -f -", script).await?;
    Ok(())
}
