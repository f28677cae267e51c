//! A node's sums as Prometheus metrics.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::text::encode_registry;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::registry::Registry;

use crate::rpc::traffic::{Counts, Traffic};
use crate::util::Name;
use crate::util::metrics::PREFIX;

/// Stands for the ports that the node has no room for. No Service can have this name.
const OVERFLOW: &str = "(others)";

struct PortMetric {
    name: &'static str,
    help: &'static str,
    value: fn(&Counts) -> u64,
}

const PORT_METRICS: [PortMetric; 4] = [
    PortMetric {
        name: "service_connections",
        help: "New connections to a Service's port that this node served or rejected.",
        value: |counts| counts.connections,
    },
    PortMetric {
        name: "service_rejected_connections",
        help: "Those of them that were rejected for lack of a backend.",
        value: |counts| counts.rejected,
    },
    PortMetric {
        name: "service_packets",
        help: "Packets that clients sent to a Service's port through this node.",
        value: |counts| counts.packets,
    },
    PortMetric {
        name: "service_bytes",
        help: "The size of those packets.",
        value: |counts| counts.bytes,
    },
];

/// The sums in OpenMetrics' text, without its last line.
pub fn encode(traffic: Arc<Traffic>) -> Result<Bytes, fmt::Error> {
    let mut registry = Registry::with_prefix(PREFIX);
    registry.register_collector(Box::new(TrafficMetrics(traffic)));
    let mut text = String::new();
    encode_registry(&mut text, &registry)?;
    Ok(text.into())
}

#[derive(Debug)]
struct TrafficMetrics(Arc<Traffic>);

impl Collector for TrafficMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Traffic { ports, backends, overflow, .. } = &*self.0;
        let mut labelled = Vec::new();
        for (port, counts) in ports {
            labelled.push((labels(&port.service, ("port", port.label())), counts));
        }
        if *overflow != Counts::default() {
            labelled.push((labels(&Name::global(OVERFLOW), ("port", String::new())), overflow));
        }
        for PortMetric { name, help, value } in PORT_METRICS {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            for (labels, counts) in &labelled {
                ConstCounter::new(value(counts)).encode(family.encode_family(labels)?)?;
            }
        }

        let name = "service_backend_connections";
        let help = "New connections that this node gave to one backend of a Service.";
        let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
        for ((service, backend), &connections) in backends {
            let labels = labels(service, ("backend", backend.to_string()));
            ConstCounter::new(connections).encode(family.encode_family(&labels)?)?;
        }
        Ok(())
    }
}

/// The labels `namespace` and `service` are taken, since Prometheus gives those of the agent's own pod.
fn labels(service: &Name, last: (&'static str, String)) -> [(&'static str, String); 3] {
    [
        ("service_namespace", service.namespace.to_string()),
        ("service_name", service.name.to_string()),
        last,
    ]
}
