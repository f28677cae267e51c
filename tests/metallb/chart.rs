//! The manual's commands for a MetalLB that Helm installed, on MetalLB's own chart.

use serde_json::json;

use crate::pair::metallb_folder;
use crate::support::*;

const MANUAL: &str = include_str!("../../docs/metallb.md");

/// Runs the manual's `helm` and `kubectl` commands that follow a heading, up to the next one.
fn follow(kube: &Kube, helm: &str, heading: &str) {
    let (_, section) = MANUAL.split_once(heading).unwrap();
    let section = section.split("\n##").next().unwrap().replace("\\\n", "");
    let is_command = |line: &&str| line.starts_with("helm ") || line.starts_with("kubectl ");
    let commands: Vec<_> = section.lines().map(str::trim).filter(is_command).collect();
    assert!(!commands.is_empty(), "{heading}");
    let force = if helm == "helm4" { "--force-conflicts" } else { "" };
    for line in commands {
        let line = line.replace("metallb/metallb", &format!("{}/chart", metallb_folder()));
        let line =
            line.strip_prefix("helm").map_or(line.clone(), |rest| format!("{helm}{rest} {force}"));
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &line.replace("REVISION", "1")]);
        run(shell.env("KUBECONFIG", kube.kubeconfig("admin")), b"").ok();
    }
}

#[test]
fn the_chart_stops_and_comes_back_and_keeps_its_crds_and_frr_k8s() {
    // That brings up the loopback interface of the network namespace in which these tests run.
    let _hosts = Hosts::plug_in(0);
    for helm in ["helm3", "helm4"] {
        let kube = &Kube::start();
        let chart = format!("{}/chart", metallb_folder());
        kube.helm(&format!("{helm} install metallb {chart} -n metallb-system --create-namespace"))
            .ok();
        kube.kubectl("wait crd --all --for condition=Established", "").ok();
        let workloads =
            || kube.kubectl("get deployments,daemonsets -n metallb-system -o name", "").ok();
        let speakers = || {
            let daemon_set =
                kube.get(namespaced("apps/v1", "DaemonSet", "metallb-system/metallb-speaker"));
            daemon_set["spec"]["template"]["spec"]["nodeSelector"].clone()
        };
        let put = |object: Object| kube.kubectl("apply -f -", &manifests(&all![object]));
        let pool = || address_pool("lan", &["172.18.1.0/24"]);
        let at_first = (workloads(), speakers());
        // No kubelet runs the controller, so its webhook is as dead as it will be after the switch.
        put(pool()).fails(1, &["failed calling webhook"]);

        follow(kube, helm, "### With Helm");
        assert_eq!(workloads(), at_first.0.replace("deployment.apps/metallb-controller\n", ""));
        assert!(workloads().contains("metallb-frr-k8s"));
        assert_eq!(speakers()["stopped"], json!("yes"));
        until("the webhook to be ignored", || put(pool()).code == Some(0));
        put(bgp_peer("router", "172.18.0.254")).ok();
        kube.put_all(all![nodes(2), service("web", "10.96.0.10").load_balancer()]);
        let config =
            kube.install_chart("--set metallb.enabled=true,metallb.frrK8sNamespace=metallb-system");
        let flags = ["--role=cluster", "--config", &config];
        let agent =
            Agent::with_kubeconfig(&kube.kubeconfig("cluster"), "unix:/none", &flags).ready();
        becomes("172.18.1.0".to_owned(), || ingress_ips(&kube.get(service("web", "10.96.0.10"))));
        let state = metallb("ConfigurationState", "ovn-nb-agent");
        becomes(json!("Valid"), || kube.get(&state)["status"]["result"].take());
        let diagnosis = kube.cli("doctor");
        assert!(diagnosis.out.contains("ok    MetalLB"), "{diagnosis:?}");
        drop(agent);

        follow(kube, helm, "## Go back to MetalLB");
        assert_eq!((workloads(), speakers()), at_first);
        put(pool().set("spec.autoAssign", false)).fails(1, &["failed calling webhook"]);
        assert_eq!(kube.get(pool())["spec"]["addresses"], json!(["172.18.1.0/24"]));
    }
}
