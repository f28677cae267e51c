use super::*;
use crate::pools::api::DRAINING_ANNOTATION;
use crate::testing::*;

const NOW: i64 = 1000;

/// Takes and gives records as `node=second`. The drain time is 600 s, n8 is held, and n9 is dead.
fn after(recorded: &str, present: &str, desired: &str) -> String {
    let at = |second| Timestamp::from_second(second).unwrap();
    let entry = |(node, second): (&str, &str)| (node.into(), at(second.parse().unwrap()));
    let recorded = Draining {
        ring: recorded.split(' ').filter_map(|text| text.split_once('=')).map(entry).collect(),
        is_for_every_node: recorded.ends_with('*'),
    };
    let entries = Entries {
        present: present.split_whitespace().collect(),
        desired: desired.split_whitespace().collect(),
    };
    let member = |node: &str| match node {
        "n8" => Member::Held,
        "n9" => Member::Dead,
        _ => Member::Timed,
    };
    let next = next_record(&recorded, &entries, member, at(NOW), Duration::from_secs(600));
    let ring = next.ring.iter().map(|(node, end)| format!("{node}={}", end.as_second()));
    chain(ring, next.is_for_every_node.then(|| "*".into())).join(" ")
}

#[test]
fn a_move_is_recorded_until_its_time_has_passed() {
    let many = "a b c d e f g h";
    let many_and_n1 = &format!("{many} n1");
    for (case, recorded, present, desired, expected) in [
        ("nothing moves", "", "n1", "n1", ""),
        ("a new address, or a dead announcer", "", "", "n1", ""),
        ("a move", "", "n1", "n2", "n1=1600 n2=1600"),
        ("that is still under way", "n1=1590 n2=1590", "n1", "n2", "n1=1590 n2=1590"),
        ("and done", "n1=1100 n2=1100", "n2", "n2", "n1=1100 n2=1100"),
        ("a second move", "n1=1100 n2=1100", "n2", "n3", "n1=1100 n2=1600 n3=1600"),
        ("the first runs out", "n1=1000 n2=1500 n3=1500", "n3", "n3", "n2=1500 n3=1500"),
        ("the last runs out", "n1=1000 n2=1000", "n2", "n2", ""),
        ("a held node", "n2=900 n8=900", "n2", "n2", "n2=900 n8=900"),
        ("the old node dies", "n2=1500 n9=1500", "n2", "n2", ""),
        ("the new node dies", "n1=1500 n9=1500", "", "n3", "n1=1500 n3=1000"),
        ("no node is left", "", "n1", "", "n1=1600"),
        ("and then one is", "n1=1500", "", "n2", "n1=1500 n2=1000"),
        ("or the old one is back", "n1=1500", "", "n1", ""),
        ("a withdrawn route", "", "n1 n2 n3", "n2 n3", "n1=1600 n2=1600 n3=1600"),
        ("an added route", "", "n2", "n1 n2", "n1=1600 n2=1600"),
        ("too many to name", "", many_and_n1, many, "n1=1600 *"),
        ("stays so", "n1=1600 *", many, many, "n1=1600 *"),
        ("too many, and none leaves", "", many, many_and_n1, ""),
        ("a tenant's end", "n1=99999 n2=1100", "n2", "n2", "n1=1600 n2=1100"),
    ] {
        assert_eq!(after(recorded, present, desired), expected, "{case}");
    }
}

#[test]
fn each_node_of_a_ring_passes_to_the_next_that_lives_on_its_link() {
    let address = "198.51.100.1";
    for (case, named, ejected, expected) in [
        ("two", "n1,n3", &[][..], "n1>n3/2 n3>n1/2"),
        ("three", "n1,n2,n3", &[], "n1>n2/3 n2>n3/3 n3>n1/3"),
        ("one is dead", "n1,n2,n3", &["n2"], "n1>n3/2 n3>n1/2"),
        ("one is alone", "n1,n9", &[], ""),
        ("one is on another link", "n1,n2,n4", &[], "n1>n2/2 n2>n1/2"),
        ("every node takes part", "n3,*", &[], "n1>n3/1 n2>n3/1"),
    ] {
        let with_end =
            |name| if name == "*" { "*".into() } else { format!("{name}=2030-01-01T00:00:00Z") };
        let record = named.split(',').map(with_end).join(",");
        let service = web().assigned(address).annotate(DRAINING_ANNOTATION, &record);
        let mut cluster =
            Cluster::new(all![nodes(3), node(4).addresses(&["203.0.113.4/24"]), service]);
        cluster.set_liveness(ejecting(ejected));
        let state = &cluster.state;
        assert_eq!(
            state.services.get(&name("web")).unwrap().draining().unwrap().to_string(),
            record
        );
        let hops = state.linux_nodes().filter_map(|node| {
            let hop = next_hop(node, ip(address), state)?;
            Some(format!("{node}>{}/{}", state.node_at(hop.address)?, hop.ring.len()))
        });
        assert_eq!(hops.format(" ").to_string(), expected, "{case}");
    }
}

#[test]
fn a_terminating_local_pod_holds_its_node_even_if_it_no_longer_serves() {
    let conditions = serde_json::json!({"ready": false, "serving": false, "terminating": true});
    let pods = || {
        slice("web", &["10.244.1.3 n1", "10.244.2.3 n2"])
            .set("endpoints.0.conditions", conditions.clone())
    };
    for (service, expected) in
        [(web().load_balancer().local(), [true, false]), (web(), [false, false])]
    {
        let state = &state(all![nodes(2), service, pods()]);
        let service = state.services.get(&name("web")).unwrap();
        assert_eq!(
            ["n1", "n2"].map(|node| outlasts_drain_time(node, &name("web"), service, state)),
            expected
        );
    }
}
