//! Source ranges and fail-closed egress, at the moments and on the paths where they could leak.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::egress::{leaks, leaves_as, watch_for_leaks};
use crate::lab::*;
use crate::liveness::for_rounds;
use crate::pools::{FIRST, on_link, reaches};
use crate::support::*;

const BARRED: &str = "192.0.2.2 2001:db8::2";

fn fail_closed(service: Object) -> Object {
    service.annotate("ovn-nb-agent/egress-fail-closed", "true")
}

/// The sources that the outside saw in the answers to a stream.
fn sources(rounds: &[String]) -> Vec<&str> {
    let answers = rounds.iter().flat_map(|round| round.split(','));
    answers.filter_map(|answer| answer.strip_prefix("outside ")).sorted().dedup().collect()
}

/// With no ovnkube, a load balancer of the test's stands for its, which is there long before the address.
#[test]
fn another_proxys_restricted_service_never_answers_a_barred_client() {
    let lab = Lab::new();
    let mut web = web().in_pool("lan").set("spec.loadBalancerSourceRanges", ["192.0.2.1/32"]);
    web.0["metadata"]["labels"] = json!({});
    let targets = FAMILIES.map(|family| family.at(FIRST, 80)).join(" ");
    let barred = Background::start(
        "outside",
        &format!("SOURCES='{BARRED}' TIMEOUT_MS=900 peer stream {targets}"),
    );
    lab.apply(all![
        on_link().set("spec.nodeSelector.matchLabels", json!({"kubernetes.io/hostname": "n1"})),
        pods(&["p1a"])
    ]);
    let imitates = !form_has("NETWORK=ovnkube");
    if imitates {
        let dnat = "{ type nat hook prerouting priority -100; ip daddr 192.0.2.100 tcp dport 80 dnat to 10.244.1.3:8080; }";
        sh("n1", &format!("nft 'add table ip theirs; add chain ip theirs dnat_all {dnat}'"));
        let dnat = "{ type nat hook prerouting priority -100; ip6 daddr 2001:db8::100 tcp dport 80 dnat to [fd00:1::3]:8080; }";
        sh("n1", &format!("nft 'add table ip6 theirs; add chain ip6 theirs dnat_all {dnat}'"));
    }
    // Its ACL cannot be installed, so the address must not be announced where the host does not see the traffic.
    sh("n1", "kill -STOP $(cat /run/controller.pid)");
    lab.apply(all![web]);
    becomes("n1".to_owned(), || lab.annotation("web", ANNOUNCER));
    for_rounds(10);
    let announcer = sh("outside", "peer arp lan 192.0.2.100");
    sh("n1", "kill -CONT $(cat /run/controller.pid)");
    assert_eq!(announcer, if form_has("GATEWAY=shared") { "" } else { "n1" });
    reaches("tcp", "192.0.2.100:80", "p1a");
    with_node_agent_paused("n1", || {
        sh("n1", "nft delete table inet ovn_nb_agent");
        for_rounds(10);
    });
    reaches("tcp", "192.0.2.100:80", "p1a");
    assert!(
        !answers("outside", "tcp [2001:db8::100]:80 1")
            .iter()
            .any(|answer| server_in(answer).is_some())
    );
    let rounds = barred.finish();
    assert!(rounds.len() > 100 && !rounds.concat().contains("p1a"), "{rounds:?}");

    // It was the filter that kept IPv6 closed.
    lab.kubectl(r#"patch service web -p '{"spec": {"loadBalancerSourceRanges": ["192.0.2.1/32", "::/0"]}}'"#);
    reaches("tcp", "[2001:db8::100]:80", "p1a");
    sh(
        "n1",
        "for family in ip ip6; do nft add table $family theirs; nft delete table $family theirs; done",
    );
}

#[test]
fn a_client_that_the_ranges_allow_is_still_dropped_by_anothers_acl() {
    let lab = Lab::new();
    lab.apply(all![
        web().ingress(INGRESS).set("spec.loadBalancerSourceRanges", ["10.244.0.0/16"]),
        pods(&["p2a"])
    ]);
    expect("p1a", "198.51.100.1:80", &from("10.244.1.3", &["p2a"]));
    let zone = &zones()[0];
    // ovnkube isolates a user-defined network's pods at this priority.
    let acl = "n1 from-lport 1000 'ip4.src == 10.244.1.3 && ip4.dst == 198.51.100.1'";
    sh(zone, &format!("ovn-nbctl --wait=hv acl-add {acl} drop"));
    let answers = answers("p1a", "tcp 198.51.100.1:80 1");
    sh(zone, &format!("ovn-nbctl acl-del {acl}"));
    assert_eq!(answers, ["timeout".into()].into());
}

#[test]
fn no_packet_leaves_with_another_source_through_a_flush_or_from_any_port() {
    let lab = Lab::new();
    lab.route(INGRESS, "n2");
    lab.apply(all![fail_closed(web().ingress(INGRESS).egress(&["n2"])), pods(&["p1a", "p2a"])]);
    ["p1a", "p2a"].into_iter().for_each(|pod| leaves_as(pod, INGRESS));
    watch_for_leaks();
    let streams = ["p1a", "p2a"].map(|pod| {
        Background::start(pod, "TIMEOUT_MS=900 peer stream 192.0.2.1:8080 [2001:db8::1]:8080")
    });
    let restorations = metric("n2", "host_restorations_total");
    with_node_agent_paused("n2", || {
        sh("n2", "nft delete table inet ovn_nb_agent");
        for_rounds(15);
    });
    leaves_as("p1a", INGRESS);
    for stream in streams {
        assert_eq!(sources(&stream.finish()).join(" "), INGRESS);
    }
    assert!(!leaks());
    assert_eq!(metric("n2", "host_restorations_total"), restorations + 1);
    until("the Event", || lab.kubectl("events --for node/n2").contains("RulesRestored"));

    // The pod's server has port 8080, so the Service's target port is one that a client can take.
    let ports = json!([{"port": 5060, "protocol": "UDP"}]);
    lab.apply(all![fail_closed(web().ingress(INGRESS).egress(&["n2"])).set("spec.ports", ports)]);
    until("the port", || lab.kubectl("get endpointslices").contains("5060"));
    lab.sync();
    for family in FAMILIES {
        let question = format!(
            "udp {} 1 {}",
            family.at(&addresses("outside"), 8080),
            family.at(&addresses("p1a"), 5060)
        );
        assert_eq!(
            Vec::from_iter(answers("p1a", &question)),
            from(family.pick(INGRESS), &["outside"])
        );
    }
}

#[test]
fn a_connection_that_conntrack_has_lost_keeps_its_source_when_the_server_speaks_first() {
    let lab = Lab::new();
    lab.route(INGRESS, "n2");
    lab.apply(all![web().ingress(INGRESS).egress(&["n2"]), pods(&["p1a"])]);
    leaves_as("p1a", INGRESS);
    let hold_answer = "tcp sport 8080 tcp flags & (psh | fin) != 0 counter drop";
    let as_node = "ip saddr 192.0.2.11 tcp dport 8080 counter";
    let from_service = "ip saddr 198.51.100.1 tcp dport 8080 counter";
    let chain = |hook, rules: &str| {
        format!("chain on_{hook} {{ type filter hook {hook} priority 0; {rules}; }};")
    };
    let chains =
        chain("output", hold_answer) + &chain("input", &format!("{as_node}; {from_service}"));
    sh("outside", &format!("nft 'add table ip held {{ {chains} }}'"));
    let count = |chain: &str, rule: usize| {
        let rules = sh("outside", &format!("nft list chain ip held {chain}"));
        let counter = rules.split("packets ").nth(rule + 1).unwrap();
        counter.split(' ').next().unwrap().parse::<usize>().unwrap()
    };
    let client = Background::start("p1a", "curl -s -m 15 192.0.2.1:8080; cat");
    until("the answer to be held twice", || count("on_output", 0) > 2);
    let before = count("on_input", 1);
    sh("n1", "ovs-appctl dpctl/flush-conntrack");
    sh("outside", "nft flush chain ip held on_output");
    let printed = client.finish();
    let (as_node, from_service) = (count("on_input", 0), count("on_input", 1));
    sh("outside", "nft delete table ip held");
    assert!(as_node == 0 && from_service > before, "{as_node} left as the node; {printed:?}");
}

/// Conntrack finds a FIN invalid if it does not know the connection, and NAT then passes it by.
#[test]
fn a_connection_that_the_host_has_forgotten_does_not_close_with_the_pods_address() {
    let lab = Lab::new();
    let hosted_on = |node| all![fail_closed(web().ingress(INGRESS).egress(&[node]))];
    let connect = || {
        let open = "exec 3<>/dev/tcp/192.0.2.1/8080 4<>/dev/tcp/2001:db8::1/8080";
        let mut client = Background::start("p2a", &format!("bash -c '{open}; echo open; cat'"));
        assert_eq!(client.line(), "open");
        client
    };
    lab.route(INGRESS, "n2");
    lab.apply(all![hosted_on("n2"), pods(&["p2a"])]);
    leaves_as("p2a", INGRESS);
    watch_for_leaks();

    let client = connect();
    sh("n2", "conntrack -D -w 0 -s 10.244.2.3 && conntrack -D -w 0 -s fd00:2::3");
    client.finish();
    leaves_as("p2a", INGRESS);
    assert!(!leaks(), "on the egress host");

    // A late ovn-controller goes on rerouting to the former host, which deletes the pod's entries.
    let client = connect();
    with_paused("n2", "controller", || {
        lab.apply(hosted_on("n1"));
        let entries = "conntrack -L -w 0 -s 10.244.2.3; conntrack -L -w 0 -s fd00:2::3";
        becomes(String::new(), || sh("n2", entries));
        client.finish();
    });
    lab.route(INGRESS, "n1");
    leaves_as("p2a", INGRESS);
    assert!(!leaks(), "on the former host");
}

/// A pod whose status has no address, until this is dropped.
struct Unreported<'a>(&'a Lab, &'a str, Value);

impl<'a> Unreported<'a> {
    fn new(lab: &'a Lab, pod: &'a str) -> Self {
        let status = lab.get(&format!("pod {pod}"))["status"].take();
        let patch = json!({"status": {"podIP": null, "podIPs": null}});
        lab.kubectl(&format!("patch pod {pod} --subresource status --type merge -p '{patch}'"));
        Self(lab, pod, status)
    }
}

impl Drop for Unreported<'_> {
    fn drop(&mut self) {
        let Self(lab, pod, status) = self;
        lab.kubectl(&format!("label --overwrite pod {pod} app=whoami"));
        lab.kubectl(&format!(
            "patch pod {pod} --subresource status --type merge -p '{}'",
            json!({"status": status})
        ));
    }
}

/// It prints how long after the write of its Pod a pod would have to start in order to leak nothing.
#[test]
fn a_pod_is_steered_before_its_address_is_reported_and_dropped_in_the_family_that_its_service_lacks()
 {
    let lab = Lab::new();
    let mail = (service("mail", "10.96.0.10").ingress("198.51.100.1").egress(&["n2"]))
        .set("spec.selector.app", "web");
    lab.route(INGRESS, "n2");
    lab.apply(all![fail_closed(mail), pods(&["p2a"])]);
    expect("p2a", "192.0.2.1:8080", &from("198.51.100.1", &["outside"]));
    expect("p2a", "[2001:db8::1]:8080", &["timeout".into()]);

    // The pod p1a is made to look as it did before it ran. Where there is an ovnkube, it has the annotation.
    let networks = json!({"default": {"ip_addresses": ["10.244.1.3/24", "fd00:1::3/64"]}});
    try_in("outside", &format!("kubectl annotate pod p1a k8s.ovn.org/pod-networks='{networks}'"));
    let _unreported = Unreported::new(&lab, "p1a");
    let stream =
        Background::start("p1a", "STAMP=1 PACE_MS=5 TIMEOUT_MS=900 peer stream 192.0.2.1:8080");
    for_rounds(3);
    let selected = lab.kubectl("label --overwrite pod p1a app=web >/dev/null; date +%s%3N");
    expect("p1a", "192.0.2.1:8080", &from("198.51.100.1", &["outside"]));
    expect("p1a", "[2001:db8::1]:8080", &["timeout".into()]);
    let as_node = stream.finish().into_iter().filter(|round| round.ends_with("192.0.2.11"));
    let last =
        as_node.filter_map(|round| round.split(',').next()?.parse::<i64>().ok()).max().unwrap();
    println!(
        "the last connection as the node began {} ms after the write",
        last - selected.parse::<i64>().unwrap()
    );
    assert!(lab.get("pod p1a")["status"]["podIP"].is_null());
}

#[test]
fn an_outside_client_of_a_cluster_ip_gets_only_the_local_set() {
    let lab = Lab::new();
    lab.apply(all![web().node_port(30080).internally_local(), pods(&["p1a", "p2a"])]);
    for family in FAMILIES {
        let target = family.at(CLUSTER_IPS, 80);
        expect("via1", &target, &from(&family.of("management1"), &["p1a"]));
        expect("via3", &target, &["refused".into()]);
        expect(
            "via3",
            &family.at(&addresses("n3"), 30080),
            &from(&family.of("join3"), &["p1a", "p2a"]),
        );
    }
}

#[test]
#[ignore = "needs the kernel datapath"]
fn on_the_kernel_datapath_a_barred_client_does_not_get_in_with_fragments() {
    let lab = Lab::new();
    lab.route(INGRESS, "n1");
    let _server = crate::controls::serve("p1a", 15_000);
    let service = web().ingress(INGRESS).annotate("ovn-nb-agent/ports", "udp/10000-20000");
    lab.apply(all![
        service.set("spec.loadBalancerSourceRanges", ["192.0.2.1/32", "2001:db8::1/128"]),
        pods(&["p1a"])
    ]);
    for family in FAMILIES {
        for port in [80, 15_000] {
            let question = format!("udp:4000:0 {} 2", family.at(INGRESS, port));
            until(&question, || {
                answers("outside", &question).iter().all(|answer| answer.starts_with("p1a"))
            });
            assert_eq!(answers("via1", &question), ["timeout".into()].into(), "{question}");
        }
    }
}

#[test]
#[ignore = "needs the kernel datapath"]
fn sctp_that_a_host_refuses_is_aborted() {
    let lab = Lab::new();
    let ports = json!([{"port": 80, "targetPort": 8080, "nodePort": 30080, "protocol": "SCTP"}]);
    lab.apply(all![web().ingress(INGRESS).local().set("spec.ports", ports)]);
    for (family, client) in FAMILIES.into_iter().cartesian_product(["via1", "side1", "n1"]) {
        let question = format!("sctp {} 1", family.at(INGRESS, 80));
        becomes((client, ["refused".into()].into()), || (client, answers(client, &question)));
    }
}
