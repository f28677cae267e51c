//! Moving Services between the proxies, by command, and refusing to uninstall.

use serde_json::{Value, json};

use crate::support::*;

/// The names of the Services that have the agent's label.
fn ours(kube: &Kube) -> String {
    kube.services_with(&format!("{PROXY_LABEL}=ovn-nb-agent"))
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
    let said = kube.cli("hand-over -A --dry-run").ok();
    for words in [
        "default/b: from now on: 192.0.2.1 is open only",
        "kube-dns: skipped: it is unsafe",
        "default/a: the agent will serve it",
        "3 Services to hand over",
    ] {
        assert!(said.contains(words), "{said}");
    }
    kube.cli("hand-over a").fails(2, &["nothing was handed over", "no agent is ready on n1"]);
    kube.cli("hand-over theirs --force").fails(1, &["another proxy's"]);
    kube.cli("hand-over absent --force").fails(1, &["there is no such Service"]);
    kube.cli("hand-over -l tier=none --force").fails(2, &["no Service matches"]);
    assert_eq!(ours(&kube), "");

    for (line, wanted) in [
        ("hand-over -l tier=front --force", "a"),
        ("hand-over -n shop --force", "a c"),
        ("hand-over -A --force", "a b c"),
        ("hand-over -A", "a b c"),
        ("hand-back shop/c b", "a"),
        ("hand-back -A", ""),
    ] {
        kube.cli(line).ok();
        assert_eq!(ours(&kube), wanted, "{line}");
    }
    assert_eq!(kube.get(service("theirs", ""))["metadata"]["labels"][PROXY_LABEL], "other");
}

#[test]
fn a_hand_over_that_would_take_something_away_is_refused_and_doctor_says_so() {
    let kube = Kube::start();
    kube.install_crds();
    let web = service("web", "10.96.0.11").ingress("192.0.2.1");
    kube.put_all(all![node(1), web, namespaced("k8s.ovn.org/v1", "EgressService", "web")]);
    kube.cli("hand-over web --force").fails(1, &["ovnkube would stop serving its EgressService"]);
    assert_eq!(ours(&kube), "");
    kube.cli("hand-over web --force --egress").ok();
    kube.cli("doctor").fails(1, &["default/web"]);

    kube.put(node(3).ready(false));
    kube.cli("doctor").fails(1, &["n3: it is not Ready"]);
    kube.delete(node(3));

    kube.put_all([node(2).label("kubernetes.io/os", "windows"), service("other", "10.96.0.12")]);
    kube.cli("hand-over -A --force").fails(2, &["nothing was handed over", "Windows (n2)"]);
    kube.cli("doctor").fails(1, &["FAIL  platform", "Windows (n2)"]);
    assert_eq!(ours(&kube), "web");
    kube.cli("hand-back -A").ok();
    assert_eq!(ours(&kube), "");
}

#[test]
fn an_uninstall_that_would_lose_an_address_changes_nothing() {
    let kube = Kube::start();
    kube.put(service("web", "10.96.0.11").handed_over().assigned("192.0.2.1"));
    kube.cli("uninstall --services labelled")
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
    let send = |line: &str, token: &str| {
        let (method, path) = line.split_once(' ').unwrap();
        agent.send_token(method, path, token.trim())
    };
    let explain = "GET /v1/explain?about=default/web";
    for (line, token, code) in [
        (explain, "", 401),
        (explain, "admin", 401),
        (explain, &token("reader"), 401),
        (explain, &token("stranger --audience ovn-nb-agent"), 403),
        ("GET /v1/check", "", 401),
        ("GET /v1/status", "", 401),
        ("GET /v1/confirm?awaited=ready&services=&revision=0", "", 401),
        ("GET /v1/confirm?awaited=ready&services=%1b&revision=0", &good, 400),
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
    let in_the_clear = agent.send(explain, &format!("x-ovn-nb-agent-token: {}\r\n", good.trim()));
    assert_eq!(
        in_the_clear.map(|(code, body)| (code, body.contains("only over TLS"))),
        Some((403, true))
    );
    let answer: Value = serde_json::from_str(&send(explain, &good).1).unwrap();
    assert_eq!(answer["nodes"], json!(["n1"]));
    assert!(answer["body"].to_string().contains("10.96.0.11"));
}
