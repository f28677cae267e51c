//! What the agent counts, and the HTTP port that tells it along with its health.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::http::StatusCode;
use axum::routing::get;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio_util::task::AbortOnDropHandle;

use crate::cluster::Name;
use crate::listen::Listen;
use crate::nbdb::Outcome;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves for as long as it lives.
pub type Server = AbortOnDropHandle<std::io::Result<()>>;

pub type Labelled<M> = Family<[(&'static str, String); 1], M>;

macro_rules! metrics {
    ($($field:ident: $type:ty $(= $new:expr)?, $name:literal, $help:literal;)*) => {
        /// Clones share their values.
        #[derive(Clone)]
        pub struct Metrics {$(pub $field: $type,)*}

        impl Default for Metrics {
            fn default() -> Self {
                Self {$($field: metrics!(@new $($new)?),)*}
            }
        }

        impl Metrics {
            fn registry(&self) -> Registry {
                let mut registry = Registry::with_prefix("ovn_nb_agent");
                $(registry.register($name, $help, self.$field.clone());)*
                registry
            }
        }
    };
    (@new) => { Default::default() };
    (@new $new:expr) => { $new };
}

metrics! {
    ready: Gauge, "ready", "1 while /readyz succeeds";
    writer: Gauge, "writer", "1 while this agent is the writer of its NB";
    leader: Gauge, "leader", "1 while this agent leads the cluster role";
    connections: Counter, "nb_connections", "Connections made to NB";
    programming: Histogram = seconds(), "programming_duration_seconds",
        "From an EndpointSlice's trigger time to the NB commit";
    transactions: Labelled<Counter>, "transactions", "Transactions, by outcome";
    transaction_time: Histogram = seconds(), "transaction_duration_seconds",
        "From sending a transaction to its reply";
    operations: Counter, "operations", "Changes to rows and references that were sent";
    sent: Counter, "transaction_bytes", "The size of the transactions sent";
    decisions: Counter, "decisions", "Times that an owner's rows were worked out and compared";
    queue_depth: Gauge, "queue_depth", "Owners that wait to be looked at";
    failing: Gauge, "failing_owners", "Owners whose rows NB keeps refusing";
    drift_repairs: Counter, "drift_repairs", "Repairs of rows that something else had changed";
    failovers: Counter, "failovers", "Times that an egress host or an announcer lost its duty";
    vacancies: Gauge, "vacancies", "Egress services and addresses that no node can take";
    pool_size: Labelled<Gauge>, "pool_addresses", "A pool's addresses";
    pool_used: Labelled<Gauge>, "pool_used_addresses", "A pool's addresses that are held";
}

fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, 17))
}

impl Metrics {
    pub fn transaction(&self, outcome: &Outcome, operations: usize, bytes: u64, took: Duration) {
        let outcome = match outcome {
            Outcome::Committed => "committed",
            Outcome::Refused(_) => "refused",
            Outcome::Fenced => "fenced",
            Outcome::Unknown(_) => "unknown",
        };
        self.transactions.get_or_create(&[("outcome", outcome.into())]).inc();
        self.transaction_time.observe(took.as_secs_f64());
        self.operations.inc_by(operations as u64);
        self.sent.inc_by(bytes);
    }

    pub fn set_pools(&self, usage: &BTreeMap<&Name, (i64, i64)>) {
        self.pool_size.clear();
        self.pool_used.clear();
        for (pool, &(total, used)) in usage {
            let labels = [("pool", pool.to_string())];
            self.pool_size.get_or_create(&labels).set(total);
            self.pool_used.get_or_create(&labels).set(used);
        }
    }

    /// Drops what only the leader of the cluster role can know.
    pub fn forget_cluster(&self) {
        self.set_pools(&BTreeMap::new());
        self.vacancies.set(0);
    }

    /// Serves `/metrics`, `/healthz` and `/readyz`. They share the agent's one thread, so any
    /// answer shows that it is not stuck.
    pub fn serve(&self, address: Listen) -> anyhow::Result<Server> {
        let (registry, ready) = (Arc::new(self.registry()), self.ready.clone());
        let metrics = move || async move {
            let mut text = String::new();
            let encoded = prometheus_client::encoding::text::encode(&mut text, &registry);
            encoded
                .map(|()| ([("content-type", OPEN_METRICS)], text))
                .or(Err(StatusCode::INTERNAL_SERVER_ERROR))
        };
        let readiness = move || async move {
            match ready.get() {
                0 => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
                _ => (StatusCode::OK, "ok\n"),
            }
        };
        let routes = axum::Router::new()
            .route("/metrics", get(metrics))
            .route("/readyz", get(readiness))
            .route("/healthz", get(async || "ok\n"));
        let listener = address
            .open()
            .with_context(|| format!("cannot listen on {address}; change --listen"))?;
        tracing::info!("serving health and metrics on {}", listener.local_addr()?);
        Ok(AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, routes).into_future())))
    }
}
