//! The chart's whole life, from the product's images, under real kubelets and steady traffic.

use crate::adoption::{Cluster, laptop};
use crate::lab::*;
use crate::support::*;

const RELEASED: &str = "/opt/bin/released";

/// What follows `helm install` in the README.
fn readme_command() -> &'static str {
    let mut lines = include_str!("../../README.md").lines();
    lines.find_map(|line| line.strip_prefix("helm install ")).unwrap()
}

/// Runs a command of Helm's, and waits until all pods run `program`'s version and it finds all well.
fn roll_out(helm: &str, program: &str) {
    laptop(helm);
    laptop("kubectl -n ovn-kubernetes rollout status daemonset,deployment --timeout 20m");
    let doctor = format!("{program} doctor >/tmp/doctor 2>&1 && echo ok || cat /tmp/doctor");
    becomes("ok".to_owned(), || laptop(&doctor));
    let image = laptop(&format!("{program} --version")).replace(' ', ":");
    let images =
        laptop("kubectl -n ovn-kubernetes get pods -o jsonpath={..spec.containers[0].image}");
    assert!(images.split(' ').all(|used| used.ends_with(&image)), "{images}");
}

/// Emulated nodes may need more than Helm's five minutes.
fn helm_uninstall() {
    laptop("helm uninstall ovn-nb-agent -n ovn-kubernetes --timeout 20m --wait");
}

#[test]
#[ignore = "needs SANDBOX_KUBELET=on"]
fn a_cluster_is_taken_over_and_given_back() {
    let cluster = Cluster::with_services();
    cluster.step("install", || {
        roll_out(&format!("helm install {}", readme_command()), "ovn-nb-agent")
    });
    cluster.count_open_connections(|| {
        cluster.hand_over("ovn-nb-agent", 0);
        cluster.uninstall(0, helm_uninstall);
    });
    assert_eq!(on_nodes("ls /var/lib/ovn-nb-agent").concat(), "");
}

#[test]
#[ignore = "needs SANDBOX_KUBELET=on"]
fn the_last_release_is_upgraded_rolled_back_and_uninstalled() {
    let cluster = Cluster::with_services();
    let old_program = &format!("{RELEASED}/ovn-nb-agent");
    let short_names = || {
        laptop("kubectl get crd externalippools.crd.antrea.io -o jsonpath={.spec.names.shortNames}")
    };
    cluster.step("install the last release", || {
        // On Helm 4 that chart's CRDs conflict with ovnkube's.
        laptop(&format!("{old_program} crds externalippools | kubectl apply -f -"));
        let arguments = readme_command().replace("deploy/chart", "released/deploy/chart");
        roll_out(&format!("helm install {arguments} --skip-crds"), old_program);
    });
    assert_eq!(short_names(), r#"["eip"]"#);
    cluster.hand_over(old_program, 2);
    cluster.step("upgrade", || {
        roll_out(&format!("helm upgrade {}", readme_command()), "ovn-nb-agent")
    });
    assert_eq!(short_names(), "");
    cluster.step("roll back", || {
        roll_out("helm rollback ovn-nb-agent -n ovn-kubernetes", old_program)
    });
    cluster.uninstall(2, helm_uninstall);
}
