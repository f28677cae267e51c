//! How reports look. All their text goes through [`Styled`], which keeps users' text harmless.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use anstyle::{AnsiColor, Style};

use crate::base::text::{Escaped, some_of};
use crate::topology::Topology;

pub const PLAIN: Style = Style::new();
pub const HEADING: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();
pub const NOTABLE: Style = AnsiColor::Yellow.on_default();
pub const FAINT: Style = Style::new().dimmed();

pub struct Styled<T>(pub Style, pub T);

impl<T: Display> Display for Styled<T> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{0}{1}{0:#}", self.0, Escaped(&self.1))
    }
}

/// Writes one line in one style.
macro_rules! say {
    ($f:expr, $style:expr, $($text:tt)*) => {
        writeln!($f, "{}", $crate::report::style::Styled($style, format_args!($($text)*)))
    };
}
pub(crate) use say;

/// Some nodes in few words.
pub fn node_list(topology: &Topology, nodes: &BTreeSet<usize>) -> String {
    let zone = topology.zones.iter().find(|(_, members)| members.iter().eq(nodes.iter().copied()));
    match zone {
        _ if nodes.len() > 1 && nodes.len() == topology.nodes.len() => {
            format!("all {} nodes", nodes.len())
        }
        Some((zone, _)) if nodes.len() > 1 => format!("the {} nodes of zone {zone}", nodes.len()),
        _ => some_of(nodes.iter().map(|&node| &topology.nodes[node].name), 4),
    }
}
