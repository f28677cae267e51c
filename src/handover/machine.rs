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

use crate::base::AGENT;
use crate::k8s::{Direction, PHASE_LABEL, PROXY_LABEL, Phase, Proxy, Service};
use crate::services::hand_over::Awaited;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Ovnkube,
    /// No node has rows for it yet, since one that cannot keep them current would do harm.
    Requested,
    /// Both proxies serve it.
    Preparing,
    Agent,
    /// The agent serves it, while an ovnkube that is behind catches up with the hand-over.
    /// Otherwise its old rows would pass for new ones, and then vanish.
    Leaving,
    /// The agent serves it on each node until ovnkube does there.
    Returning,
    /// Someone has set the proxy label during a hand-over, and the phase label is left over.
    Overtaken(Proxy),
    OtherProxy,
}

impl Stage {
    pub fn of_service(service: &Service) -> Self {
        match (service.proxy, service.hand_over.phase) {
            (Proxy::Default, None) => Self::Ovnkube,
            (Proxy::Default, Some(Phase::Requested)) => Self::Requested,
            (Proxy::Default, Some(Phase::Preparing)) => Self::Preparing,
            (Proxy::Default, Some(Phase::Leaving | Phase::Returning)) => Self::Returning,
            (Proxy::Ours, None) => Self::Agent,
            (Proxy::Ours, Some(Phase::Leaving)) => Self::Leaving,
            (Proxy::Other, None) => Self::OtherProxy,
            (proxy @ (Proxy::Ours | Proxy::Other), Some(_)) => Self::Overtaken(proxy),
        }
    }

    pub fn goal(direction: Direction) -> Self {
        match direction {
            Direction::Over => Self::Agent,
            Direction::Back => Self::Ovnkube,
        }
    }

    /// The way that the Service is going or has gone. Another proxy's goes none.
    pub fn direction(self) -> Option<Direction> {
        match self {
            Self::Requested | Self::Preparing | Self::Agent => Some(Direction::Over),
            Self::Leaving | Self::Returning | Self::Ovnkube => Some(Direction::Back),
            Self::Overtaken(Proxy::Ours) => Some(Direction::Over),
            Self::Overtaken(_) | Self::OtherProxy => None,
        }
    }

    /// The stage that starts a move, or nothing if the Service is going that way already.
    pub fn turn(self, direction: Direction) -> Option<Self> {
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

    /// The next stage, with what the nodes must first confirm. A settled Service has none.
    pub fn next(self) -> Option<(Option<Awaited>, Self)> {
        match self {
            Self::Ovnkube | Self::Agent | Self::OtherProxy => None,
            Self::Requested => Some((Some(Awaited::Ready), Self::Preparing)),
            Self::Preparing => Some((Some(Awaited::Programmed), Self::Agent)),
            Self::Leaving => Some((Some(Awaited::OvnkubeGone), Self::Returning)),
            Self::Returning => Some((Some(Awaited::Released), Self::Ovnkube)),
            Self::Overtaken(Proxy::Ours) => Some((None, Self::Agent)),
            Self::Overtaken(_) => Some((None, Self::OtherProxy)),
        }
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
            labels[PROXY_LABEL] = self.is_labelled().then_some(AGENT).into();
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
        Stage::of_service(state.services.get(&name("web")).unwrap())
    }

    #[test]
    fn from_any_labels_a_service_reaches_its_goal_and_changes_proxies_only_once_confirmed() {
        let phases =
            [None, Some("Requested"), Some("Preparing"), Some("Leaving"), Some("Returning")];
        let directions = [Direction::Over, Direction::Back];
        for (proxy, phase, direction) in iproduct!([None, Some(AGENT)], phases, directions) {
            let first = stored_as(&json!({PROXY_LABEL: proxy, PHASE_LABEL: phase}));
            let mut stage = first.turn(direction).unwrap_or(first);
            assert_eq!(stage.is_labelled(), first.is_labelled(), "{first:?}");
            let mut confirmed = Vec::new();
            while let Some((awaited, next)) = stage.next() {
                match (stage.is_labelled(), next.is_labelled()) {
                    (false, true) => assert_eq!(awaited, Some(Awaited::Programmed)),
                    (true, false) => assert_eq!(awaited, Some(Awaited::OvnkubeGone)),
                    _ => {}
                }
                assert_eq!(stored_as(&next.labels()), next);
                confirmed.push(awaited);
                assert!(confirmed.iter().flatten().duplicates_by(|&&it| it as u8).count() == 0);
                stage = next;
            }
            assert_eq!(stage, Stage::goal(direction), "from {first:?}");
        }
    }

    #[test]
    fn a_label_that_is_put_back_by_hand_stays() {
        let stage = stored_as(&json!({PROXY_LABEL: AGENT, PHASE_LABEL: "Returning"}));
        assert_eq!(stage.next(), Some((None, Stage::Agent)));
    }

    #[test]
    fn another_proxys_service_only_loses_the_phase_label() {
        let stage = stored_as(&json!({PROXY_LABEL: "other", PHASE_LABEL: "Preparing"}));
        assert_eq!([Direction::Over, Direction::Back].map(|way| stage.turn(way)), [None, None]);
        let (awaited, next) = stage.next().unwrap();
        assert_eq!((awaited, next.labels()), (None, json!({PHASE_LABEL: null})));
    }
}
