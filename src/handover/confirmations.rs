//! Gathers the nodes' confirmations. A node that says nothing has confirmed nothing.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::rpc::{AgentPod, Agents, Answers, Part};
use crate::services::hand_over::{Awaited, Question, Unconfirmed};
use crate::util::text::some_of;
use crate::util::{Name, Text};

/// The nodes that hold up a step, each with the cause.
pub type Laggards = BTreeMap<Text, String>;

const MAX_CAUSES_SHOWN: usize = 5;
const MAX_NODES_SHOWN: usize = 5;

#[derive(Debug, Default, PartialEq)]
pub struct Confirmations {
    /// The nodes for whose rows or rules nobody has answered.
    pub silent: Laggards,
    /// The nodes that have answered "not yet", by Service.
    pub unconfirmed: BTreeMap<Name, Laggards>,
}

impl Confirmations {
    /// Asks the agents of these nodes, and every sidecar: one request each.
    pub async fn ask(
        agents: &Agents,
        question: &Question,
        nodes: &BTreeSet<Text>,
    ) -> anyhow::Result<Self> {
        let is_asked = |pod: &AgentPod| pod.programs_any_of(nodes);
        let answers = agents.confirm(question, is_asked).await?;
        Ok(Self::from_answers(&answers, question.awaited, nodes))
    }

    fn from_answers(
        answers: &Answers<Unconfirmed>,
        awaited: Awaited,
        nodes: &BTreeSet<Text>,
    ) -> Self {
        let mut confirmations = Self::default();
        // A central NB whose sidecar has been removed has no writer that could ever confirm. Nothing
        // removes its rows either, so there is nothing to wait for on the way back.
        let has_sidecar = answers.by_pod().iter().any(|(pod, _)| pod.part == Part::Sidecar);
        if has_sidecar || matches!(awaited, Awaited::Ready | Awaited::Programmed) {
            confirmations.silent.extend(answers.missing(nodes.iter().map(Text::as_str)));
        }
        // A sidecar may have answered for a node's rows, but only its own agent can for its rules.
        confirmations.silent.extend(answers.without_node_agent(nodes.iter().map(Text::as_str)));
        for (pod, answer) in answers.by_pod() {
            let Ok(answer) = answer else { continue };
            let speaks_for = match pod.part {
                Part::Node => std::slice::from_ref(&pod.node),
                Part::Sidecar | Part::Cluster => &answer.nodes,
            };
            for ((service, cause), node) in answer.body.iter().cartesian_product(speaks_for) {
                let laggards = confirmations.unconfirmed.entry(service.clone()).or_default();
                laggards.insert(node.clone(), cause.clone());
            }
        }
        confirmations
    }
}

/// Lists each cause after the nodes that have it, as in "n1, n2: timed out".
pub fn describe<'a>(laggards: impl IntoIterator<Item = (&'a Text, &'a String)>) -> String {
    let mut by_cause = BTreeMap::<_, BTreeSet<_>>::new();
    for (node, cause) in laggards {
        by_cause.entry(cause).or_default().insert(node);
    }
    by_cause
        .iter()
        .take(MAX_CAUSES_SHOWN)
        .map(|(cause, nodes)| format!("{}: {cause}", some_of(nodes, MAX_NODES_SHOWN)))
        .join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rpc::Answer;
    use crate::testing::name;

    type Reply = (AgentPod, Result<Answer<Unconfirmed>, String>);

    /// The reply of a part on n1, whose NB has these nodes.
    fn reply(part: Part, nb: &[&str], lacks_web: bool) -> Reply {
        let pod = AgentPod {
            name: name("pod"),
            part,
            node: "n1".into(),
            account: name("account"),
            port: None,
            is_ready: true,
            host_paths: Vec::new(),
        };
        let mut body = Unconfirmed::new();
        if lacks_web {
            body.insert(name("web"), "no rows".into());
        }
        (pod, Ok(Answer { nodes: nb.iter().map(|&node| node.into()).collect(), body }))
    }

    #[test]
    fn a_node_has_confirmed_only_if_both_its_rows_and_its_rules_are_answered_for() {
        let hung = || (reply(Part::Node, &[], false).0, Err("timed out".to_owned()));
        let without_nb = || reply(Part::Node, &[], false);
        let sidecar = |lacks_web| reply(Part::Sidecar, &["n1"], lacks_web);
        for (replies, silent, unconfirmed) in [
            (vec![reply(Part::Node, &["n1"], false)], "", ""),
            (vec![reply(Part::Node, &["n1"], true)], "", "n1: no rows"),
            (vec![], "n1: it has no agent", ""),
            (vec![hung()], "n1: timed out", ""),
            (vec![without_nb()], "n1: no agent follows its NB", ""),
            (vec![without_nb(), sidecar(false)], "", ""),
            (vec![without_nb(), sidecar(true)], "", "n1: no rows"),
            (vec![hung(), sidecar(false)], "n1: timed out", ""),
            (vec![sidecar(false)], "n1: it has no agent", ""),
        ] {
            let found = Confirmations::from_answers(
                &Answers(replies),
                Awaited::Programmed,
                &["n1".into()].into(),
            );
            assert_eq!(describe(&found.silent), silent);
            assert_eq!(describe(found.unconfirmed.values().flatten()), unconfirmed);
        }
    }
}
