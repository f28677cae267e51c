//! Judges the facts.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use itertools::Itertools;
use serde::Serialize;

use super::causes::{MAX_SUBJECTS_SHOWN, by_cause};
use super::facts::Facts;
use super::{direct, openshift, savings};
use crate::cluster::Proxy;
use crate::inspect::style::{BAD, GOOD, NOTABLE, PLAIN, Styled, say};
use crate::ovnkube::deployment::{CONFIG_MAP, EGRESS_SERVICES};
use crate::rpc::Part;
use crate::services::{Inputs, Resolved, Unserved, resolve};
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
}

/// Returns the failures of one check.
type Judge = fn(&Facts) -> Vec<String>;

/// Each check's name, its judge, and the advice for a failure.
const CHECKS: [(&str, Judge, &str); 12] = [
    ("versions", versions, "run one version everywhere, on Kubernetes 1.26 or later"),
    (
        "gateway mode",
        gateway_mode,
        "run ovnkube with --gateway-mode shared or local on those nodes",
    ),
    (
        "platform",
        |facts| facts.gate().cluster_obstacle().into_iter().collect(),
        "hand no Service over in this cluster; pools and egress services need no hand-over",
    ),
    (
        "agents",
        agents,
        "see why with kubectl describe pod and kubectl logs, and check the chart's tolerations",
    ),
    ("answers", answers, "let the API server reach the agents' ports, or upgrade them"),
    (
        "RBAC",
        rights,
        "run helm upgrade to restore the chart's roles, and list each sidecar's account in sidecarAccounts",
    ),
    (
        "NB",
        databases,
        "set the chart's node.nb to the socket of each node's NB, or with a central NB add the sidecar",
    ),
    ("schema", schemas, "upgrade OVN to 23.03.1 or later"),
    ("flags", flags, "set them in the chart's config, and restart each sidecar"),
    (
        "ovnkube's egress services",
        ovnkube_egress,
        "set config.egressBesideOvnkube, or run ovnkube without --enable-egress-service and then the agent with --adopt",
    ),
    (
        "MetalLB",
        |facts| facts.migration.failures(&facts.state),
        "do as each line says; docs/metallb.md has the steps in their order",
    ),
    (
        "handed-over Services",
        unserved,
        "mend the other failures, or give those Services back with hand-back",
    ),
];

/// This check is made, and shown, only on OpenShift.
const OPENSHIFT_CHECK: (&str, Judge, &str) = (
    "OpenShift",
    openshift::failures,
    "install the chart in openshift-ovn-kubernetes, with the values in deploy/openshift.yaml",
);

impl Diagnosis {
    pub fn from_facts(facts: &Facts) -> Self {
        let mut checks = CHECKS.to_vec();
        if facts.is_openshift {
            checks.insert(0, OPENSHIFT_CHECK);
        }
        let checks = checks.into_iter().map(|(name, judge, fix)| Check {
            name,
            failures: judge(facts),
            fix,
        });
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
    if !is_installed(facts) {
        return Vec::new();
    }
    let mut unready = facts.installation.unready_nodes(&facts.state);
    if !facts.installation.pods_of(Part::Cluster).any(|pod| pod.is_ready) {
        unready.push("the cluster role");
    }
    by_cause(unready.into_iter().map(|subject| (subject, "no agent is ready")))
}

fn answers(facts: &Facts) -> Vec<String> {
    let asked = facts.statuses.by_pod().iter();
    by_cause(asked.filter_map(|(pod, answer)| Some((&pod.name, answer.as_ref().err()?))))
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
    if is_installed(facts) {
        let uncovered = facts.statuses.missing(facts.state.linux_nodes());
        failures.extend(by_cause(uncovered.into_iter()));
    }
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
    let uncovered = facts.statuses.missing(state.linux_nodes());
    let ours = state.services.iter().filter(|(_, service)| service.proxy == Proxy::Ours);
    by_cause(ours.filter_map(|(name, _)| {
        let why = match resolve(name, inputs) {
            Resolved::Absent(Unserved::UnknownNetwork(why)) => why.to_string(),
            Resolved::Frozen(why) => format!("it is frozen, because {why}"),
            Resolved::Served(_) if !uncovered.is_empty() => {
                let nodes = uncovered.iter().map(|(node, _)| node);
                format!("nobody serves it on {}", some_of(nodes, MAX_SUBJECTS_SHOWN))
            }
            Resolved::Served(_) => facts.gate().loss(name)?,
            Resolved::Absent(_) => return None,
        };
        Some((name, why))
    }))
}

impl Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for Check { name, failures, fix } in &self.checks {
            let verdict =
                if failures.is_empty() { Styled(GOOD, "ok  ") } else { Styled(BAD, "FAIL") };
            writeln!(f, "{verdict}  {name}")?;
            for failure in failures.iter().take(MAX_FAILURES_SHOWN) {
                say!(f, PLAIN, "      {failure}")?;
            }
            if !failures.is_empty() {
                writeln!(f, "      fix: {fix}")?;
            }
        }
        for warning in &self.warnings {
            say!(f, NOTABLE, "warn  {warning}")?;
        }
        if let Some(advice) = &self.advice {
            say!(f, PLAIN, "tip   {advice}")?;
        }
        if !self.installed {
            writeln!(f, "The agent is not installed, so NB and its pods were not checked.")?;
        }
        match self.checks.iter().filter(|check| !check.failures.is_empty()).count() {
            0 => say!(f, GOOD, "All is well."),
            failed => say!(f, BAD, "{} failed.", count(failed, "check")),
        }
    }
}
