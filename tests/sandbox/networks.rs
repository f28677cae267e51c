//! Two user-defined networks on one subnet, beside a real ovnkube on the kernel datapath.

use itertools::{Itertools, iproduct};
use serde_json::{Value, json};

use crate::lab::*;
use crate::matrix::{Network, compare_with_ovnkube, without_ovnkube};
use crate::support::*;
use crate::traffic::sums_for;
use crate::upstream::{Way, served_by, unserved};

const RECORDING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/integration/networks");

/// The Services of both networks, each with the two pods that end in `b`.
fn services() -> Vec<Object> {
    let one = |(namespace, n): (&str, u16), (name, at): (&str, u16)| {
        let n = n + at;
        let service = (service(&format!("{namespace}/{name}"), &format!("10.96.0.{n} fd96::{n}")))
            .set("spec.ports.0.targetPort", 8080)
            .set("spec.selector.half", "b");
        let exposed = service
            .clone()
            .ingress(&format!("198.51.100.{n} 2001:db8:f::{n}"))
            .node_port(30_000 + n);
        match name {
            "cluster" => exposed,
            "external" => exposed.local(),
            _ => service.internally_local(),
        }
    };
    let all = iproduct!(
        [("red", 200), ("blue", 210)],
        [("cluster", 1), ("external", 2), ("internal", 3)]
    );
    all.map(|(network, kind)| one(network, kind)).collect()
}

fn create(lab: &Lab, label: impl Fn(Object) -> Object) {
    lab.kubectl("label pods -n red r1b r2b half=b");
    lab.kubectl("label pods -n blue b1b b2b half=b");
    lab.apply(services().into_iter().map(|service| label(service).0).collect());
}

fn rows_of(node: &str) -> Rows {
    Rows::parse(&sh(node, &format!("ovsdb-client query $OVN_NB_DB '{}'", Rows::query())))
}

fn objects(lab: &Lab) -> Vec<Value> {
    let kinds = "nodes,namespaces,network-attachment-definitions,services,endpointslices -A";
    let mut objects: Vec<Value> = serde_json::from_value(lab.get(kinds)["items"].take()).unwrap();
    let is_tenants = |object: &Value| {
        ["namespace", "name"]
            .iter()
            .any(|key| ["red", "blue"].iter().any(|name| object["metadata"][key] == *name))
    };
    objects.retain(|object| object["kind"] == "Node" || is_tenants(object));
    for object in &mut objects {
        let metadata = object["metadata"].as_object_mut().unwrap();
        metadata.retain(|key, _| {
            ["name", "namespace", "labels", "annotations"].contains(&key.as_str())
        });
        let annotations = metadata.get_mut("annotations").and_then(Value::as_object_mut);
        annotations
            .into_iter()
            .for_each(|map| map.retain(|key, _| key.starts_with("k8s.ovn.org/")));
    }
    objects
}

/// The switches, routers and load balancers of n1, for the test that replays them.
fn record(rows: &Rows, objects: &[Value]) {
    let columns =
        ["name", "external_ids", "load_balancer", "load_balancer_group", "vips", "protocol"];
    let inserts = rows.inserts().into_iter().filter_map(|mut insert| {
        let more = match insert["table"].as_str().unwrap() {
            "Logical_Switch" => "ports",
            "Load_Balancer" => "options",
            "Logical_Switch_Port" | "Logical_Router" | "Load_Balancer_Group" => "",
            _ => return None,
        };
        insert["row"]
            .as_object_mut()
            .unwrap()
            .retain(|key, _| key == more || columns.contains(&key.as_str()));
        Some(format!("{insert}\n"))
    });
    std::fs::create_dir_all(RECORDING).unwrap();
    std::fs::write(format!("{RECORDING}/nb.jsonl"), inserts.sorted().join("")).unwrap();
    std::fs::write(
        format!("{RECORDING}/cluster.jsonl"),
        objects.iter().map(|object| format!("{object}\n")).join(""),
    )
    .unwrap();
}

#[test]
#[ignore = "needs ovnkube"]
fn our_rows_give_the_backends_that_ovnkubes_do_and_survive_its_restart() {
    let lab = Lab::new();
    create(&lab, |service| service);
    let traffic = || {
        node_names()
            .iter()
            .map(|node| rows_of(node).tenants_traffic(node, &objects(&lab)))
            .collect_vec()
    };
    // ovnkube has the last endpoint of each network once its pods get all three kinds of Service.
    for (pod, n) in [("r", 200), ("b", 210)] {
        for (at, wanted) in [(1, vec!["1b", "2b"]), (2, vec!["1b", "2b"]), (3, vec!["1b"])] {
            becomes(wanted.iter().map(|suffix| format!("{pod}{suffix}")).collect_vec(), || {
                let answers =
                    answers(&format!("{pod}1a"), &format!("tcp [fd96::{}]:80 16", n + at));
                answers.iter().map(|answer| answer[..3].to_owned()).dedup().collect_vec()
            });
        }
    }
    let theirs = traffic();
    assert!(theirs.iter().all(|lines| lines.len() > 40), "{theirs:?}");
    if setting("RECORD", false) {
        record(&rows_of("n1"), &objects(&lab));
    }

    lab.kubectl(&format!("label services -A -l test {PROXY_LABEL}=ovn-nb-agent"));
    let owners =
        "ovn-nbctl --bare --columns name list Load_Balancer | grep -c Service_[rb] || true";
    becomes(vec!["0".to_owned(); 2], || in_zones(owners));
    becomes(theirs, traffic);
    let ours = || node_names().iter().map(|node| rows_of(node).ours()).collect_vec();
    let before = ours();
    with_node_agent_paused("n1", || {
        without_ovnkube(|| ());
        lab.apply(all![service("red/later", "10.96.0.220"), service("blue/later", "10.96.0.221")]);
        becomes(vec!["2".to_owned(); 2], || in_zones(owners));
        assert_eq!(ours(), before);
    });
}

#[test]
#[ignore = "needs ovnkube"]
fn a_pod_reaches_no_cluster_ip_or_pod_of_another_network() {
    let lab = Lab::new();
    create(&lab, Object::handed_over);
    let addresses_of = |pod: &str| {
        let listed = sh(pod, "ip -o address show scope global");
        listed
            .lines()
            .map(|line| {
                line.split_whitespace().nth(3).unwrap().split('/').next().unwrap().parse().unwrap()
            })
            .collect_vec()
    };
    for (client, own, other, others_pods) in
        [("r1a", 201, 211, ["b1b", "b2b"]), ("b1a", 211, 201, ["r1b", "r2b"])]
    {
        let cluster_ips =
            |n| FAMILIES.map(|family| family.at(&format!("10.96.0.{n} fd96::{n}"), 80));
        let is_own = |answer: &str| {
            answer.starts_with(&client[..1]) && answer.as_bytes()[1].is_ascii_digit()
        };
        for target in cluster_ips(own) {
            until(&target, || {
                answers(client, &format!("tcp {target} 4")).iter().all(|answer| is_own(answer))
            });
        }
        let pods = others_pods
            .into_iter()
            .flat_map(addresses_of)
            .map(|address| std::net::SocketAddr::new(address, 8080).to_string());
        let questions = pods
            .chain(cluster_ips(other))
            .chain(cluster_ips(other + 2))
            .cartesian_product(["tcp", "udp"]);
        let questions = questions.map(|(target, kind)| format!("{kind} {target}\n")).join("");
        // The subnet is shared, so the asker's own network may have a pod at such an address.
        for place in [client, "p1a", "n1"] {
            let answers = run(&mut shell(place, "peer batch 1 4"), questions.as_bytes()).ok();
            let is_others = |answer: &&str| others_pods.iter().any(|pod| answer.starts_with(pod));
            assert_eq!(answers.lines().count(), questions.lines().count());
            assert_eq!(answers.lines().find(is_others), None, "from {place}");
        }
    }
}

#[test]
#[ignore = "needs ovnkube"]
fn source_ranges_affinity_and_pool_addresses_hold() {
    let lab = Lab::new();
    create(&lab, Object::handed_over);
    let guarded = |name, ip| {
        (service(name, ip).handed_over().in_pool("lan").affinity(60))
            .set("spec.ports.0.targetPort", 8080)
            .set("spec.selector.half", "b")
            .set("spec.loadBalancerSourceRanges", json!(["192.0.2.1/32"]))
    };
    lab.apply(all![
        crate::pools::on_link(),
        guarded("red/guarded", "10.96.0.222"),
        guarded("blue/guarded", "10.96.0.223")
    ]);
    for (namespace, pod) in [("red", "r"), ("blue", "b")] {
        let address = || ingress_ips(&lab.get(&format!("service -n {namespace} guarded")));
        until("an address", || !address().is_empty());
        let target = format!("{}:80", address());
        until("one pod to answer", || {
            let answers = answers("outside", &format!("tcp {target} 10"));
            answers.len() == 1
                && answers.iter().all(|answer| answer.starts_with(pod) && answer != "refused")
        });
        assert_eq!(
            answers("outside", &format!("tcp {target} 1 192.0.2.2:0")),
            ["timeout".into()].into()
        );
        assert_eq!(
            answers(&format!("{pod}1a"), &format!("tcp {target} 1")),
            ["timeout".into()].into()
        );
    }
}

#[test]
#[ignore = "needs ovnkube"]
fn a_port_range_leads_to_its_own_networks_pods() {
    let lab = Lab::new();
    create(&lab, Object::handed_over);
    let ranged = |name, ip| {
        (service(name, ip).handed_over().in_pool("lan").set("spec.selector.half", "b"))
            .annotate("ovn-nb-agent/ports", "tcp/8000-9000")
    };
    lab.apply(all![
        crate::pools::on_link(),
        ranged("red/ranged", "10.96.0.222"),
        ranged("blue/ranged", "10.96.0.223")
    ]);
    for (namespace, pod, cluster_ip) in [("red", "r", "10.96.0.222"), ("blue", "b", "10.96.0.223")]
    {
        let address = || ingress_ips(&lab.get(&format!("service -n {namespace} ranged")));
        until("an address", || !address().is_empty());
        for (client, target) in
            [("outside".to_owned(), address()), (format!("{pod}1a"), cluster_ip.into())]
        {
            let is_own_pod =
                |answer: &String| server_in(answer).is_some_and(|server| server.starts_with(pod));
            until(&format!("{target} from {client}"), || {
                answers(&client, &format!("tcp {target}:8080 4")).iter().all(is_own_pod)
            });
        }
    }
}

#[test]
#[ignore = "needs ovnkube"]
fn the_matrix_passes_on_layer_3() {
    compare_with_ovnkube(Network::Red);
}

#[test]
#[ignore = "needs ovnkube"]
fn the_matrix_passes_on_layer_2() {
    compare_with_ovnkube(Network::Blue);
}

#[test]
#[ignore = "needs ovnkube"]
fn a_connected_network_reaches_the_cluster_ips_until_it_is_disconnected() {
    let lab = Lab::new();
    control("controller-manager", "define_green_network");
    control("controller-manager", "register_network_pod g1a");
    control("n1", "start_network_pod g1a");
    let _removal = Undo("outside", "kubectl delete clusternetworkconnects --all".into());
    let names = json!([{"key": "kubernetes.io/metadata.name", "operator": "In", "values": ["red", "green"]}]);
    let selector = json!({
        "networkSelectionType": "PrimaryUserDefinedNetworks",
        "primaryUserDefinedNetworkSelector": {"namespaceSelector": {"matchExpressions": names}},
    });
    let subnets = json!([{"cidr": "192.168.0.0/16", "networkPrefix": 24}, {"cidr": "fd20::/64", "networkPrefix": 120}]);
    let connect = global("k8s.ovn.org/v1", "ClusterNetworkConnect", "red-green").set(
        "spec",
        json!({"networkSelectors": [selector], "connectSubnets": subnets, "connectivity": ["ServiceNetwork"]}),
    );
    let shared = service("red/shared", "10.96.0.230 fd96::230")
        .set("spec.ports.0.targetPort", 8080)
        .set("spec.selector.pod", "p2b");
    let from_pod = |client| [Way { client, addresses: "10.96.0.230 fd96::230".into(), port: 80 }];
    lab.apply(all![shared, connect]);
    served_by("tcp", &from_pod("g1a"), &["r2b"]);

    lab.apply(all![shared.clone().handed_over()]);
    let rows = || in_zones("ovn-nbctl --bare --columns name list Load_Balancer").concat();
    until("ovnkube's rows to go", || !rows().contains("Service_red/shared"));
    lab.sync();
    served_by("tcp", &from_pod("g1a"), &["r2b"]);
    unserved(&from_pod("b1a"));

    lab.kubectl("delete clusternetworkconnect red-green");
    unserved(&from_pod("g1a"));
    served_by("tcp", &from_pod("r1a"), &["r2b"]);
    lab.apply(all![connect]);
    served_by("tcp", &from_pod("g1a"), &["r2b"]);
}

#[test]
#[ignore = "needs ovnkube"]
fn each_connection_is_counted_once_for_its_own_networks_service() {
    const EACH: usize = 3;
    let lab = Lab::new();
    until("the series of earlier tests to end", || {
        !on_nodes("curl -sf 127.0.0.1:9480/metrics").concat().contains("service_name=")
    });
    create(&lab, Object::handed_over);
    // Each of the six Services has two endpoints in each family.
    let endpoints = "get endpointslices -A -l k8s.ovn.org/service-name -o jsonpath='{.items[*].endpoints[*].addresses[0]}'";
    becomes(24, || lab.kubectl(endpoints).split_whitespace().count());
    lab.settle();
    for (namespace, pod, name, n) in [
        ("red", "r1a", "cluster", 201),
        ("red", "r1a", "external", 202),
        ("blue", "b1a", "cluster", 211),
        ("blue", "b1a", "external", 212),
    ] {
        let ingress = format!("198.51.100.{n} 2001:db8:f::{n}");
        lab.route(&ingress, "n1");
        let ways = [
            Way { client: pod, addresses: format!("10.96.0.{n} fd96::{n}"), port: 80 },
            Way { client: "outside", addresses: ingress, port: 80 },
            Way::node_port("n1").at_port(30_000 + n),
        ];
        let mut made = 0;
        for (way, family) in iproduct!(&ways, FAMILIES) {
            let servers = way.servers("tcp", family, EACH);
            assert!(servers.iter().all(|server| server.ends_with('b')), "{way:?}: {servers:?}");
            made += EACH as u64;
            let total = |metric, label| sums_for(namespace, name, metric, label).values().sum();
            becomes((way.target(family), made), || {
                (way.target(family), total("connections", "port"))
            });
            // The later Services may have the first one's backends, which then cannot be told apart.
            if n == 201 {
                becomes(made, || total("backend_connections", "backend"));
            }
        }
    }
}
