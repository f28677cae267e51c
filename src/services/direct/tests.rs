use super::*;
use crate::cluster::DRAINED_LABEL;
use crate::testing::*;

/// Nodes with these numbers of ready endpoints. A node with none is left out.
fn loads(endpoints: &[usize]) -> Vec<Load> {
    let total: usize = endpoints.iter().sum();
    let load = |(n, &endpoints): (usize, &usize)| Load {
        node: format!("n{}", n + 1).into(),
        part: endpoints as f64 / total as f64,
        endpoints,
    };
    endpoints.iter().enumerate().map(load).filter(|load| load.endpoints > 0).collect()
}

fn named_rings(loads: &[Load]) -> Vec<Vec<&str>> {
    let names = |ring: Vec<usize>| ring.into_iter().map(|at| loads[at].node.as_str()).collect();
    rings(loads).into_iter().map(names).collect()
}

#[test]
fn each_node_is_first_in_proportion_to_its_endpoints() {
    for endpoints in [&[1, 1, 4][..], &[1], &[1, 99], &[1; 10], &[3; 50]] {
        let loads = loads(endpoints);
        let counts = rings(&loads).into_iter().map(|ring| ring[0]).counts();
        for (at, load) in loads.iter().enumerate() {
            let error = counts[&at] as f64 - load.part * SLOTS as f64;
            assert!(error.abs() < 3.0, "{endpoints:?}: {load:?} is {error} slots off");
        }
    }
}

#[test]
fn after_a_change_few_slots_move_and_their_rings_still_have_the_former_node() {
    // Each case has the slots that would move in a perfect table, and the most whose former node may be lost.
    for (before, after, perfect, max_lost) in [
        (vec![1, 1, 4], vec![1, 2, 4], 61, 0),
        (vec![1, 1, 4], vec![1, 1, 4, 1], 73, 0),
        (vec![1; 10], vec![1; 11], 47, 0),
        (vec![1; 11], vec![1; 10], 47, 0),
        (vec![2; 50], vec![2; 51], 10, 2),
    ] {
        let (old_loads, new_loads) = (loads(&before), loads(&after));
        let pairs = named_rings(&old_loads).into_iter().zip(named_rings(&new_loads)).collect_vec();
        let moved = pairs.iter().filter(|(old, new)| old[0] != new[0]).count();
        let has_stayed = |node: &str| new_loads.iter().any(|load| load.node == node);
        let lost =
            pairs.iter().filter(|(old, new)| has_stayed(old[0]) && !new.contains(&old[0])).count();
        assert!(
            moved <= perfect + SLOTS / 20 && lost <= max_lost,
            "{after:?}: {moved} moved, {lost} lost"
        );
    }
}

#[test]
fn a_node_that_takes_no_new_connections_stays_in_the_rings() {
    let service = || web().ingress("198.51.100.1").annotate("ovn-nb-agent/forwarding-mode", "dsr");
    let pods = |first| slice("web", &[first, "10.244.2.3 n2", "10.244.2.4 n2"]);
    let drained = |n| node(n).set("spec.unschedulable", true).label(DRAINED_LABEL, "");
    let ready = "10.244.1.3 n1";
    let well = || ejecting(&[]);
    for (case, objects, liveness, expected) in [
        ("all are ready", all![pods(ready)], well(), "n1=0.33 n2=0.67"),
        (
            "one is not",
            all![pods(ready).set("endpoints.0.conditions.ready", false)],
            well(),
            "n1=0.00 n2=1.00",
        ),
        ("a drained node", all![pods(ready), drained(2)], well(), "n1=0.33 n2=0.00"),
        ("all are drained", all![pods(ready), drained(1), drained(2)], well(), "n1=0.33 n2=0.67"),
        ("a dead node", all![pods(ready)], ejecting(&["n2"]), "n1=1.00"),
        ("that answers again", all![pods(ready)], returning("n2"), "n1=1.00 n2=0.00"),
    ] {
        let mut cluster = Cluster::new(all![nodes(3), service(), objects]);
        cluster.set_liveness(liveness);
        let model = cluster.model("web");
        let loads = model.frontends.iter().find_map(|served| served.direct.as_ref()).unwrap();
        let parts = loads.iter().map(|load| format!("{}={:.2}", load.node, load.part));
        assert_eq!(parts.format(" ").to_string(), expected, "{case}");
        assert!(
            rings(loads).iter().all(|ring| loads[ring[0]].part > 0.0 && ring.len() == loads.len()),
            "{case}"
        );
    }
}

#[test]
fn where_it_cannot_work_the_service_is_told_why() {
    let asking =
        || web().ingress("198.51.100.1").annotate("service.cilium.io/forwarding-mode", "dsr");
    let pods = || slice("web", &["10.244.1.3 n1"]);
    let sharer = service("other", "10.96.0.11").external("198.51.100.1").port(81);
    let far_node = node(3).addresses(&["203.0.113.4/24"]);
    let many = (1..=16).map(|n| format!("203.0.113.{n}")).collect_vec();
    for (objects, is_direct, warning) in [
        (all![asking().set("spec.externalIPs", many), pods()], false, Some("more than 16")),
        (all![asking(), pods()], true, None),
        (all![asking(), pods(), far_node], true, Some("n3 share no link")),
        (all![asking(), slice("web", &["192.0.2.99"])], false, Some("192.0.2.99 is on no node")),
        (all![asking(), pods(), sharer], false, Some("another Service has that address")),
        (all![asking().annotate("ovn-nb-agent/forwarding-mode", "snat"), pods()], false, None),
        (
            all![asking().annotate("ovn-nb-agent/forwarding-mode", "hybrid"), pods()],
            false,
            Some("neither snat nor dsr"),
        ),
    ] {
        let cluster = Cluster::new(all![nodes(2), objects]);
        let model = cluster.model("web");
        let warnings = model.warnings.iter().join("; ");
        assert_eq!(
            model.frontends.iter().any(|served| served.direct.is_some()),
            is_direct,
            "{warnings}"
        );
        assert!(
            warning.map_or(warnings.is_empty(), |words| warnings.contains(words)),
            "{warnings}"
        );
    }
}
