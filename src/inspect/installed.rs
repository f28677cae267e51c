//! What the agents in a cluster really run with, which their own flags may have added to the cluster's settings.

use std::collections::BTreeMap;

use crate::rpc::{Answers, Status};
use crate::settings::{EgressSettings, MetalLbSettings, Served, Settings};

/// The `given` settings. If those lack MetalLB or egress, the agents' flags say whether they serve them.
pub fn settings(given: Settings, statuses: &Answers<Status>) -> Settings {
    let metallb = given.metallb.clone().or_else(|| metallb_from_flags(statuses));
    let egress = given.egress.clone().or_else(|| egress_from_flags(statuses));
    let services = match flag(statuses, "--services") {
        Some("labelled") => Served::Labelled,
        Some("all") => Served::All,
        _ => given.services,
    };
    Settings { services, metallb, egress, ..given }
}

/// A flag's value in the first agent that has it.
fn flag<'a>(statuses: &'a Answers<Status>, name: &str) -> Option<&'a str> {
    let mut answers = statuses.by_pod().iter().filter_map(|(_, answer)| answer.as_ref().ok());
    answers.find_map(|answer| answer.body.flags.get(name)).map(String::as_str)
}

fn metallb_from_flags(statuses: &Answers<Status>) -> Option<MetalLbSettings> {
    let namespace = flag(statuses, "--metallb-namespace")?.to_owned();
    Some(MetalLbSettings { namespace, ..MetalLbSettings::default() })
}

/// Only an agent that serves egress has these flags.
fn egress_from_flags(statuses: &Answers<Status>) -> Option<EgressSettings> {
    let mut networks = BTreeMap::new();
    for network in flag(statuses, "--egress-networks")?.split_terminator(',') {
        let (name, table) = network.split_once('=')?;
        networks.insert(name.to_owned(), table.parse().ok()?);
    }
    let is_beside_ovnkube = flag(statuses, "--egress-beside-ovnkube") == Some("true");
    Some(EgressSettings { networks, is_beside_ovnkube, ..EgressSettings::default() })
}
