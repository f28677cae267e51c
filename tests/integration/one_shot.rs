//! `apply`, `plan` and `cleanup`.

use crate::support::*;

fn two() -> Vec<serde_json::Value> {
    all![
        nodes(2),
        service("web", "10.96.0.10").node_port(30080),
        slice("web", &["10.244.1.3"]),
        service("db", "10.96.0.11")
    ]
}

#[test]
fn apply_touches_only_what_is_given_unless_it_prunes() {
    let nb = Nb::with_nodes(2);
    let before = nb.apply(&two()).ours();
    let only_web =
        all![service("web", "10.96.0.10").node_port(30080), slice("web", &["10.244.1.3"])];
    let size = nb.size();
    nb.cli("apply", &only_web).ok();
    assert_eq!(
        (nb.rows().ours(), nb.size()),
        (before, size),
        "nodes that are not given keep their rows"
    );
    assert_eq!(nb.apply(&only_web).of("db").len(), 0);
}

#[test]
fn apply_leaves_an_address_to_the_service_of_an_earlier_run() {
    let nb = Nb::with_nodes(2);
    let before = nb.apply(&two()).ours();
    let ran = nb.cli("apply", &all![nodes(2), service("copy", "10.96.0.11")]);
    assert!(ran.err.contains("of a Service that is not given"), "{}", ran.err);
    assert_eq!(nb.rows().ours(), before);
}

#[test]
fn prune_deletes_nothing_on_doubtful_input() {
    let nb = Nb::with_nodes(2);
    let before = nb.apply(&two()).ours();
    nb.cli("apply --prune", &nodes(2)).fails(1, &["no Service was given"]);
    nb.cli(
        "apply --prune",
        &all![service("db", "10.96.0.11"), service("web", "10.96.0.10").set("kind", "service")],
    )
    .fails(1, &["write the kind as Service"]);
    nb.cli("apply --prune", &[]).fails(1, &["no Service was given"]);
    nb.cli("apply --prune", &all![service("db", "10.96.0.11"), service("bad", "nonsense")])
        .fails(1, &["could not be read"]);
    assert_eq!(nb.rows().ours(), before);
}

#[test]
fn plan_shows_names_and_writes_nothing() {
    let nb = Nb::with_nodes(2);
    nb.apply(&two());
    let size = nb.size();
    assert_eq!(nb.cli("plan", &two()).ok(), "Nothing to change.\n");
    let changed = all![
        service("web", "10.96.0.10"),
        slice("web", &["10.244.2.3"]),
        service("new", "10.96.0.12")
    ];
    insta::assert_snapshot!(nb.cli("plan --prune", &changed).ok());
    let json: serde_json::Value =
        serde_json::from_str(&nb.cli("plan -o json", &changed).ok()).unwrap();
    assert_eq!(json["owners"][0]["rows"][0]["action"], "create");
    assert_eq!(nb.size(), size);
}

#[test]
fn cleanup_refuses_to_cut_off_a_service_and_then_leaves_nothing() {
    let world = World::new(2);
    let (untouched, remote, config) =
        (world.nb.rows(), world.nb.remote(), world.kube.kubeconfig("admin"));
    let web = service("web", "10.96.0.10")
        .ingress("198.51.100.1")
        .set("spec.loadBalancerSourceRanges", vec!["192.0.2.0/24"]);
    world.kube.put(&web);
    drop(world.agent(&[]));
    assert_eq!(
        cli(&["plan", "--nb", &remote, "--kubeconfig", &config], "").ok(),
        "Nothing to change.\n"
    );
    let cleanup = ["cleanup", "--nb", &remote, "--kubeconfig", &config];
    cli(&cleanup, "").fails(2, &["would cut off 1 Service: default/web", "--force"]);
    cli(&cleanup[..3], "").fails(2, &["cannot tell", "--force"]);
    world.kube.delete(&web);
    cli(&cleanup, "").ok();
    let rows = world.nb.rows();
    assert_eq!(
        (rows.ours(), rows.theirs(), rows.table("Load_Balancer_Group").len()),
        (vec![], untouched.theirs(), 0)
    );
}

#[test]
fn other_set_ups_give_their_names_in_flags_or_the_environment() {
    let nb = Nb::with_nodes(0);
    nb.ctl("ls-add sw-a -- lr-add a-gw");
    let plain = global("v1", "Node", "a").set(
        "status.addresses",
        serde_json::json!([{"type": "InternalIP", "address": "172.18.0.7"}]),
    );
    let mut apply = program();
    apply
        .args(["apply", "-f", "-", "--switch-name", "sw-{node}"])
        .env("OVN_NB_DB", nb.remote())
        .env("OVN_NB_AGENT_GATEWAY_ROUTER_NAME", "{node}-gw");
    run(
        &mut apply,
        manifests(&all![plain, service("web", "10.96.0.10").node_port(30080)]).as_bytes(),
    )
    .ok();
    assert_eq!(
        ["sw-a", "a-gw"].map(|datapath| nb.rows().serving(datapath, "172.18.0.7:30080").len()),
        [1, 1]
    );
}

#[test]
fn what_the_files_leave_out_is_taken_from_nb() {
    let (nb, (web, pods)) = (Nb::with_nodes(2), crate::egress::served("web", 11, &[1]));
    let masquerading =
        |n| node(n).annotate("k8s.ovn.org/node-masquerade-subnet", r#"{"ipv4":"169.254.0.0/17"}"#);
    let (web, endpoints) = (web.annotate(EGRESS_HOST, "n2"), pods.last().cloned());
    nb.cli("apply --egress", &all![masquerading(1), masquerading(2), web, pods]).ok();
    let before = nb.rows().ours();
    for excerpt in [all![web, pods], all![masquerading(1), masquerading(2), web, endpoints]] {
        nb.cli("apply --egress", &excerpt).ok();
        assert_eq!(nb.rows().ours(), before);
    }
    nb.cli("apply --egress", &all![service("thief", "10.96.0.12").external("10.96.0.11")])
        .fails(0, &["is not served"]);
    nb.apply(&all![nodes(2), service("other", "10.96.0.13")]);
    assert_eq!(
        nb.rows().table("Logical_Router_Policy").len(),
        0,
        "without --egress, the policies go"
    );
}
