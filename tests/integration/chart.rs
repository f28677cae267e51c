//! The chart is accepted by a real API server, and its RBAC is enough for each role.

use serde_json::{Value, json};

use crate::egress::{reroutes, served};
use crate::reference::traffic_metrics;
use crate::support::*;

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");

#[test]
fn each_role_does_its_work_under_the_charts_rbac_and_can_do_no_more() {
    let world = World::new(2);
    let kube = &world.kube;
    let config = kube.install_chart("--set egress.enabled=true");
    for (kind, name) in [("DaemonSet", "ovn-nb-agent-node"), ("Deployment", "ovn-nb-agent-cluster")]
    {
        let pod = kube.get(namespaced("apps/v1", kind, &format!("{NAMESPACE}/{name}")))["spec"]["template"]["spec"].take();
        let probe = |field: &str| pod["containers"][0]["livenessProbe"][field].as_u64().unwrap();
        let patience = probe("failureThreshold") * probe("periodSeconds");
        assert!(patience >= 180, "a kubelet would kill {name} when it is only short of CPU");
    }
    let flags = |role| ["--role", role, "--config", &config];
    let agents = ["nb", "cluster"].map(|role| {
        Agent::with_kubeconfig(&kube.kubeconfig(role), &world.nb.remote(), &flags(role)).ready()
    });

    let web = service("web", "10.96.0.11")
        .label(PROXY_LABEL, "ovn-nb-agent")
        .in_pool("p")
        .affinity(86_399);
    kube.put_all(all![
        pool("p", &["192.0.2.0/24"]),
        web,
        served("web", 11, &[2]).1,
        namespaced("k8s.ovn.org/v1", "EgressService", "web")
    ]);
    becomes(vec!["10.244.2.11 reroute 10.244.1.2".to_owned()], || reroutes(&world.nb.rows()));
    world.expect("n1", "192.0.2.1:80", "");
    kube.expect_event("web", "AffinityTimeoutClamped");
    becomes(json!(1), || kube.get(pool("p", &[]))["status"]["usage"]["used"].clone());
    until("the node label", || kube.get(node(1)).to_string().contains("default-web"));
    assert_eq!(agents.each_ref().map(|agent| agent.said("refused to")), [0, 0]);

    // For a node that does not exist, the node agent loads all its lists and then touches nothing.
    let (mut node_agent, folder) = (program(), tempfile::tempdir().unwrap());
    node_agent.args(["node", "--node-name=absent", "--egress-probe-port=0", "--config", &config]);
    node_agent.args(["--kubeconfig", &kube.kubeconfig("node")]);
    let node_agent = Daemon::start(node_agent, folder.path(), "agent");
    until("the node agent's lists", || node_agent.log().contains("there is no well-formed Node"));
    assert!(!node_agent.log().contains("refused to"));
    for (user, action) in [
        ("nb", "patch services"),
        ("node", "patch nodes"),
        ("cluster", "delete services"),
        ("cluster", "get secrets"),
        ("cluster", "patch customresourcedefinitions"),
        ("node", "patch configmaps"),
    ] {
        run(
            &mut command(&format!(
                "kubectl --kubeconfig {} --cache-dir= auth can-i {action}",
                kube.kubeconfig(user)
            )),
            b"",
        )
        .fails(1, &["no"]);
    }
}

fn render(flags: &str) -> Ran {
    run(&mut command(&format!("helm4 template {DEPLOY}/chart {flags}")), b"")
}

#[test]
fn values_reach_the_objects_and_wrong_ones_are_refused() {
    for (value, wanted, count) in [
        ("apiServer.host=192.0.2.9", r#"KUBERNETES_SERVICE_HOST, value: "192.0.2.9""#, 3),
        ("apiServer.port=443", "KUBERNETES_SERVICE_HOST", 0),
        ("image.repository=mine", concat!("\"mine:", env!("CARGO_PKG_VERSION")), 3),
        ("image.tag=7", "\"ovn-nb-agent:7\"", 3),
        ("imagePullSecrets[0].name=key", r#"imagePullSecrets: [{"name":"key"}]"#, 3),
        ("node.tolerations[0].key=gpu", r#"tolerations: [{"key":"gpu"}]"#, 1),
        ("node.nb=unix:/mine.sock", "--nb=unix:/mine.sock", 1),
        ("egress.networks={a=1},extraArgs={--egress-networks=b=2}", "--egress-networks=a=1", 3),
        ("liveness.enabled=true", "--cluster-key-file", 2),
        ("liveness.enabled=false", "cluster-key", 0),
        ("liveness.existingSecret=mine", "kind: Secret", 0),
        ("liveness.existingSecret=mine", r#"secretName: "mine", optional: true"#, 2),
        ("cluster.replicas=2", "kind: PodDisruptionBudget", 1),
        ("podMonitor.enabled=true", "kind: PodMonitor", 1),
        ("alerts.enabled=true", "alert: OvnNbAgentAbsent", 2),
    ] {
        assert_eq!(
            render(&format!("--set uninstall.hook=true,{value}")).ok().matches(wanted).count(),
            count,
            "{value}"
        );
    }
    for (value, key) in [
        ("services=some", "services"),
        ("node.port=0", "port"),
        ("image.name=a", "name"),
        ("image=mine:1", "image"),
        ("node.nb=", "nb"),
        ("node.stateDir=null", "stateDir"),
        ("liveness=null", "liveness"),
        ("egres.enabled=true", "egres"),
        ("egress.enable=true", "enable"),
        ("node.prot=1", "prot"),
        ("config.egres=true", "egres"),
        ("config.selectionMethod=x", "selectionMethod"),
    ] {
        render(&format!("--set {value}")).fails(1, &["schema", key]);
    }
}

#[test]
fn values_and_extra_flags_reach_the_config_map() {
    for (values, key, wanted) in [
        ("egress.enabled=true", "egress", json!(true)),
        ("metallb.enabled=true,metallb.class=a", "metallbClass", json!("a")),
        ("config.services=all", "services", json!("all")),
        ("egress.enabled=true,config.egress=false", "egress", json!(false)),
        ("extraArgs={--egress}", "egress", json!(true)),
        ("egress.enabled=true,extraArgs={--egress=false}", "egress", json!(false)),
        ("extraArgs={--lease-name,a,--egress}", "leaseName", json!("a")),
        ("extraArgs={--allowed-external-ips,--egress}", "allowedExternalIps", json!([])),
        (
            "extraArgs={--egress-networks=a=1,--egress-networks=2}",
            "egressNetworks",
            json!(["a=1", "2"]),
        ),
        ("extraArgs={--log-level=debug}", "logLevel", Value::Null),
        ("cluster.extraArgs={--lease-name=mine}", "leaseName", json!("mine")),
        ("cluster.extraArgs={--egress-probe-port=22}", "egressProbePort", Value::Null),
    ] {
        for helm in ["helm3", "helm4"] {
            let line =
                format!("{helm} template {DEPLOY}/chart -s templates/config.yaml --set {values}");
            let config_map: Value =
                serde_saphyr::from_str(&run(&mut command(&line), b"").ok()).unwrap();
            let config: Value =
                serde_saphyr::from_str(config_map["data"]["config.yaml"].as_str().unwrap())
                    .unwrap();
            assert_eq!(config[key], wanted, "{line}");
        }
    }
}

#[test]
fn ovnkubes_accounts_get_rights_only_in_its_own_namespace_or_on_request() {
    let asked =
        "-n other --set sidecarAccounts[0].namespace=a,sidecarAccounts[0].name=ovnkube-master";
    let none = "-n ovn-kubernetes --set-json sidecarAccounts=[]";
    for (flags, has_rights) in
        [("-n other", false), (asked, true), ("-n ovn-kubernetes", true), (none, false)]
    {
        assert_eq!(render(flags).ok().contains("ovnkube-master"), has_rights, "{flags}");
    }
    assert!(!render("-n ovn-kubernetes").ok().contains("ovnkube-node"));
    assert!(!render("-n other").ok().contains("namespace: \"ovn-kubernetes\""));
}

#[test]
fn the_alerts_and_the_dashboard_use_only_metrics_that_exist() {
    let world = World::new(1);
    world.kube.install_crds();
    world.kube.put_all(all![pool("p", &["192.0.2.0/24"]), service("web", "10.96.0.11")]);
    let agent = world.agent(&[]);
    let rendered = render("--set alerts.enabled=true,dashboard.enabled=true").ok();
    let words = rendered.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let used: Vec<_> = words.filter(|word| word.starts_with("ovn_nb_agent_")).collect();
    assert!(used.len() > 20);
    becomes(Vec::<&&str>::new(), || {
        let served = agent.get("/metrics").unwrap();
        // Only a node agent serves the traffic metrics.
        let exists = |name: &str| {
            served.contains(&format!("\n{name}"))
                || traffic_metrics().iter().any(|known| known == name)
        };
        used.iter().filter(|name| !exists(name)).collect()
    });
}

#[test]
fn prometheus_takes_the_alerts_and_the_dashboards_queries_and_rejections_raise_an_alert() {
    let object = |flags: &str| -> Value { serde_saphyr::from_str(&render(flags).ok()).unwrap() };
    let mut rules = object("--set alerts.enabled=true -s templates/alerts.yaml")["spec"].take();
    let dashboard = object("--set dashboard.enabled=true -s templates/dashboard.yaml");
    let dashboard: Value =
        serde_json::from_str(dashboard["data"]["ovn-nb-agent.json"].as_str().unwrap()).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let queries: Vec<_> = panels.map(|panel| json!({"record": format!("panel{}", panel["id"]), "expr": panel["targets"][0]["expr"]})).collect();
    rules["groups"].as_array_mut().unwrap().push(json!({"name": "dashboard", "rules": queries}));

    let series = |metric: &str, service: &str, step: u32| {
        let labels = format!(r#"service_namespace="shop",service_name="{service}",port="80/TCP""#);
        json!({"series": format!("ovn_nb_agent_service_{metric}_total{{{labels}}}"), "values": format!("0+{step}x15")})
    };
    let alert = json!({
        "exp_labels": {"severity": "warning", "service_namespace": "shop", "service_name": "empty", "port": "80/TCP"},
        "exp_annotations": {"summary": "Most connections to shop/empty are rejected, because their node has no backend for them."},
    });
    let test = json!({"rule_files": ["rules.json"], "tests": [{
        "interval": "1m",
        "input_series": [
            series("connections", "web", 100), series("rejected_connections", "web", 1),
            series("connections", "empty", 10), series("rejected_connections", "empty", 10),
        ],
        "alert_rule_test": [{"eval_time": "12m", "alertname": "OvnNbAgentServiceRejects", "exp_alerts": [alert]}],
    }]});
    let folder = tempfile::tempdir().unwrap();
    for (file, contents, verb) in [("rules.json", rules, "check"), ("test.json", test, "test")] {
        std::fs::write(folder.path().join(file), contents.to_string()).unwrap();
        run(command(&format!("promtool {verb} rules {file}")).current_dir(&folder), b"").ok();
    }
}

#[test]
fn the_sidecar_patch_applies_to_ovnkubes_pod_and_cannot_hold_it_up() {
    let kube = Kube::start();
    let name = "ovnkube-master";
    let pod = json!({"containers": [{"name": name, "image": "none"}]});
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": pod});
    let spec = json!({"selector": {"matchLabels": {"a": "b"}}, "template": template});
    let deployment = namespaced("apps/v1", "Deployment", name).set("spec", spec);
    kube.put(&deployment);
    let patch = format!("patch deployment {name} --patch-file {DEPLOY}/sidecar-central.yaml");
    kube.kubectl(&patch, "").ok();

    let pod = kube.get(deployment)["spec"]["template"]["spec"].clone();
    assert_eq!([0, 1].map(|at| pod["containers"][at]["name"].clone()), ["ovn-nb-agent", name]);
    let sidecar = pod["containers"][0].as_object().unwrap();
    assert!(!sidecar.keys().any(|key| key.ends_with("Probe")));
    let optional = |source: &str| {
        let mut volumes = pod["volumes"].as_array().unwrap().iter();
        volumes.find_map(|volume| volume.get(source)).unwrap()["optional"].clone()
    };
    assert_eq!(["secret", "configMap"].map(optional), [true, true]);
}
