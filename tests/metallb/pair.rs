//! Two clusters: MetalLB's, with its controller and a speaker on each node, and the agent's.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

pub const NODES: usize = 3;

pub struct Pair {
    _programs: (Vec<Daemon>, Agent),
    /// MetalLB's, and the agent's.
    pub sides: [Kube; 2],
    serial: u32,
    _hosts: Hosts,
    _folder: TempDir,
}

pub fn metallb_folder() -> String {
    std::env::var("METALLB").expect("set METALLB to a folder with MetalLB's programs and CRDs")
}

fn prepare(kube: Kube) -> Kube {
    kube.kubectl(&format!("apply --server-side -f {}/crds", metallb_folder()), "").ok();
    kube.kubectl("wait crd --all --for condition=Established", "").ok();
    let namespace = |name| global("v1", "Namespace", name).label("colour", name);
    kube.put_all(["metallb-system", "frr-k8s-system", "red", "blue"].map(namespace));
    let barrier = address_pool("barrier", &["203.0.113.0/24"]).set("spec.autoAssign", false);
    kube.put_all(all![nodes(NODES), barrier, metallb_pod("metallb").label("app", "other")]);
    kube
}

/// The objects of one kind, by their names.
pub fn list(kube: &Kube, path: &str) -> BTreeMap<String, Value> {
    let mut list = kube.request("GET", path, &Value::Null).unwrap();
    let items: Vec<Value> = serde_json::from_value(list["items"].take()).unwrap();
    items
        .into_iter()
        .map(|item| (item["metadata"]["name"].as_str().unwrap().to_owned(), item))
        .collect()
}

impl Pair {
    pub fn start() -> Self {
        let (hosts, folder) = (Hosts::plug_in(NODES), TempDir::new().unwrap());
        let sides = [Kube::at(GATEWAY.parse().unwrap()), Kube::start()].map(prepare);
        let (programs, kubeconfig) = (metallb_folder(), sides[0].kubeconfig("admin"));
        let shared =
            format!("--kubeconfig {kubeconfig} --namespace metallb-system --pod-name metallb");
        let speaker = |n| {
            hosts.enter(
                n,
                &format!(
                    "{programs}/speaker {shared} --node-name n{n} --frrk8s-namespace frr-k8s-system"
                ),
            )
        };
        let lines = (1..=NODES)
            .map(speaker)
            .chain([format!("{programs}/controller {shared} --webhook-mode disabled")]);
        let start = |(at, line): (usize, String)| {
            let mut program = command(&line);
            program.env("METALLB_BGP_TYPE", "frr-k8s");
            Daemon::start(program, folder.path(), &format!("metallb{at}"))
        };
        let metallb = lines.enumerate().map(start).collect();
        let agent =
            Agent::start(&sides[1], "unix:/nowhere", &["--role", "cluster", "--metallb"]).ready();
        Self { _programs: (metallb, agent), sides, serial: 0, _hosts: hosts, _folder: folder }
    }

    pub fn put(&self, object: &Object) {
        self.sides.iter().for_each(|kube| kube.put(object));
    }

    pub fn delete(&self, object: &Object) {
        self.sides.iter().for_each(|kube| kube.delete(object));
    }

    /// Both have dealt with a step once they have served a Service that came after it.
    pub fn settle(&mut self) {
        let barrier =
            self.service("default", "SingleStack", false).asking("address-pool", "barrier");
        self.put(&barrier);
        until("the barrier", || {
            self.sides.iter().all(|kube| !ingress_ips(&kube.get(&barrier)).is_empty())
        });
        self.delete(&barrier);
    }

    pub fn service(&mut self, namespace: &str, policy: &str, is_ipv6_first: bool) -> Object {
        self.serial += 1;
        let n = self.serial;
        let mut ips = [format!("10.96.{}.{}", 1 + n / 250, 1 + n % 250), format!("fd96::{n:x}")];
        ips.rotate_left(is_ipv6_first.into());
        let count = if policy == "SingleStack" { 1 } else { 2 };
        (service(&format!("{namespace}/s{n}"), &ips[..count].join(" ")).load_balancer())
            .set("spec.ipFamilyPolicy", policy)
            .set("spec.allocateLoadBalancerNodePorts", false)
    }

    /// Waits until both say the same of every Service and pool, and gives the Services' addresses.
    #[track_caller]
    pub fn agree(&mut self, step: &str) -> BTreeMap<String, (String, Value)> {
        self.settle();
        let look = |kube: &Kube| {
            let metallbs_annotations = |service: &Value| {
                let all = service["metadata"]["annotations"].as_object().into_iter().flatten();
                Value::Object(
                    all.filter(|(key, _)| key.starts_with("metallb"))
                        .map(|(key, value)| (key.clone(), value.clone()))
                        .collect(),
                )
            };
            let services = list(kube, "/api/v1/services").into_iter().map(|(name, service)| {
                (name, (ingress_ips(&service), metallbs_annotations(&service)))
            });
            let pools = list(kube, "/apis/metallb.io/v1beta1/ipaddresspools")
                .into_iter()
                .map(|(name, pool)| (name, (String::new(), pool["status"].clone())));
            services.chain(pools).collect::<BTreeMap<_, _>>()
        };
        let mut agreed = BTreeMap::new();
        becomes((step, Vec::new()), || {
            let [theirs, ours] = self.sides.each_ref().map(look);
            let differences =
                theirs.iter().filter(|(name, outcome)| ours.get(*name) != Some(outcome));
            let differences = differences
                .map(|(name, outcome)| {
                    format!("{name}: MetalLB {outcome:?}, ours {:?}", ours.get(name))
                })
                .collect_vec();
            agreed = ours;
            (step, differences)
        });
        agreed
    }
}
