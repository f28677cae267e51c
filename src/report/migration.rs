//! What a switch from MetalLB would do to the addresses.

use std::fmt;
use std::net::IpAddr;

use itertools::{Itertools, chain};
use serde::Serialize;

use super::announcement::{Announcement, recorded_bgp};
use super::style::{BAD, GOOD, HEADING, NOTABLE, PLAIN, say};
use crate::base::settings::Settings;
use crate::base::text::{count, some_of};
use crate::base::{Name, Text};
use crate::egress::EgressServices;
use crate::ipam::{self, Assignment};
use crate::k8s::metallb::Component;
use crate::k8s::{PoolApi, State, resource_warnings};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Migration {
    services: Vec<ServiceMigration>,
    /// The fields and resources that would not be followed.
    not_followed: Vec<String>,
    running_controller: Option<Name>,
    /// The nodes that will not announce, because no speaker runs on them.
    nodes_without_speaker: Vec<Text>,
}

#[derive(Debug, Serialize)]
struct ServiceMigration {
    service: Name,
    before: Vec<IpAddr>,
    after: Vec<IpAddr>,
    notes: Vec<String>,
}

impl Migration {
    /// Nothing without `--metallb`.
    pub fn of(state: &State, settings: &Settings) -> Option<Self> {
        let egress = EgressServices::of(state, settings);
        let mut bgp = recorded_bgp(state, settings, &egress)?;
        let allocation = ipam::allocate(state, Default::default(), settings);
        let migration = |assignment: &Assignment| {
            let unannounced = Announcement::of(assignment.name, &mut bgp, state, settings)
                .and_then(|it| Some(format!("not announced: {}", it.not_announced?)));
            let refusals = assignment.refusals.iter().map(ToString::to_string);
            ServiceMigration {
                service: assignment.name.clone(),
                before: assignment.service.ingress_ips().collect(),
                after: assignment.addresses().collect(),
                notes: refusals.chain(unannounced).collect(),
            }
        };
        let assignments =
            allocation.assignments.iter().filter(|it| it.api == Some(PoolApi::MetalLb));
        let services = assignments.sorted_by_key(|it| it.name).map(migration).collect();
        let warnings =
            chain!(resource_warnings(state), allocation.pool_warnings(state), bgp.warnings);
        let speakers = state.speaker_nodes().unwrap_or_default();
        let others =
            state.nodes.iter().filter(|(name, node)| !speakers.contains(&name.name, &node.labels));
        Some(Self {
            services,
            nodes_without_speaker: others.map(|(name, _)| name.name.clone()).collect(),
            not_followed: warnings.map(|it| it.to_string()).unique().collect(),
            running_controller: state.metallb.pod(Component::Controller).cloned(),
        })
    }
}

impl fmt::Display for Migration {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let listed =
            |all: &[IpAddr]| if all.is_empty() { "none".into() } else { all.iter().join(", ") };
        say!(f, HEADING, "Addresses")?;
        for ServiceMigration { service, before, after, notes } in &self.services {
            match before == after {
                true => say!(f, PLAIN, "  {service} keeps {}", listed(after))?,
                false => say!(f, NOTABLE, "  {service}: {} -> {}", listed(before), listed(after))?,
            }
            notes.iter().try_for_each(|note| say!(f, NOTABLE, "    {note}"))?;
        }
        let loses = |it: &&ServiceMigration| it.before.iter().any(|held| !it.after.contains(held));
        match self.services.iter().filter(loses).count() {
            0 => say!(f, GOOD, "No address moves.")?,
            moved => say!(f, BAD, "An address moves for {}.", count(moved, "Service"))?,
        }
        if !self.nodes_without_speaker.is_empty() {
            let nodes = some_of(&self.nodes_without_speaker, 8);
            say!(f, PLAIN, "As under MetalLB, nodes without a speaker announce nothing: {nodes}.")?;
        }
        match self.not_followed.is_empty() {
            true => say!(f, GOOD, "Every field is followed.")?,
            false => say!(f, HEADING, "Not followed")?,
        }
        self.not_followed.iter().try_for_each(|line| say!(f, NOTABLE, "  {line}"))?;
        let mut controller = self.running_controller.iter();
        controller.try_for_each(|pod| {
            say!(f, PLAIN, "The agent waits until MetalLB's controller {pod} is gone.")
        })
    }
}
