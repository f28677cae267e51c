//! What direct server return needs of the network.

use crate::cluster::State;
use crate::services::{Inputs, Resolved, Warning, resolve};
use crate::settings::Settings;
use crate::topology::ForeignVips;
use crate::util::text::some_of;

use super::causes::{MAX_SUBJECTS_SHOWN, by_cause};

pub fn warnings(state: &State, settings: &Settings) -> Vec<String> {
    let inputs = Inputs { state, settings, foreign: &ForeignVips::default() };
    let mut users = Vec::new();
    let mut fallbacks = Vec::new();
    for name in state.controlled() {
        let Resolved::Served(model) = resolve(name, inputs) else { continue };
        if model.frontends.iter().any(|served| served.direct.is_some()) {
            users.push(name);
        }
        for warning in &model.warnings {
            if matches!(warning, Warning::NoDirectReturn { .. } | Warning::OffLink(_)) {
                fallbacks.push((name, warning.to_string()));
            }
        }
    }
    let mut warnings = by_cause(fallbacks.into_iter());
    if !users.is_empty() {
        warnings.push(format!(
            "for the direct server return of {}, the network must let each node send packets from any client's address \
             to the other nodes of its link, and from the Service's address to clients; so it may have no port security, \
             source check or strict reverse path filter there",
            some_of(users, MAX_SUBJECTS_SHOWN)
        ));
    }
    warnings
}
