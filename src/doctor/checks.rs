//! Judges the facts.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use itertools::{Itertools, chain};
use serde::Serialize;

use super::facts::Facts;
use crate::base::text::{count, some_of};
use crate::k8s::{Part, Proxy};
use crate::report::style::{BAD, GOOD, NOTABLE, PLAIN, Styled, say};
use crate::services::{Inputs, Resolved, Unserved, resolve};

/// EndpointSlices have all their conditions since this version.
const OLDEST_KUBERNETES: u32 = 26;

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    installed: bool,
    checks: Vec<Check>,
    /// What is not wrong yet.
    warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
struct Check {
    name: &'static str,
    failures: Vec<String>,
    fix: &'static str,
}

type Judge = fn(&Facts) -> Vec<String>;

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
        "run ovnkube without --enable-egress-service, and then the agent with --adopt",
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

impl Diagnosis {
    pub fn of(facts: &Facts) -> Self {
        let checks = CHECKS.map(|(name, judge, fix)| Check { name, failures: judge(facts), fix });
        let warnings = facts.migration.warning().into_iter().collect();
        Self { installed: is_installed(facts), checks: checks.into(), warnings }
    }

    pub fn is_healthy(&self) -> bool {
        self.checks.iter().all(|check| check.failures.is_empty())
    }
}

fn is_installed(facts: &Facts) -> bool {
    !facts.installation.pods.is_empty()
}

/// One line for each cause, with the subjects that have it.
fn by_cause<S: Display + Ord>(subjects: impl Iterator<Item = (S, impl Display)>) -> Vec<String> {
    let mut causes = BTreeMap::<_, Vec<_>>::new();
    subjects
        .for_each(|(subject, cause)| causes.entry(cause.to_string()).or_default().push(subject));
    causes
        .into_iter()
        .map(|(cause, all)| format!("{}: {cause}", some_of(all.into_iter().sorted().dedup(), 4)))
        .collect()
}

/// Nothing, if all subjects have the same value.
fn disagreement<S: Display + Ord>(values: Vec<(S, String)>) -> Vec<String> {
    if values.iter().map(|(_, value)| value).all_equal() {
        Vec::new()
    } else {
        by_cause(values.into_iter())
    }
}

fn versions(facts: &Facts) -> Vec<String> {
    let too_old = facts.kubernetes.filter(|&minor| minor < OLDEST_KUBERNETES);
    let agents = facts.answered().map(|(pod, status)| (pod, format!("version {}", status.version)));
    chain(
        too_old.map(|minor| format!("Kubernetes 1.{minor} is too old")),
        disagreement(agents.collect()),
    )
    .collect()
}

fn gateway_mode(facts: &Facts) -> Vec<String> {
    by_cause(facts.state.linux_nodes().filter_map(|name| {
        match facts.state.node(name) {
            None => Some((name, "its Node is malformed")),
            Some(node) => node
                .gateway
                .is_none()
                .then_some((name, "it has no gateway in k8s.ovn.org/l3-gateway-config")),
        }
    }))
}

fn agents(facts: &Facts) -> Vec<String> {
    let nodes = facts.installation.unready_nodes(&facts.state).into_iter();
    let has_leader = facts.installation.of_part(Part::Cluster).any(|pod| pod.is_ready);
    let all =
        chain(nodes, (!has_leader).then_some("the cluster role")).filter(|_| is_installed(facts));
    by_cause(all.map(|subject| (subject, "no agent is ready")))
}

fn answers(facts: &Facts) -> Vec<String> {
    by_cause(
        facts
            .statuses
            .0
            .iter()
            .filter_map(|(pod, answer)| Some((&pod.name, answer.as_ref().err()?))),
    )
}

fn rights(facts: &Facts) -> Vec<String> {
    by_cause(
        facts
            .missing_rights
            .iter()
            .map(|(account, (verb, resource))| (account, format!("may not {verb} {resource}"))),
    )
}

fn databases(facts: &Facts) -> Vec<String> {
    let problems =
        facts.answered().filter_map(|(pod, status)| Some((pod, status.problem.as_ref()?)));
    let uncovered =
        facts.statuses.missing(facts.state.linux_nodes().filter(|_| is_installed(facts)));
    [by_cause(problems), by_cause(uncovered.into_iter())].concat()
}

fn schemas(facts: &Facts) -> Vec<String> {
    by_cause(
        facts
            .answered()
            .flat_map(|(pod, status)| status.schema_notes.iter().map(move |note| (pod, note))),
    )
}

fn flags(facts: &Facts) -> Vec<String> {
    let given = facts.answered().flat_map(|(pod, status)| {
        status.flags.iter().map(move |(flag, value)| (flag, (pod, format!("{flag}={value}"))))
    });
    given
        .into_group_map()
        .into_iter()
        .sorted()
        .flat_map(|(_, values)| disagreement(values))
        .collect()
}

fn ovnkube_egress(facts: &Facts) -> Vec<String> {
    let pods = facts
        .installation
        .ovnkube_egress_pods
        .iter()
        .map(|pod| (pod.to_string(), "it serves egress services too"));
    let rerouted = facts.answered().flat_map(|(_, status)| &status.rerouted_by_ovnkube);
    let rerouted = rerouted.map(|service| (service.to_string(), "ovnkube reroutes it"));
    by_cause(chain(pods, rerouted).filter(|_| facts.has_egress()))
}

fn unserved(facts: &Facts) -> Vec<String> {
    let (state, settings) = (&facts.state, &facts.settings);
    let (inputs, uncovered) = (
        Inputs { state, settings, foreign: &Default::default() },
        facts.statuses.missing(state.linux_nodes()),
    );
    let ours = state.services.iter().filter(|(_, service)| service.proxy == Proxy::Ours);
    by_cause(ours.filter_map(|(name, service)| {
        let why = match resolve(name, inputs) {
            Resolved::Absent(Unserved::UnknownNetwork(why)) => why.to_string(),
            Resolved::Frozen(why) => format!("it is frozen, because {why}"),
            Resolved::Served(_) if !uncovered.is_empty() => {
                format!(
                    "nobody serves it on {}",
                    some_of(uncovered.iter().map(|(node, _)| node), 4)
                )
            }
            Resolved::Served(_) => facts.gate().loss(name, service)?,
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
            failures.iter().take(10).try_for_each(|failure| say!(f, PLAIN, "      {failure}"))?;
            if !failures.is_empty() {
                writeln!(f, "      fix: {fix}")?;
            }
        }
        self.warnings.iter().try_for_each(|warning| say!(f, NOTABLE, "warn  {warning}"))?;
        if !self.installed {
            writeln!(f, "The agent is not installed, so NB and its pods were not checked.")?;
        }
        match self.checks.iter().filter(|check| !check.failures.is_empty()).count() {
            0 => say!(f, GOOD, "All is well."),
            failed => say!(f, BAD, "{} failed.", count(failed, "check")),
        }
    }
}
