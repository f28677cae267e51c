//! For each incident, one command names the true cause on its first screen.

use itertools::Itertools;
use serde_json::json;

use crate::doctor::{laptop, register_agents};
use crate::lab::*;
use crate::pools::on_link;
use crate::support::*;
use crate::upstream::*;

const SCREEN_LINES: usize = 24;
const README: &str = include_str!("../../README.md");

fn command(line: &str) -> Ran {
    laptop(&format!("ovn-nb-agent {line}"))
}

/// Waits until a command ends with this status, and has the words on its first screen. Returns that screen.
#[track_caller]
fn names(line: &str, status: i32, words: &str) -> String {
    let mut screen = String::new();
    becomes(Ok(()), || {
        let ran = command(line);
        screen = format!("{}{}", ran.err, ran.out).lines().take(SCREEN_LINES).join("\n");
        if ran.code == Some(status) && screen.contains(words) {
            Ok(())
        } else {
            Err(format!("{line}: {:?}\n{screen}", ran.code))
        }
    });
    screen
}

/// A healthy Service with a NodePort, and pods on n1 and n2.
fn lab() -> Lab {
    let lab = Lab::new();
    register_agents(&lab);
    let service = service("web", "10.96.0.10").handed_over().set("spec.selector.app", "web");
    lab.apply(all![
        service.set("spec.ports.0.targetPort", 8080).node_port(NODE_PORT),
        pods(&["p1a", "p2a"])
    ]);
    names("connectivity-test web", 0, "All of 15 checks passed.");
    lab
}

/// Gives a place one more rule, until the result is dropped.
fn filter(place: &'static str, family: &str, hook: &str, rule: &str) -> Undo {
    let chain = format!("{{ type filter hook {hook} priority -200; {rule}; }}");
    sh(
        place,
        &format!("nft 'add table {family} incident; add chain {family} incident in {chain}'"),
    );
    Undo(place, format!("nft delete table {family} incident"))
}

#[test]
fn the_connectivity_test_finds_what_rows_do_not_show() {
    let lab = lab();
    let test = |words| names("connectivity-test web", 1, words);
    let from_link = format!("ingress device {}", gateway_bridge());

    names("connectivity-test web typo", 1, "1 Service could not be tested");

    let dead_backend = filter("p2a", "inet", "input", "tcp dport 8080 reject with tcp reset");
    let screen = test("nothing listens on that port\n  default/web  backend 10.244.2.3:8080");
    let shown = README
        .lines()
        .skip_while(|line| !line.starts_with("Likely cause: it is listed"))
        .take(2)
        .collect_vec();
    assert!(
        shown.len() == 2 && shown.iter().all(|line| squeezed(&screen).contains(&squeezed(line))),
        "{screen}"
    );
    drop(dead_backend);

    let hanging_backend = filter("p2a", "inet", "input", "tcp dport 8080 drop");
    test("does not answer even its own node");
    drop(hanging_backend);

    let blocked_port = filter("n2", "netdev", &from_link, &format!("tcp dport {NODE_PORT} drop"));
    test("n2 reaches that port itself, so a firewall blocks it");
    drop(blocked_port);

    let blocked_tunnels =
        filter("outside", "netdev", "egress device wire12", "udp dport 6081 drop");
    test("only its own node n2 reaches it; look for a firewall on the tunnels");
    drop(blocked_tunnels);

    with_paused("n3", "controller", || {
        let late = service("late", "10.96.0.11").handed_over().set("spec.selector.app", "web");
        lab.apply(all![late.set("spec.ports.0.targetPort", 8080)]);
        let screen =
            names("connectivity-test late", 1, "look whether ovn-controller and northd follow NB");
        assert!(screen.ends_with("from n3"), "{screen}");
    });

    // The imitation has no NetworkPolicies.
    if form_has("NETWORK=ovnkube") {
        let policy = namespaced("networking.k8s.io/v1", "NetworkPolicy", "closed");
        lab.apply(all![policy.set("spec.podSelector", json!({}))]);
        names("connectivity-test web", 0, "NetworkPolicy closed drops it, which is no fault");
    }
}

fn squeezed(text: &str) -> String {
    text.split_whitespace().join(" ")
}

#[test]
fn doctor_and_explain_name_a_mistake_in_the_objects() {
    let lab = lab();
    let other = || {
        service("other", "10.96.0.12")
            .handed_over()
            .set("spec.selector.app", "web")
            .set("spec.ports.0.targetPort", 8080)
    };
    let nowhere = json!({"no-such": "label"});

    lab.apply(all![on_link(), other().in_pool("lam")]);
    names("doctor", 1, "default/other: there is no ExternalIPPool lam");
    names(
        "explain other",
        0,
        "Service default/other\n  It has no address for outside clients: there is no ExternalIPPool lam",
    );

    lab.apply(all![
        on_link().set("spec.nodeSelector.matchLabels", nowhere),
        other().in_pool("lan")
    ]);
    names(
        "doctor",
        1,
        "no node can be its announcer: n1, n2, n3: not matched by the node selector",
    );
    names(
        "explain -n default other",
        0,
        "Service default/other\n  Outside clients do not reach it",
    );

    lab.apply(all![on_link(), other().in_pool("lan").egress(&["n9"])]);
    names("doctor", 1, "no node can be its egress host");
    names(
        "explain other",
        0,
        "outside traffic leaves with their nodes' addresses, because there is no host",
    );

    lab.apply(all![pool("backwards", &["192.0.2.130-192.0.2.120"])]);
    names("doctor", 1, "ExternalIPPool backwards: it gives out no address");

    lab.apply(all![other().set("spec.selector.app", "wbe")]);
    names("connectivity-test other", 1, "the Service has no ready endpoint");

    sh("n3", "ovn-nbctl lb-add theirs 10.96.0.10:80 10.244.3.3:8080 -- ls-lb-add n3 theirs");
    let _foreign_row = Undo("n3", "ovn-nbctl lb-del theirs".into());
    names("check", 1, "theirs");
}

#[test]
fn a_stopped_agent_and_a_dead_node_are_told_apart() {
    let lab = lab();
    names("explain 10.244.2.3", 0, "Service default/web");
    names("explain web --node n33", 2, "there is no node n33");
    let explained = command("explain 10.96.0.10 --node n3").ok();
    let trace = explained.lines().find_map(|line| line.trim().strip_prefix("$ ovn-trace")).unwrap();
    assert!(sh("n3", &format!("ovn-trace{trace}")).contains("10.244.2.3:8080"));

    control("n2", "stop node_agent");
    let restart = Undo("n2", "/sandbox/start.sh start node_agent".into());
    let screen = names(
        "doctor",
        1,
        "node-2: its agent is not running; while it is down, its node serves as before",
    );
    assert_eq!(screen.matches("FAIL").count(), 1, "{screen}");
    names("explain web --node n2", 2, "no answer for node n2: its agent is not running");
    names("explain web", 0, "On the nodes that answered");
    names("connectivity-test web", 1, "1 node could not test");
    drop(restart);
    names("doctor", 0, "All checks passed");

    lab.cut_off("n2");
    let screen = names("doctor --timeout 1s", 1, "FAIL  nodes\n      n2: it is dead or cut off");
    assert_eq!(screen.matches("FAIL").count(), 1, "{screen}");
    // n1's rows rightly lack the dead node's endpoint.
    until("n1 to eject n2", || {
        !sh("n1", "ovn-nbctl --bare --columns vips list Load_Balancer").contains("10.244.2.3")
    });
    let kubeconfig = sh("outside", "echo $KUBECONFIG");
    sh("n1", &format!("KUBECONFIG={kubeconfig} ovn-nb-agent check"));
}

#[test]
fn a_bundle_has_no_secret_and_explains_an_incident_with_no_cluster() {
    let lab = lab();
    let secret = namespaced("v1", "Secret", "hidden").set("stringData.password", "s3cret");
    let with_password = pod("sender", 3, 3)
        .label("app", "mail")
        .set("spec.containers.0.env", json!([{"name": "A", "value": "s3cret"}]));
    let mail = service("mail", "10.96.0.12")
        .handed_over()
        .in_pool("lan")
        .egress(&[])
        .set("spec.selector.app", "mail");
    lab.apply(all![secret, with_password, on_link(), mail.annotate("example.com/token", "s3cret")]);
    names("explain mail", 0, "leave as 192.0.2.100");
    names("check", 0, "in sync");
    sh("n3", "ovn-nbctl lb-add theirs 10.96.0.10:80 10.244.3.3:8080 -- ls-lb-add n3 theirs");
    let foreign_row = Undo("n3", "ovn-nbctl lb-del theirs".into());
    let live_check = names("check", 1, "theirs");

    // No kubelet has the pods' logs here.
    sh("outside", "rm -rf /tmp/b.tar.gz /tmp/support-bundle");
    command("support-bundle /tmp/b.tar.gz")
        .fails(1, &["the bundle lacks the log of default/node-1"]);
    let live_explanation = command("explain web --verbose").ok();
    drop(foreign_row);
    command("support-bundle /tmp/b.tar.gz").fails(2, &["exists"]);

    let files = sh("outside", "tar -C /tmp -xvf /tmp/b.tar.gz");
    for file in [
        "versions.txt",
        "doctor.txt",
        "objects/pods.json",
        "nodes/n3/state.json",
        "nodes/n3/rules.txt",
    ] {
        assert!(files.contains(file), "{files}");
    }
    let secrets = "-e s3cret -e \"$(head -1 /shared/cluster.key)\" -e 'PRIVATE KEY' -e eyJhbGci";
    assert_eq!(sh("outside", &format!("grep -rlF {secrets} /tmp/support-bundle || true")), "");

    let offline = |line| {
        try_in("outside", &format!("env -i PATH=$PATH ovn-nb-agent {line} --bundle /tmp/b.tar.gz"))
    };
    let checked = offline("check");
    assert_eq!((checked.code, checked.out.trim(), &*checked.err), (Some(1), live_check.trim(), ""));
    assert_eq!(offline("explain web --verbose").ok(), live_explanation);
    assert!(offline("explain mail").ok().contains("leave as 192.0.2.100"));
}

#[test]
fn only_the_debugger_may_have_an_agent_connect_or_dump() {
    let _lab = lab();
    for (account, question, status) in [
        ("reader", "connect?service=default/web", "403"),
        ("reader", "dump", "403"),
        ("debugger", "connect?service=default/web", "200"),
        ("debugger", "connect?service=127.0.0.1:22", "400"),
    ] {
        let token = format!(
            "$(kubectl create token ovn-nb-agent-{account} -n {} --audience ovn-nb-agent)",
            agents_namespace()
        );
        // A token that has passed for reading must not count for more.
        let ask = |question| {
            format!(
                "curl -sko /dev/null -w '%{{http_code}} ' -H \"x-ovn-nb-agent-token: $token\" 'https://192.0.2.11:9480/v1/{question}'"
            )
        };
        let statuses =
            sh("outside", &format!("token={token}; {}; {}", ask("status"), ask(question)));
        assert!(statuses.ends_with(status), "{account} {question}: {statuses}");
    }
}
