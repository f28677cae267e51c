//! What version 0.1.0 stored still opens. The folder `released` holds what it wrote for
//! the objects below; `PROGRAM=ITS_BINARY cargo test --test integration record -- --ignored` wrote it.

use std::collections::BTreeSet;
use std::fs;

use itertools::{Itertools, iproduct};
use ovn_nb_agent::nbdb::{Changes, Notice, Options, Outcome, Replica};
use serde_json::{Value, json};

use crate::egress::served;
use crate::support::*;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/integration/released");
const FLAGS: &[&str] = &["--egress", "--lease-duration", "1s"];

fn objects() -> Vec<Value> {
    let (mail, pods) = served("mail", 11, &[2]);
    let on_n1 = |service| slice(service, &["10.244.1.3 n1"]);
    all![
        pool("p", &["192.0.2.0/24", "fd11::/120"]),
        mail.set("status", json!({}))
            .in_pool("p")
            .annotate("ovn-nb-agent/egress-except", "203.0.113.0/24"),
        pods,
        service("zoned", "10.96.0.12").node_port(30080),
        slice("zoned", &["10.244.1.3 n1 zone=a", "10.244.2.3 n2 zone=b"]),
        service("pooled", "10.96.0.13 fd96::13")
            .in_pool("p")
            .local()
            .set("spec.loadBalancerSourceRanges", vec!["192.0.2.0/24"]),
        on_n1("pooled"),
        service("cloud", "10.96.0.14").ingress("198.51.100.1").external("198.51.100.2").local(),
        on_n1("cloud"),
        service("internal", "10.96.0.15").internally_local().affinity(60),
        on_n1("internal"),
        service("mixed", "10.96.0.16").node_port(30081).local(),
        slice("mixed", &["10.244.1.3 n1", "172.18.0.1 n1"])
    ]
}

fn fixture(name: &str) -> String {
    fs::read_to_string(format!("{FOLDER}/{name}")).unwrap()
}

fn json_lines(name: &str) -> Vec<Value> {
    fixture(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
#[ignore = "writes the fixture"]
fn record() {
    let world = World::new(3);
    world.kube.install_crds();
    world.kube.put_all(objects());
    let agent = world.agent(FLAGS);
    until("every role's work", || {
        world
            .kube
            .kubectl("get services,nodes -o json", "")
            .ok()
            .matches("ovn-nb-agent/announcer\": ")
            .count()
            == 2
            && world.kube.kubectl("get nodes --show-labels", "").ok().contains("default-mail")
            && world.kube.get(pool("p", &[]))["status"]["usage"]["used"] == 3
            && crate::egress::reroutes(&world.nb.rows()).len() == 1
    });
    agent.settle();
    let stored = all![nodes(3), objects()].into_iter().map(|object| {
        let mut stored = world.kube.get(object);
        let own = ["uid", "resourceVersion", "managedFields", "creationTimestamp", "generation"];
        stored["metadata"].as_object_mut().unwrap().retain(|key, _| !own.contains(&key.as_str()));
        stored
    });
    let write = |name, lines: Vec<String>| {
        fs::write(format!("{FOLDER}/{name}"), lines.join("\n") + "\n").unwrap()
    };
    write("cluster.jsonl", stored.map(|object| object.to_string()).collect());
    write("nb.jsonl", world.nb.rows().inserts().iter().map(Value::to_string).sorted().collect());
}

/// The backends and the source of every frontend on every datapath.
fn traffic(rows: &Rows) -> BTreeSet<String> {
    let cluster_ips = (11..=16).map(|host| format!("10.96.0.{host}:80"));
    let others = [
        "192.0.2.1:80",
        "192.0.2.2:80",
        "192.0.2.2:81",
        "[fd11::1]:80",
        "[fd96::13]:80",
        "198.51.100.1:80",
        "198.51.100.2:80",
        "198.51.100.2:81",
    ];
    let vips = cluster_ips
        .chain(others.map(String::from))
        .chain([30080, 30081].map(|port| format!("NODE:{port}")));
    let mut lines = BTreeSet::new();
    for (vip, side, n) in iproduct!(vips, ["", "GR_"], 1..=3) {
        for (row, backends) in
            rows.serving(&format!("{side}n{n}"), &vip.replace("NODE", &format!("172.18.0.{n}")))
        {
            lines.insert(format!("{side}n{n} {vip} {backends} {:?}", row.option("skip_snat")));
        }
    }
    lines
}

#[test]
fn its_database_and_cluster_open_whole() {
    let world = World { kube: Kube::start(), nb: Nb { database: Database::start(NB_SCHEMA) } };
    let transaction: Value =
        [json!("OVN_Northbound")].into_iter().chain(json_lines("nb.jsonl")).collect();
    run(command("ovsdb-client transact").arg(world.nb.remote()).arg(transaction.to_string()), b"")
        .ok();
    world.kube.install_crds();
    world.kube.put_all(json_lines("cluster.jsonl"));
    let cluster = || {
        json_lines("cluster.jsonl").into_iter().map(|object| world.kube.get(object)).collect_vec()
    };
    let (objects, before) = (cluster(), world.nb.rows());

    let agent = world.agent(FLAGS);
    becomes(Some(3), || agent.sample("pool_used_addresses"));
    agent.settle();
    let after = world.nb.rows();
    // The dual-stack Service's IPv4 rows take in its IPv6 VIPs, but for those without backends. Every other row stays.
    let is_replaced = |name: &str| {
        name.starts_with("default/pooled_")
            && (name.contains("_tcp6_") || name.contains("_ip6_") || name.ends_with("_reject"))
    };
    let uuids = |rows: &Rows| {
        let is_kept = |insert: &Value| {
            let name = insert["row"]["name"].as_str().unwrap_or_default();
            insert["table"] != "ACL" && name != "ovn-nb-agent_writer" && !is_replaced(name)
        };
        let inserts = rows.inserts().into_iter().filter(is_kept);
        inserts.map(|insert| insert["uuid"].to_string()).sorted().collect_vec()
    };
    assert_eq!(uuids(&after), uuids(&before));
    assert!(after.named("default/pooled_tcp46_cluster").is_some());
    let acls = |rows: &Rows| {
        rows.table("ACL")
            .iter()
            .map(|acl| format!("{} {}", acl.text("action"), &acl.text("match")[..3]))
            .join(", ")
    };
    assert_eq!([&before, &after].map(acls), ["drop ip4, allow ip4", "drop ip4, drop ip6"]);
    // Each grant comes to list its addresses, and the pool loses its finalizer.
    let is_migrated = |object: &Value| {
        let Some(grant) = object["status"]["conditions"][0]["message"].as_str() else {
            return object["metadata"]["finalizers"].is_null();
        };
        let copy = object["metadata"]["annotations"]["ovn-nb-agent/granted-addresses"].as_str();
        copy.is_some_and(|text| text.replace(',', " ") == ingress_ips(object))
            && ingress_ips(object).split(' ').all(|address| grant.contains(address))
    };
    until("the migration", || cluster().iter().all(is_migrated));
    let rest = |mut object: Value| {
        for path in [
            "/metadata/resourceVersion",
            "/metadata/managedFields",
            "/metadata/finalizers",
            "/metadata/annotations/ovn-nb-agent~1granted-addresses",
            "/status/conditions/0/message",
            "/status/conditions/0/lastTransitionTime",
        ] {
            let (parent, key) = path.rsplit_once('/').unwrap();
            if let Some(Value::Object(fields)) = object.pointer_mut(parent) {
                fields.remove(&key.replace("~1", "/"));
            }
        }
        object
    };
    assert_eq!(
        cluster().into_iter().map(rest).collect_vec(),
        objects.into_iter().map(rest).collect_vec()
    );
    let corrections = [
        "GR_n1 198.51.100.2:81  Some(\"true\")",
        "GR_n1 NODE:30081 10.244.1.3:8080 Some(\"true\")",
        "GR_n1 NODE:30081 10.244.1.3:8080,169.254.169.2:8080 None",
        "GR_n2 198.51.100.2:81  Some(\"true\")",
        "GR_n3 198.51.100.2:81  Some(\"true\")",
    ];
    assert_eq!(traffic(&before).symmetric_difference(&traffic(&after)).collect_vec(), corrections);
}

#[test]
fn only_a_program_under_the_agents_own_name_fences_it() {
    let world = World::new(1);
    let (agent, remotes) =
        (world.agent(&["--role", "nb"]), vec![world.nb.remote().parse().unwrap()]);
    let mut own_name = Options::for_program("my-tool", remotes.clone());
    own_name.elect_writer = true;
    for (host, options, fencings) in [(10, own_name, None), (11, Options::new(remotes), Some(1))] {
        world.kube.runtime.block_on(async {
            let mut replica = Replica::connect(options);
            while !replica.may_write() {
                assert!(!matches!(replica.notice().await, Notice::Writer(false)));
            }
            assert!(matches!(replica.take_token().await, Outcome::Committed));
            assert!(matches!(replica.commit(Changes::default()).await, Outcome::Committed));
        });
        world.kube.put(service(&format!("s{host}"), &format!("10.96.0.{host}")));
        world.expect("n1", &format!("10.96.0.{host}:80"), "");
        assert_eq!(agent.sample(r#"transactions_total{outcome="fenced"}"#), fencings);
    }
}
