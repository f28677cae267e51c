//! `--metallb` against an API server, with the rights that the chart gives.

use serde_json::{Value, json};

use crate::support::*;

const FLAGS: &[&str] = &["--role", "cluster", "--lease-duration", "1s", "--metallb"];

fn cluster() -> Kube {
    let kube = Kube::start();
    kube.install_metallb_crds();
    kube.put_all(nodes(2));
    kube.put(global("v1", "Namespace", NAMESPACE));
    let rights = "-s templates/rbac.yaml -s templates/metallb.yaml -s templates/callers.yaml";
    let render = format!(
        "helm4 template ovn-nb-agent deploy/chart -n {NAMESPACE} --set metallb.enabled=true,metallb.copyPasswords=true {rights}"
    );
    kube.kubectl("apply -f -", &kube.helm(&render).ok()).ok();
    kube
}

fn agent(kube: &Kube, flags: &[&str]) -> Agent {
    Agent::with_kubeconfig(&kube.kubeconfig("cluster"), "unix:/nowhere", flags).ready()
}

fn ask(kube: &Kube, arguments: &[&str]) -> Ran {
    cli(&[arguments, &["--kubeconfig", &kube.kubeconfig("admin")]].concat(), "")
}

fn annotation(kube: &Kube, service: &Object, key: &str) -> Value {
    kube.get(service)["metadata"]["annotations"][key].clone()
}

#[test]
fn addresses_are_taken_over_from_metallb_and_given_back_as_they_stand() {
    let (kube, pool) = (&cluster(), address_pool("p", &["192.0.2.8/30"]));
    let (old, new) = (
        service("old", "10.96.0.10").ingress("192.0.2.10"),
        service("new", "10.96.0.11").load_balancer(),
    );
    let controller = metallb_pod("controller");
    let unfollowed =
        bgp_peer("r", "192.0.2.1").set("spec.future", 7).set("spec.password", "s3cret");
    kube.put_all(all![
        pool,
        l2_advertisement("a"),
        old,
        new,
        slice("old", &["10.244.1.3 n1"]),
        controller,
        unfollowed
    ]);
    let plan = ask(kube, &["plan", "--metallb"]).ok();
    insta::assert_snapshot!(plan);

    let running = agent(kube, FLAGS);
    kube.expect_event(
        "p",
        "allocates nothing while MetalLB's controller metallb-system/controller runs",
    );
    kube.expect_event("r", "does not follow spec.future");
    assert_eq!(
        (ingress_ips(&kube.get(&new)), annotation(kube, &old, ANNOUNCER)),
        ("".into(), Value::Null)
    );

    kube.delete(&controller);
    becomes("192.0.2.8".to_owned(), || ingress_ips(&kube.get(&new)));
    until("an announcer", || annotation(kube, &old, ANNOUNCER).is_string());
    assert_eq!(annotation(kube, &new, "metallb.io/ip-allocated-from-pool"), "p");
    let status =
        json!({"assignedIPv4": 2, "availableIPv4": 2, "assignedIPv6": 0, "availableIPv6": 0});
    becomes(status, || kube.get(&pool)["status"].clone());

    kube.put(address_pool("p", &["192.0.2.8/31"]));
    kube.expect_event("old", "192.0.2.10 is outside pool metallb-system/p");
    assert!(annotation(kube, &old, ANNOUNCER).is_string());

    kube.put(&controller);
    until("the agent to give way", || running.said("allocates nothing") == 2);
    assert_eq!((running.said("s3cret"), running.said("refused")), (0, 0));
    drop(running);
    let _agent = agent(kube, &FLAGS[..4]);
    becomes((Value::Null, Value::Null), || {
        (kube.get(&old)["status"]["conditions"].clone(), annotation(kube, &old, ANNOUNCER))
    });
    assert_eq!(
        [&old, &new].map(|service| ingress_ips(&kube.get(service))),
        ["192.0.2.10", "192.0.2.8"]
    );
}

#[test]
fn the_plan_names_the_nodes_that_have_no_speaker() {
    let kube = &cluster();
    let speaker = metallb_pod("speaker").set("spec.nodeName", "n1");
    kube.put_all(all![address_pool("p", &["192.0.2.8/30"]), l2_advertisement("a"), speaker]);
    let plan = ask(kube, &["plan", "--metallb"]).ok();
    assert!(plan.contains("nodes without a speaker announce nothing: n2."), "{plan}");
}

#[test]
fn each_node_gets_a_configuration_and_no_message_has_the_password() {
    let (kube, nb) = (&cluster(), Nb::with_nodes(2));
    let secret = (namespaced("v1", "Secret", "metallb-system/s"))
        .set("type", "kubernetes.io/basic-auth")
        .set("stringData.password", "s3cret");
    let peer = bgp_peer("r", "192.0.2.1").set("spec.passwordSecret.name", "s");
    let web = service("web", "10.96.0.10").load_balancer().local();
    kube.put_all(all![
        address_pool("p", &["198.51.100.1/32"]),
        bgp_advertisement("a"),
        secret,
        peer,
        web,
        slice("web", &["10.244.1.3 n1"])
    ]);
    let agent = agent(kube, FLAGS);
    let configuration = |n| {
        namespaced(
            "frrk8s.metallb.io/v1beta1",
            "FRRConfiguration",
            &format!("frr-k8s-system/ovn-nb-agent-n{n}"),
        )
    };
    let prefixes = || {
        [1, 2].map(|n| kube.get(configuration(n))["spec"]["bgp"]["routers"][0]["prefixes"].clone())
    };
    let from_n1 = [json!(["198.51.100.1/32"]), json!([])];
    becomes(from_n1.clone(), prefixes);
    kube.patch(configuration(1), json!({"spec": {"bgp": null}}));
    kube.delete(configuration(2));
    becomes(from_n1.clone(), prefixes);
    let copy = namespaced("v1", "Secret", "frr-k8s-system/ovn-nb-agent-s");
    assert_eq!(kube.get(&copy)["data"]["password"], "czNjcmV0");
    assert!(!kube.get(configuration(1)).to_string().contains("s3cret"));

    let before = kube.get(configuration(1));
    for (kind, id) in [("bgppeers", 20), ("bgpadvertisements", 21), ("ipaddresspools", 22)] {
        kube.set_served(&format!("{kind}.metallb.io"), false);
        until("a 404", || kube.metric("apiserver_longrunning_requests", &[kind]) == 0);
        kube.put(service(kind, &format!("10.96.0.{id}")).load_balancer());
        kube.expect_event(kind, "has no free IPv4 address");
        kube.set_served(&format!("{kind}.metallb.io"), true);
        until("the watch", || kube.metric("apiserver_longrunning_requests", &[kind]) == 1);
    }
    assert_eq!(kube.get(configuration(1)), before);

    let explained = ask(kube, &["explain", "default/web", "--metallb", "--nb", &nb.remote()]).ok();
    for words in ["198.51.100.1/32 from n1 to metallb-system/r", "passed over: n2 (no endpoint"] {
        assert!(explained.contains(words) && !explained.contains("s3cret"), "{explained}");
    }

    kube.patch(&peer, json!({"spec": {"passwordSecret": null, "password": "s3cret"}}));
    becomes(Value::Null, || kube.get(&copy));
    // Like frr-k8s' webhook, this refuses a configuration and quotes from it.
    let quoting = json!({"expression": "false", "messageExpression": "'bad ' + object.spec.bgp.routers[0].neighbors[0].password"});
    kube.refuse_updates(&configuration(1), quoting);
    kube.put(slice("web", &["10.244.2.3 n2"]));
    kube.expect_event("r", "bad [password]");
    assert_eq!(agent.said("s3cret"), 0);

    kube.delete(&peer);
    becomes([Value::Null, Value::Null], prefixes);
}

#[test]
fn the_last_good_spec_outlasts_the_agent_that_saw_it() {
    const LAST_GOOD: &str = "ovn-nb-agent/last-good-spec";
    let kube = cluster();
    let web = service("web", "10.96.0.10").load_balancer();
    let good = l2_advertisement("a")
        .set("spec.nodeSelectors", json!([{"matchLabels": {"kubernetes.io/hostname": "n2"}}]));
    kube.put_all(all![
        nodes(2),
        address_pool("p", &["192.0.2.0/24"]),
        good,
        web,
        slice("web", &["10.244.1.3 n1"])
    ]);
    let first = agent(&kube, FLAGS);
    becomes(json!("n2"), || annotation(&kube, &web, ANNOUNCER));
    kube.patch(&good, json!({"spec": {"interfaces": ["not a name"]}}));
    until("the record", || annotation(&kube, &good, LAST_GOOD).is_string());
    drop(first);

    let later = service("later", "10.96.0.11").load_balancer();
    kube.put_all(all![later, slice("later", &["10.244.1.3 n1"])]);
    let _second = agent(&kube, FLAGS);
    becomes(json!("n2"), || annotation(&kube, &later, ANNOUNCER));
    kube.patch(&good, json!({"spec": {"interfaces": null}}));
    becomes(Value::Null, || annotation(&kube, &good, LAST_GOOD));
}

#[test]
fn a_preview_names_what_it_skips_and_takes_services_from_git() {
    let preview = |objects: Vec<Value>| {
        cli(&["plan", "--metallb", "-f", "-"], &manifests(&all![nodes(1), objects]))
    };
    let pool = || address_pool("p", &["192.0.2.0/24", "2001:db8::/64"]);
    let old_config = namespaced("v1", "ConfigMap", "metallb-system/config")
        .set("data.config", "address-pools:\n- name: p\n");
    for (objects, words) in [
        (
            all![pool().set("metadata.namespace", "lb")],
            "it is in lb, and --metallb-namespace is metallb-system",
        ),
        (all![old_config], "the format before MetalLB 0.13"),
        (all![pool(), metallb("AddressPool", "old")], "the AddressPool old is skipped"),
        (all![], "no IPAddressPool was read from metallb-system"),
    ] {
        let ran = preview(objects).fails(1, &[words, "This preview is incomplete"]);
        assert!(
            !ran.out.contains("Every field") && !ran.out.contains("No address moves"),
            "{}",
            ran.out
        );
    }
    let from_git = |name| {
        namespaced("v1", "Service", name)
            .set("spec", json!({"type": "LoadBalancer", "ports": [{"port": 80}]}))
    };
    let dual_stack = from_git("b").set("spec.ipFamilyPolicy", "RequireDualStack");
    let previewed = preview(all![pool(), from_git("a"), dual_stack]).ok();
    for words in [
        "default/a: none -> 192.0.2.0\n",
        "default/b: none -> 192.0.2.1, 2001:db8::",
        "Every field is followed",
    ] {
        assert!(previewed.contains(words), "{previewed}");
    }
}

#[test]
fn doctor_names_the_traps_of_a_migration() {
    let kube = &cluster();
    let before_install = ask(kube, &["doctor", "--metallb"]).ok();
    assert!(before_install.contains("skip  NB (the agent is not installed)"), "{before_install}");
    let trap = |object: Object, words: &str| {
        kube.put(&object);
        let said = ask(kube, &["doctor", "--metallb"]);
        assert!(said.code == Some(1) && said.out.contains(words), "{}{}", said.out, said.err);
        kube.delete(&object);
    };
    let webhook = json!([{
        "name": "pools.metallb.io", "sideEffects": "None", "admissionReviewVersions": ["v1"],
        "clientConfig": {"service": {"namespace": "metallb-system", "name": "webhook"}},
        "rules": [{"apiGroups": ["metallb.io"], "apiVersions": ["*"], "resources": ["*"], "operations": ["UPDATE"]}],
    }]);
    let configuration = |name| namespaced("frrk8s.metallb.io/v1beta1", "FRRConfiguration", name);
    trap(metallb_pod("controller"), "allocates nothing");
    trap(metallb_pod("speaker"), "delete their DaemonSet");
    trap(
        global("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "m")
            .set("webhooks", webhook),
        "no pool can be edited",
    );
    trap(configuration("frr-k8s-system/metallb-n1"), "it still advertises");

    kube.kubectl("annotate crd ipaddresspools.metallb.io meta.helm.sh/release-name=lb", "").ok();
    assert!(ask(kube, &["doctor", "--metallb"]).ok().contains("helm uninstall lb would delete"));
    kube.put(
        configuration("frr-k8s-system/ovn-nb-agent-n1")
            .label("app.kubernetes.io/managed-by", "ovn-nb-agent"),
    );
    assert!(ask(kube, &["doctor"]).out.contains("no agent has --metallb"));
}

#[test]
#[ignore = "a benchmark"]
fn benchmark_assignment_from_one_pool() {
    for count in [500, 5000] {
        let kube = &cluster();
        let balancer = |n: u32| {
            let cluster_ip = format!("10.96.{}.{}", 1 + n / 250, 1 + n % 250);
            service(&format!("s{n}"), &cluster_ip)
                .load_balancer()
                .set("spec.allocateLoadBalancerNodePorts", false)
        };
        kube.put_all((0..count).map(balancer));
        let agent = agent(kube, &["--role", "cluster", "--metallb"]);
        let (start, pool) = (std::time::Instant::now(), address_pool("p", &["198.18.0.0/16"]));
        kube.put(&pool);
        until("the last Service", || {
            agent.sample("pool_used_addresses") == Some(count.into())
                && kube.get(&pool)["status"]["assignedIPv4"] == count
                && agent.said("AddressAssigned") == count as usize
        });
        println!("{count} Services have their addresses after {:.1?}", start.elapsed());
    }
}
