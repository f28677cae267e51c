//! Kubernetes' own e2e program, under real kubelets: once with ovnkube serving, and once with the agent.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::{Value, json};

use crate::lab::*;
use crate::support::*;

const SERVICE_SPECS: &str =
    r"\[sig-network\] (Services|ESIPP|Conntrack|Networking Granular Checks|.Feature:IPv6DualStack)";
/// These restart parts of a cloud's cluster over SSH, or load the SCTP module. The last waits a quarter of an hour
/// for a finalizer that only a cloud's controller sets.
const LEFT_OUT: &str = r"\[Disruptive\]|load balancer cleanup finalizer";

/// Both runs take the specs in one order. With this seed, the longest ones start early.
const SEED: u64 = 1_798_877_834;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Outcome {
    Passed,
    Failed,
}

/// Runs the specs, and returns the outcome of each that was not skipped. The log is `/shared/PROXY.log`.
fn run_specs(proxy: &str) -> BTreeMap<String, Outcome> {
    let focus = setting("FOCUS", SERVICE_SPECS.to_owned());
    let at_once = setting("SPECS_AT_ONCE", 8);
    let suite = "/opt/bin/e2e.test -- --kubeconfig $KUBECONFIG --e2e-verify-service-account=false \
                 --dump-logs-on-failure=false --num-nodes 3";
    let specs = format!("-seed {SEED} -focus '{focus}' -skip '{LEFT_OUT}'");
    let log = format!("/shared/{proxy}.log");
    try_in("outside", &format!("ginkgo -noColor -nodes {at_once} {specs} {suite} >{log} 2>&1"));

    // The suite reports its progress in JSON, as in {"msg":"PASSED [sig-network] Services should …
    let reports = sh("outside", &format!(r#"grep -aoE '"msg":"(PASSED|FAILED) [^"]*' {log}"#));
    let mut outcomes = BTreeMap::new();
    for report in reports.lines() {
        let (word, name) = report.split_once(' ').unwrap();
        let outcome = if word.ends_with("PASSED") { Outcome::Passed } else { Outcome::Failed };
        outcomes.insert(name.to_owned(), outcome);
    }
    println!("{proxy}: {:?}", BTreeMap::from_iter(outcomes.values().counts()));
    for (name, _) in outcomes.iter().filter(|&(_, &outcome)| outcome == Outcome::Failed) {
        println!("  failed: {name}");
    }
    outcomes
}

/// Gives the agent each Service that names no proxy, before ovnkube can see it. A spec that removes its own proxy
/// label thus gives its Service back to the agent.
fn admission_policy() -> Vec<Value> {
    let api = "admissionregistration.k8s.io/v1beta1";
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["services"], "operations": ["CREATE", "UPDATE"]});
    let names_no_proxy =
        format!("!has(object.metadata.labels) || !('{PROXY_LABEL}' in object.metadata.labels)");
    let label = format!(
        "Object{{metadata: Object.metadata{{labels: {{'{PROXY_LABEL}': 'ovn-nb-agent'}}}}}}"
    );
    let spec = json!({
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [{"name": "unlabelled", "expression": names_no_proxy}],
        "mutations": [{"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": label}}],
        "failurePolicy": "Fail",
        "reinvocationPolicy": "Never",
    });
    all![
        global(api, "MutatingAdmissionPolicy", "proxy").set("spec", spec),
        global(api, "MutatingAdmissionPolicyBinding", "proxy").set("spec.policyName", "proxy")
    ]
}

fn apply(objects: &[Value]) {
    run(&mut shell("outside", "kubectl apply -f -"), manifests(objects).as_bytes()).ok();
}

#[test]
#[ignore = "needs ovnkube and E2E"]
fn the_agent_passes_every_service_spec_that_ovnkube_passes() {
    control("outside", "prepare_router_for_e2e");
    // ovn-kubernetes has no allocator, so the agent gives out and announces the ingress IPs in both runs.
    sh("outside", "echo --claim-classless >/shared/flags");
    docker(&["restart", container("agent"), container("agent2")]);
    let ranges = ["192.0.2.100-192.0.2.200", "2001:db8::100-2001:db8::200"];
    apply(&all![pool("lan", &ranges).annotate("ovn-nb-agent/auto-assign", "true")]);

    let under_ovnkube = run_specs("ovnkube");
    apply(&admission_policy());
    let dry_run = "kubectl create service clusterip probe --tcp 80 --dry-run=server -o yaml";
    until("the admission policy", || sh("outside", dry_run).contains(PROXY_LABEL));
    let under_agent = run_specs("agent");

    let passed = under_ovnkube.iter().filter(|&(_, &outcome)| outcome == Outcome::Passed);
    let passed = passed.map(|(name, _)| name).collect_vec();
    assert!(passed.len() * 2 > under_ovnkube.len(), "the cluster itself does not work");
    let worse = passed.into_iter().filter(|&name| under_agent.get(name) != Some(&Outcome::Passed));
    assert_eq!(worse.collect_vec(), Vec::<&String>::new());
}
