//! A real ovnkube master, run without a cluster. `OVNKUBE` is the path of its binary, and
//! `OVN_SCHEMAS` a folder with `ovn-nb.ovsschema` and `ovn-sb.ovsschema` of OVN 25.09 or later.

use serde_json::json;
use tempfile::TempDir;

use super::{Daemon, Database, Kube, Nb, Object, command, global, node, run, until};

/// `which` is `nb` or `sb`.
pub fn new_schema(which: &str) -> String {
    let folder = std::env::var("OVN_SCHEMAS")
        .expect("set OVN_SCHEMAS to a folder with the schemas of OVN 25.09");
    format!("{folder}/ovn-{which}.ovsschema")
}

/// Node `n` in IPv4 alone, with all that ovnkube wants to know of it.
pub fn ovnkube_node(n: usize) -> Object {
    let address = format!("172.18.0.{n}/16");
    let gateway = json!({"default": {
        "mode": "shared", "bridge-id": "breth0", "interface-id": format!("breth0_n{n}"), "node-port-enable": "true",
        "mac-address": format!("02:42:ac:12:00:{n:02x}"), "ip-addresses": [address], "next-hops": ["172.18.255.254"],
    }});
    node(n)
        .addresses(&[&address])
        .annotate("k8s.ovn.org/node-chassis-id", &format!("00000000-0000-4000-8000-{n:012}"))
        .annotate("k8s.ovn.org/node-subnets", &format!(r#"{{"default":["10.244.{n}.0/24"]}}"#))
        .annotate("k8s.ovn.org/node-primary-ifaddr", &json!({"ipv4": address}).to_string())
        .annotate("k8s.ovn.org/l3-gateway-config", &gateway.to_string())
}

pub struct Ovnkube {
    pub process: Daemon,
    _sb: Database,
    _folder: TempDir,
}

impl Ovnkube {
    pub fn empty_nb() -> Nb {
        let nb = Nb { database: Database::start(&new_schema("nb")) };
        nb.ctl("init");
        nb
    }

    pub fn start(kube: &Kube, nb: &str) -> Self {
        let binary =
            std::env::var("OVNKUBE").expect("set OVNKUBE to the path of an ovnkube v1.3.0 binary");
        let (sb, folder) = (Database::start(&new_schema("sb")), TempDir::new().unwrap());
        run(&mut command(&format!("ovn-sbctl --db {} init", sb.remote())), b"").ok();
        kube.put(global("v1", "Namespace", "ovn-kubernetes"));
        let mut ovnkube = command(&format!(
            "{binary} --init-master m --k8s-kubeconfig {} --nb-address {nb} --sb-address {} \
             --cluster-subnets 10.244.0.0/16/24 --k8s-service-cidrs 10.96.0.0/16 --gateway-mode shared \
             --nodeport --enable-svc-template-support",
            kube.kubeconfig("admin"),
            sb.remote(),
        ));
        ovnkube.env("OVN_NB_DB", nb);
        Self { process: Daemon::start(ovnkube, folder.path(), "ovnkube"), _sb: sb, _folder: folder }
    }

    /// Waits until every existing Service is in its queue.
    pub fn wait_for_workers(&mut self) {
        until("ovnkube's Service workers", || {
            assert!(self.process.is_running(), "ovnkube has ended");
            self.process.log().contains("Starting workers for network=default")
        });
    }
}
