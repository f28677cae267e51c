//! The nodes on which MetalLB's speakers run. Only those announce under MetalLB, often because only
//! those are on the right network, so the agent keeps to them after the speakers have gone.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::kube::Labels;
use crate::util::Text;

/// This annotation on each `IPAddressPool` has [`SpeakerNodes`] as JSON.
pub const SPEAKER_NODES_ANNOTATION: &str = "ovn-nb-agent/speaker-nodes";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct SpeakerNodes {
    /// The speakers' own node selector, which also decides for the nodes that join later.
    node_selector: Labels,
    /// The nodes that match the selector, but that a taint or an affinity kept the speakers from.
    except: BTreeSet<Text>,
}

impl SpeakerNodes {
    /// Works the nodes out from each speaker's node and node selector, and from each node's labels. If no speaker is
    /// left, what was recorded stays.
    pub fn from_speakers<'a>(
        speakers: &[(&Text, &Labels)],
        nodes: impl Iterator<Item = (&'a Text, &'a Labels)>,
        recorded: Option<&Self>,
    ) -> Option<Self> {
        let Some(&(_, first)) = speakers.first() else { return recorded.cloned() };
        let mut node_selector = first.clone();
        node_selector.retain(|key, value| {
            speakers.iter().all(|(_, selector)| selector.get(key) == Some(value))
        });
        let with_speaker: BTreeSet<_> = speakers.iter().map(|&(node, _)| node).collect();
        let selected = Self { node_selector, except: BTreeSet::new() };
        // Speakers restart, and are deleted one by one. So a node that has had one goes on counting.
        let has_had_speaker = |name: &Text, labels: &Labels| {
            with_speaker.contains(name)
                || recorded.is_some_and(|recorded| recorded.contains(name, labels))
        };
        let mut except = BTreeSet::new();
        for (name, labels) in nodes {
            if selected.contains(name, labels) && !has_had_speaker(name, labels) {
                except.insert(name.clone());
            }
        }
        Some(Self { except, ..selected })
    }

    pub fn contains(&self, node: &str, labels: &Labels) -> bool {
        !self.except.contains(node)
            && self.node_selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }
}
