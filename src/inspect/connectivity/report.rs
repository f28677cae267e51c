//! What failed, where, and why.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use itertools::Itertools;
use serde::Serialize;

use super::causes::{Cause, Evidence};
use super::policies::Policies;
use super::probes::{Failure, NodeReport, Probe, Target};
use crate::inspect::style::{BAD, GOOD, HEADING, MAX_NAMED_NODES, NOTABLE, PLAIN, say};
use crate::util::text::{count, some_of};
use crate::util::{Name, Text};

const MAX_ROWS: usize = 40;
const MAX_NOTES: usize = 10;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// How many pairs of a node and a target were tried.
    tried: usize,
    failures: Vec<Row>,
    /// The nodes from which nothing, or not everything, was tested, each with the cause.
    pub silent_nodes: BTreeMap<Text, String>,
    not_tested: BTreeMap<String, BTreeSet<Name>>,
    /// The Services to which no node made a connection.
    untested_services: BTreeSet<Name>,
    /// Whether the user has named each Service, and so expects each to be tested.
    #[serde(skip)]
    pub is_by_name: bool,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    likely_cause: Cause,
    service: Name,
    target: String,
    result: Failure,
    from: Vec<Text>,
    is_fault: bool,
}

impl Report {
    pub fn add(
        &mut self,
        service: &Name,
        reports: &BTreeMap<Text, NodeReport>,
        dead_nodes: &BTreeSet<Text>,
        policies: &Policies,
    ) {
        if reports.values().all(|report| report.probes.is_empty()) {
            self.untested_services.insert(service.clone());
        }
        let evidence = Evidence::new(reports, dead_nodes, &policies.0);
        let mut nodes_by_row = BTreeMap::<_, Vec<Text>>::new();
        for (node, report) in reports {
            self.tried += report.probes.len();
            for what in &report.not_tested {
                self.not_tested.entry(what.clone()).or_default().insert(service.clone());
            }
            for probe in &report.probes {
                if let (Some(failure), Some(cause)) =
                    (probe.failure, evidence.cause(node, probe.address))
                {
                    nodes_by_row
                        .entry((cause, describe(probe), failure))
                        .or_default()
                        .push(node.clone());
                }
            }
        }
        for ((likely_cause, target, result), from) in nodes_by_row {
            let is_fault = likely_cause.is_fault();
            self.failures.push(Row {
                likely_cause,
                service: service.clone(),
                target,
                result,
                from,
                is_fault,
            });
        }
        self.failures.sort();
    }

    /// Whether something was tried, from every node, and no fault was found.
    pub fn is_fine(&self) -> bool {
        self.tried > 0
            && self.silent_nodes.is_empty()
            && (!self.is_by_name || self.untested_services.is_empty())
            && self.failures.iter().all(|row| !row.is_fault)
    }

    fn write_headline(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let checks = |row: &Row| row.from.len();
        let faults: usize = self.failures.iter().filter(|row| row.is_fault).map(checks).sum();
        let policy_drops: usize =
            self.failures.iter().filter(|row| !row.is_fault).map(checks).sum();
        let tried = count(self.tried, "check");
        if faults > 0 {
            say!(f, BAD, "{} of {tried} failed.", faults)
        } else if !self.silent_nodes.is_empty() {
            say!(
                f,
                BAD,
                "{} could not test, and the others found no fault in {tried}.",
                count(self.silent_nodes.len(), "node")
            )
        } else if self.tried == 0 {
            say!(f, NOTABLE, "Nothing was tested.")
        } else if !self.untested_services.is_empty() {
            let untested = count(self.untested_services.len(), "Service");
            say!(
                f,
                NOTABLE,
                "{untested} could not be tested, and {tried} of the others found no fault."
            )
        } else if policy_drops > 0 {
            say!(
                f,
                NOTABLE,
                "NetworkPolicies dropped {} of {tried}, and the others passed.",
                policy_drops
            )
        } else {
            say!(f, GOOD, "All of {tried} passed.")
        }
    }
}

fn describe(probe: &Probe) -> String {
    match &probe.target {
        Target::Backend { .. } => format!("backend {}", probe.address),
        Target::Frontend { name, .. } => name.clone(),
        Target::NodePortOf { node } => format!("{node}'s NodePort {}", probe.address),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.write_headline(f)?;
        for (node, why) in self.silent_nodes.iter().take(MAX_NOTES) {
            say!(f, BAD, "Not tested from {node}: {why}")?;
        }
        let shown = &self.failures[..self.failures.len().min(MAX_ROWS)];
        let service_width =
            shown.iter().map(|row| row.service.to_string().len()).max().unwrap_or(0);
        let target_width = shown.iter().map(|row| row.target.len()).max().unwrap_or(0);
        for rows in shown.chunk_by(|a, b| a.likely_cause == b.likely_cause) {
            writeln!(f)?;
            say!(f, HEADING, "Likely cause: {}", rows[0].likely_cause)?;
            for Row { service, target, result, from, .. } in rows {
                let service = service.to_string();
                let from = some_of(from, MAX_NAMED_NODES);
                say!(
                    f,
                    PLAIN,
                    "  {service:service_width$}  {target:target_width$}  {result} from {from}"
                )?;
            }
        }
        if self.failures.len() > MAX_ROWS {
            say!(
                f,
                PLAIN,
                "For {}, add -o json.",
                count(self.failures.len() - MAX_ROWS, "more line")
            )?;
        }
        let by_size =
            self.not_tested.iter().sorted_by_key(|(_, services)| std::cmp::Reverse(services.len()));
        for (what, services) in by_size.take(MAX_NOTES) {
            say!(f, NOTABLE, "Not tested of {}: {what}", some_of(services, MAX_NAMED_NODES))?;
        }
        Ok(())
    }
}
