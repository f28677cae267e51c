//! The real MetalLB and frr-k8s, and FRR as the router. `make test-metallb` runs these.

mod layer2;
mod moves;
mod sessions;

use std::sync::Once;

use itertools::Itertools;
use serde_json::{Value, json};

use crate::egress::{leaks, leaves_as, watch_for_leaks};
use crate::failover::{outages, report};
use crate::lab::*;
use crate::pools::{FIRST, reaches};
use crate::support::*;

const ON_LINK: [&str; 2] = ["192.0.2.100-192.0.2.110", "2001:db8::100-2001:db8::110"];
const ROUTED: [&str; 2] = ["198.51.100.1-198.51.100.9", "2001:db8:f::1-2001:db8:f::9"];
const KINDS: &str = "ipaddresspool,l2advertisement,bgpadvertisement,bgppeer,bfdprofile,pod";

/// With neither MetalLB nor the agent serving its resources.
fn lab() -> Lab {
    static INSTALL: Once = Once::new();
    let lab = Lab::new();
    INSTALL.call_once(|| {
        sh("outside", "test -d /opt/bin/metallb || { echo set METALLB, and use make test-metallb >&2; exit 1; }");
        lab.kubectl("apply --server-side -f /opt/bin/metallb/crds");
        lab.kubectl("wait crd --all --for condition=Established");
        lab.apply(["metallb-system", frr_k8s_namespace()].map(|name| global("v1", "Namespace", name).0).into());
        control("outside", "start_bgp_router");
        for_all(&node_names(), |node| control(node, "start_frr_k8s"));
    });
    for_all(&[node_names(), vec!["outside".into()]].concat(), |place| {
        control(place, "stop_metallb")
    });
    lab.kubectl(&format!("delete -n metallb-system {KINDS} --all --grace-period 0 --force"));
    serve_metallbs_resources(false);
    lab.kubectl("delete frrconfigurations,servicel2statuses,servicebgpstatuses,configurationstates -A --all");
    lab
}

/// Runs a test of what MetalLB's own e2e suite checks under MetalLB, and then under the agent.
fn under_metallb_and_the_agent(test: impl Fn(&Lab)) {
    print!("under MetalLB, ");
    let lab = lab();
    start_controller(&lab);
    start_speakers(&lab);
    test(&lab);
    drop(lab);
    under_the_agent(test);
}

fn under_the_agent(test: impl Fn(&Lab)) {
    print!("under the agent, ");
    let lab = lab();
    serve_metallbs_resources(true);
    test(&lab);
}

/// The statuses of `web` of one of MetalLB's kinds, found by their labels, in the order of their nodes.
fn statuses(lab: &Lab, kind: &str) -> Vec<Value> {
    let labels = "metallb.io/service-name=web,metallb.io/service-namespace=default";
    let list = lab.get(&format!("{kind} -n metallb-system -l {labels}"));
    let statuses = list["items"].as_array().unwrap().iter().map(|object| object["status"].clone());
    statuses.sorted_by_key(|status| status["node"].to_string()).collect()
}

fn status_of_web(node: &str, field: &str, value: Value) -> Value {
    json!({"node": node, "serviceName": "web", "serviceNamespace": "default", field: value})
}

/// Restarts the agent's parts as a Helm upgrade would.
fn serve_metallbs_resources(is_on: bool) {
    restart_node_agents_with(if is_on { "--metallb" } else { "" });
    docker(&["restart", container("agent"), container("agent2")]);
}

/// Its Pod objects only stand for the processes.
fn start_speakers(lab: &Lab) {
    let speaker = |node: &String| {
        let address = Family(false).of(node);
        (metallb_pod("speaker").named(&format!("speaker-{node}")).set("spec.nodeName", &**node))
            .set("spec.hostNetwork", true)
            .set("status.podIP", address)
    };
    lab.apply(node_names().iter().map(|node| speaker(node).0).collect());
    for_all(&node_names(), |node| control(node, "start speaker"));
}

fn stop_speakers(lab: &Lab) {
    for_all(&node_names(), |node| control(node, "stop speaker"));
    lab.kubectl("delete pod -n metallb-system -l component=speaker --grace-period 0 --force");
}

fn start_controller(lab: &Lab) {
    lab.apply(all![metallb_pod("controller")]);
    control("outside", "start metallb_controller");
}

fn stop_controller(lab: &Lab) {
    control("outside", "stop metallb_controller");
    lab.kubectl("delete pod -n metallb-system controller --grace-period 0 --force");
}

/// On the userspace datapath, a speaker would also announce the MAC address of the bridge's uplink.
fn l2() -> Vec<Value> {
    // The pod's node is no candidate, so that it is never cut off.
    let nodes = json!([{"matchLabels": {ZONE_LABEL: "a"}}]);
    let spec = json!({"ipAddressPools": ["lan"], "interfaces": [gateway_bridge()], "nodeSelectors": nodes});
    all![address_pool("lan", &ON_LINK), l2_advertisement("lan").set("spec", spec)]
}

/// BFD has its default timers.
fn bgp() -> Vec<Value> {
    let peer = |name, address| {
        bgp_peer(name, address).set("spec.bfdProfile", "usual").set("spec.connectTime", "2s")
    };
    let advertisement =
        json!({"ipAddressPools": ["routed"], "communities": ["64512:7", "large:1:2:3"]});
    all![
        address_pool("routed", &ROUTED),
        bgp_advertisement("routed").set("spec", advertisement),
        metallb("BFDProfile", "usual"),
        (namespaced("v1", "Secret", "metallb-system/bgp"))
            .set("type", "kubernetes.io/basic-auth")
            .set("stringData.password", "s3cret"),
        peer("v4", "192.0.2.1").set("spec.passwordSecret.name", "bgp"),
        peer("v6", "2001:db8::1")
    ]
}

/// Waits until the router has paths to both addresses from so many nodes, and uses these.
#[track_caller]
fn routed_through(nodes: &str, paths: usize) {
    for family in FAMILIES {
        let show = format!(
            "vtysh -c 'show bgp ipv{} {} json'",
            if family.0 { 6 } else { 4 },
            family.pick(INGRESS)
        );
        becomes((family, nodes.to_owned(), paths), || {
            let route: Value = serde_json::from_str(&sh("outside", &show)).unwrap();
            let all = route["paths"].as_array().cloned().unwrap_or_default();
            let used = all
                .iter()
                .filter(|path| path["multipath"] == true || path["bestpath"]["overall"] == true);
            let has_communities = |path: &&Value| {
                path["community"]["string"] == "64512:7"
                    && path["largeCommunity"]["string"] == "1:2:3"
            };
            let names = used.map(|path| {
                format!("n{}", path["peer"]["peerId"].as_str().unwrap().chars().last().unwrap())
            });
            (family, names.sorted().join(" "), all.iter().filter(has_communities).count())
        });
    }
    until("BFD", || {
        let peers = sh("outside", "vtysh -c 'show bfd peers brief'");
        peers
            .lines()
            .filter(|line| line.trim_end().ends_with(" up") || line.contains(" up "))
            .count()
            == 6
    });
}

fn from_outside(both: &str) -> Vec<(&'static str, String)> {
    FAMILIES.map(|family| ("outside", family.at(both, 80))).into()
}

#[test]
#[ignore = "needs METALLB"]
fn a_migration_and_the_way_back_move_no_address() {
    let lab = lab();
    let routed = service("routed", "10.96.0.11 fd96::11")
        .set("spec.ports.0.targetPort", 8080)
        .set("spec.selector.app", "web")
        .annotate("metallb.universe.tf/address-pool", "routed")
        .load_balancer();
    // Where there is an ovnkube, it serves that one.
    let routed = if form_has("NETWORK=ovnkube") { routed } else { routed.handed_over() };
    lab.apply(all![l2(), bgp(), web().asking("address-pool", "lan"), routed, pods(&["p3a"])]);
    start_controller(&lab);
    start_speakers(&lab);
    routed_through("n1 n2 n3", 3);
    let targets =
        [FIRST, INGRESS].into_iter().flat_map(from_outside).map(|(_, target)| target).collect_vec();
    targets.iter().for_each(|target| reaches("tcp", target, "p3a"));
    let announcer = || sh("outside", "peer arp lan 192.0.2.100");
    let before = announcer();

    let under_traffic = |name: &str, steps: &dyn Fn()| {
        let mut watch = Background::start(
            "outside",
            "kubectl get service -l test -w --no-headers -o custom-columns=:.status.loadBalancer.ingress[*].ip & cat; kill $!",
        );
        let mut seen = vec![watch.line(), watch.line()];
        let stream = Background::start(
            "outside",
            &format!("STAMP=1 TIMEOUT_MS=900 PACE_MS=100 peer stream {}", targets.join(" ")),
        );
        steps();
        routed_through("n1 n2 n3", 3);
        let rounds = stream.finish().into_iter().sorted().collect_vec();
        let whole = rounds
            .iter()
            .filter(|round| round.matches("p3a").count() == targets.len())
            .collect_vec();
        let stamps =
            whole.iter().map(|round| round.split(',').next().unwrap().parse::<u64>().unwrap());
        let gap = stamps.tuple_windows().map(|(a, b)| b - a).max().unwrap();
        println!(
            "{name}: {} of {} rounds failed; at most {gap} ms between two that worked",
            rounds.len() - whole.len(),
            rounds.len()
        );
        seen.extend(watch.finish());
        assert_eq!(
            seen.iter().map(|line| line.trim().replace(',', " ")).sorted().dedup().collect_vec(),
            [FIRST, INGRESS]
        );
    };
    let configured_by = |owner: &str| {
        until(owner, || {
            lab.kubectl("get frrconfigurations -A -o name").matches(owner).count() == 3
        });
    };
    // frr-k8s merges them within seconds, and says nothing when it has.
    let merged = || {
        let mut asking = Background::start("outside", "peer arp lan 192.0.2.100");
        assert!((0..80).all(|_| !asking.line().contains(' ')), "two nodes announce");
        asking.finish();
    };
    under_traffic("to the agent", &|| {
        serve_metallbs_resources(true);
        stop_controller(&lab);
        becomes(before.clone(), || lab.annotation("web", ANNOUNCER));
        configured_by("ovn-nb-agent-");
        merged();
        stop_speakers(&lab);
        lab.kubectl(&format!(
            "delete frrconfigurations -n {} metallb-n1 metallb-n2 metallb-n3",
            frr_k8s_namespace()
        ));
        merged();
    });
    assert_eq!(announcer(), before);
    under_traffic("and back", &|| {
        start_speakers(&lab);
        configured_by("metallb-n");
        start_controller(&lab);

        serve_metallbs_resources(false);
        becomes(String::new(), || lab.annotation("web", ANNOUNCER));
        lab.kubectl("delete frrconfigurations -A -l app.kubernetes.io/managed-by=ovn-nb-agent");
        merged();
    });
    assert!(!lab.kubectl("get services -o yaml").contains("ovn-nb-agent/"));
    stop_controller(&lab);
    stop_speakers(&lab);
}

#[test]
#[ignore = "needs METALLB"]
fn bgp_spreads_over_the_nodes_and_a_dead_one_is_replaced() {
    let lab = lab();
    serve_metallbs_resources(true);
    lab.apply(all![bgp(), web().load_balancer(), pods(&["p3a"])]);
    routed_through("n1 n2 n3", 3);
    for family in FAMILIES {
        let through_each =
            ["join1", "join2", "join3"].map(|port| format!("p3a {}", family.of(port)));
        expect("outside", &family.at(INGRESS, 80), &through_each);
    }
    let run = |_| {
        lab.restore_nodes();
        routed_through("n1 n2 n3", 3);
        outages(&lab, "n1", &from_outside(INGRESS), 3, |answer| answer.starts_with("p3a"))
            .into_iter()
            .max()
            .unwrap()
    };
    report("a dead node of three", (0..setting("RUNS", 5)).map(run));

    lab.restore_nodes();
    lab.apply(all![web().load_balancer().local(), pods(&["p2a", "p3a"])]);
    routed_through("n2 n3", 2);
    for family in FAMILIES {
        expect("outside", &family.at(INGRESS, 80), &from(&family.of("outside"), &["p2a", "p3a"]));
    }
}

#[test]
#[ignore = "needs METALLB"]
fn bgp_has_an_egress_hosts_standby_ready() {
    let lab = lab();
    serve_metallbs_resources(true);
    watch_for_leaks();
    let outbound = FAMILIES.map(|family| ("p3a", family.at(&addresses("outside"), 8080)));
    let clients = [from_outside(INGRESS), outbound.into()].concat();
    let works = |answer: &str| {
        answer.starts_with("p3a ") || INGRESS.split(' ').any(|ip| answer == format!("outside {ip}"))
    };
    lab.apply(all![bgp(), web().load_balancer().egress(&["n1", "n2"]), pods(&["p3a"])]);
    let run = |_| {
        lab.restore_nodes();
        until("a standby", || lab.annotation("web", FAILOVER_ORDER).contains(','));
        let host = lab.annotation("web", EGRESS_HOST);
        routed_through(&host, 2);
        leaves_as("p3a", INGRESS);
        // Long enough for the standby to be configured as the host.
        outages(&lab, &host, &clients, 12, works).into_iter().max().unwrap()
    };
    report("a dead egress host", (0..setting("RUNS", 5)).map(run));
    assert!(!leaks());
}

#[test]
#[ignore = "needs METALLB"]
fn l2_failover_side_by_side() {
    let lab = lab();
    lab.apply(all![l2(), web().load_balancer(), pods(&["p3a"])]);
    let measure = |name, seconds, prepare: &dyn Fn()| {
        let run = |_| {
            lab.restore_nodes();
            prepare();
            let announcer = || sh("outside", "peer arp lan 192.0.2.100");
            until("one announcer", || announcer().len() == 2);
            sh("outside", "ip neigh flush dev lan");
            let outage = outages(&lab, &announcer(), &from_outside(FIRST), seconds, |answer| {
                answer.starts_with("p3a")
            });
            outage.into_iter().max().unwrap()
        };
        report(name, (0..setting("RUNS", 5)).map(run));
    };
    start_controller(&lab);
    start_speakers(&lab);
    measure("MetalLB", 12, &|| {
        // Otherwise memberlist takes a minute to find the node that was cut off.
        on_nodes(
            "/sandbox/start.sh stop speaker; : >/var/log/speaker.log; /sandbox/start.sh start speaker",
        );
        until("the speakers to meet", || {
            on_nodes("grep -c NodeJoin /var/log/speaker.log || true")
                .iter()
                .all(|count| count.parse::<u32>().unwrap() >= 3)
        });
    });
    lab.restore_nodes();
    stop_controller(&lab);
    stop_speakers(&lab);
    serve_metallbs_resources(true);
    measure("the agent", 3, &|| {
        until("a standby", || lab.annotation("web", FAILOVER_ORDER).contains(','))
    });
}
