//! What others do to the agent's rows is undone, and their own rows are left alone.

use crate::support::*;

const ROW: &str = "default/web_tcp4_cluster";

#[test]
fn every_kind_of_damage_is_repaired_and_others_rows_never_change() {
    let world = World::new(2);
    let nb = &world.nb;
    nb.ctl("lb-add theirs 10.96.9.9:80 10.244.1.9:80 -- ls-lb-add n1 theirs -- lr-policy-add ovn_cluster_router 101 ip4.src==10.244.1.9 reroute 10.244.1.2");
    nb.ctl("create Address_Set name=their_set -- create Load_Balancer_Group name=their_group -- create Chassis_Template_Var chassis=other variables:a=b");
    let untouched = nb.rows();
    let guarded = service("web", "10.96.0.10")
        .ingress("198.51.100.1")
        .set("spec.loadBalancerSourceRanges", vec!["192.0.2.0/24"]);
    world.kube.put_all(all![guarded, slice("web", &["10.244.1.3"])]);
    let agent = world.agent(&[]);
    let right = nb.rows().ours();

    for damage in [
        "set Load_Balancer ROW vips:\"10.96.0.10:80\"=\"10.9.9.9:1\"",
        "set Load_Balancer ROW vips:\"10.96.0.99:80\"=\"10.9.9.9:1\"",
        "set Load_Balancer ROW protocol=udp options:reject=false selection_fields=ip_src",
        "set Load_Balancer ROW name=renamed",
        "remove Load_Balancer ROW external_ids ovn-nb-agent/kind",
        "clear Load_Balancer_Group ovn-nb-agent_switches load_balancer",
        "clear Logical_Switch n2 load_balancer_group",
        "ls-lb-add ext_n1 ROW",
        "--id=@g get Load_Balancer_Group ovn-nb-agent_switches -- add Logical_Switch ext_n1 load_balancer_group @g",
        "clear Logical_Router GR_n1 load_balancer_group -- clear Logical_Router GR_n2 load_balancer_group -- destroy Load_Balancer_Group ovn-nb-agent_routers",
        "create Load_Balancer name=ROW external_ids:ovn-nb-agent/kind=Service external_ids:ovn-nb-agent/owner=default/web",
        "create Load_Balancer name=orphan external_ids:ovn-nb-agent/kind=Service external_ids:ovn-nb-agent/owner=default/gone",
        "set Chassis_Template_Var chassis-1 variables:NODEIP_IPv4_agent_0=1.2.3.4",
        "acl-del ovn_nb_agent_source_ranges",
        "pg-del ovn_nb_agent_source_ranges",
        "destroy Load_Balancer_Group ovn-nb-agent_writer -- lb-del ROW",
    ] {
        let mut damage = damage.replace("ROW", ROW);
        if let Some(row) = nb
            .rows()
            .table("Chassis_Template_Var")
            .iter()
            .find(|row| row.text("chassis") == "chassis-1")
        {
            damage = damage.replace("chassis-1", &row.uuid);
        }
        let (size, started) = (nb.size(), std::time::Instant::now());
        nb.ctl(&damage);
        assert!(nb.size() > size, "{damage} did nothing");
        becomes(right.clone(), || nb.rows().ours());
        println!("{:?} to make and repair: {damage}", started.elapsed());
    }
    assert_eq!(nb.rows().theirs(), untouched.theirs());
    assert!(agent.metric("drift_repairs") > 0);

    let old = nb.rows().named(ROW).unwrap().uuid.clone();
    nb.ctl(&format!("lb-del {ROW}"));
    becomes(right, || nb.rows().ours());
    assert_ne!(nb.rows().named(ROW).unwrap().uuid, old, "a restored row has a new UUID");
}

#[test]
fn others_keys_on_shared_and_owned_rows_stay() {
    let nb = Nb::with_nodes(1);
    nb.ctl("create Chassis_Template_Var chassis=chassis-1 variables:NODEIP_IPv4_0=172.18.0.1");
    nb.apply(&all![nodes(1), service("web", "10.96.0.10")]);
    nb.ctl(&format!("set Load_Balancer {ROW} external_ids:note=mine"));
    let rows =
        nb.apply(&all![nodes(1), service("web", "10.96.0.10"), slice("web", &["10.244.1.3"])]);
    assert_eq!(rows.of("web")[0].map("external_ids")["note"], "mine");
    cli(&["cleanup", "--force", "--nb", &nb.remote()], "").ok();
    let rows = nb.rows();
    assert_eq!(
        rows.table("Chassis_Template_Var")[0].map("variables"),
        [("NODEIP_IPv4_0", "172.18.0.1")].into()
    );
}
