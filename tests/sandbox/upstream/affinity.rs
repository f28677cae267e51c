//! `sessionAffinity: ClientIP`

use super::*;

const PODS: [&str; 3] = ["p1a", "p1b", "p2a"];

/// Waits until one pod answers a long run of each client's connections.
fn sticks(kind: &str, ways: &[Way]) {
    for_each_way(ways, |way, family| {
        until(
            &format!("one backend for {way:?}"),
            || matches!(&way.servers(kind, family, 60)[..], [server] if server.starts_with('p')),
        );
    });
}

#[test]
fn affinity_holds_in_both_protocols_at_each_frontend_until_it_is_turned_off() {
    under_each_proxy(|lab, proxy| {
        let spreads = || ["tcp", "udp"].map(|kind| served_by(kind, &usual_ways(), &PODS));
        lab.apply(all![proxy.exposed(), pods(&PODS)]);
        spreads();
        lab.apply(all![proxy.exposed().affinity(600)]);
        sticks("tcp", &usual_ways());
        sticks("udp", &usual_ways());
        lab.apply(all![proxy.exposed().set("spec.sessionAffinity", "None")]);
        spreads();
    });
}

#[test]
fn affinity_holds_under_the_local_policy() {
    under_each_proxy(|lab, proxy| {
        let ways = [Way::ingress_ip(), Way::node_port("n1")];
        lab.apply(all![proxy.exposed().local(), pods(&PODS)]);
        served_by("tcp", &ways, &["p1a", "p1b"]);
        lab.apply(all![proxy.exposed().local().affinity(600)]);
        sticks("tcp", &ways);
    });
}

#[test]
fn affinity_ends_when_a_client_has_been_silent_for_its_timeout() {
    /// With three backends, a client gets the same one so often in a row once in 500,000 runs.
    const MAX_SILENCES: usize = 13;
    under_each_proxy(|lab, proxy| {
        let ways = [Way::cluster_ip("p3b"), Way::node_port("n1")];
        lab.apply(all![proxy.exposed(), pods(&PODS)]);
        served_by("tcp", &ways, &PODS);
        lab.apply(all![proxy.exposed().affinity(2)]);
        sticks("tcp", &ways);
        for_each_way(&ways, |way, family| {
            // On the userspace datapath, the connection that teaches Open vSwitch a client fails under either proxy.
            let thrice = format!("tcp {}\n", way.target(family)).repeat(3);
            let line = format!("sleep 4; printf '{thrice}' | peer batch 1 1");
            let after_silence = |_| {
                sh(way.client, &line).lines().filter_map(server_in).next_back().map(String::from)
            };
            let mut servers = (0..MAX_SILENCES).filter_map(after_silence);
            let first = servers.next().expect("nothing answers");
            assert!(servers.any(|server| server != first), "{way:?}");
        });
    });
}

#[test]
fn an_affinity_of_a_day_outlasts_what_open_vswitch_has_learned() {
    let ways = ["p2b", "p3a", "p3b"].map(Way::cluster_ip);
    let choices = || {
        sticks("tcp", &ways);
        iproduct!(&ways, FAMILIES).map(|(way, family)| way.servers("tcp", family, 1)).collect_vec()
    };
    under_each_proxy(|lab, proxy| {
        lab.apply(pods(&PODS));
        lab.apply(all![proxy.web().affinity(86_400)]);
        let before = choices();
        assert!(!before.iter().all_equal(), "{before:?}");
        // Open vSwitch forgets the clients of a row that goes, as it does those whose timeout has passed.
        lab.kubectl("delete service web");
        unserved(&ways);
        lab.apply(all![proxy.web().affinity(86_400)]);
        assert_eq!(choices(), before);
    });
}
