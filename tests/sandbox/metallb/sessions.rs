//! What MetalLB's own e2e suite checks of BGP, as the router sees it.

use super::*;

const ADDRESS: &str = "198.51.100.1/32";

/// The Service, its pool and an advertisement of that, with no peer.
fn routed() -> Vec<Value> {
    all![
        address_pool("routed", &ROUTED),
        bgp_advertisement("routed"),
        metallb("BFDProfile", "usual"),
        web().load_balancer(),
        pods(&["p2a"])
    ]
}

/// The router as the IPv4 peer of n1 alone. It takes no session until BFD is up.
fn router() -> Object {
    bgp_peer("router", "192.0.2.1")
        .set("spec.password", "s3cret")
        .set("spec.bfdProfile", "usual")
        .set("spec.connectTime", "2s")
        .set("spec.nodeSelectors", json!([{"matchLabels": {"kubernetes.io/hostname": "n1"}}]))
}

fn configuring_router(lines: &[&str]) -> String {
    let lines = lines.iter().map(|line| format!("-c '{line}'")).join(" ");
    format!("vtysh -c configure -c 'router bgp 64500' {lines}")
}

/// Makes the router expect n1 in another AS, until the result is dropped.
fn expect_n1_in(asn: u32) -> Undo {
    sh("outside", &configuring_router(&[&format!("neighbor 192.0.2.11 remote-as {asn}")]));
    Undo("outside", configuring_router(&["neighbor 192.0.2.11 remote-as 64512"]))
}

fn ask_router(question: &str) -> Value {
    serde_json::from_str(&sh("outside", &format!("vtysh -c 'show bgp {question} json'"))).unwrap()
}

/// Waits until the router has one path to a prefix, with this value at a JSON pointer, and uses it.
#[track_caller]
fn routed_with(prefix: &str, pointer: &str, value: impl Into<Value>) {
    becomes(vec![Some(value.into())], || {
        let paths = ask_router(&format!("ipv4 {prefix}"))["paths"].as_array().cloned();
        paths.unwrap_or_default().iter().map(|path| path.pointer(pointer).cloned()).collect()
    });
    until("an answer", || {
        answers("outside", "tcp 198.51.100.1:80 1 192.0.2.1:0")
            .iter()
            .all(|answer| answer.starts_with("p2a"))
    });
}

#[test]
#[ignore = "needs METALLB"]
fn a_session_follows_dynamic_asn_graceful_restart_aggregation_and_local_pref() {
    under_metallb_and_the_agent(|lab| {
        let dynamic = router().set("spec.peerASN", Value::Null).set("spec.dynamicASN", "external");
        lab.apply(all![routed(), dynamic.set("spec.enableGracefulRestart", true)]);
        routed_with(ADDRESS, "/aspath/string", "64512");
        let restart =
            ask_router("neighbors 192.0.2.11")["192.0.2.11"]["gracefulRestartInfo"].take();
        assert_eq!(restart["remoteGrMode"], "Restart", "{restart}");
        let status = status_of_web("n1", "peers", json!(["router"]));
        becomes(vec![status], || statuses(lab, "servicebgpstatuses"));

        lab.apply(all![bgp_advertisement("routed").set("spec.aggregationLength", 30)]);
        routed_with("198.51.100.0/30", "/aspath/string", "64512");
        assert_eq!(ask_router(&format!("ipv4 {ADDRESS}"))["paths"], Value::Null);

        lab.kubectl("delete bgppeer -n metallb-system router");
        becomes(Vec::new(), || statuses(lab, "servicebgpstatuses"));
        let _restoration = expect_n1_in(64500);
        let preferred = bgp_advertisement("routed").set("spec.localPref", 50);
        lab.apply(all![preferred, router().set("spec.myASN", 64500)]);
        routed_with(ADDRESS, "/locPrf", 50);
    });
}

/// MetalLB follows this field only in its FRR mode, which gives FRR the same line.
#[test]
#[ignore = "needs METALLB"]
fn a_session_shows_its_local_asn_alone() {
    under_the_agent(|lab| {
        let _restoration = expect_n1_in(64999);
        lab.apply(all![routed(), router().set("spec.localASN", 64999)]);
        routed_with(ADDRESS, "/aspath/string", "64999");
    });
}

/// Links the router directly to n1, until the result is dropped.
fn direct_link() -> [Undo; 2] {
    control("outside", "add_direct_link 198.18.0.11");
    control("n1", "add_direct_link 198.18.0.2");
    ["outside", "n1"].map(|place| Undo(place, "ip link delete direct".into()))
}

#[test]
#[ignore = "needs METALLB"]
fn an_unnumbered_peer_is_found_on_its_interface() {
    let _link = direct_link();
    under_metallb_and_the_agent(|lab| {
        let _removal = Undo("outside", configuring_router(&["no neighbor direct interface"]));
        let neighbor = "neighbor direct interface remote-as 64512";
        sh(
            "outside",
            &configuring_router(&[neighbor, "address-family ipv4", "neighbor direct activate"]),
        );
        let unnumbered = router()
            .set("spec.peerAddress", Value::Null)
            .set("spec.password", Value::Null)
            .set("spec.bfdProfile", Value::Null)
            .set("spec.interface", "direct");
        lab.apply(all![routed(), unnumbered]);
        routed_with(ADDRESS, "/peer/interface", "direct");
    });
}

/// Only the guests have VRFs. There the second link to the router is that of `via1`.
#[test]
#[ignore = "needs METALLB and the kernel datapath"]
fn a_peer_in_a_vrf_gets_the_address() {
    under_metallb_and_the_agent(|lab| {
        let _restoration = Undo("n1", "/sandbox/start.sh take_link_out_of_vrf".into());
        control("n1", "put_link_into_vrf");
        let _removal = Undo("outside", configuring_router(&["no neighbor 192.0.2.21"]));
        let neighbor = "neighbor 192.0.2.21 remote-as 64512";
        sh(
            "outside",
            &configuring_router(&[neighbor, "address-family ipv4", "neighbor 192.0.2.21 activate"]),
        );
        let plain = router().set("spec.password", Value::Null).set("spec.bfdProfile", Value::Null);
        lab.apply(all![routed(), plain.set("spec.vrf", "red")]);
        routed_with(ADDRESS, "/peer/peerId", "192.0.2.21");
    });
}
