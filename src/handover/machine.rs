//! The state machine of a hand-over. Its whole state is two labels of the Service, so any part can
//! go on where another stopped.
//!
//! ```text
//! Ovnkube ──over──> Requested ──Ready──> Preparing ──Programmed──> Agent
//!    ^                                                               │ back
//!    └──Released── Returning <──────────OvnkubeGone────────────── Leaving
//! ```
//!
//! The words on the arrows are what every node must confirm.

use serde_json::{Value, json};

use super::api::{Direction, PHASE_LABEL, Phase};
use crate::cluster::{PROXY_LABEL, Proxy};
use crate::services::hand_over::{Awaited, Stage};
use crate::util::AGENT;

/// One arrow of the state machine.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Transition {
    /// What every node must confirm first, if anything.
    pub awaited: Option<Awaited>,
    pub to: Stage,
}

impl Stage {
    pub fn goal(direction: Direction) -> Self {
        match direction {
            Direction::Over => Self::Agent,
            Direction::Back => Self::Ovnkube,
        }
    }

    /// The way that the Service is going or has gone. Another proxy's Service has no direction.
    pub fn direction(self) -> Option<Direction> {
        match self {
            Self::Requested | Self::Preparing | Self::Agent => Some(Direction::Over),
            Self::Leaving | Self::Returning | Self::Ovnkube => Some(Direction::Back),
            Self::Overtaken(Proxy::Ours) => Some(Direction::Over),
            Self::Overtaken(_) | Self::OtherProxy => None,
        }
    }

    /// The stage that starts a move. Returns `None` if the Service is going that way already, or is another proxy's.
    pub fn start_towards(self, direction: Direction) -> Option<Self> {
        if self.direction()? == direction {
            return None;
        }
        Some(match self {
            Self::Ovnkube | Self::Returning => Self::Requested,
            Self::Leaving => Self::Agent,
            Self::Requested | Self::Preparing => Self::Returning,
            Self::Agent | Self::Overtaken(_) | Self::OtherProxy => Self::Leaving,
        })
    }

    /// The transition out of this stage. A settled Service has none.
    pub fn next(self) -> Option<Transition> {
        let (awaited, to) = match self {
            Self::Ovnkube | Self::Agent | Self::OtherProxy => return None,
            Self::Requested => (Some(Awaited::Ready), Self::Preparing),
            Self::Preparing => (Some(Awaited::Programmed), Self::Agent),
            Self::Leaving => (Some(Awaited::OvnkubeGone), Self::Returning),
            Self::Returning => (Some(Awaited::Released), Self::Ovnkube),
            Self::Overtaken(Proxy::Ours) => (None, Self::Agent),
            Self::Overtaken(_) => (None, Self::OtherProxy),
        };
        Some(Transition { awaited, to })
    }

    /// Whether ovnkube ignores the Service because of the agent's label.
    pub fn is_labelled(self) -> bool {
        matches!(self, Self::Agent | Self::Leaving | Self::Overtaken(Proxy::Ours))
    }

    /// The patch of a Service's labels that puts it into this stage.
    pub fn labels(self) -> Value {
        let phase = match self {
            Self::Requested => Some(Phase::Requested),
            Self::Preparing => Some(Phase::Preparing),
            Self::Leaving => Some(Phase::Leaving),
            Self::Returning => Some(Phase::Returning),
            Self::Ovnkube | Self::Agent | Self::Overtaken(_) | Self::OtherProxy => None,
        };
        let mut labels = json!({PHASE_LABEL: phase.map(Phase::word)});
        if self != Self::OtherProxy {
            labels[PROXY_LABEL] = if self.is_labelled() { AGENT.into() } else { Value::Null };
        }
        labels
    }
}

#[cfg(test)]
mod tests {
    use itertools::{Itertools, iproduct};

    use super::*;
    use crate::testing::{name, state, web};

    fn stored_as(labels: &Value) -> Stage {
        let mut labels = labels.clone();
        labels.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        let state = state(all![web().set("metadata.labels", labels)]);
        Stage::from_service(state.services.get(&name("web")).unwrap())
    }

    #[test]
    fn from_any_labels_a_service_reaches_its_goal_and_changes_proxies_only_once_confirmed() {
        let phases =
            [None, Some("Requested"), Some("Preparing"), Some("Leaving"), Some("Returning")];
        let directions = [Direction::Over, Direction::Back];
        for (proxy, phase, direction) in iproduct!([None, Some(AGENT)], phases, directions) {
            let first = stored_as(&json!({PROXY_LABEL: proxy, PHASE_LABEL: phase}));
            let mut stage = first.start_towards(direction).unwrap_or(first);
            assert_eq!(stage.is_labelled(), first.is_labelled(), "{first:?}");
            let mut confirmed = Vec::new();
            while let Some(Transition { awaited, to: next }) = stage.next() {
                match (stage.is_labelled(), next.is_labelled()) {
                    (false, true) => assert_eq!(awaited, Some(Awaited::Programmed)),
                    (true, false) => assert_eq!(awaited, Some(Awaited::OvnkubeGone)),
                    _ => {}
                }
                assert_eq!(stored_as(&next.labels()), next);
                confirmed.push(awaited);
                assert!(
                    confirmed.iter().flatten().duplicates_by(|&&awaited| awaited as u8).count()
                        == 0
                );
                stage = next;
            }
            assert_eq!(stage, Stage::goal(direction), "from {first:?}");
        }
    }

    #[test]
    fn a_label_that_is_put_back_by_hand_stays() {
        let stage = stored_as(&json!({PROXY_LABEL: AGENT, PHASE_LABEL: "Returning"}));
        assert_eq!(stage.next(), Some(Transition { awaited: None, to: Stage::Agent }));
    }

    #[test]
    fn another_proxys_service_only_loses_the_phase_label() {
        let stage = stored_as(&json!({PROXY_LABEL: "other", PHASE_LABEL: "Preparing"}));
        assert_eq!(
            [Direction::Over, Direction::Back].map(|way| stage.start_towards(way)),
            [None, None]
        );
        let Transition { awaited, to: next } = stage.next().unwrap();
        assert_eq!((awaited, next.labels()), (None, json!({PHASE_LABEL: null})));
    }
}
