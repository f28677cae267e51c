//! How reports look. All their text goes through [`Styled`], which keeps users' text harmless.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use anstyle::{AnsiColor, Style};

use crate::topology::Topology;
use crate::util::text::{Escaped, some_of};

pub const PLAIN: Style = Style::new();
pub const HEADING: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();
pub const NOTABLE: Style = AnsiColor::Yellow.on_default();
pub const FAINT: Style = Style::new().dimmed();

/// How many nodes a report names before it only counts the rest.
pub const MAX_NAMED_NODES: usize = 4;

pub struct Styled<T>(pub Style, pub T);

impl<T: Display> Display for Styled<T> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self(style, text) = self;
        write!(f, "{style}{}{style:#}", Escaped(text))
    }
}

/// Writes one line in one style.
macro_rules! say {
    ($f:expr, $style:expr, $($text:tt)*) => {
        writeln!($f, "{}", $crate::inspect::style::Styled($style, format_args!($($text)*)))
    };
}
pub(crate) use say;

/// Describes a set of nodes in few words: as the whole cluster, as a zone, or by name.
pub fn node_list(topology: &Topology, nodes: &BTreeSet<usize>) -> String {
    if nodes.len() > 1 {
        if nodes.len() == topology.nodes.len() {
            return format!("all {} nodes", nodes.len());
        }
        let zone =
            topology.zones.iter().find(|(_, members)| members.iter().eq(nodes.iter().copied()));
        if let Some((zone, _)) = zone {
            return format!("the {} nodes of zone {zone}", nodes.len());
        }
    }
    some_of(nodes.iter().map(|&node| &topology.nodes[node].name), MAX_NAMED_NODES)
}
