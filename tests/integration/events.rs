//! Lasting conditions are told once.

use crate::support::*;

#[test]
fn a_service_past_a_limit_gets_an_event_keeps_its_rows_and_stops_no_other() {
    let world = World::new(1);
    let (web, agent) = (service("web", "10.96.0.10"), world.agent(&["--log-format", "json"]));
    world.kube.put(&web);
    world.expect("n1", "10.96.0.10:80", "");
    let ports: Vec<_> =
        (1..=200).map(|n| serde_json::json!({"name": format!("p{n}"), "port": n})).collect();
    let addresses: Vec<_> = (0..1000).map(|n| format!("198.18.{}.{}", n / 256, n % 256)).collect();
    world.kube.put(web.set("spec.ports", ports).set("spec.externalIPs", addresses));
    world.kube.expect_event("web", "LimitExceeded: it is frozen, because its addresses");
    agent.says(r#"pass the limit of 41000","owner":"Service default/web","service":"default/web""#);
    world.kube.put(service("db", "10.96.0.11"));
    world.expect("n1", "10.96.0.11:80", "");
    assert_eq!(world.nb.rows().of("web")[0].map("vips").len(), 1);
}

#[test]
fn a_metric_tells_when_each_watch_was_last_answered() {
    let world = World::new(1);
    let agent = world.agent(&[]);
    let renewed =
        |kind| agent.metric(&format!(r#"watch_renewed_timestamp_seconds{{kind="{kind}"}}"#));
    let kinds = ["Service", "EndpointSlice", "Node"];
    let before = kinds.map(renewed);
    assert!(before.iter().all(|&seconds| seconds > 1_700_000_000));
    world.kube.restart();
    until("every watch to be renewed", || {
        kinds.map(renewed).iter().zip(before).all(|(now, then)| *now > then)
    });
}

#[test]
fn a_condition_gives_one_event_and_one_log_line_for_each_time_it_arises() {
    let world = World::new(3);
    let (kube, rival) = (&world.kube, service("rival", "10.96.0.11").external("198.51.100.1"));
    let hinted =
        |host| slice("rival", &[format!("10.244.1.{host} zone=a"), "10.244.2.3 zone=b".into()]);
    kube.put_all(all![service("web", "10.96.0.10").ingress("198.51.100.1"), rival, hinted(3)]);
    let mut agent = world.agent(&[]);
    let conflict = "AddressConflict: external IP 198.51.100.1:80/TCP is not served: it goes to the ingress IP of Service default/web";
    kube.expect_event("rival", &format!("1 {conflict}"));
    for host in 4..8 {
        kube.put(hinted(host));
        world.expect("n1", "10.96.0.11:80", &format!("10.244.1.{host}:8080"));
    }
    assert_eq!((agent.said("is not served"), agent.said("no hint names zone c")), (1, 1));

    agent.process.signal(Signal::SIGTERM);
    agent.process.exit_status();
    let _agent = world.agent(&[]);
    kube.put(service("slow", "10.96.0.12").affinity(86_399));
    kube.expect_event("slow", "AffinityTimeoutClamped");
    assert_eq!(kube.events("rival"), [format!("1 {conflict}")], "a restart repeats nothing");

    kube.delete(service("web", "10.96.0.10"));
    world.expect("n1", "198.51.100.1:80", "10.244.1.7:8080");
    kube.put(service("web", "10.96.0.10").ingress("198.51.100.1"));
    kube.expect_event("rival", &format!("2 {conflict}"));
}
