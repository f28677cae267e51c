//! Ranks the candidates for a role by their state.

use super::verdict::Verdict;
use crate::cluster::Node;

/// Why a candidate is used only for want of a better, from the least to the worst.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Drawback {
    None,
    Cordoned,
    Drained,
    Failed,
}

pub fn drawback(node: &Node, verdict: Verdict) -> Drawback {
    if !verdict.keeps_addresses() {
        Drawback::Failed
    } else if node.is_drained() {
        Drawback::Drained
    } else if node.cordoned {
        Drawback::Cordoned
    } else {
        Drawback::None
    }
}
