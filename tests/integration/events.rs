//! Lasting conditions are told once.

use crate::support::*;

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
    kube.put(service("slow", "10.96.0.12").affinity(86_400));
    kube.expect_event("slow", "AffinityTimeoutClamped");
    assert_eq!(kube.events("rival"), [format!("1 {conflict}")], "a restart repeats nothing");

    kube.delete(service("web", "10.96.0.10"));
    world.expect("n1", "198.51.100.1:80", "10.244.1.7:8080");
    kube.put(service("web", "10.96.0.10").ingress("198.51.100.1"));
    kube.expect_event("rival", &format!("2 {conflict}"));
}
