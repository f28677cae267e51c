//! Why a node's agent gives no answer, and what that does to traffic.

use std::collections::{BTreeMap, BTreeSet};

use crate::rpc::{Answers, Status};
use crate::util::Text;

/// The nodes that some agent has ejected with their watchers' agreement.
pub fn dead_nodes(statuses: &Answers<Status>) -> BTreeSet<Text> {
    let answers = statuses.by_pod().iter().filter_map(|(_, answer)| answer.as_ref().ok());
    answers.flat_map(|answer| answer.body.ejections.passed_over.iter().cloned()).collect()
}

/// Those of `nodes` whose own agent has not answered, each with the cause.
pub fn silent_nodes<'a>(
    statuses: &Answers<Status>,
    nodes: impl Iterator<Item = &'a str>,
) -> BTreeMap<Text, String> {
    let dead = dead_nodes(statuses);
    let explain = |(node, error): (Text, String)| {
        let cause =
            if dead.contains(&node) { "the node is dead, or cut off".into() } else { error };
        (node, cause)
    };
    statuses.without_node_agent(nodes).into_iter().map(explain).collect()
}
