//! Faults of the database and of the way to it.

use serde_json::json;

use crate::support::*;

const NEW_LOAD_BALANCER: &str = r#""op":"insert","table":"Load_Balancer","#;

fn many(range: std::ops::Range<usize>) -> impl Iterator<Item = Object> {
    range.map(|n| service(&format!("s{n}"), &format!("10.96.{}.{}", 1 + n / 250, 1 + n % 250)))
}

#[test]
fn killing_the_agent_or_the_server_in_mid_sync_leaves_no_duplicate_and_no_orphan() {
    let mut world = World::new(2);
    world.kube.put_all(many(0..800));
    let relay = Relay::to(&world.nb.database.tcp);
    relay.cause(Fault::HoldReply(NEW_LOAD_BALANCER));
    let mut agent = Agent::start(&world.kube, &relay.remote(), &[]);
    relay.wait_until_struck();
    assert!((1..800).contains(&world.nb.rows().table("Load_Balancer").len()));
    agent.process.kill();
    relay.release();
    many(0..10).for_each(|gone| world.kube.delete(gone));

    relay.cause(Fault::HoldReply(NEW_LOAD_BALANCER));
    let _agent = Agent::start(&world.kube, &relay.remote(), &[]);
    relay.wait_until_struck();
    world.nb.database.restart();
    relay.release();
    becomes(world.fresh_sync(1..=2, &[]), || world.nb.rows().ours());
    assert_eq!(world.nb.rows().table("Load_Balancer").len(), 790);
}

#[test]
fn a_reply_lost_after_the_commit_makes_no_duplicate_and_a_new_snapshot_replaces_the_cache() {
    let world = World::new(1);
    let relay = Relay::to(&world.nb.database.tcp);
    let agent = Agent::start(&world.kube, &relay.remote(), &[]).ready();
    relay.cause(Fault::LoseReply(NEW_LOAD_BALANCER));
    world.kube.put(service("web", "10.96.0.10"));
    becomes(2, || agent.metric("nb_connections"));
    agent.settle();
    assert_eq!(
        (world.nb.rows().of("web").len(), agent.metric(r#"transactions_total{outcome="unknown"}"#)),
        (1, 1)
    );

    relay.cause(Fault::Down);
    until("the agent to miss the server", || !agent.is_ready());
    world.nb.ctl("lb-del default/web_tcp4_cluster");
    relay.release();
    world.expect("n1", "10.96.0.10:80", "");
}

#[test]
fn a_write_that_arrives_after_another_agent_took_over_is_fenced() {
    let world = World::new(1);
    let relay = Relay::to(&world.nb.database.tcp);
    let first = Agent::start(&world.kube, &relay.remote(), &["--nb-probe-interval", "60s"]).ready();
    relay.cause(Fault::HoldRequest(NEW_LOAD_BALANCER));
    world.kube.put(service("web", "10.96.0.10"));
    relay.wait_until_struck();
    world.nb.apply(&all![nodes(1), service("web", "10.96.0.10")]);
    relay.release();
    becomes(Some(1), || first.sample(r#"transactions_total{outcome="fenced"}"#));
    first.settle();
    assert_eq!(world.nb.rows().of("web").len(), 1);
}

#[test]
fn a_switch_that_vanishes_under_a_batch_does_not_stop_the_rest() {
    let world = World::new(2);
    world.kube.put_all(all![
        service("local", "10.96.0.10").internally_local(),
        slice("local", &["10.244.2.3 n2"]),
        service("web", "10.96.0.11")
    ]);
    let relay = Relay::to(&world.nb.database.tcp);
    relay.cause(Fault::HoldRequest(NEW_LOAD_BALANCER));
    let _agent = Agent::start(&world.kube, &relay.remote(), &[]);
    relay.wait_until_struck();
    world.nb.remove_node(2);
    relay.release();
    world.expect("n1", "10.96.0.11:80", "");
    becomes(world.fresh_sync([1], &[]), || world.nb.rows().ours());
}

#[test]
fn a_snapshot_that_takes_longer_than_the_keepalive_completes() {
    let world = World::new(1);
    let (slow, silent) = (Relay::to(&world.nb.database.tcp), Relay::to(&world.nb.database.tcp));
    let start = |relay: &Relay, words| {
        relay.cause(Fault::HoldReply(words));
        let agent = Agent::start(&world.kube, &relay.remote(), &["--nb-probe-interval", "500ms"]);
        relay.wait_until_struck();
        agent
    };
    let patient = start(&slow, "monitor_cond_since");
    // An agent that meets the same silence elsewhere shows that the keepalive has run out.
    start(&silent, "get_schema").says("the server was silent");
    slow.release();
    let patient = patient.ready();
    assert_eq!((patient.metric("nb_connections"), patient.said("silent")), (1, 0));
}

#[test]
fn a_service_that_the_server_refuses_stands_alone_and_lands_when_it_can() {
    let short_names = |schema: &mut serde_json::Value| {
        schema["tables"]["Load_Balancer"]["columns"]["name"]["type"] =
            json!({"key": {"type": "string", "maxLength": 30}});
    };
    let world = World { kube: Kube::start(), nb: Nb::with_schema(short_names, 1) };
    world
        .kube
        .put_all(many(0..9).chain([node(1), service("a-name-that-is-too-long", "10.96.0.10")]));
    let agent = world.agent(&[]);
    assert_eq!(
        (world.nb.rows().table("Load_Balancer").len(), agent.metric("failing_owners")),
        (9, 1)
    );
    until("retries", || agent.sample(r#"transactions_total{outcome="refused"}"#) > Some(6));
    assert_eq!(agent.said("Service default/a-name-that-is-too-long: the database refused"), 1);

    run(command("ovsdb-client convert").args([&world.nb.remote(), NB_SCHEMA]), b"").ok();
    world.expect("n1", "10.96.0.10:80", "");
    becomes(0, || agent.metric("failing_owners"));
}

#[test]
fn a_schema_with_less_or_more_is_used_as_it_is() {
    let nb = Nb::with_nodes(2);
    let schema = edited_schema(|schema| {
        let tables = &mut schema["tables"];
        tables.as_object_mut().unwrap().remove("Chassis_Template_Var");
        tables["Load_Balancer"]["columns"].as_object_mut().unwrap().remove("selection_fields");
        tables["Load_Balancer"]["columns"]["novelty"] =
            json!({"type": {"key": {"type": "real", "enum": 1.5}, "min": 0, "max": 1}});
        tables["Novelty"] = json!({"columns": {"a": {"type": "string"}}});
    });
    run(command("ovsdb-client convert").arg(nb.remote()).arg(schema.path()), b"").ok();
    let objects = all![
        nodes(2),
        service("web", "10.96.0.10").node_port(30080),
        slice("web", &["10.244.1.3"])
    ];
    nb.cli("apply", &objects).fails(
        0,
        &["no table Chassis_Template_Var: templates are off", "Load_Balancer.selection_fields"],
    );
    assert_eq!(nb.rows().outside("n2", "172.18.0.2:30080").unwrap(), "10.244.1.3:8080");
}
