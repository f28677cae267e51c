//! What the read-only commands tell a person, as data that can also be printed as JSON.

pub mod check;
mod effect;
pub mod explain;
pub mod plan;

use std::collections::BTreeSet;

use anstyle::{AnsiColor, Style};

use crate::text::some_of;
use crate::topology::Topology;

const HEADING: Style = Style::new().bold();
const GOOD: Style = AnsiColor::Green.on_default();
const BAD: Style = AnsiColor::Red.on_default();
const NOTABLE: Style = AnsiColor::Yellow.on_default();
const FAINT: Style = Style::new().dimmed();

/// Some sites in few words.
fn node_list(topology: &Topology, sites: &BTreeSet<usize>) -> String {
    let zone = topology.zones.iter().find(|(_, members)| members.iter().eq(sites.iter().copied()));
    match zone {
        _ if sites.len() > 1 && sites.len() == topology.sites.len() => {
            format!("all {} nodes", sites.len())
        }
        Some((zone, _)) if sites.len() > 1 => format!("the {} nodes of zone {zone}", sites.len()),
        _ => some_of(sites.iter().map(|&site| &topology.sites[site].name), 4),
    }
}
