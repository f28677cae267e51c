//! The three kinds of change, and what each costs the proxy.

use serde_json::Value;

use crate::proxy::{Kind, Proxy};
use crate::report::report;
use crate::support::*;

pub const NAMESPACE: &str = "probe";

/// Real pods, between which an endpoint moves.
pub const PODS: [(&str, &str); 2] = [("p1a", "10.244.1.3"), ("p1b", "10.244.1.4")];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Change {
    Endpoint,
    NewService,
    NewNodePort,
}

/// The changes of one kind, numbered from 0. Each has an address and a port of its own, so that no
/// connection meets the conntrack entry of an earlier one.
pub struct Series<'a> {
    pub api: &'a Api,
    pub proxy: &'a Proxy,
    pub change: Change,
}

impl Change {
    pub const ALL: [Self; 3] = [Self::Endpoint, Self::NewService, Self::NewNodePort];
}

impl Series<'_> {
    pub fn cluster_ip(&self, at: usize) -> String {
        let at = if self.change == Change::Endpoint { 0 } else { at };
        format!("10.96.{}.{}", 200 + self.change as usize, 1 + at % 250)
    }

    pub fn node_port(&self, at: usize) -> Option<u16> {
        (self.change == Change::NewNodePort).then_some(32_000 + at as u16 % 250)
    }

    /// The pod that answers after this change.
    pub fn pod(&self, at: usize) -> (&'static str, &'static str) {
        PODS[if self.change == Change::Endpoint { at % 2 } else { 1 }]
    }

    fn labelled(&self, object: Object) -> Value {
        if matches!(self.proxy.kind, Kind::Agent(_)) { object.handed_over().0 } else { object.0 }
    }

    fn service(&self, at: usize) -> Value {
        let plain = service(&format!("{NAMESPACE}/web"), &self.cluster_ip(at));
        self.labelled(self.node_port(at).into_iter().fold(plain, Object::node_port))
    }

    fn slice(&self, at: usize) -> Value {
        self.labelled(slice(&format!("{NAMESPACE}/web"), &[format!("{} n1", self.pod(at).1)]))
    }

    pub fn begin(&self) {
        self.api.put(self.slice(1));
        if self.change == Change::Endpoint {
            self.api.put(self.service(0));
        }
        self.proxy.settle();
    }

    /// One write to the API server.
    pub fn make(&self, at: usize) {
        let (method, object) = match self.change {
            Change::Endpoint => ("PUT", self.slice(at)),
            _ => ("POST", self.service(at)),
        };
        let (collection, path) = paths(&object);
        self.api
            .request(method, if method == "PUT" { &path } else { &collection }, &object)
            .unwrap();
    }

    /// Deletes a Service that was new.
    pub fn undo(&self, at: usize) {
        if self.change != Change::Endpoint {
            self.api.delete(self.service(at));
        }
        self.proxy.settle();
    }

    pub fn end(&self) {
        [self.service(0), self.slice(0)].into_iter().for_each(|object| self.api.delete(object));
        self.proxy.settle();
    }
}

/// A new Service's cost has that of its deletion too.
pub fn report_costs(api: &Api, proxy: &Proxy) {
    let count = setting("CHANGES", 30);
    for change in Change::ALL {
        let series = Series { api, proxy, change };
        series.begin();
        let bytes = || proxy.metric("host_rule_bytes_total");
        let (sent, cpu) = (bytes(), proxy.own().cpu_seconds());
        for at in 0..count {
            series.make(at);
            proxy.settle();
            series.undo(at);
        }
        let each = |total: f64| total / count as f64;
        report(&format!("{change:?}: CPU, ms"), [each(proxy.own().cpu_seconds() - cpu) * 1e3]);
        if let Some((before, after)) = sent.zip(bytes()) {
            report(&format!("{change:?}: bytes to nft"), [each(after - before)]);
        }
        series.end();
    }
}
