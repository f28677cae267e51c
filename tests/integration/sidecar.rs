//! Beside ovnkube, whose doings are replayed here with `ovn-nbctl`.

use serde_json::json;

use crate::egress::{reroutes, served};
use crate::support::*;

const FLAGS: &[&str] = &["--services", "labelled", "--egress"];
const THEIR_ROW: &str = "create Load_Balancer name=Service_default/web_TCP_cluster vips={\"10.96.0.10:80\"=\"\"} external_ids:k8s.ovn.org/kind=Service external_ids:k8s.ovn.org/owner=default/web";

/// Puts ovnkube's three groups on its datapaths, in place of any others.
fn reset_groups(nb: &Nb) {
    let groups = "--id=@a get Load_Balancer_Group clusterLBGroup -- --id=@s get Load_Balancer_Group clusterSwitchLBGroup -- --id=@r get Load_Balancer_Group clusterRouterLBGroup";
    let set = |n| {
        format!(
            "-- set Logical_Switch n{n} load_balancer_group=@a,@s external_ids={{}} -- set Logical_Router GR_n{n} load_balancer_group=@a,@r external_ids={{}}"
        )
    };
    nb.ctl(&format!("{groups} {} {}", set(1), set(2)));
}

fn beside_ovnkube() -> World {
    let world = World::new(2);
    for name in ["clusterLBGroup", "clusterSwitchLBGroup", "clusterRouterLBGroup"] {
        world.nb.ctl(&format!("create Load_Balancer_Group name={name}"));
    }
    reset_groups(&world.nb);
    world
}

#[test]
fn what_ovnkube_overwrites_at_its_start_is_none_of_ours() {
    let (world, (web, pods)) = (beside_ovnkube(), served("web", 11, &[1]));
    let web = web
        .label(PROXY_LABEL, "ovn-nb-agent")
        .node_port(30080)
        .set("spec.loadBalancerSourceRanges", vec!["192.0.2.0/24"]);
    world.kube.put_all(all![web, pods]);
    world.kube.put(slice("web", &["10.244.1.11 zone=a", "10.244.2.3 zone=b"]));
    let agent = world.agent(FLAGS);
    becomes(1, || reroutes(&world.nb.rows()).len());
    drop(agent);

    let (nb, before) = (&world.nb, world.nb.rows());
    reset_groups(nb);
    for row in before.table("Chassis_Template_Var") {
        for name in row
            .map("variables")
            .into_keys()
            .filter(|name| !name.starts_with("NODEIP_IPv4_") && !name.starts_with("NODEIP_IPv6_"))
        {
            nb.ctl(&format!("remove Chassis_Template_Var {} variables {name}", row.uuid));
        }
    }
    let taken = |row: &&Row| {
        row.text("priority") == "102"
            && (!row.text("match").contains('$') || row.option("pkt_mark").is_some())
    };
    for row in before.table("Logical_Router_Policy").into_iter().filter(taken) {
        nb.ctl(&format!("clear Logical_Router_Policy {} external_ids", row.uuid));
    }
    assert!(before.table("ACL").iter().all(|acl| acl.text("action") != "reject"));
    assert_eq!(nb.rows().ours(), before.ours());
    assert_eq!(nb.rows().outside("n2", "172.18.0.2:30080").unwrap(), "10.244.2.3:8080");
}

#[test]
fn a_service_that_is_handed_back_keeps_its_rows_until_ovnkubes_appear_however_late() {
    let world = beside_ovnkube();
    let (World { kube, nb }, ours) =
        (&world, |name, ip| service(name, ip).label(PROXY_LABEL, "ovn-nb-agent"));
    let (web, forgotten) = (ours("web", "10.96.0.10"), ours("forgotten", "10.96.0.11"));
    kube.put_all([&web, &forgotten]);
    let agent = world.agent(FLAGS);
    [&web, &forgotten].into_iter().for_each(|service| {
        kube.patch(service, json!({"metadata": {"labels": {PROXY_LABEL: null}}}))
    });
    kube.put(ours("later", "10.96.0.12"));
    world.expect("n1", "10.96.0.12:80", "");
    assert_eq!(nb.rows().of("web").len(), 1);
    nb.ctl(THEIR_ROW);
    becomes([0, 1], || ["web", "forgotten"].map(|name| nb.rows().of(name).len()));

    drop(agent);
    let agent = world.agent(&[FLAGS, &["--hand-back-timeout", "100ms"]].concat());
    agent.says("default/forgotten: ovnkube has had no current rows");
    kube.put(slice("forgotten", &["10.244.1.3"]));
    world.expect("n1", "10.96.0.11:80", "10.244.1.3:8080");
    assert_eq!(agent.metric("overdue_hand_backs"), 1);
    drop(agent);
    let mut alone = Agent::start(kube, &nb.remote(), &[]);
    assert_eq!(
        (alone.process.exit_status().code(), alone.said("--services labelled")),
        (Some(2), 1)
    );
}

#[test]
fn unsafe_hand_overs_are_warned_of_and_user_defined_networks_refused() {
    let world = beside_ovnkube();
    world.kube.put(
        global("v1", "Namespace", "blue").label("k8s.ovn.org/primary-user-defined-network", ""),
    );
    let names = [("blue/web", "10.96.0.11"), ("kube-system/kube-dns", "10.96.0.10")];
    world
        .kube
        .put_all(names.map(|(name, ip)| service(name, ip).label(PROXY_LABEL, "ovn-nb-agent")));
    let _agent = world.agent(FLAGS);
    world.kube.expect_event("kube-dns", "HandOverUnsafe");
    world.kube.expect_event("web", "HandOverRefused");
    assert_eq!(
        names.map(|(_, ip)| world.nb.rows().pod("n1", &format!("{ip}:80")).is_some()),
        [false, true]
    );
}

#[test]
fn the_source_ranges_of_ovnkubes_service_are_enforced_until_ovnkube_has_deleted_its_row() {
    let World { kube, nb } = &beside_ovnkube();
    kube.install_crds();
    let web = service("guarded", "10.96.0.20")
        .in_pool("p")
        .set("spec.loadBalancerSourceRanges", ["198.51.100.0/24"]);
    kube.put_all([&pool("p", &["192.0.2.1-192.0.2.9"]), &web]);
    let start = || Agent::start(kube, &nb.remote(), FLAGS).ready();
    let (agent, acls) = (start(), || nb.rows().table("ACL").len());
    becomes(1, acls);
    let marks =
        "external_ids:k8s.ovn.org/kind=Service external_ids:k8s.ovn.org/owner=default/guarded";
    nb.ctl(&format!(
        "lb-add theirs 192.0.2.1:80 10.244.1.3:8080 -- set Load_Balancer theirs {marks}"
    ));
    kube.put(web.clone().port(81));
    let closed = || {
        nb.ctl("--bare --columns=match find ACL external_ids:ovn-nb-agent/role=freed_tcp_192.0.2.1")
    };
    becomes("ip4.dst == 192.0.2.1 && tcp.dst == {80}".to_owned(), || closed().trim().to_owned());
    assert_eq!(acls(), 2);
    kube.put(&web);
    becomes(1, acls);
    kube.delete(&web);
    drop(agent);
    let agent = start();
    agent.settle();
    assert_eq!(acls(), 1);
    nb.ctl("lb-del theirs");
    becomes(0, acls);
}
