//! The Services that live through the chaos. Each has pods of its own, so an answer tells whose it is.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::lab::*;
use crate::support::*;

pub const NODES: usize = 5;
pub const POOL_RANGES: [&str; 2] = ["192.0.2.100-192.0.2.119", "2001:db8::100-2001:db8::119"];
/// The outside host's second addresses, which no source range has.
pub const BARRED: &str = "192.0.2.2 2001:db8::2";
/// The outside host's addresses towards `far`. Only the egress service's pods send there.
pub const MAIL_SERVER: &str = "198.18.9.1 2001:db8:9::1";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Service {
    Open,
    /// With `externalTrafficPolicy: Local` and affinity.
    Local,
    /// On another port of the `Local` one's addresses.
    Sharer,
    /// With direct server return, and a source range in IPv4 only.
    Guarded,
    /// A fail-closed egress service.
    Mail,
    /// It comes and goes, has source ranges from the start, and is never handed over.
    Passing,
}

impl Service {
    /// In the order in which they are made.
    pub const LASTING: [Self; 5] =
        [Self::Open, Self::Local, Self::Sharer, Self::Guarded, Self::Mail];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn pods(self) -> &'static [&'static str] {
        match self {
            Self::Open => &["p1a", "p2a"],
            Self::Local => &["p3a", "p4a"],
            Self::Sharer => &["p5a"],
            Self::Guarded => &["p1b", "p2b"],
            Self::Mail => &["p3b", "p4b"],
            Self::Passing => &["p5b"],
        }
    }

    /// The lowest addresses of the pool are free, so a Service that were allocated afresh would move.
    pub fn addresses(self) -> String {
        let host = 110 + if self == Self::Sharer { Self::Local } else { self } as u8;
        format!("192.0.2.{host} 2001:db8::{host}")
    }

    pub fn cluster_ips(self) -> String {
        format!("10.96.0.{0} fd96::{0}", 110 + self as u8)
    }

    pub fn port(self) -> u16 {
        if self == Self::Sharer { 81 } else { 80 }
    }

    /// As it is made: it asks for its addresses.
    pub fn object(self) -> Object {
        let object = (service(&self.name(), &self.cluster_ips()).in_pool("lan"))
            .annotate("ovn-nb-agent/load-balancer-ips", &self.addresses().replace(' ', ","))
            .set("spec.ports", json!([{"port": self.port(), "targetPort": 8080}]))
            .set("spec.selector.chaos", self.name());
        let shared = |object: Object| {
            object.annotate("service.antrea.io/allow-shared-load-balancer-ip", "true")
        };
        let restricted =
            |object: Object| object.set("spec.loadBalancerSourceRanges", ["192.0.2.1/32"]);
        match self {
            Self::Open => object.handed_over(),
            Self::Local => shared(object).local().affinity(5).handed_over(),
            Self::Sharer => shared(object).handed_over(),
            Self::Guarded => {
                restricted(object).annotate("ovn-nb-agent/forwarding-mode", "dsr").handed_over()
            }
            Self::Mail => {
                object.egress(&[]).annotate("ovn-nb-agent/egress-fail-closed", "true").handed_over()
            }
            Self::Passing => restricted(object),
        }
    }
}

pub fn node_of(pod: &str) -> usize {
    pod[1..2].parse().unwrap()
}

pub fn install(lab: &Lab) {
    crate::doctor::register_agents(lab);
    let everyone = Service::LASTING.into_iter().chain([Service::Passing]);
    let label = |service: Service| {
        format!(
            "kubectl label --overwrite pods {} chaos={}",
            service.pods().join(" "),
            service.name()
        )
    };
    sh("outside", &everyone.map(label).join("; "));
    let services = Service::LASTING.map(|service| service.object().0);
    lab.apply(all![pool("lan", &POOL_RANGES), services]);
    for service in Service::LASTING {
        let stored = || -> Value { lab.get(&format!("service {}", service.name())) };
        becomes(service.addresses(), || ingress_ips(&stored()));
    }
    lab.kubectl("annotate services open guarded mail ovn-nb-agent/load-balancer-ips-");
}
