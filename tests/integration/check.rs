//! `check` finds each kind of damage, and never writes.

use crate::support::*;

const OURS: &str = "external_ids:ovn-nb-agent/kind=Service external_ids:ovn-nb-agent/owner=default";

#[test]
fn each_kind_of_damage_is_found() {
    let objects = all![
        nodes(2),
        service("web", "10.96.0.10").node_port(30080),
        slice("web", &["10.244.1.3"])
    ];
    for (damage, finding) in [
        ("lb-del ROW", "missing    Load_Balancer ROW"),
        (
            "set Load_Balancer ROW vips:\"10.96.0.10:80\"=\"10.9.9.9:1\"",
            "pods get 10.9.9.9:1, and should get 10.244.1.3:8080",
        ),
        (
            "set Load_Balancer ROW options:reject=false",
            "stale      Load_Balancer ROW is wrong in options:reject",
        ),
        ("create Load_Balancer name=ROW OURS/web", "duplicate  Load_Balancer ROW"),
        ("create Load_Balancer name=left OURS/gone", "orphaned   Load_Balancer left"),
        (
            "clear Load_Balancer_Group ovn-nb-agent_routers load_balancer",
            "detached   Load_Balancer ROW is not on ovn-nb-agent_routers",
        ),
        ("clear Logical_Switch n2 load_balancer_group", "on n2: no row serves pods"),
        (
            "lb-add theirs 172.18.0.1:30080 10.9.9.9:1 -- lr-lb-add GR_n1 theirs",
            "contested  NodePort 30080/TCP (IPv4) on n1: several rows serve it",
        ),
    ] {
        let (nb, fill) = (Nb::with_nodes(2), |text: &str| {
            text.replace("ROW", "default/web_tcp4_cluster").replace("OURS", OURS)
        });
        nb.apply(&objects);
        assert_eq!(nb.cli("check", &objects).ok(), "NB is in sync with 1 Service.\n");
        nb.ctl(&fill(damage));
        let size = nb.size();
        nb.cli("check", &objects).fails(1, &[&fill(finding)]);
        nb.cli("check -o json", &objects).fails(1, &["\"findings\": [\n"]);
        assert_eq!(nb.size(), size);
    }
    cli(&["check", "--nb", "unix:/nowhere", "-f", "-"], "").fails(2, &["unix:/nowhere"]);
    Nb::with_nodes(1).cli("check", &all![service("web", "nonsense")]).fails(2, &["incomplete"]);
}

#[test]
fn a_database_that_ovnkube_programmed_is_judged_by_effect() {
    let nb = Nb::with_nodes(2);
    nb.ctl(
        "create Load_Balancer name=theirs protocol=tcp vips:\"10.96.0.10:80\"=\"10.244.2.3:8080,10.244.1.3:8080\" \
         external_ids:k8s.ovn.org/kind=Service external_ids:k8s.ovn.org/owner=default/web",
    );
    nb.ctl("ls-lb-add n1 theirs -- ls-lb-add n2 theirs -- lr-lb-add GR_n1 theirs -- lr-lb-add GR_n2 theirs");
    let with =
        |endpoints: &[&str]| all![nodes(2), service("web", "10.96.0.10"), slice("web", endpoints)];
    nb.cli("check", &with(&["10.244.1.3", "10.244.2.3"])).ok();
    let change = "on n2: pods get 10.244.1.3:8080, 10.244.2.3:8080, and should get 10.244.2.3:8080";
    nb.cli("check", &with(&["10.244.1.3 zone=a", "10.244.2.3 zone=b"])).fails(1, &[change]);
    nb.cli("plan", &with(&[])).fails(0, &["run and apply would refuse this"]);
    nb.cli("plan --prune", &nodes(2)).fails(1, &["--prune deletes nothing"]);
}
