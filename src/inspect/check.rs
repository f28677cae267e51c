//! An audit of NB against the cluster, by rows and by their effect on traffic.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::effect::{Difference, Effects, EffectsByNetwork};
use super::plan::{Action, OwnerPlan, Plan, RowPlan};
use super::style::{BAD, GOOD, HEADING, MAX_NAMED_NODES, PLAIN, Styled, node_list, say};
use crate::nbdb::Vip;
use crate::nbdb::models::LoadBalancer;
use crate::ovnkube;
use crate::rpc::Answer;
use crate::services::{Model, Resolved};
use crate::topology::stored::service_owner;
use crate::util::text::{count, some_of};
use crate::util::{Name, Text};
use crate::writer::rows::{ReconcileKey, View, placements};

/// How many datapaths or fields a finding lists.
const MAX_ITEMS: usize = 5;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Audit {
    services: usize,
    pub findings: Vec<Finding>,
    /// What is ignored or left alone, and so was not compared.
    pub warnings: Vec<String>,
    #[serde(default, rename = "uncheckedNodes", skip_serializing_if = "is_zero")]
    unchecked_nodes: usize,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Finding {
    owner: String,
    kind: Kind,
    detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Missing,
    Stale,
    Duplicate,
    Detached,
    Orphaned,
    Contested,
    Traffic,
}

fn is_zero(number: &usize) -> bool {
    *number == 0
}

impl Audit {
    pub fn truncated(mut self, max: usize) -> Self {
        self.warnings.truncate(max);
        if self.findings.len() > max {
            self.warnings.push(format!("an agent gave only its first {max} findings"));
            self.findings.truncate(max);
        }
        self
    }

    /// Notes that so many nodes' NBs were not audited.
    pub fn lacking(self, nodes: usize) -> Self {
        Self { unchecked_nodes: nodes, ..self }
    }

    /// Joins the audits of several databases.
    pub fn merge(parts: &[&Answer<Self>]) -> Self {
        let mut nodes_by_finding = HashMap::<&Finding, Vec<&Text>>::new();
        for Answer { nodes, body: audit } in parts {
            for finding in &audit.findings {
                nodes_by_finding.entry(finding).or_default().extend(nodes);
            }
        }
        let mut findings = Vec::new();
        for (finding, nodes) in nodes_by_finding {
            let nodes = some_of(nodes.into_iter().sorted(), MAX_NAMED_NODES);
            let detail = format!("in the NB of {nodes}: {}", finding.detail);
            findings.push(Finding { detail, ..finding.clone() });
        }
        findings.sort();
        let warnings = parts.iter().flat_map(|part| &part.body.warnings);
        Self {
            services: parts.iter().map(|part| part.body.services).max().unwrap_or(0),
            unchecked_nodes: 0,
            findings,
            warnings: warnings.unique().cloned().collect(),
        }
    }

    /// A Service that ovnkube serves is judged by effect alone, since its rows have other shapes.
    pub fn new(view: View) -> Self {
        let ovnkube_rows: HashMap<&str, Vec<&LoadBalancer>> = view
            .cache
            .load_balancers
            .iter()
            .filter_map(|(_, row)| Some((ovnkube::service_of(row)?, row)))
            .into_group_map();
        // This gives ovnkube's rows for a Service, unless the agent has taken that Service over.
        let served_by_ovnkube = |name: &Name| {
            let rows = ovnkube_rows.get(name.to_string().as_str())?;
            if view.has_rows(name) || view.is_cold(name) { None } else { Some(rows.as_slice()) }
        };
        let agent_never_ran = !ovnkube_rows.is_empty() && view.cache.owners().is_empty();
        let judged_by_rows = view.all_keys().into_iter().filter(|key| match key {
            ReconcileKey::Service(name) => served_by_ovnkube(name).is_none(),
            _ => !agent_never_ran,
        });
        let plan = Plan::new(view, judged_by_rows);
        let mut findings = Vec::new();
        for owner in &plan.owners {
            for row in &owner.rows {
                findings.push(row_finding(view, owner, row));
            }
        }

        let mut effects = EffectsByNetwork::default();
        let mut services = 0;
        for name in view.state.services.names() {
            let Resolved::Served(model) = view.resolve(name) else { continue };
            services += 1;
            let view = view.on_network_of(name);
            // The plan above has compared a cold Service's traps, and it should have no rows.
            if view.warmth(&model).is_cold() && served_by_ovnkube(name).is_none() {
                continue;
            }
            let rows = served_by_ovnkube(name).unwrap_or_default();
            for (kind, detail) in traffic_findings(view, effects.for_network(view), &model, rows) {
                let owner = ReconcileKey::Service(name.clone()).to_string();
                findings.push(Finding { owner, kind, detail });
            }
        }
        findings.sort();
        findings.dedup();
        Self { services, findings, warnings: plan.warnings, unchecked_nodes: 0 }
    }
}

/// Says what is wrong with a row that the writer would change.
fn row_finding(view: View, owner_plan: &OwnerPlan, plan: &RowPlan) -> Finding {
    let OwnerPlan { owner, key, .. } = owner_plan;
    let row = format!("{} {}", plan.table, plan.name);
    let is_duplicate = || {
        let Some(name) = key.service() else { return false };
        let service = service_owner(name);
        let rows = view.cache.load_balancers.owned_by(&service);
        rows.filter(|(_, other)| other.name == plan.name).count() > 1
    };
    let owner_is_gone = matches!(key, ReconcileKey::Stray(_))
        || key.service().is_some_and(|name| view.state.services.object(name).is_none());
    let (kind, detail) = match plan.action {
        Action::Create => (Kind::Missing, row),
        Action::Delete if owner_is_gone => (Kind::Orphaned, row),
        Action::Delete if is_duplicate() => (Kind::Duplicate, row),
        Action::Delete => (Kind::Stale, format!("{row} is not needed")),
        Action::Update if !plan.attach.is_empty() => {
            (Kind::Detached, format!("{row} is not on {}", some_of(&plan.attach, MAX_ITEMS)))
        }
        Action::Update if !plan.detach.is_empty() => {
            (Kind::Stale, format!("{row} should not be on {}", some_of(&plan.detach, MAX_ITEMS)))
        }
        Action::Update => {
            (Kind::Stale, format!("{row} is wrong in {}", some_of(plan.values.keys(), MAX_ITEMS)))
        }
    };
    Finding { owner: owner.clone(), kind, detail }
}

/// Compares what the rows in NB do to a Service's traffic with what its model asks for.
fn traffic_findings(
    view: View,
    effects: &Effects,
    model: &Model,
    ovnkube_rows: &[&LoadBalancer],
) -> Vec<(Kind, String)> {
    let placements = placements::place(model, view.topology);
    let mut found = Vec::new();
    for placement in &placements {
        let frontend = &placement.served.frontend;
        for (difference, nodes) in effects.differences(placement) {
            let kind = match difference {
                Difference::Contested(_) => Kind::Contested,
                Difference::Other(_) => Kind::Traffic,
            };
            let nodes = node_list(view.topology, &nodes);
            found.push((kind, format!("{frontend} on {nodes}: {difference}")));
        }
        if !ovnkube_rows.is_empty() && placement.served.allowed_sources.is_some() {
            let detail =
                format!("{frontend} is open to all, and should be only to its source ranges");
            found.push((Kind::Traffic, detail));
        }
    }
    let served: BTreeSet<_> =
        placements.iter().filter_map(|placement| placement.served.frontend.address).collect();
    for (key, _) in ovnkube_rows.iter().flat_map(|row| row.vips.iter()) {
        let Some(Vip { address, .. }) = Vip::parse(key) else { continue };
        if !served.contains(&address) && view.state.services_at(address).contains(model.name) {
            found.push((Kind::Traffic, format!("{address} is served, and should not be")));
        }
    }
    found
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (owner, findings) in &self.findings.iter().chunk_by(|finding| &finding.owner) {
            say!(f, HEADING, "{owner}")?;
            for Finding { kind, detail, .. } in findings {
                let kind = format!("{:<9}", format!("{kind:?}").to_lowercase());
                writeln!(f, "  {}  {}", Styled(BAD, kind), Styled(PLAIN, detail))?;
            }
        }
        let services = count(self.services, "Service");
        if self.findings.is_empty() && self.unchecked_nodes > 0 {
            say!(
                f,
                BAD,
                "Nothing is known of {}. Elsewhere, NB is in sync with {services}.",
                count(self.unchecked_nodes, "node")
            )
        } else if self.findings.is_empty() {
            say!(f, GOOD, "NB is in sync with {services}.")
        } else {
            writeln!(f, "\n{} in {services}.", count(self.findings.len(), "finding"))?;
            if self.unchecked_nodes > 0 {
                say!(f, BAD, "Nothing is known of {}.", count(self.unchecked_nodes, "node"))?;
            }
            Ok(())
        }
    }
}
