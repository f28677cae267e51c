//! Every command uses the cluster's settings, and what can be discovered is.

use crate::support::*;

#[test]
fn commands_use_the_settings_that_the_chart_gives_the_agents_unless_told_otherwise() {
    let world = World::new(1);
    let kube = &world.kube;
    let config = kube.install_chart(
        "--set extraArgs={--allowed-external-ips=192.0.2.0/24},config.selectionMethod=dp-hash",
    );
    kube.put_all([
        service("web", "10.96.0.10").external("198.51.100.1"),
        service("ours", "10.96.0.11").external("198.51.100.2").handed_over(),
    ]);
    let is_cut_off = |flags: &str| {
        let preview = kube.cli(&format!("hand-over web --dry-run {flags}")).ok();
        preview.contains("external IP 198.51.100.1 is not served")
    };
    let flags = ["", "--allowed-external-ips 198.51.100.0/24", "--config /dev/null"];
    assert_eq!(flags.map(is_cut_off), [true, false, false]);

    world.agent(&["--role=nb", "--config", &config]).settle();
    let nb = world.nb.remote();
    kube.cli(&format!("check --nb {nb}")).ok();
    assert!(kube.cli(&format!("plan --nb {nb} -o json")).ok().contains("\"owners\": []"));
    kube.cli(&format!("check --nb {nb} --selection-method hash")).fails(1, &["selection_fields"]);

    // A node's own account can find them too.
    let kubeconfig = kube.kubeconfig("node");
    cli(&["check", "--nb", &nb, "--kubeconfig", &kubeconfig], "").ok();
}

#[test]
fn a_config_file_gives_the_same_settings_however_it_was_saved() {
    let nb = Nb::with_nodes(1);
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = "# Ours\r\nallowedExternalIps:\r\n  - 192.0.2.0/24\r\n";
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let json = br#"{"allowedExternalIps": "192.0.2.0/24"}"#.to_vec();
    let objects = all![node(1), service("web", "10.96.0.10").external("198.51.100.1")];
    let plan = format!("plan --config {}", file.path().display());
    for bytes in [text.into(), format!("\u{feff}---\n{text}").into_bytes(), utf16, json] {
        std::fs::write(&file, bytes).unwrap();
        nb.cli(&plan, &objects).fails(0, &["outside --allowed-external-ips"]);
    }
    std::fs::write(&file, "allowedExternalIPs: []").unwrap();
    nb.cli(&plan, &objects).fails(2, &["cannot use --config", "the nearest is allowedExternalIps"]);
}

#[test]
fn the_join_subnets_are_those_in_nb_unless_they_are_given() {
    let world = World::new(1);
    let routers =
        || world.nb.rows().named("ovn_nb_agent_routers_v4").unwrap().set("addresses").join(" ");
    let agent = world.agent(&["--egress"]);
    assert_eq!(routers(), "100.64.0.0/16");
    world
        .nb
        .ctl("lrp-add ovn_cluster_router rtoj-ovn_cluster_router 0a:00:00:00:00:09 100.99.0.1/16");
    becomes("100.99.0.0/16".to_owned(), routers);
    drop(agent);
    let _agent = world.agent(&["--egress", "--join-subnets", "100.77.0.0/16"]);
    assert_eq!(routers(), "100.77.0.0/16");
}

#[test]
fn run_and_check_agree_on_a_tenants_service_when_all_services_are_served() {
    let world = World::new(1);
    world.kube.install_network_crd();
    world.nb.add_networks(&["blue_net_".into()], "layer3");
    world.kube.put(tenant("blue", "layer3", 1).remove(0));
    world.kube.put_all(all![
        attachment("blue", "blue_net", "layer3", 1),
        service("blue/web", "10.96.0.10")
    ]);
    world.agent(&["--role=nb"]).settle();
    let rows = world.nb.rows();
    assert_eq!(
        ["n1", "blue_net_n1"].map(|switch| rows.pod(switch, "10.96.0.10:80").is_some()),
        [false, true]
    );
    world.kube.cli(&format!("check --nb {}", world.nb.remote())).ok();
}
