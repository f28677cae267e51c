//! Decides whether a Service is absent, frozen or served.

use super::claims::Claimant;
use super::frozen::{Frozen, frozen_reason};
use super::model::Model;
use super::path;
use super::warning::Warning;
use crate::cluster::State;
use crate::settings::Settings;
use crate::topology::ForeignVips;
use crate::util::Name;

const MAX_WARNINGS: usize = 32;

/// All that a Service's model depends on.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub state: &'a State,
    pub settings: &'a Settings,
    pub foreign: &'a ForeignVips,
}

pub enum Resolved<'a> {
    /// The Service has nothing in any output.
    Absent(Unserved),
    /// The Service gains nothing in any output, and keeps what it [still asks for](super::StillAsked).
    Frozen(Frozen),
    Served(Model<'a>),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Unserved {
    NotFound,
    NoClusterIp,
    OtherProxy,
    /// The user-defined network of the Service's namespace is unknown, and the warning says why.
    UnknownNetwork(Warning),
}

pub fn resolve<'a>(name: &'a Name, inputs: Inputs<'a>) -> Resolved<'a> {
    if let Some(service) = inputs.state.services.get(name)
        && !service.cluster_ips.is_empty()
        && !service.is_served_by_agent(inputs.settings.services)
    {
        return Resolved::Absent(Unserved::OtherProxy);
    }
    resolve_as_ours(name, inputs)
}

/// Resolves a Service whichever proxy its label names.
pub fn resolve_as_ours<'a>(name: &'a Name, inputs: Inputs<'a>) -> Resolved<'a> {
    let Inputs { state, settings, foreign } = inputs;
    let service = state.services.get(name);
    if let Some(service) = service {
        if service.cluster_ips.is_empty() {
            return Resolved::Absent(Unserved::NoClusterIp);
        }
        if !state.awaits_network_of(name)
            && let Some(Err(why)) = state.networks.primary_network(name)
        {
            let warning = Warning::UnknownNetwork(why.clone());
            return Resolved::Absent(Unserved::UnknownNetwork(warning));
        }
    }
    // A malformed Service is not among `state.services`, so this test comes before the one for absence.
    if let Some(why) = frozen_reason(name, state) {
        return Resolved::Frozen(why);
    }
    let Some(service) = service else { return Resolved::Absent(Unserved::NotFound) };

    let mut model = Model::new(Claimant { name, service, state, settings, foreign });
    if model.network.is_some() && path::loses_source_on_user_network(service, state) {
        model.warnings.insert(0, Warning::SourceNotKept);
    }
    if model.warnings.len() > MAX_WARNINGS {
        let omitted = model.warnings.len() - MAX_WARNINGS;
        model.warnings.truncate(MAX_WARNINGS);
        model.warnings.push(Warning::More(omitted));
    }
    Resolved::Served(model)
}

impl Resolved<'_> {
    /// Why the Service has no model, or `None` if it is served.
    pub fn obstacle(&self) -> Option<String> {
        match self {
            Self::Served(_) => None,
            Self::Frozen(why) => Some(why.to_string()),
            Self::Absent(Unserved::UnknownNetwork(why)) => Some(why.to_string()),
            Self::Absent(Unserved::NotFound) => Some("there is no such Service".into()),
            Self::Absent(Unserved::NoClusterIp) => Some("it has no cluster IP".into()),
            Self::Absent(Unserved::OtherProxy) => Some("it is another proxy's".into()),
        }
    }

    pub fn warnings(&self) -> &[Warning] {
        match self {
            Self::Absent(Unserved::UnknownNetwork(warning)) => std::slice::from_ref(warning),
            Self::Absent(_) | Self::Frozen(_) => &[],
            Self::Served(model) => &model.warnings,
        }
    }
}
