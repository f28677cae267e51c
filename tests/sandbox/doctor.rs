//! `doctor`, `explain` and `check` with only a kubeconfig, against an interconnect cluster.

use serde_json::{Value, json};

use crate::lab::*;
use crate::support::*;

pub fn grant_rights() {
    let chart = format!("ovn-nb-agent /opt/bin/deploy/chart -n {}", agents_namespace());
    let templates = "-s templates/rbac.yaml -s templates/callers.yaml";
    sh(
        "outside",
        &format!(
            "helm template {chart} --set egress.enabled=true {templates} | kubectl apply -f -"
        ),
    );
}

pub fn node_pod(n: usize) -> Object {
    agent_pod(agents_namespace(), "node", n, &format!("192.0.2.1{n}"))
}

/// Gives the running parts the Pods and the rights that the chart would.
pub fn register_agents(lab: &Lab) {
    grant_rights();
    let node_pods: Vec<_> = (1..=node_names().len()).map(|n| node_pod(n).0).collect();
    lab.apply(all![node_pods, agent_pod(agents_namespace(), "cluster", 1, "192.0.2.7")]);
}

fn install() -> Lab {
    let lab = Lab::new();
    register_agents(&lab);
    lab
}

/// Runs a command that has only a kubeconfig.
pub fn laptop(line: &str) -> Ran {
    try_in("outside", &format!("env -i PATH=$PATH KUBECONFIG=$KUBECONFIG {line}"))
}

/// Waits until `doctor` fails with a line that has the check's name and the words, or else passes.
#[track_caller]
fn expect_diagnosis(wanted: Option<(&str, &str)>) {
    becomes(Ok(Some(wanted.is_some().into())), || {
        let ran = laptop("ovn-nb-agent doctor -o json");
        let diagnosis: Value = serde_json::from_str(&ran.out).expect(&ran.err);
        let mut checks = diagnosis["checks"].as_array().unwrap().iter();
        let is_named = wanted.is_none_or(|(name, words)| {
            checks
                .any(|check| check["name"] == name && check["failures"].to_string().contains(words))
        });
        if is_named && ran.code == Some(wanted.is_some().into()) {
            Ok(ran.code)
        } else {
            Err(diagnosis.to_string())
        }
    });
}

fn restart_node_agent(variables: &str) {
    control("n2", &format!("stop node_agent; {variables} /sandbox/start.sh start node_agent"));
}

#[test]
fn doctor_passes_a_healthy_cluster_and_names_each_fault() {
    let lab = install();
    lab.apply(all![web(), pods(&["p1a"])]);
    expect_diagnosis(None);
    let names = |check, words, mend: &dyn Fn()| {
        expect_diagnosis(Some((check, words)));
        mend();
        expect_diagnosis(None);
    };
    let restore_node_agent = || restart_node_agent("");

    lab.apply(all![node_pod(3).set("status.conditions.0.status", "False")]);
    names("agents", "n3: no agent is ready", &|| lab.apply(all![node_pod(3)]));

    control("n2", "stop node_agent");
    names("answers", "default/node-2", &|| control("n2", "start node_agent"));

    lab.kubectl("delete clusterrolebinding ovn-nb-agent-write");
    names("RBAC", "ovn-nb-agent-cluster: may not patch services", &grant_rights);

    restart_node_agent("OVN_NB_DB=unix:/run/elsewhere.sock");
    expect_diagnosis(Some(("NB", "n2: no agent follows its NB, so its rows follow no change")));
    names("NB", "/run/elsewhere.sock", &restore_node_agent);

    sh(
        "n2",
        r#"sed 's/"selection_fields"/"other_fields"/' /usr/share/ovn/ovn-nb.ovsschema >/tmp/old.ovsschema
        rm -f /tmp/old.db; ovsdb-tool create /tmp/old.db /tmp/old.ovsschema
        ovsdb-server /tmp/old.db --remote punix:/run/old.sock --pidfile=/run/old.pid --detach"#,
    );
    restart_node_agent("OVN_NB_DB=unix:/run/old.sock");
    names("schema", "selection_fields", &restore_node_agent);
    control("n2", "stop old");

    restart_node_agent("OVN_NB_AGENT_EGRESS=false");
    names("flags", "default/node-2: --egress=false", &restore_node_agent);

    lab.apply(all![global("v1", "Node", "n9")]);
    names("gateway mode", "n9: it has no gateway", &|| drop(lab.kubectl("delete node n9")));

    let enabled = json!([{"name": "OVN_EGRESSSERVICE_ENABLE", "value": "true"}]);
    lab.apply(all![host_pod("n1").set("spec.containers.0.env", enabled)]);
    names("ovnkube's egress services", "default/n1", &|| {
        drop(lab.kubectl("delete pod n1 --force"))
    });
}

#[test]
fn explain_and_check_name_the_nodes_that_differ_or_do_not_answer() {
    let lab = install();
    lab.apply(all![web().internally_local(), pods(&["p1a"])]);
    expect("p1b", "10.96.0.10:80", &from("10.244.1.4", &["p1a"]));
    sh("outside", "ln -sf /opt/bin/ovn-nb-agent /usr/local/bin/kubectl-ovn_nb");
    let explained = laptop("kubectl ovn-nb explain default/web").ok();
    for words in ["10.244.1.3:8080", "n1", "n2, n3"] {
        assert!(explained.contains(words), "{explained}");
    }
    becomes(Some(0), || laptop("ovn-nb-agent check").code);

    // A row on the Service's address, which only n3's NB has.
    sh("n3", "ovn-nbctl lb-add theirs 10.96.0.10:80 10.244.3.3:8080 -- ls-lb-add n3 theirs");
    let checked = laptop("ovn-nb-agent check");
    sh("n3", "ovn-nbctl lb-del theirs");
    checked.fails(1, &["in the NB of n3", "theirs"]);

    control("n2", "stop node_agent");
    let [explained, checked] =
        ["explain default/web", "check"].map(|command| laptop(&format!("ovn-nb-agent {command}")));
    control("n2", "start node_agent");
    assert!(explained.out.contains("No answer for node n2"), "{}", explained.out);
    checked.fails(2, &["no answer for node n2"]);
    expect_diagnosis(None);
}
