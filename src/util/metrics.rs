//! What the agent counts, and the HTTP port that tells it along with its health.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use bytes::Bytes;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::time::Instant;

use super::Name;

/// `/healthz` fails once a loop has been held up for this long.
const STUCK_AFTER: Duration = Duration::from_secs(60);

pub const PREFIX: &str = "ovn_nb_agent";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub type Labelled<M> = Family<[(&'static str, String); 1], M>;

macro_rules! metrics {
    ($($field:ident: $type:ty $(= $new:expr)?, $name:literal, $help:literal;)*) => {
        /// Clones share their values.
        #[derive(Clone)]
        pub struct Metrics {
            $(pub $field: $type,)*
            health: Arc<Mutex<Health>>,
        }

        impl Default for Metrics {
            fn default() -> Self {
                Self {$($field: metrics!(@new $($new)?),)* health: Arc::default()}
            }
        }

        impl Metrics {
            fn registry(&self) -> Registry {
                let mut registry = Registry::with_prefix(PREFIX);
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
    programmed: Gauge, "programmed_services", "The Services that have load balancers in this NB";
    misses: Labelled<Counter>, "misses", "Packets that met the trap of an idle or cold Service, by outcome";
    miss_time: Histogram = seconds(), "miss_duration_seconds",
        "From a Service's first trapped packet until its flows are in place";
    throttled: Gauge, "throttled_clients", "The clients that reach for too many cold Services at once";
    failovers: Counter, "failovers", "Times that an egress host or an announcer was replaced";
    vacancies: Gauge, "vacancies", "Egress services and addresses that no node can take";
    waiting_hand_overs: Gauge, "waiting_hand_overs", "Services whose hand-over or hand-back a node holds up";
    overdue_hand_backs: Labelled<Gauge>, "overdue_hand_backs",
        "Services that keep their rows or rules because ovnkube is late to serve them";
    pool_size: Labelled<Gauge>, "pool_addresses", "A pool's addresses";
    pool_used: Labelled<Gauge>, "pool_used_addresses", "A pool's addresses that are held";
    dropped_events: Counter, "dropped_events", "Events that were dropped from a full queue";
    watch_renewed: Labelled<Gauge>, "watch_renewed_timestamp_seconds",
        "When the API server last answered the list or the watch of a kind";
    announced: Gauge, "announced_addresses", "The addresses that this node announces";
    host_frontends: Gauge, "host_frontends", "The addresses and ports in this node's rules";
    host_apply_time: Histogram = seconds(), "host_apply_duration_seconds",
        "The time to apply a change to this node's rules";
    host_rule_bytes: Counter, "host_rule_bytes", "The size of the commands that were given to nft";
    host_apply_failures: Counter, "host_apply_failures", "Failures to apply this node's rules";
    host_restorations: Counter, "host_restorations", "Times that this node's rules were restored after something else had changed them";
    traffic_read_failures: Counter, "traffic_read_failures", "Failures to read this node's traffic counters";
    ejected_nodes: Gauge, "ejected_nodes", "The nodes that this process has ejected";
    ejections: Counter, "ejections", "Times that this process has ejected a node";
    fenced: Gauge, "fenced", "1 while this node announces nothing, because it is cut off";
    refused_messages: Counter, "refused_messages", "Liveness messages that were forged, malformed or untimely";
}

fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, 17))
}

#[derive(Default)]
struct Health {
    /// Whether each part of the process is ready.
    parts: BTreeMap<&'static str, bool>,
    busy_since: Option<Instant>,
    is_uninstalled: bool,
}

impl Metrics {
    /// The process is ready while every part that has reported is.
    pub fn set_ready(&self, part: &'static str, is_ready: bool) {
        let Ok(mut health) = self.health.lock() else { return };
        health.parts.insert(part, is_ready);
        self.ready.set(health.parts.values().all(|&is_ready| is_ready).into());
    }

    /// Forgets the parts, which have all stopped, and says whether they have left nothing behind.
    pub fn set_uninstalled(&self, is_uninstalled: bool) {
        let Ok(mut health) = self.health.lock() else { return };
        *health = Health { is_uninstalled, ..Health::default() };
        self.ready.set(is_uninstalled.into());
        self.writer.set(0);
        self.leader.set(0);
    }

    pub fn is_uninstalled(&self) -> bool {
        self.health.lock().is_ok_and(|health| health.is_uninstalled)
    }

    /// Sets how many Services wait for ovnkube. `kept` says what they keep meanwhile: `rows` or `rules`.
    pub fn set_overdue_hand_backs(&self, kept: &str, services: usize) {
        self.overdue_hand_backs.get_or_create(&[("kept", kept.into())]).set(services as i64);
    }

    /// Says whether a loop is in the middle of work that must end soon.
    pub fn set_busy(&self, is_busy: bool) {
        let Ok(mut health) = self.health.lock() else { return };
        if !is_busy {
            health.busy_since = None;
        } else if health.busy_since.is_none() {
            health.busy_since = Some(Instant::now());
        }
    }

    pub fn is_stuck(&self) -> bool {
        let since = self.health.lock().ok().and_then(|health| health.busy_since);
        since.is_some_and(|since| since.elapsed() >= STUCK_AFTER)
    }

    /// Takes each pool's total and used addresses.
    pub fn set_pools<'a>(&self, usage: impl IntoIterator<Item = (&'a Name, i64, i64)>) {
        self.pool_size.clear();
        self.pool_used.clear();
        for (pool, total, used) in usage {
            let labels = [("pool", pool.to_string())];
            self.pool_size.get_or_create(&labels).set(total);
            self.pool_used.get_or_create(&labels).set(used);
        }
    }

    /// Drops what only the leader of the cluster role can know.
    pub fn forget_cluster(&self) {
        self.set_pools([]);
        self.vacancies.set(0);
    }

    /// The answer to a scrape, which starts with the encoded metrics of `more`. Those may be long, and are not copied.
    pub fn scrape(&self, more: Bytes) -> Response {
        let mut text = String::new();
        if prometheus_client::encoding::text::encode(&mut text, &self.registry()).is_err() {
            return StatusCode::INTERNAL_SERVER_ERROR.into_response();
        }
        let length = (more.len() + text.len()).to_string();
        let parts = futures::stream::iter([more, text.into()].map(Ok::<_, Infallible>));
        ([("content-type", OPEN_METRICS), ("content-length", &length)], Body::from_stream(parts))
            .into_response()
    }

    /// The routes `/healthz` and `/readyz`.
    pub fn health_routes(&self) -> axum::Router {
        let ready = self.ready.clone();
        let metrics = self.clone();
        let readiness = move || async move {
            match ready.get() {
                0 => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
                _ => (StatusCode::OK, "ok\n"),
            }
        };
        let liveness = move || async move {
            if metrics.is_stuck() {
                (StatusCode::SERVICE_UNAVAILABLE, "stuck\n")
            } else {
                (StatusCode::OK, "ok\n")
            }
        };
        axum::Router::new().route("/readyz", get(readiness)).route("/healthz", get(liveness))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_loop_is_stuck_once_it_has_been_busy_for_a_minute_without_a_break() {
        let metrics = Metrics::default();
        for (is_busy, is_stuck) in
            [(true, false), (false, false), (true, false), (true, true), (false, false)]
        {
            metrics.set_busy(is_busy);
            tokio::time::advance(STUCK_AFTER / 2).await;
            assert_eq!(metrics.is_stuck(), is_stuck);
        }
    }
}
