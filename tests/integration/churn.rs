//! Random changes to a cluster, for the seeded tests.

use std::collections::BTreeSet;

use fastrand::Rng;
use serde_json::json;

use crate::support::*;

pub const NODES: usize = 4;
const SERVICES: usize = 6;

pub struct Churn {
    pub random: Rng,
    /// The nodes that NB has.
    pub in_nb: BTreeSet<usize>,
}

impl Churn {
    pub fn new(seed: u64) -> Self {
        println!("SEED={seed}");
        Self { random: Rng::with_seed(seed), in_nb: (1..=NODES).collect() }
    }

    /// Creates, changes or deletes one object. With `keep_nodes`, no node is deleted.
    pub fn try_to_change_cluster(&mut self, kube: &Kube, keep_nodes: bool) -> kube::Result<()> {
        let (s, n) = (self.random.usize(1..=SERVICES), self.random.usize(1..=NODES));
        let Object(object) = match self.random.u8(..13) {
            0..4 => self.service(s),
            4..8 => self.slice(s),
            8..11 => {
                let host = self.random.u8(3..8);
                pod(&format!("p{n}-{host}"), n, host)
            }
            _ => self.node(n),
        };
        let delete =
            || drop(kube.request("DELETE", &paths(&object).1, &json!({"gracePeriodSeconds": 0})));
        let write = || kube.runtime.block_on(kube.write(object.clone()));
        if self.random.u8(..6) == 0 && !(keep_nodes && object["kind"] == "Node") {
            delete();
            return Ok(());
        }
        // Kubernetes refuses some edits in place.
        write().or_else(|_| {
            delete();
            write()
        })
    }

    /// Adds or removes a node's datapaths, or damages a row.
    pub fn change_database(&mut self, nb: &Nb) {
        let (n, rows) = (self.random.usize(1..=NODES), nb.rows());
        let victim = self.random.choice(rows.table("Load_Balancer")).filter(|_| self.random.bool());
        match victim {
            Some(row) if self.random.bool() => {
                drop(nb.ctl(&format!("--if-exists destroy Load_Balancer {}", row.uuid)))
            }
            Some(row) => {
                drop(nb.ctl(&format!("--if-exists clear Load_Balancer {} vips", row.uuid)))
            }
            None if self.in_nb.insert(n) => nb.add_nodes([n]),
            None => {
                self.in_nb.remove(&n);
                nb.remove_node(n);
            }
        }
    }

    fn maybe(&mut self, object: Object, edit: impl FnOnce(Object) -> Object) -> Object {
        if self.random.u8(..3) == 0 { edit(object) } else { object }
    }

    fn service(&mut self, s: usize) -> Object {
        let ingress = format!("198.51.100.{}", self.random.u8(1..4));
        let mut service = service(&format!("s{s}"), &format!("10.96.0.{}", 10 + s));
        service = self.maybe(service, Object::internally_local);
        service = self.maybe(service, |service| service.affinity(60));
        service = self.maybe(service, |service| service.external("198.51.100.2"));
        if self.random.bool() {
            service = service.ingress(&ingress).node_port(30000 + s as u16);
            service = self.maybe(service, Object::local);
            if self.random.bool() {
                service = service
                    .egress(&[])
                    .annotate("ovn-nb-agent/egress-fail-closed", &self.random.bool().to_string());
            }
            service = self.maybe(service, |service| {
                service.set("spec.loadBalancerSourceRanges", vec!["192.0.2.0/24"])
            });
        }
        service
    }

    fn slice(&mut self, s: usize) -> Object {
        let hinted = self.random.bool();
        let endpoint = |host| {
            let (n, zone) =
                (self.random.usize(1..=NODES), self.random.choice(["zone=a", "zone=b"]).unwrap());
            let condition = self.random.choice(["", "", "draining", "unready"]).unwrap();
            self.random.bool().then(|| {
                format!("10.244.{n}.{host} n{n} {condition} {}", if hinted { zone } else { "" })
            })
        };
        slice(&format!("s{s}"), &(3..8).filter_map(endpoint).collect::<Vec<_>>())
    }

    fn node(&mut self, n: usize) -> Object {
        let node = node(n).label(ZONE_LABEL, self.random.choice(["a", "b", "c", ""]).unwrap());
        self.maybe(node, |node| {
            node.addresses(&[&format!("172.18.0.{n}/16"), &format!("172.19.0.{n}/16")])
        })
    }
}
