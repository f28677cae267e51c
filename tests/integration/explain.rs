//! `explain` names the cause of a trouble, and OVN's own tools agree with it.

use serde_json::Value;

use crate::egress::served;
use crate::support::*;

fn explain(count: usize, question: &str, objects: Vec<Value>) -> String {
    let (nb, objects) = (Nb::with_nodes(count), all![nodes(count), objects]);
    nb.cli("apply --egress", &objects).ok();
    nb.cli(&format!("explain {question} --egress"), &objects).ok()
}

#[test]
fn one_explain_names_the_cause() {
    let (web, (egress, pods)) = (|| service("web", "10.96.0.10"), served("web", 11, &[1]));
    let sharer = |service: Object| service.in_pool("p").sharing("192.0.2.5");
    for (trouble, objects) in [
        ("no_ready_endpoint", all![web(), slice("web", &["10.244.1.3 unready"])]),
        (
            "port_name_mismatch",
            all![
                web().set("spec.ports.0.name", "http"),
                slice("web", &["10.244.1.3"]).set("ports.0.name", "web")
            ],
        ),
        ("hints_ignored", all![web(), slice("web", &["10.244.1.3 zone=a", "10.244.2.3"])]),
        (
            "local_without_endpoint",
            all![web().ingress("198.51.100.1").local(), slice("web", &["10.244.1.3 n1"])],
        ),
        ("no_egress_node", all![egress.egress(&["n1"]), pods, node(1).ready(false)]),
        (
            "refused_share",
            all![
                pool("p", &["192.0.2.0/24"]),
                sharer(service("first", "10.96.0.9")).ingress("192.0.2.5"),
                sharer(web())
            ],
        ),
    ] {
        insta::assert_snapshot!(trouble, explain(3, "default/web", objects));
    }
}

#[test]
fn it_takes_what_kubectl_users_type_and_blames_only_what_is_there() {
    let web = || service("web", "10.96.0.10");
    let in_shop =
        all![service("shop/web", "10.96.0.11"), slice("shop/web", &["10.244.1.3 n1"]), web()];
    let unmirrored = all![web(), tenant("default", "layer3", 1), slice("web", &["10.244.1.3 n1"])];
    let others = web().label("service.kubernetes.io/service-proxy-name", "x");
    for (question, objects, words) in [
        ("web", in_shop.clone(), "Service default/web"),
        ("web -n shop", in_shop.clone(), "Service shop/web"),
        ("svc/web -n shop", in_shop.clone(), "Service shop/web"),
        ("10.244.1.3", in_shop, "cluster IP 10.96.0.11:80"),
        ("web", all![web().affinity(60)], "keeps its backend until it has been away for 60 s"),
        ("web", unmirrored, "has not mirrored its EndpointSlices"),
        ("web", all![others], "label gives it to another proxy"),
    ] {
        let explained = explain(1, question, objects);
        assert!(explained.contains(words), "{question}: {explained}");
    }
    let never_served =
        Nb::with_nodes(1).cli("explain web --services labelled", &all![nodes(1), web()]).ok();
    assert!(never_served.contains("it has not been handed over"), "{never_served}");
}

#[test]
fn it_can_be_asked_by_address_and_many_nodes_fit_a_screen() {
    let endpoints: Vec<_> = (1..=100).map(|n| format!("10.244.{n}.3 n{n}")).collect();
    let objects =
        all![service("web", "10.96.0.10").node_port(30080).local(), slice("web", &endpoints)];
    assert!(explain(250, "default/web", objects.clone()).lines().count() < 45);
    let narrow = explain(3, "172.18.0.2:30080 --node n2", objects);
    assert!(
        narrow.contains("outside clients on n2 -> 10.244.2.3:8080")
            && !narrow.contains("cluster IP"),
        "{narrow}"
    );
    Nb::with_nodes(1).cli("explain default/none", &[]).fails(2, &["no Service"]);
}

#[test]
fn a_dual_stack_load_balancer_with_two_ports_fits_a_screen_unless_all_is_asked_for() {
    let ports = |first: u16| serde_json::json!([{"name": "a", "port": first}, {"name": "b", "port": first + 1}]);
    let web = (service("web", "10.96.0.10 fd96::10").ingress("198.51.100.1 2001:db8:f::1").local())
        .set("spec.ports", ports(80))
        .set("spec.ports.0.nodePort", 30080)
        .set("spec.ports.1.nodePort", 30081)
        .set("spec.loadBalancerSourceRanges", vec!["192.0.2.0/24"]);
    let slices = [["10.244.1.3 n1", "10.244.2.3 n2"], ["fd00:1::3 n1", "fd00:2::3 n2"]];
    let objects =
        all![web, slices.map(|endpoints| slice("web", &endpoints).set("ports", ports(8080)).0)];
    insta::assert_snapshot!("summary", explain(3, "default/web", objects.clone()));
    assert_eq!(explain(3, "default/web --verbose", objects).matches("why: ").count(), 36);
}

#[test]
fn the_service_may_be_named_before_or_after_the_files() {
    let (nb, file) = (Nb::with_nodes(1), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, manifests(&nodes(1))).unwrap();
    let explain = |words: &str| {
        let line = format!("explain --nb {} {words}", nb.remote())
            .replace("FILE", file.path().to_str().unwrap());
        cli(&line.split(' ').collect::<Vec<_>>(), &manifests(&all![service("web", "10.96.0.10")]))
    };
    assert_eq!(explain("default/web -f FILE -").ok(), explain("-f FILE - default/web").ok());
    explain("-f FILE -").fails(2, &["say which Service"]);
}

#[test]
fn users_text_forges_no_line_and_steers_no_terminal() {
    let (nb, forgery) = (Nb::with_nodes(1), "x\nFORGED\u{1b}[2J\u{9b}");
    nb.apply(&all![nodes(1), service("web", "10.96.0.10")]);
    let row = nb.rows().of("web")[0].uuid.clone();
    nb.ctl(&format!(r#"set Load_Balancer {row} name="x\nFORGED\u001b[2J""#));
    let web = service("web", "10.96.0.10")
        .in_pool(forgery)
        .annotate(EGRESS, &serde_json::json!({forgery: 1}).to_string());
    for command in ["explain default/web", "plan", "check", "apply"] {
        let Ran { out, err, .. } = nb.cli(&format!("{command} --egress"), &all![nodes(1), web]);
        let text = out + &err;
        assert!(text.contains(r"x\nFORGED\u{1b}[2J"), "{command}: {text}");
        assert!(
            !text.contains("\nFORGED") && !text.contains(['\u{1b}', '\u{9b}']),
            "{command}: {text}"
        );
    }
}

#[test]
fn the_printed_commands_show_what_it_says() {
    let nb = Nb::with_nodes(3);
    (1..=3).for_each(|n| {
        drop(nb.ctl(&format!(
            "lrp-add GR_n{n} rtoe-GR_n{n} 02:00:00:00:00:0{n} 172.18.0.{n}/16 fc00::{n}/64"
        )))
    });
    let (sb, _northd) = nb.northd(SB_SCHEMA);
    let web = service("web", "10.96.0.10 fd96::10")
        .ingress("198.51.100.1 2001:db8:f::1")
        .node_port(30080)
        .local();
    let objects = all![
        nodes(3),
        web,
        slice("web", &["10.244.1.3 n1 zone=a", "10.244.2.3 n2 zone=b"]),
        slice("web", &["fd00:1::3 n1"])
    ];
    nb.apply(&objects);
    nb.ctl("--wait=sb sync");
    let answer: Value =
        serde_json::from_str(&nb.cli("explain default/web -o json", &objects).ok()).unwrap();
    let list = |value: &Value| value.as_array().unwrap().clone();
    let mut traces = 0;
    for group in list(&answer["services"][0]["addresses"])
        .iter()
        .flat_map(|address| list(&address["groups"]))
    {
        let backends = list(&group["backends"])
            .iter()
            .map(|backend| backend.as_str().unwrap())
            .collect::<Vec<_>>()
            .join(",");
        assert_eq!(list(&group["differences"]).len(), 0, "{group}");
        for line in list(&group["commands"]).iter().map(|line| line.as_str().unwrap()) {
            let output = run(
                command("sh -c")
                    .arg(line)
                    .env("OVN_NB_DB", nb.remote())
                    .env("OVN_SB_DB", sb.remote()),
                b"",
            )
            .ok();
            let is_trace = line.starts_with("ovn-trace");
            let agrees = match (is_trace, backends.is_empty()) {
                (false, _) => output.contains(&format!("=\"{backends}\"")),
                (true, true) => output.contains("reject") && !output.contains("backends="),
                (true, false) => [")", ";"]
                    .iter()
                    .any(|end| output.contains(&format!("backends={backends}{end}"))),
            };
            assert!(agrees, "{line}\n{output}\n{group}");
            traces += usize::from(is_trace);
        }
    }
    assert!(traces > 12, "{traces}");
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(program().args(["completions", "bash"]).stdout(writer).status().unwrap().success());
}
