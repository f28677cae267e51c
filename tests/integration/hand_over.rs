//! Moving Services between the proxies, by command and by namespace, and refusing to uninstall.

use serde_json::{Value, json};

use crate::support::*;

fn ask(kube: &Kube, line: &str) -> Ran {
    run(program().args(line.split(' ')).args(["--kubeconfig", &kube.kubeconfig("admin")]), b"")
}

/// The names of the Services that have the agent's label.
fn ours(kube: &Kube) -> String {
    let query =
        format!("get services -A -l {PROXY_LABEL}=ovn-nb-agent -o jsonpath={{..metadata.name}}");
    kube.kubectl(&query, "").ok()
}

fn node_agent(n: usize, is_ready: bool) -> Object {
    pod(&format!("agent-{n}"), n, 0)
        .label("app.kubernetes.io/name", "ovn-nb-agent")
        .label("app.kubernetes.io/component", "node")
        .set("status.conditions.0.status", if is_ready { "True" } else { "False" })
}

#[test]
fn services_are_chosen_by_name_namespace_or_selector_and_unsafe_ones_are_skipped() {
    let kube = Kube::start();
    kube.put(global("v1", "Namespace", "shop"));
    kube.put_all(all![
        node(1),
        service("a", "10.96.0.11").label("tier", "front"),
        service("b", "10.96.0.12")
            .ingress("192.0.2.1")
            .set("spec.loadBalancerSourceRanges", vec!["10.0.0.0/8"]),
        service("shop/c", "10.96.0.13"),
        service("theirs", "10.96.0.14").label(PROXY_LABEL, "other"),
        service("kube-system/kube-dns", "10.96.0.10")
    ]);
    let said = ask(&kube, "hand-over -A --dry-run").ok();
    for words in [
        "default/b: from now on: 192.0.2.1 is open only",
        "kube-dns: skipped: it is unsafe",
        "3 Services to hand over",
    ] {
        assert!(said.contains(words), "{said}");
    }
    ask(&kube, "hand-over a").fails(2, &["nothing was handed over", "no agent is ready on n1"]);
    ask(&kube, "hand-over theirs --force").fails(1, &["another proxy's"]);
    ask(&kube, "hand-over absent --force").fails(1, &["there is no such Service"]);
    ask(&kube, "hand-over -l tier=none --force").fails(2, &["no Service matches"]);
    assert_eq!(ours(&kube), "");

    for (line, wanted) in [
        ("hand-over -l tier=front --force", "a"),
        ("hand-over -n shop --force", "a c"),
        ("hand-over -A --force", "a b c"),
        ("hand-over -A", "a b c"),
        ("hand-back shop/c b", "a"),
        ("hand-back -A", ""),
    ] {
        ask(&kube, line).ok();
        assert_eq!(ours(&kube), wanted, "{line}");
    }
    assert_eq!(kube.get(service("theirs", ""))["metadata"]["labels"][PROXY_LABEL], "other");
}

#[test]
fn new_services_are_handed_over_only_while_every_nodes_agent_is_ready() {
    let world = World::new(2);
    let kube = &world.kube;
    let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/chart");
    let install = format!(
        "helm --kubeconfig {} install ovn-nb-agent {chart} --set handOverNamespaces=proxy=ours",
        kube.kubeconfig("admin")
    );
    run(&mut command(&install), b"").ok();
    kube.put(global("v1", "Namespace", "shop").label("proxy", "ours"));
    kube.put_all([node_agent(1, true), node_agent(2, false)]);
    let flags =
        ["--role", "cluster", "--services", "labelled", "--hand-over-namespaces", "proxy=ours"];
    let agent =
        Agent::with_kubeconfig(&kube.kubeconfig("cluster"), &world.nb.remote(), &flags).ready();

    kube.put_all([service("shop/a", "10.96.0.11"), service("elsewhere", "10.96.0.12")]);
    agent.says("new Services stay with ovnkube for now: no agent is ready on n2");
    assert_eq!(ours(kube), "");
    kube.put(node_agent(2, true));
    becomes("a".to_owned(), || ours(kube));

    ask(kube, "hand-back shop/a").ok();
    kube.put(service("shop/b", "10.96.0.13"));
    becomes("b".to_owned(), || ours(kube));
}

#[test]
fn an_uninstall_that_would_lose_an_address_changes_nothing() {
    let kube = Kube::start();
    kube.put(service("web", "10.96.0.11").handed_over().assigned("192.0.2.1"));
    ask(&kube, "uninstall --services labelled")
        .fails(2, &["would lose the pool addresses of default/web", "nothing was changed"]);
    assert_eq!(ours(&kube), "web");
}

#[test]
fn an_agent_answers_only_a_token_that_is_meant_for_it_and_may_list_services() {
    let world = World::new(1);
    let (kube, agent) = (&world.kube, world.agent(&[]));
    kube.put_all(all![
        service("web", "10.96.0.11"),
        namespaced("v1", "ServiceAccount", "reader"),
        namespaced("v1", "ServiceAccount", "stranger")
    ]);
    kube.kubectl("create clusterrole reader --verb list --resource services", "").ok();
    kube.kubectl(
        "create clusterrolebinding reader --clusterrole reader --serviceaccount default:reader",
        "",
    )
    .ok();
    world.expect("n1", "10.96.0.11:80", "");
    let token = |line: &str| kube.kubectl(&format!("create token {line}"), "").ok();
    let good = token("reader --audience ovn-nb-agent");
    let send = |line, token: &str| {
        agent.send(line, &format!("x-ovn-nb-agent-token: {}\r\n", token.trim())).unwrap()
    };
    let explain = "GET /v1/explain?about=default/web";
    for (line, token, code) in [
        (explain, "", 401),
        (explain, "admin", 401),
        (explain, &token("reader"), 401),
        (explain, &token("stranger --audience ovn-nb-agent"), 403),
        ("GET /v1/check", "", 401),
        ("GET /v1/status", "", 401),
        ("POST /v1/check", &good, 405),
        ("GET /v1/explain?about=%1b", &good, 400),
    ] {
        let (found, body) = send(line, token);
        assert_eq!(
            (found, body.contains("10.96.0.11")),
            (code, false),
            "{line} with {token:?}: {body}"
        );
    }
    let answer: Value = serde_json::from_str(&send(explain, &good).1).unwrap();
    assert_eq!(answer["nodes"], json!(["n1"]));
    assert!(answer["body"].to_string().contains("10.96.0.11"));
}
