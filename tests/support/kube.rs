//! A real kube-apiserver with its etcd.

use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    Api, Daemon, Object, Ran, Signal, command, global, loopback, manifests, paths, run, until,
};

/// Where ovn-kubernetes runs, and the chart is installed.
pub const NAMESPACE: &str = "ovn-kubernetes";

/// The users that have a token, which is their name. Only the first has rights of its own.
const USERS: [(&str, &str); 6] = [
    ("admin", "admin,admin,system:masters"),
    ("nobody", "nobody,nobody"),
    ("nb", "system:serviceaccount:ovn-kubernetes:ovnkube-master,nb"),
    ("uninstall", "system:serviceaccount:ovn-kubernetes:ovn-nb-agent-uninstall,uninstall"),
    ("cluster", "system:serviceaccount:ovn-kubernetes:ovn-nb-agent-cluster,cluster"),
    ("node", "system:serviceaccount:ovn-kubernetes:ovn-nb-agent-node,node"),
];

pub struct Kube {
    pub server: std::sync::Mutex<Daemon>,
    pub etcd: Daemon,
    pub host: Ipv4Addr,
    api: Api,
    folder: TempDir,
}

impl std::ops::Deref for Kube {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Kube {
    pub fn start() -> Self {
        Self::at(loopback())
    }

    pub fn at(host: Ipv4Addr) -> Self {
        Self::with_flags(host, "", "")
    }

    pub fn with_flags(host: Ipv4Addr, etcd_flags: &str, flags: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let dir = folder.path().display();
        let etcd = command(&format!(
            "etcd --data-dir {dir}/etcd --unsafe-no-fsync --listen-client-urls http://{host}:2379 \
             --advertise-client-urls http://{host}:2379 --listen-peer-urls http://{host}:2380 \
             --experimental-watch-progress-notify-interval 200ms {etcd_flags}"
        ));
        let etcd = Daemon::start(etcd, folder.path(), "etcd");
        let keys = format!(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout {dir}/key -out {dir}/cert"
        );
        run(&mut command(&keys), b"").ok();
        fs::write(
            folder.path().join("tokens"),
            USERS.map(|(token, user)| format!("{token},{user}\n")).concat(),
        )
        .unwrap();
        let server = command(&format!(
            "kube-apiserver --etcd-servers http://{host}:2379 --bind-address {host} --advertise-address 192.0.2.1 \
             --endpoint-reconciler-type none --tls-cert-file {dir}/cert --tls-private-key-file {dir}/key \
             --token-auth-file {dir}/tokens --authorization-mode RBAC --service-account-issuer test \
             --service-account-key-file {dir}/cert --service-account-signing-key-file {dir}/key \
             --service-cluster-ip-range 10.96.0.0/16,fd96::/112 --service-node-port-range 20000-39999 \
             --disable-admission-plugins ServiceAccount --allow-privileged --enable-priority-and-fairness=false {flags}"
        ));
        let server = Daemon::start(server, folder.path(), "kube-apiserver");
        let api = Api::of(&kubeconfig(&format!("{host}:6443"), "admin"));
        let kube = Self { server: server.into(), etcd, host, api, folder };
        let elsewhere =
            json!({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": "none"}}});
        until("the API server", || {
            kube.request("PATCH", "/api/v1/namespaces/default/services/kubernetes", &elsewhere)
                .is_ok()
        });
        kube.wait_until_ready();
        kube
    }

    /// Kills the server and starts it again, which also makes all watches expire.
    pub fn restart(&self) {
        self.server.lock().unwrap().restart();
        self.wait_until_ready();
    }

    /// Saves etcd's data for [`Self::restore`].
    pub fn snapshot(&mut self) {
        self.with_servers_stopped("cp -r etcd snapshot");
    }

    pub fn restore(&mut self) {
        self.with_servers_stopped("rm -r etcd && mv snapshot etcd");
    }

    fn with_servers_stopped(&mut self, line: &str) {
        self.server.lock().unwrap().kill();
        self.etcd.signal(Signal::SIGTERM);
        self.etcd.exit_status();
        run(command("sh -c").arg(line).current_dir(&self.folder), b"").ok();
        self.etcd.restart();
        self.restart();
    }

    /// The sum of the API server's samples of a metric that have all these labels.
    pub fn metric(&self, name: &str, labels: &[&str]) -> u64 {
        let text = self.kubectl("get --raw /metrics", "").ok();
        let samples = text.lines().filter(|line| {
            line.starts_with(&format!("{name}{{"))
                && labels.iter().all(|label| line.contains(label))
        });
        samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64).sum()
    }

    /// Runs a line that starts with `helm3` or `helm4` from the repository's root.
    pub fn helm(&self, line: &str) -> Ran {
        let mut helm = command(line);
        helm.env("KUBECONFIG", self.kubeconfig("admin")).current_dir(env!("CARGO_MANIFEST_DIR"));
        run(&mut helm, b"")
    }

    /// Installs the chart into ovnkube's namespace, and returns the path of its `config.yaml`.
    pub fn install_chart(&self, flags: &str) -> String {
        self.put(super::global("v1", "Namespace", NAMESPACE));
        self.helm(&format!(
            "helm4 upgrade --install ovn-nb-agent deploy/chart -n {NAMESPACE} {flags}"
        ))
        .ok();
        self.installed_config()
    }

    /// The path of a copy of the installed chart's `config.yaml`.
    pub fn installed_config(&self) -> String {
        let config =
            self.get(super::namespaced("v1", "ConfigMap", &format!("{NAMESPACE}/ovn-nb-agent")));
        let path = self.folder.path().join("config.yaml");
        fs::write(&path, config["data"]["config.yaml"].as_str().unwrap()).unwrap();
        path.display().to_string()
    }

    /// Runs a command of the program as the administrator.
    pub fn cli(&self, line: &str) -> Ran {
        run(&mut self.cli_command(line), b"")
    }

    /// Has the API server check every update in the group of `example`, and waits until that one's is refused.
    pub fn refuse_updates(&self, example: &Object, validation: Value) {
        let version = example.0["apiVersion"].as_str().unwrap();
        let group = version.split_once('/').map_or("", |(group, _)| group);
        let rule = json!({"apiGroups": [group], "apiVersions": ["*"], "resources": ["*"], "operations": ["UPDATE"]});
        let admission =
            |kind, spec| global("admissionregistration.k8s.io/v1", kind, "no").set("spec", spec).0;
        let policy = manifests(&[
            admission(
                "ValidatingAdmissionPolicy",
                json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]}),
            ),
            admission(
                "ValidatingAdmissionPolicyBinding",
                json!({"policyName": "no", "validationActions": ["Deny"]}),
            ),
        ]);
        self.kubectl("apply -f -", &policy).ok();
        until("the policy", || self.request("PATCH", &paths(&example.0).1, &json!({})).is_err());
    }

    pub fn cli_command(&self, line: &str) -> Command {
        let mut command = super::program();
        command.args(line.split_whitespace()).args(["--kubeconfig", &self.kubeconfig("admin")]);
        command
    }

    /// The names of the Services that a label selector matches, with spaces between.
    pub fn services_with(&self, selector: &str) -> String {
        self.kubectl(&format!("get services -A -l {selector} -o jsonpath={{..metadata.name}}"), "")
            .ok()
    }

    pub fn install_crds(&self) {
        self.kubectl("apply -f -", &super::cli(&["crds"], "").ok()).ok();
        until("the CRDs", || {
            self.kubectl("get externalippools,egressservices", "").code == Some(0)
        });
    }

    /// MetalLB's and frr-k8s' kinds and namespaces.
    pub fn install_metallb_crds(&self) {
        self.define(&[
            ("IPAddressPool", "ipaddresspools", "metallb.io", "v1beta1"),
            ("L2Advertisement", "l2advertisements", "metallb.io", "v1beta1"),
            ("BGPAdvertisement", "bgpadvertisements", "metallb.io", "v1beta1"),
            ("BGPPeer", "bgppeers", "metallb.io", "v1beta2"),
            ("BFDProfile", "bfdprofiles", "metallb.io", "v1beta1"),
            ("Community", "communities", "metallb.io", "v1beta1"),
            ("FRRConfiguration", "frrconfigurations", "frrk8s.metallb.io", "v1beta1"),
        ]);
        self.put_all(
            ["metallb-system", "frr-k8s-system"].map(|name| super::global("v1", "Namespace", name)),
        );
    }

    pub fn install_network_crd(&self) {
        self.define(&[(
            "NetworkAttachmentDefinition",
            "network-attachment-definitions",
            "k8s.cni.cncf.io",
            "v1",
        )]);
    }

    /// Has the API server answer 404 for a kind, as during an upgrade of its CRD, or serve it again.
    pub fn set_served(&self, crd: &str, is_served: bool) {
        let patch =
            json!([{"op": "replace", "path": "/spec/versions/0/served", "value": is_served}]);
        self.kubectl(&format!("patch crd {crd} --type json -p {patch}"), "").ok();
    }

    /// These CRDs check nothing.
    fn define(&self, kinds: &[(&str, &str, &str, &str)]) {
        for (kind, plural, group, version) in kinds {
            let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
            let served = json!({
                "name": version, "served": true, "storage": true,
                "schema": {"openAPIV3Schema": schema}, "subresources": {"status": {}},
            });
            let spec = json!({
                "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                "versions": [served],
            });
            let name = format!("{plural}.{group}");
            self.put(
                super::global("apiextensions.k8s.io/v1", "CustomResourceDefinition", &name)
                    .set("spec", spec),
            );
        }
        self.kubectl("wait crd --all --for condition=Established", "").ok();
    }

    fn wait_until_ready(&self) {
        until("the API server to be ready", || {
            self.request("GET", "/readyz", &Value::Null).is_ok()
        });
    }

    /// The path of a kubeconfig for one of the users.
    pub fn kubeconfig(&self, user: &str) -> String {
        self.kubeconfig_through(&format!("{}:6443", self.host), user)
    }

    pub fn kubeconfig_through(&self, address: &str, user: &str) -> String {
        let path = self.folder.path().join(format!("{user}@{}", address.replace(':', "_")));
        if !path.exists() {
            fs::write(&path, kubeconfig(address, user)).unwrap();
        }
        path.display().to_string()
    }

    pub fn kubectl(&self, arguments: &str, input: &str) -> Ran {
        let (config, cache) = (self.kubeconfig("admin"), self.folder.path().display());
        run(
            &mut command(&format!(
                "kubectl --kubeconfig {config} --cache-dir {cache}/cache {arguments}"
            )),
            input.as_bytes(),
        )
    }
}

fn kubeconfig(address: &str, token: &str) -> String {
    let namespace = if ["admin", "nobody"].contains(&token) { "default" } else { NAMESPACE };
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": format!("https://{address}"), "insecure-skip-tls-verify": true}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
    });
    config.to_string()
}
