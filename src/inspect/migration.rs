//! What a switch from MetalLB would do to the addresses.

use std::fmt;
use std::net::IpAddr;

use itertools::{Itertools, chain};
use serde::Serialize;

use super::announcement::Announcement;
use super::style::{BAD, GOOD, HEADING, NOTABLE, PLAIN, say};
use crate::cluster::State;
use crate::egress::EgressServices;
use crate::pools::allocator::{self, Assignment};
use crate::pools::api::PoolApi;
use crate::pools::api::metallb::Component;
use crate::pools::bgp::Bgp;
use crate::pools::resource_warnings;
use crate::settings::Settings;
use crate::util::text::{count, some_of};
use crate::util::{Name, Text};

const MAX_NODES: usize = 8;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Migration {
    services: Vec<ServiceMigration>,
    /// The fields and resources that would not be followed.
    not_followed: Vec<String>,
    running_controller: Option<Name>,
    /// The nodes that will not announce, because no speaker runs on them.
    nodes_without_speaker: Vec<Text>,
    /// Why the preview says nothing of some or all of MetalLB's configuration.
    #[serde(skip_serializing_if = "Option::is_none")]
    incomplete: Option<String>,
}

#[derive(Debug, Serialize)]
struct ServiceMigration {
    service: Name,
    before: Vec<IpAddr>,
    after: Vec<IpAddr>,
    notes: Vec<String>,
}

impl Migration {
    /// Returns `None` without `--metallb`, since there is then nothing to migrate.
    pub fn new(state: &State, settings: &Settings, is_input_whole: bool) -> Option<Self> {
        let egress = EgressServices::new(state, settings);
        let mut bgp = Bgp::as_recorded(state, settings, &egress)?;
        let allocation = allocator::allocate(state, Default::default(), settings);
        let migration = |assignment: &Assignment| {
            let announcement = Announcement::new(assignment.name, &mut bgp, state, settings);
            let mut notes = assignment.refusals.iter().map(ToString::to_string).collect_vec();
            if let Some(announcement) = announcement
                && let Some(why) = announcement.not_announced
            {
                notes.push(format!("not announced: {why}"));
            }
            ServiceMigration {
                service: assignment.name.clone(),
                before: assignment.service.ingress_ips().collect(),
                after: assignment.addresses().collect(),
                notes,
            }
        };
        let assignments = allocation
            .assignments
            .iter()
            .filter(|assignment| assignment.api == Some(PoolApi::MetalLb));
        let services =
            assignments.sorted_by_key(|assignment| assignment.name).map(migration).collect();
        let warnings =
            chain!(resource_warnings(state), allocation.pool_warnings(state), bgp.warnings);
        let speakers = state.speaker_nodes().unwrap_or_default();
        let without_speaker =
            state.nodes.iter().filter(|(name, node)| !speakers.contains(&name.name, &node.labels));
        let incomplete = if state.pools.iter().all(|(_, pool)| pool.api != PoolApi::MetalLb) {
            let namespace = &settings.metallb.as_ref()?.namespace;
            Some(format!("no IPAddressPool was read from {namespace}; check --metallb-namespace"))
        } else if !is_input_whole {
            Some("some of the input was skipped".into())
        } else {
            None
        };
        Some(Self {
            incomplete,
            services,
            nodes_without_speaker: without_speaker.map(|(name, _)| name.name.clone()).collect(),
            not_followed: warnings.map(|warning| warning.to_string()).unique().collect(),
            running_controller: state.metallb.pod(Component::Controller).cloned(),
        })
    }

    pub fn is_complete(&self) -> bool {
        self.incomplete.is_none()
    }
}

impl ServiceMigration {
    fn loses_an_address(&self) -> bool {
        self.before.iter().any(|address| !self.after.contains(address))
    }
}

fn address_list(addresses: &[IpAddr]) -> String {
    if addresses.is_empty() { "none".into() } else { addresses.iter().join(", ") }
}

impl fmt::Display for Migration {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(why) = &self.incomplete {
            say!(f, BAD, "This preview is incomplete: {why}.")?;
        }
        say!(f, HEADING, "Addresses")?;
        for ServiceMigration { service, before, after, notes } in &self.services {
            if before == after {
                say!(f, PLAIN, "  {service} keeps {}", address_list(after))?;
            } else {
                say!(
                    f,
                    NOTABLE,
                    "  {service}: {} -> {}",
                    address_list(before),
                    address_list(after)
                )?;
            }
            for note in notes {
                say!(f, NOTABLE, "    {note}")?;
            }
        }
        match self.services.iter().filter(|service| service.loses_an_address()).count() {
            0 if !self.is_complete() => {}
            0 => say!(f, GOOD, "No address moves.")?,
            moved => say!(f, BAD, "An address moves for {}.", count(moved, "Service"))?,
        }
        if !self.nodes_without_speaker.is_empty() {
            let nodes = some_of(&self.nodes_without_speaker, MAX_NODES);
            say!(f, PLAIN, "As under MetalLB, nodes without a speaker announce nothing: {nodes}.")?;
        }
        if !self.not_followed.is_empty() {
            say!(f, HEADING, "Not followed")?;
        } else if self.is_complete() {
            say!(f, GOOD, "Every field is followed.")?;
        }
        for line in &self.not_followed {
            say!(f, NOTABLE, "  {line}")?;
        }
        if let Some(pod) = &self.running_controller {
            say!(f, PLAIN, "The agent waits until MetalLB's controller {pod} is gone.")?;
        }
        Ok(())
    }
}
