//! Replays every version of every Service after random edits, stale watches and restarts.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::{Value, json};

use crate::support::*;

const SERVICES: u8 = 8;
const POOL: &str = "service.antrea.io/external-ip-pool";
const SHARE: &str = "service.antrea.io/allow-shared-load-balancer-ip";

fn asks(service: &Value) -> bool {
    !service["metadata"]["annotations"][POOL].is_null()
}

fn may_share(a: &Value, b: &Value, address: &str) -> bool {
    [a, b].iter().all(|one| {
        one["spec"]["loadBalancerIP"] == address && one["metadata"]["annotations"][SHARE] == "true"
    }) && a["spec"]["ports"][0]["port"] != b["spec"]["ports"][0]["port"]
}

/// The latest version of each Service, and all the earlier ones under each UID.
#[derive(Default)]
struct History {
    now: BTreeMap<String, Value>,
    past: BTreeMap<String, Vec<Value>>,
    version: String,
    grants: usize,
}

impl History {
    fn catch_up(&mut self, kube: &Kube) {
        let watch = format!(
            "get --raw /api/v1/namespaces/default/services?watch=1&timeoutSeconds=1&resourceVersion={}",
            self.version
        );
        for line in kube.kubectl(&watch, "").ok().lines() {
            let event: Value = serde_json::from_str(line).unwrap();
            let (new, uid) = (&event["object"], event["object"]["metadata"]["uid"].to_string());
            self.version = new["metadata"]["resourceVersion"].as_str().expect(line).into();
            let (old, address) = (self.now.remove(&uid).unwrap_or_default(), ingress_ips(new));
            if event["type"] == "DELETED" {
                continue;
            }
            if ingress_ips(&old) != address && !ingress_ips(&old).is_empty() {
                // It lets go of its address for one that holds what it wants, and wants this one.
                let is_swapping = address.is_empty()
                    && self.past.values().flatten().any(|other| {
                        new["spec"]["loadBalancerIP"] == ingress_ips(other)
                            && other["spec"]["loadBalancerIP"] == ingress_ips(&old)
                    });
                assert!(
                    !asks(new) || new["spec"]["loadBalancerIP"] == address || is_swapping,
                    "moved without cause: {old} {new}"
                );
            }
            if ingress_ips(&old) != address && !address.is_empty() {
                self.grants += 1;
                // A holder may withdraw its consent while the agent still sees it.
                for (holder, _) in
                    self.now.iter().filter(|(_, holder)| ingress_ips(holder) == address)
                {
                    assert!(
                        self.past[holder].iter().any(|holder| may_share(holder, new, &address)),
                        "{address} was given twice: {new}"
                    );
                }
            }
            self.past.entry(uid.clone()).or_default().push(new.clone());
            self.now.insert(uid, new.clone());
        }
    }
}

#[test]
fn no_address_is_given_twice_leaked_or_moved_without_cause() {
    let (kube, mut random, four) =
        (Kube::start(), fastrand::Rng::with_seed(seed(1)), pool("p", &["192.0.2.1-192.0.2.4"]));
    kube.install_crds();
    kube.put(&four);
    let relays = [(); 2].map(|()| Relay::to(&format!("{}:6443", kube.host)));
    let start = |relay: &Relay| {
        Agent::with_kubeconfig(
            &kube.kubeconfig_through(&relay.address, "admin"),
            "unix:/unused",
            &["--role", "cluster", "--lease-duration", "1s"],
        )
    };
    let (mut agents, mut history) = (relays.each_ref().map(start), History::default());
    history.version = "0".into();
    history.catch_up(&kube);
    for _ in 0..setting("ROUNDS", 8) {
        for _ in 0..25 {
            let (id, which) = (random.u8(..SERVICES), random.usize(..2));
            let target = service(&format!("s{id}"), &format!("10.96.0.{}", 10 + id))
                .in_pool("p")
                .set("spec.ports.0.port", 80 + id % 3);
            let edit = |patch| drop(kube.request("PATCH", &paths(&target.0).1, &patch));
            match random.u8(..24) {
                0 => agents[which].process.restart(),
                1 => relays[which].cause(Fault::StallOpen),
                2 => agents[which].process.signal(Signal::SIGSTOP),
                3..7 => kube.delete(&target),
                7..9 => {
                    edit(json!({"metadata": {"annotations": {POOL: random.bool().then_some("p")}}}))
                }
                9..14 => edit(
                    json!({"spec": {"loadBalancerIP": random.choice([None, Some("192.0.2.1"), Some("192.0.2.2")])}, "metadata": {"annotations": {SHARE: (random.u8(..4) > 0).to_string()}}}),
                ),
                _ => drop(kube.request("POST", &paths(&target.0).0, &target.0)),
            }
        }
        relays.iter().for_each(Relay::release);
        agents.iter().for_each(|agent| agent.process.signal(Signal::SIGCONT));
        becomes(Ok(()), || {
            history.catch_up(&kube);
            let held = history
                .now
                .values()
                .map(ingress_ips)
                .filter(|address| !address.is_empty())
                .unique()
                .count();
            let is_waiting = |service: &Value| {
                asks(service)
                    && service["spec"]["loadBalancerIP"].is_null()
                    && ingress_ips(service).is_empty()
            };
            let settled = history
                .now
                .values()
                .all(|service| asks(service) || ingress_ips(service).is_empty())
                && (held == 4 || !history.now.values().any(is_waiting))
                && kube.get(&four)["status"]["usage"]["used"] == held;
            let summary = |service: &Value| {
                format!(
                    "{} {} {} {}",
                    service["metadata"]["name"],
                    asks(service),
                    service["spec"]["loadBalancerIP"],
                    ingress_ips(service)
                )
            };
            if settled { Ok(()) } else { Err(history.now.values().map(summary).collect_vec()) }
        });
    }
    assert!(history.grants > 8, "only {} addresses were given", history.grants);
}
