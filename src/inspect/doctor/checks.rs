//! Judges the facts.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use itertools::Itertools;
use serde::Serialize;

use super::causes::{MAX_SUBJECTS_SHOWN, by_cause};
use super::facts::Facts;
use super::{addresses, direct, openshift, savings};
use crate::cluster::Proxy;
use crate::inspect::silence::dead_nodes;
use crate::inspect::style::{BAD, GOOD, NOTABLE, PLAIN, Styled, say};
use crate::ovnkube::deployment::{CONFIG_MAP, EGRESS_SERVICES};
use crate::rpc::Part;
use crate::services::{Inputs, Resolved, Unserved, resolve};
use crate::util::Name;
use crate::util::text::{count, some_of};

/// EndpointSlices have all their conditions since this minor version of Kubernetes.
const MIN_KUBERNETES_MINOR: u32 = 26;
const MAX_FAILURES_SHOWN: usize = 10;

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    installed: bool,
    checks: Vec<Check>,
    /// What is not wrong yet, but could go wrong.
    warnings: Vec<String>,
    /// What would make the install cheaper.
    #[serde(skip_serializing_if = "Option::is_none")]
    advice: Option<String>,
}

#[derive(Debug, Serialize)]
struct Check {
    name: &'static str,
    failures: Vec<String>,
    fix: &'static str,
    skipped: bool,
    /// Why the check was not made, or not everywhere.
    #[serde(rename = "notChecked", skip_serializing_if = "Option::is_none")]
    not_checked: Option<String>,
}

/// Returns the failures of one check.
type Judge = fn(&Facts) -> Vec<String>;

/// What a check looks at, and so needs in order to be made.
#[derive(Clone, Copy)]
enum Needs {
    Cluster,
    /// The cluster and, once they are installed, the agents' answers.
    ClusterAndAnswers,
    Install,
    /// Some agent's answer. The check says nothing of the others.
    Answers,
}

/// Each check's name, what it needs, its judge, and the advice for a failure.
const CHECKS: [(&str, Needs, Judge, &str); 15] = [
    ("nodes", Needs::Cluster, nodes, "bring the node or its network back, or delete its Node"),
    (
        "versions",
        Needs::ClusterAndAnswers,
        versions,
        "run one version everywhere, on Kubernetes 1.26 or later",
    ),
    (
        "gateway mode",
        Needs::Cluster,
        gateway_mode,
        "run ovnkube with --gateway-mode shared or local on those nodes",
    ),
    (
        "platform",
        Needs::Cluster,
        |facts| facts.gate().cluster_obstacle().into_iter().collect(),
        "hand no Service over in this cluster; pools and egress services need no hand-over",
    ),
    (
        "agents",
        Needs::Install,
        agents,
        "see why with kubectl describe pod and kubectl logs, and check the chart's tolerations",
    ),
    (
        "answers",
        Needs::Install,
        answers,
        "see with kubectl logs whether the agent runs, and let the API server reach its port",
    ),
    (
        "RBAC",
        Needs::Install,
        rights,
        "run helm upgrade to restore the chart's roles, and list each sidecar's account in sidecarAccounts",
    ),
    (
        "NB",
        Needs::Answers,
        databases,
        "set the chart's node.nb to the socket of each node's NB, or with a central NB add the sidecar",
    ),
    ("schema", Needs::Answers, schemas, "upgrade OVN to 23.03.1 or later"),
    ("flags", Needs::Answers, flags, "set them in the chart's config, and restart each sidecar"),
    (
        "ovnkube's egress services",
        Needs::Answers,
        ovnkube_egress,
        "set config.egressBesideOvnkube, or run ovnkube without --enable-egress-service and then the agent with --adopt",
    ),
    (
        "MetalLB",
        Needs::Cluster,
        |facts| facts.migration.failures(&facts.state),
        "do as each line says; docs/metallb.md has the steps in their order",
    ),
    (
        "pools",
        Needs::Install,
        |facts| addresses::pools(&facts.state, &facts.settings),
        "correct the pool, or what the Service asks for",
    ),
    (
        "announcers and egress hosts",
        Needs::Install,
        |facts| addresses::vacancies(&facts.state, &facts.settings),
        "correct the selectors or the nodes; explain says more of each Service",
    ),
    (
        "handed-over Services",
        Needs::Cluster,
        unserved,
        "mend the other failures, or give those Services back with hand-back",
    ),
];

/// This check is made, and shown, only on OpenShift.
const OPENSHIFT_CHECK: (&str, Needs, Judge, &str) = (
    "OpenShift",
    Needs::Cluster,
    openshift::failures,
    "install the chart in openshift-ovn-kubernetes, with the values in deploy/openshift.yaml",
);

impl Check {
    fn new(
        (name, needs, judge, fix): (&'static str, Needs, Judge, &'static str),
        facts: &Facts,
    ) -> Self {
        let silent = facts
            .statuses
            .by_pod()
            .iter()
            .filter(|(_, answer)| answer.is_err())
            .map(|(pod, _)| &pod.name)
            .collect_vec();
        let (is_skipped, not_checked) = match needs {
            Needs::Install | Needs::Answers if !is_installed(facts) => {
                (true, Some("the agent is not installed".into()))
            }
            Needs::Answers if facts.answered().next().is_none() => {
                (true, Some("no agent answers".into()))
            }
            Needs::Answers | Needs::ClusterAndAnswers if !silent.is_empty() => {
                (false, Some(format!("not checked on {}", some_of(silent, MAX_SUBJECTS_SHOWN))))
            }
            Needs::Cluster | Needs::ClusterAndAnswers | Needs::Install | Needs::Answers => {
                (false, None)
            }
        };
        let failures = if is_skipped { Vec::new() } else { judge(facts) };
        Self { name, failures, fix, skipped: is_skipped, not_checked }
    }
}

impl Diagnosis {
    pub fn from_facts(facts: &Facts) -> Self {
        let mut checks = CHECKS.to_vec();
        if facts.is_openshift {
            checks.insert(0, OPENSHIFT_CHECK);
        }
        let checks = checks.into_iter().map(|check| Check::new(check, facts));
        let mut warnings = Vec::from_iter(facts.migration.warning());
        warnings.extend(direct::warnings(&facts.state, &facts.settings));
        let advice = savings::advice(&facts.state, &facts.settings);
        Self { installed: is_installed(facts), checks: checks.collect(), warnings, advice }
    }

    pub fn is_healthy(&self) -> bool {
        self.checks.iter().all(|check| check.failures.is_empty())
    }
}

fn is_installed(facts: &Facts) -> bool {
    !facts.installation.pods.is_empty()
}

/// One line for each value, with the subjects that have it. There is no line if all have the same value.
fn disagreement<S: Display + Ord>(values: Vec<(S, String)>) -> Vec<String> {
    if values.iter().map(|(_, value)| value).all_equal() {
        return Vec::new();
    }
    by_cause(values.into_iter())
}

fn versions(facts: &Facts) -> Vec<String> {
    let mut failures = Vec::new();
    if let Some(minor) = facts.kubernetes_minor
        && minor < MIN_KUBERNETES_MINOR
    {
        failures.push(format!("Kubernetes 1.{minor} is too old"));
    }
    let agents = facts.answered().map(|(pod, status)| (pod, format!("version {}", status.version)));
    failures.extend(disagreement(agents.collect()));
    failures
}

fn gateway_mode(facts: &Facts) -> Vec<String> {
    let mut failures = Vec::new();
    for name in facts.state.linux_nodes() {
        let cause = match facts.state.node(name) {
            None => "its Node is malformed",
            Some(node) if node.gateway.is_none() => {
                "it has no gateway in k8s.ovn.org/l3-gateway-config"
            }
            Some(_) => continue,
        };
        failures.push((name, cause));
    }
    by_cause(failures.into_iter())
}

fn agents(facts: &Facts) -> Vec<String> {
    let mut unready = facts.installation.unready_nodes(&facts.state);
    if !facts.installation.pods_of(Part::Cluster).any(|pod| pod.is_ready) {
        unready.push("the cluster role");
    }
    by_cause(unready.into_iter().map(|subject| (subject, "no agent is ready")))
}

fn nodes(facts: &Facts) -> Vec<String> {
    let dead = dead_nodes(&facts.statuses);
    let is_dead = "it is dead or cut off, so its endpoints get no new connections and its addresses go to their standbys";
    let mut failures = Vec::from_iter(dead.iter().map(|node| (node, is_dead)));
    for (Name { name, .. }, node) in facts.state.nodes.iter() {
        if !node.ready && !dead.contains(name) {
            failures.push((name, "it is not Ready"));
        }
    }
    by_cause(failures.into_iter())
}

/// The pods on a dead node are left to the check of the nodes.
fn answers(facts: &Facts) -> Vec<String> {
    let dead = dead_nodes(&facts.statuses);
    let mut failures = Vec::new();
    for (pod, answer) in facts.statuses.by_pod() {
        let Err(error) = answer else { continue };
        let effect = match pod.part {
            Part::Node if dead.contains(&pod.node) => continue,
            Part::Node => "; while it is down, its node serves as before but follows no change",
            Part::Cluster | Part::Sidecar => "",
        };
        failures.push((&pod.name, format!("{error}{effect}")));
    }
    by_cause(failures.into_iter())
}

fn rights(facts: &Facts) -> Vec<String> {
    let missing = facts.missing_rights.iter();
    by_cause(
        missing.map(|(account, (verb, resource))| (account, format!("may not {verb} {resource}"))),
    )
}

fn databases(facts: &Facts) -> Vec<String> {
    let problems =
        facts.answered().filter_map(|(pod, status)| Some((pod, status.problem.as_ref()?)));
    let mut failures = by_cause(problems);
    let silent = facts.statuses.without_node_agent(facts.state.linux_nodes());
    let uncovered = facts.statuses.missing(facts.state.linux_nodes());
    let answering =
        uncovered.into_iter().filter(|(node, _)| silent.iter().all(|(other, _)| other != node));
    failures.extend(by_cause(
        answering.map(|(node, why)| (node, format!("{why}, so its rows follow no change"))),
    ));
    failures
}

fn schemas(facts: &Facts) -> Vec<String> {
    let mut notes = Vec::new();
    for (pod, status) in facts.answered() {
        for note in &status.schema_notes {
            notes.push((pod, note));
        }
    }
    by_cause(notes.into_iter())
}

fn flags(facts: &Facts) -> Vec<String> {
    let mut by_flag = BTreeMap::<_, Vec<_>>::new();
    for (pod, status) in facts.answered() {
        for (flag, value) in &status.flags {
            by_flag.entry(flag).or_default().push((pod, format!("{flag}={value}")));
        }
    }
    by_flag.into_values().flat_map(disagreement).collect()
}

fn ovnkube_egress(facts: &Facts) -> Vec<String> {
    if !facts.has_egress() || facts.has_switch("--egress-beside-ovnkube") {
        return Vec::new();
    }
    let mut failures = Vec::new();
    if facts.features.config_file.turns_on(EGRESS_SERVICES) {
        let config_map = format!("ConfigMap {}/{CONFIG_MAP}", facts.namespace);
        failures.push((config_map, "it turns ovnkube's egress services on"));
    }
    for pod in &facts.installation.ovnkube_egress_pods {
        failures.push((pod.to_string(), "it serves egress services too"));
    }
    for (_, status) in facts.answered() {
        for service in &status.rerouted_by_ovnkube {
            failures.push((service.to_string(), "ovnkube reroutes it"));
        }
    }
    by_cause(failures.into_iter())
}

fn unserved(facts: &Facts) -> Vec<String> {
    let state = &facts.state;
    let inputs = Inputs { state, settings: &facts.settings, foreign: &Default::default() };
    let ours = state.services.iter().filter(|(_, service)| service.proxy == Proxy::Ours);
    by_cause(ours.filter_map(|(name, _)| {
        let why = match resolve(name, inputs) {
            Resolved::Absent(Unserved::UnknownNetwork(why)) => why.to_string(),
            Resolved::Frozen(why) => format!("it is frozen, because {why}"),
            Resolved::Served(_) if !is_installed(facts) => {
                "nobody serves it, because the agent is not installed".into()
            }
            Resolved::Served(_) => facts.gate().loss(name)?,
            Resolved::Absent(_) => return None,
        };
        Some((name, why))
    }))
}

impl Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (failed, others): (Vec<&Check>, Vec<&Check>) =
            self.checks.iter().partition(|check| !check.failures.is_empty());
        let skipped = others.iter().filter(|check| check.skipped).count();
        for Check { name, failures, fix, .. } in &failed {
            writeln!(f, "{}  {name}", Styled(BAD, "FAIL"))?;
            for failure in failures.iter().take(MAX_FAILURES_SHOWN) {
                say!(f, PLAIN, "      {failure}")?;
            }
            writeln!(f, "      fix: {fix}")?;
        }
        for Check { name, skipped, not_checked, .. } in others {
            let verdict = if *skipped { Styled(NOTABLE, "skip") } else { Styled(GOOD, "ok  ") };
            let remark = not_checked.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
            writeln!(f, "{verdict}  {name}{}", Styled(PLAIN, remark))?;
        }
        for warning in &self.warnings {
            say!(f, NOTABLE, "warn  {warning}")?;
        }
        if let Some(advice) = &self.advice {
            say!(f, PLAIN, "tip   {advice}")?;
        }
        if !failed.is_empty() {
            say!(f, BAD, "{} failed.", count(failed.len(), "check"))
        } else if skipped > 0 {
            say!(
                f,
                NOTABLE,
                "Nothing is in the way of an install. Run doctor again afterwards, for the {}.",
                count(skipped, "skipped check")
            )
        } else {
            say!(f, GOOD, "All checks passed. They send no traffic; connectivity-test does.")
        }
    }
}
