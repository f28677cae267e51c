//! What MetalLB's own e2e suite checks of layer 2.

use super::*;

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

fn advertisement() -> Object {
    Object(l2().remove(1))
}

/// Waits until this node alone answers ARP, or none does, and then reaches the Service in both families.
#[track_caller]
fn announced_by(node: &str) {
    becomes(node.to_owned(), || sh("outside", "peer arp lan 192.0.2.100"));
    if node.is_empty() {
        return;
    }
    sh("outside", "ip neigh flush dev lan");
    for (_, target) in from_outside(FIRST) {
        reaches("tcp", &target, "p3a");
    }
}

fn announcer() -> String {
    let mut node = String::new();
    until("one announcer", || {
        node = sh("outside", "peer arp lan 192.0.2.100");
        node.len() == 2
    });
    node
}

#[test]
#[ignore = "needs METALLB"]
fn an_address_follows_its_advertisements_interfaces_and_service_selectors() {
    under_metallb_and_the_agent(|lab| {
        lab.apply(all![l2(), web().load_balancer(), pods(&["p3a"])]);
        let node = &announcer();
        announced_by(node);
        let status_lists = |interface: &str| {
            let status = status_of_web(node, "interfaces", json!([{"name": interface}]));
            becomes(vec![status], || statuses(lab, "servicel2statuses"));
        };
        status_lists(gateway_bridge());

        lab.apply(all![advertisement().set("spec.interfaces", vec!["side"])]);
        announced_by("");
        let side = node.replace('n', "side");
        becomes("stranger".to_owned(), || sh(&side, "peer arp eth0 192.0.2.100"));
        status_lists("side");

        let for_tier =
            advertisement().set("spec.serviceSelectors", json!([{"matchLabels": {"tier": "1"}}]));
        lab.apply(all![for_tier]);
        becomes(Vec::new(), || statuses(lab, "servicel2statuses"));
        announced_by("");
        lab.kubectl("label service web tier=1");
        announced_by(node);
        status_lists(gateway_bridge());
    });
}

#[test]
#[ignore = "needs METALLB"]
fn an_excluded_node_and_one_without_network_announce_nothing() {
    let set_unavailable = |node: &str, status: &str| {
        let patch =
            json!({"status": {"conditions": [{"type": "NetworkUnavailable", "status": status}]}});
        format!("kubectl patch node {node} --subresource status -p '{patch}'")
    };
    under_metallb_and_the_agent(|lab| {
        lab.apply(all![l2(), web().load_balancer(), pods(&["p3a"])]);
        let first = &announcer();
        let second = if first == "n1" { "n2" } else { "n1" };
        let inclusion = Undo("outside", format!("kubectl label node {first} {EXCLUDED}-"));
        lab.kubectl(&format!("label node {first} {EXCLUDED}="));
        announced_by(second);
        let nodes =
            || statuses(lab, "servicel2statuses").into_iter().map(|status| status["node"].clone());
        becomes(vec![json!(second)], || nodes().collect());

        let _recovery = Undo("outside", set_unavailable(second, "False"));
        sh("outside", &set_unavailable(second, "True"));
        announced_by("");
        drop(inclusion);
        announced_by(first);
    });
}

/// No release of MetalLB has this field yet, so the rule is that of `preferredScoresFor` on its main branch.
#[test]
#[ignore = "needs METALLB"]
fn the_most_preferred_node_that_is_fit_announces() {
    let preferring = |weights: &[(&str, u8)]| {
        let selector = |&(node, weight): &(&str, u8)| json!({"weight": weight, "preference": {"matchLabels": {"kubernetes.io/hostname": node}}});
        advertisement()
            .set("spec.preferredNodeSelectors", weights.iter().map(selector).collect_vec())
    };
    under_the_agent(|lab| {
        lab.apply(all![l2(), web().load_balancer(), pods(&["p3a"])]);
        // The advertisement's nodeSelectors leave n3 out.
        lab.apply(all![preferring(&[("n1", 10), ("n3", 100)])]);
        announced_by("n1");
        lab.apply(all![preferring(&[("n1", 10), ("n2", 6), ("n2", 6)])]);
        announced_by("n2");
        lab.cut_off("n2");
        announced_by("n1");
        lab.restore_nodes();
        announced_by("n2");
    });
}

#[test]
#[ignore = "needs METALLB"]
fn the_configuration_state_names_a_mistake_until_it_is_mended() {
    under_metallb_and_the_agent(|lab| {
        let state = || {
            let list = lab.get(
                "configurationstates -n metallb-system -l metallb.io/component-type=controller",
            );
            list["items"][0]["status"].clone()
        };
        lab.apply(all![l2(), web().load_balancer(), pods(&["p3a"])]);
        let node = &announcer();
        becomes(json!("Valid"), || state()["result"].take());
        lab.apply(all![address_pool("twin", &ON_LINK)]);
        becomes(json!("Invalid"), || state()["result"].take());
        assert!(state()["errorSummary"].as_str().unwrap().contains("overlaps"), "{}", state());
        announced_by(node);
        lab.kubectl("delete ipaddresspool -n metallb-system twin");
        becomes((json!("Valid"), Value::Null), || {
            (state()["result"].take(), state()["errorSummary"].take())
        });
    });
}
