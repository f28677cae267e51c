//! Finds where an install does not fit OpenShift's layout.

use super::causes::by_cause;
use super::facts::Facts;
use crate::ovnkube::deployment::{
    OPENSHIFT_FRR_K8S_NAMESPACE, OPENSHIFT_NAMESPACE, OPENSHIFT_NB_FOLDER,
};
use crate::rpc::Part;

pub fn failures(facts: &Facts) -> Vec<String> {
    let node_agents = facts.installation.pods_of(Part::Node);
    let without_nb =
        node_agents.filter(|pod| !pod.host_paths.iter().any(|path| path == OPENSHIFT_NB_FOLDER));
    let cause = format!("its agent lacks the host's {OPENSHIFT_NB_FOLDER}, where NB's socket is");
    let mut failures = by_cause(without_nb.map(|pod| (&pod.node, &cause)));
    if facts.namespace != OPENSHIFT_NAMESPACE {
        let namespace = &facts.namespace;
        failures
            .push(format!("in the namespace {namespace}, the agent cannot see ovnkube's settings"));
    }
    let has_peers = facts.state.metallb.peers.names().next().is_some();
    if has_peers
        && let Some(metallb) = &facts.settings.metallb
        && metallb.frr_k8s_namespace != OPENSHIFT_FRR_K8S_NAMESPACE
    {
        let given = &metallb.frr_k8s_namespace;
        failures.push(format!("frr-k8s runs in {OPENSHIFT_FRR_K8S_NAMESPACE}, and not in {given}"));
    }
    failures
}
