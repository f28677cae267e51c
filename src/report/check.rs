//! An audit of NB against the cluster, by rows and by their effect on traffic.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::effect::{Difference, Effects, EffectsByNetwork};
use super::plan::{Action, OwnerPlan, Plan, RowPlan};
use super::style::{BAD, GOOD, HEADING, PLAIN, Styled, node_list, say};
use crate::base::text::{count, some_of};
use crate::base::{Name, Text};
use crate::nbdb::Vip;
use crate::nbdb::models::LoadBalancer;
use crate::rows::{View, Work};
use crate::rows::{routes, service_owner};
use crate::services::{Model, Resolved};
use crate::topology::ovnkube;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Audit {
    services: usize,
    pub findings: Vec<Finding>,
    /// What is ignored or left alone, and so was not compared.
    pub warnings: Vec<String>,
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

impl Audit {
    pub fn cut_to(mut self, most: usize) -> Self {
        self.warnings.truncate(most);
        if self.findings.len() > most {
            self.warnings.push(format!("an agent gave only its first {most} findings"));
            self.findings.truncate(most);
        }
        self
    }

    /// Joins the audits of several databases, each given with its nodes.
    pub fn merge(parts: &[(&[Text], &Self)]) -> Self {
        let found = parts
            .iter()
            .flat_map(|&(nodes, audit)| audit.findings.iter().map(move |it| (it, nodes)));
        let name_nodes = |(finding, nodes): (&Finding, Vec<&[Text]>)| Finding {
            detail: format!(
                "in the NB of {}: {}",
                some_of(nodes.concat().iter().sorted(), 4),
                finding.detail
            ),
            ..finding.clone()
        };
        Self {
            services: parts.iter().map(|(_, audit)| audit.services).max().unwrap_or(0),
            findings: found.into_group_map().into_iter().map(name_nodes).sorted().collect(),
            warnings: parts
                .iter()
                .flat_map(|(_, audit)| &audit.warnings)
                .unique()
                .cloned()
                .collect(),
        }
    }

    /// A Service that ovnkube serves is judged by effect alone, since its rows have other shapes.
    pub fn of(view: View) -> Self {
        let theirs: HashMap<&str, Vec<&LoadBalancer>> = view
            .cache
            .load_balancers
            .iter()
            .filter_map(|(_, row)| Some((ovnkube::service_of(row)?, row)))
            .into_group_map();
        let rows_of_ovnkube =
            |name: &Name| theirs.get(name.to_string().as_str()).filter(|_| !view.has_rows(name));
        let never_ran = !theirs.is_empty() && view.cache.owners().is_empty();
        let by_rows = view.all_work().into_iter().filter(|work| match work {
            Work::Service(name) => rows_of_ovnkube(name).is_none(),
            _ => !never_ran,
        });
        let plan = Plan::of(view, by_rows);
        let mut findings = plan
            .owners
            .iter()
            .flat_map(|owner| owner.rows.iter().map(move |row| of_row(view, owner, row)))
            .collect_vec();

        let mut effects = EffectsByNetwork::default();
        let mut services = 0;
        for name in view.state.services.names() {
            let Resolved::Served(model) = view.resolve(name) else { continue };
            services += 1;
            let view = view.on_network_of(name);
            let found = of_traffic(
                view,
                effects.of(view),
                &model,
                rows_of_ovnkube(name).map_or(&[], |rows| rows),
            );
            findings.extend(found.into_iter().map(|(kind, detail)| Finding {
                owner: Work::Service(name.clone()).to_string(),
                kind,
                detail,
            }));
        }
        let findings = findings.into_iter().sorted().dedup().collect();
        Self { services, findings, warnings: plan.warnings }
    }
}

fn of_row(view: View, OwnerPlan { owner, work, .. }: &OwnerPlan, plan: &RowPlan) -> Finding {
    let row = format!("{} {}", plan.table, plan.name);
    let twins = || {
        let rows = work
            .service()
            .into_iter()
            .flat_map(|name| view.cache.load_balancers.owned_by(&service_owner(name)));
        rows.filter(|(_, other)| other.name == plan.name).count()
    };
    let owner_is_gone = matches!(work, Work::Stray(_))
        || work.service().is_some_and(|name| view.state.services.object(name).is_none());
    let (kind, detail) = match plan.action {
        Action::Create => (Kind::Missing, row),
        Action::Delete if owner_is_gone => (Kind::Orphaned, row),
        Action::Delete if twins() > 1 => (Kind::Duplicate, row),
        Action::Delete => (Kind::Stale, format!("{row} is not needed")),
        Action::Update if !plan.attach.is_empty() => {
            (Kind::Detached, format!("{row} is not on {}", some_of(&plan.attach, 5)))
        }
        Action::Update if !plan.detach.is_empty() => {
            (Kind::Stale, format!("{row} should not be on {}", some_of(&plan.detach, 5)))
        }
        Action::Update => {
            (Kind::Stale, format!("{row} is wrong in {}", some_of(plan.values.keys(), 5)))
        }
    };
    Finding { owner: owner.clone(), kind, detail }
}

fn of_traffic(
    view: View,
    effects: &Effects,
    model: &Model,
    theirs: &[&LoadBalancer],
) -> Vec<(Kind, String)> {
    let routes = routes::of(model, view.topology);
    let mut found = Vec::new();
    for route in &routes {
        for (difference, nodes) in effects.differences(route) {
            let kind = if matches!(difference, Difference::Contested(_)) {
                Kind::Contested
            } else {
                Kind::Traffic
            };
            found.push((
                kind,
                format!(
                    "{} on {}: {difference}",
                    route.served.frontend,
                    node_list(view.topology, &nodes)
                ),
            ));
        }
        if !theirs.is_empty() && route.served.allowed_sources.is_some() {
            found.push((
                Kind::Traffic,
                format!(
                    "{} is open to all, and should be only to its source ranges",
                    route.served.frontend
                ),
            ));
        }
    }
    let served: BTreeSet<_> =
        routes.iter().filter_map(|route| route.served.frontend.address).collect();
    let addresses = theirs
        .iter()
        .flat_map(|row| row.vips.iter())
        .filter_map(|(key, _)| Some(Vip::parse(key)?.address));
    let dropped = addresses.filter(|&address| {
        !served.contains(&address) && view.state.services_at(address).contains(model.name)
    });
    found.extend(
        dropped.map(|address| (Kind::Traffic, format!("{address} is served, and should not be"))),
    );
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
        match self.findings.len() {
            0 => {
                say!(f, GOOD, "NB is in sync with {}.", count(self.services, "Service"))
            }
            many => {
                writeln!(f, "\n{} in {}.", count(many, "finding"), count(self.services, "Service"))
            }
        }
    }
}
