//! A real kube-apiserver with its etcd.

use std::fs;
use std::net::Ipv4Addr;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Api, Daemon, Ran, command, loopback, run, until};

/// The users that have a token, which is their name. Only the first has rights of its own.
const USERS: [(&str, &str); 5] = [
    ("admin", "admin,admin,system:masters"),
    ("nobody", "nobody,nobody"),
    ("nb", "system:serviceaccount:ovn-kubernetes:ovnkube-master,nb"),
    ("cluster", "system:serviceaccount:default:ovn-nb-agent-cluster,cluster"),
    ("node", "system:serviceaccount:default:ovn-nb-agent-node,node"),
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
        let folder = TempDir::new().unwrap();
        let dir = folder.path().display();
        let etcd = command(&format!(
            "etcd --data-dir {dir}/etcd --unsafe-no-fsync --listen-client-urls http://{host}:2379 \
             --advertise-client-urls http://{host}:2379 --listen-peer-urls http://{host}:2380"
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
             --disable-admission-plugins ServiceAccount --allow-privileged --enable-priority-and-fairness=false"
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

    pub fn install_crds(&self) {
        self.kubectl("apply -f -", &super::cli(&["crds"], "").ok()).ok();
        until("the CRDs", || self.kubectl("get eip,egressservices", "").code == Some(0));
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
            ["metallb-system", "frr-k8s-system"].map(|it| super::global("v1", "Namespace", it)),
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
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": format!("https://{address}"), "insecure-skip-tls-verify": true}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    });
    config.to_string()
}
