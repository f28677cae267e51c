use super::*;
use crate::testing::*;

const NOW: i64 = 1000;

/// Takes and gives records as `node=second`, with `+node` for a joining one. The drain time is 600 s, n8 is untimed, and n9 is dead.
fn after(recorded: &str, present: &str, desired: &str) -> String {
    let at = |second| Timestamp::from_second(second).unwrap();
    let entry = |(node, second): (&str, &str)| (node.into(), at(second.parse().unwrap()));
    let recorded = Draining {
        ring: recorded.split(' ').filter_map(|text| text.split_once('=')).map(entry).collect(),
        joining: recorded.split(' ').filter_map(|text| text.strip_prefix('+')).map_into().collect(),
        is_for_every_node: recorded.ends_with('*'),
        pending_move: None,
    };
    let entries = Entries {
        present: present.split_whitespace().collect(),
        desired: desired.split_whitespace().collect(),
    };
    let member = |node: &str| match node {
        "n8" => Member::Untimed,
        "n9" => Member::Dead,
        _ => Member::Timed,
    };
    let next = next_record(&recorded, &entries, member, at(NOW), Duration::from_secs(600));
    let ring = next.ring.iter().map(|(node, end)| format!("{node}={}", end.as_second()));
    let joining = next.joining.iter().map(|node| format!("+{node}"));
    chain!(ring, joining, next.is_for_every_node.then(|| "*".into())).join(" ")
}

#[test]
fn a_move_is_recorded_until_its_time_has_passed() {
    let many = "a b c d e f g h";
    let many_and_n1 = &format!("{many} n1");
    for (case, recorded, present, desired, expected) in [
        ("nothing moves", "", "n1", "n1", ""),
        ("a new address, or a dead announcer", "", "", "n1", ""),
        ("a new address on several nodes", "", "", "n1 n2", ""),
        ("a move", "", "n1", "n2", "n1=1600 +n2"),
        ("that is still held", "n1=1590 +n2", "n1", "n2", "n1=1590 +n2"),
        ("that gets another target", "n1=1590 +n2", "n1", "n3", "n1=1590 +n3"),
        ("that is called off", "n1=1590 +n2", "n1", "n1", ""),
        ("that is made", "n1=1590 +n2", "n2", "n2", "n1=1590 n2=1600"),
        ("and done", "n1=1100 n2=1100", "n2", "n2", "n1=1100 n2=1100"),
        ("a second move", "n1=1100 n2=1100", "n2", "n3", "n1=1100 n2=1600 +n3"),
        ("a move back", "n1=1100 n2=1100", "n2", "n1", "n1=1600 n2=1600"),
        ("the first runs out", "n1=1000 n2=1500 n3=1500", "n3", "n3", "n2=1500 n3=1500"),
        ("the last runs out", "n1=1000 n2=1000", "n2", "n2", ""),
        ("an untimed node", "n2=900 n8=900", "n2", "n2", "n2=900 n8=900"),
        ("the old node dies", "n2=1500 n9=1500", "n2", "n2", ""),
        ("the new node dies", "n1=1500 n9=1500", "", "n3", "n1=1500 +n3"),
        ("no node is left", "", "n1", "", "n1=1600"),
        ("and then one is", "n1=1500", "", "n2", "n1=1500 +n2"),
        ("or the old one is back", "n1=1500", "", "n1", ""),
        ("a withdrawn route", "", "n1 n2 n3", "n2 n3", "n1=1600 n2=1600 n3=1600"),
        ("an added route", "", "n2", "n1 n2", "n2=1600 +n1"),
        ("that is made", "n2=1590 +n1", "n1 n2", "n1 n2", "n1=1600 n2=1590"),
        ("too many to name", "", many_and_n1, many, "n1=1600 *"),
        ("stays so", "n1=1600 *", many, many, "n1=1600 *"),
        ("too many, and none leaves", "", many, many_and_n1, ""),
        ("a tenant's end", "n1=99999 n2=1100", "n2", "n2", "n1=1600 n2=1100"),
    ] {
        assert_eq!(after(recorded, present, desired), expected, "{case}");
    }
}

#[test]
fn a_move_can_wait_while_the_old_node_serves_new_connections() {
    let on_n1 = |serving: bool, terminating: bool| {
        let conditions =
            serde_json::json!({"ready": false, "serving": serving, "terminating": terminating});
        slice("web", &["10.244.1.3 n1", "10.244.2.3 n2"]).set("endpoints.0.conditions", conditions)
    };
    let cluster = || web().assigned("198.51.100.1");
    let not_ready = node(1).set("status.conditions.0.status", "False");
    for (case, objects, expected) in [
        ("any node serves", all![cluster(), on_n1(false, false)], true),
        ("its pod is terminating", all![cluster().local(), on_n1(true, true)], true),
        ("its pod is unready", all![cluster().local(), on_n1(false, false)], false),
        ("the node is not Ready", all![cluster(), not_ready], false),
    ] {
        let mut cluster = Cluster::new(nodes(2));
        cluster.put(objects);
        let Cluster { state, settings, .. } = &cluster;
        let service = state.services.get(&name("web")).unwrap();
        assert_eq!(
            all_serve(&["n1"].into(), &name("web"), service, state, settings),
            expected,
            "{case}"
        );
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
