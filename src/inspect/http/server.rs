//! Answers questions, within bounds, for callers that have the [`Access`] for them.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Context;
use axum::extract::{self, ConnectInfo, Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::connections::{Scope, ThisNode};
use super::host::host_listings;
use super::listener::{DualListener, Transport};
use crate::inspect::check::Audit;
use crate::inspect::connectivity::NodeReport;
use crate::inspect::explain::{self, Explanation};
use crate::kube::{Client, RequestError};
use crate::node::{Asker, Questions, TrafficReport, TrafficRequest};
use crate::rpc::protocol::{Access, Answer, ConfirmQuery, Dump, Status, TOKEN_HEADER};
use crate::services::hand_over::{Confirmation, Inquiry, Question, Unconfirmed};
use crate::settings::Settings;
use crate::util::Name;
use crate::util::listen::Listen;
use crate::util::metrics::Metrics;
use crate::writer::inspection::{Inspection, Query};

const MAX_CONCURRENT_REQUESTS: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(8);
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(4);
const REVIEW_CACHE_TTL: Duration = Duration::from_secs(60);
/// An agent that is about to confirm keeps the question open for this long, so as to be asked once.
const CONFIRM_WAIT: Duration = Duration::from_secs(2);
const CONFIRM_POLL: Duration = Duration::from_millis(250);
const MAX_BYTES: usize = 4 << 20;
const MAX_DUMP_BYTES: usize = 128 << 20;
const MAX_SERVICES: usize = 20;
const MAX_FINDINGS: usize = 200;

struct Server {
    client: Client,
    queries: mpsc::Sender<Query>,
    about_rules: mpsc::Sender<Inquiry>,
    about_traffic: mpsc::Sender<TrafficRequest>,
    node: Option<ThisNode>,
    flags: BTreeMap<String, String>,
    given_settings: BTreeMap<String, String>,
    /// A connectivity test holds this, so that two together do not pass the limit on the rate.
    connecting: Semaphore,
    metrics: Metrics,
    permits: Semaphore,
    reviews: Semaphore,
    /// The digests of the tokens that have passed a review, each with the time of that review.
    reviewed: Mutex<HashMap<(Vec<u8>, Access), Instant>>,
}

/// An error in the form of the API server's own, which its clients know how to show.
struct Refusal(StatusCode, String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self(code, message) = self;
        let status = json!({"kind": "Status", "status": "Failure", "code": code.as_u16(), "message": message});
        (code, Json(status)).into_response()
    }
}

/// The questions that a process's loops must answer.
pub struct Loops {
    pub queries: mpsc::Receiver<Query>,
    /// Only a node agent gets these.
    pub for_node: Questions,
    _server: Option<AbortOnDropHandle<std::io::Result<()>>>,
}

/// Serves the answers, the metrics and the health checks, on the thread that makes the decisions.
pub fn serve(
    address: Option<Listen>,
    node: Option<ThisNode>,
    client: &Client,
    settings: &Settings,
    given_settings: BTreeMap<String, String>,
    metrics: &Metrics,
) -> anyhow::Result<Loops> {
    let (query_sender, queries) = mpsc::channel(MAX_CONCURRENT_REQUESTS);
    let (rules_sender, about_rules) = mpsc::channel(MAX_CONCURRENT_REQUESTS);
    let (traffic_sender, about_traffic) = mpsc::channel(MAX_CONCURRENT_REQUESTS);
    let for_node = Questions { about_rules, about_traffic };
    let Some(address) = address else { return Ok(Loops { queries, for_node, _server: None }) };
    let server = Arc::new(Server {
        client: client.clone(),
        queries: query_sender,
        about_rules: rules_sender,
        about_traffic: traffic_sender,
        node,
        flags: settings.shared_flags(),
        given_settings,
        connecting: Semaphore::new(1),
        metrics: metrics.clone(),
        permits: Semaphore::new(MAX_CONCURRENT_REQUESTS),
        reviews: Semaphore::new(MAX_CONCURRENT_REQUESTS),
        reviewed: Mutex::default(),
    });
    let allowing = |access| middleware::from_fn_with_state((server.clone(), access), authorize);
    let debugging = Router::new()
        .route("/v1/connect", get(connect))
        .route("/v1/dump", get(dump))
        .route_layer(allowing(Access::Debug));
    let routes = Router::new()
        .route("/v1/status", get(status))
        .route("/v1/check", get(check))
        .route("/v1/explain", get(explain))
        .route("/v1/confirm", get(confirm))
        .route("/v1/connections", get(connections))
        .route("/v1/traffic", get(traffic))
        .route_layer(allowing(Access::Read))
        .merge(debugging)
        .route("/metrics", get(scrape))
        .with_state(server)
        .merge(metrics.health_routes());
    let listener =
        address.open().with_context(|| format!("cannot listen on {address}; change --listen"))?;
    tracing::info!("serving health and metrics on {}", listener.local_addr()?);
    let service = routes.into_make_service_with_connect_info::<Transport>();
    let task = tokio::spawn(axum::serve(DualListener::new(listener)?, service).into_future());
    Ok(Loops { queries, for_node, _server: Some(AbortOnDropHandle::new(task)) })
}

async fn authorize(
    State((server, access)): State<(Arc<Server>, Access)>,
    ConnectInfo(transport): ConnectInfo<Transport>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    if transport != Transport::Tls {
        return Err(Refusal(StatusCode::FORBIDDEN, "the agent takes a token only over TLS".into()));
    }
    let unauthorized =
        || Refusal(StatusCode::UNAUTHORIZED, "the agent needs a token that is meant for it".into());
    let token = request.headers().get(TOKEN_HEADER).and_then(|header| header.to_str().ok());
    let token = token.filter(|token| !token.is_empty()).ok_or_else(unauthorized)?;
    let busy = |_| Refusal(StatusCode::TOO_MANY_REQUESTS, "the agent is answering others".into());
    // Reviews have their own permits, so that bad tokens cannot keep a known caller out.
    let review = if server.has_passed(token, access) {
        Ok(Some(true))
    } else {
        let _permit = server.reviews.try_acquire().map_err(busy)?;
        server.review(token, access).await
    };
    match review {
        Ok(Some(true)) => {
            let _permit = server.permits.try_acquire().map_err(busy)?;
            Ok(next.run(request).await)
        }
        Ok(Some(false)) => {
            let (verb, resource) = access.right();
            Err(Refusal(
                StatusCode::FORBIDDEN,
                format!("the token's account may not {verb} {resource}"),
            ))
        }
        Ok(None) => Err(unauthorized()),
        Err(_) => Err(Refusal(
            StatusCode::SERVICE_UNAVAILABLE,
            "the agent cannot have the token reviewed".into(),
        )),
    }
}

impl Server {
    /// A token that has passed is not reviewed again for a while, which spares the API server two
    /// requests for each node and question.
    fn has_passed(&self, token: &str, access: Access) -> bool {
        let Ok(mut reviewed) = self.reviewed.lock() else { return false };
        reviewed.retain(|_, passed| passed.elapsed() < REVIEW_CACHE_TTL);
        reviewed.contains_key(&(Sha256::digest(token).to_vec(), access))
    }

    /// Whether the token's account has this access, or `None` if the token is not meant for the agent.
    async fn review(&self, token: &str, access: Access) -> Result<Option<bool>, RequestError> {
        let may_ask = self.client.may_bearer(token, access.right()).await?;
        if may_ask == Some(true)
            && let Ok(mut reviewed) = self.reviewed.lock()
        {
            reviewed.insert((Sha256::digest(token).to_vec(), access), Instant::now());
        }
        Ok(may_ask)
    }

    /// Asks the loop that writes NB, and on a node also the one that writes the host's rules.
    async fn confirm(&self, question: &Question) -> Result<Answer<Unconfirmed>, String> {
        let (reply, answer) = oneshot::channel();
        let query = Query::Confirm(Inquiry { question: question.clone(), reply });
        let Confirmation { nodes, mut unconfirmed } =
            ask(&self.queries, query, answer, "NB").await?;
        if self.node.is_some() {
            let (reply, answer) = oneshot::channel();
            let inquiry = Inquiry { question: question.clone(), reply };
            let mut all = ask(&self.about_rules, inquiry, answer, "its rules").await?.unconfirmed;
            all.append(&mut unconfirmed);
            unconfirmed = all;
        }
        Ok(Answer { nodes, body: unconfirmed })
    }

    async fn traffic(&self, asker: Asker) -> Result<TrafficReport, String> {
        if self.node.is_none() || self.metrics.is_uninstalled() {
            return Err("it counts no traffic".into());
        }
        let (reply, answer) = oneshot::channel();
        ask(&self.about_traffic, TrafficRequest { asker, reply }, answer, "its counters").await
    }

    /// Runs `look` in the loop that owns the state and the NB cache.
    async fn inspect<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Inspection) -> Result<T, String> + Send + 'static,
    ) -> Result<Answer<T>, String> {
        let (sender, answer) = oneshot::channel();
        let query = Query::Inspect(Box::new(move |inspection| {
            let answer = inspection.and_then(|inspection| {
                let nodes =
                    inspection.view.topology.nodes.iter().map(|node| node.name.clone()).collect();
                Ok(Answer { nodes, body: look(&inspection)? })
            });
            sender.send(answer).ok();
        }));
        ask(&self.queries, query, answer, "NB").await
    }
}

/// Sends a loop a question, and waits for its answer unless that loop is held up by `subject`.
async fn ask<Q, A>(
    to: &mpsc::Sender<Q>,
    question: Q,
    answer: oneshot::Receiver<Result<A, String>>,
    subject: &str,
) -> Result<A, String> {
    let exchange = async {
        let sent = to.send(question).await.ok();
        sent.and(answer.await.ok())
    };
    match tokio::time::timeout(TIMEOUT, exchange).await {
        Ok(Some(answer)) => answer,
        Ok(None) | Err(_) => Err(format!("it is still waiting for {subject}")),
    }
}

fn respond(answer: Result<Answer<impl Serialize>, String>) -> Result<Response, Refusal> {
    respond_within(MAX_BYTES, answer)
}

fn respond_within(
    max_bytes: usize,
    answer: Result<Answer<impl Serialize>, String>,
) -> Result<Response, Refusal> {
    let unavailable = |why| Refusal(StatusCode::SERVICE_UNAVAILABLE, why);
    let text = json!(answer.map_err(unavailable)?).to_string();
    if text.len() > max_bytes {
        return Err(unavailable(format!("its answer passes the limit of {max_bytes} bytes")));
    }
    Ok(([("content-type", "application/json")], text).into_response())
}

async fn status(State(server): State<Arc<Server>>) -> Result<Response, Refusal> {
    let look = |Inspection { view, schema_notes }: &Inspection| {
        let rerouted = view.topology.rerouted_by_ovnkube.iter().take(MAX_SERVICES);
        Ok(Status {
            schema_notes: schema_notes.to_vec(),
            rerouted_by_ovnkube: rerouted.cloned().collect(),
            ejections: (&view.state.liveness).into(),
            ..Status::default()
        })
    };
    let failed = |why| Answer {
        nodes: Vec::new(),
        body: Status { problem: Some(why), ..Status::default() },
    };
    let mut answer = server.inspect(look).await.unwrap_or_else(failed);
    answer.body.version = env!("CARGO_PKG_VERSION").into();
    answer.body.flags = server.flags.clone();
    answer.body.is_uninstalled = server.metrics.is_uninstalled();
    respond(Ok(answer))
}

async fn check(State(server): State<Arc<Server>>) -> Result<Response, Refusal> {
    let audit = |inspection: &Inspection| {
        if inspection.view.topology.nodes.is_empty() {
            return Ok(Audit::default());
        }
        Ok(Audit::new(inspection.view).truncated(MAX_FINDINGS))
    };
    respond(server.inspect(audit).await)
}

async fn connections(State(server): State<Arc<Server>>) -> Result<Response, Refusal> {
    let count = async {
        let ThisNode { name, ovs } = server.node.as_ref().ok_or("it is no node agent")?;
        let name = name.clone();
        let look = move |Inspection { view, .. }: &Inspection| {
            Ok(Scope::new(&name, view.state, view.egress))
        };
        let Answer { nodes, body: scope } = server.inspect(look).await?;
        let body = scope.count(ovs).await.map_err(|error| format!("{error:#}"))?;
        Ok(Answer { nodes, body })
    };
    respond(count.await)
}

#[derive(Deserialize)]
struct Watched {
    namespace: Option<String>,
}

async fn traffic(
    State(server): State<Arc<Server>>,
    query: extract::Query<Watched>,
) -> Result<Response, Refusal> {
    let answer = |TrafficReport { traffic, .. }| {
        let body = match &query.namespace {
            Some(namespace) => traffic.in_namespace(namespace).into(),
            None => traffic,
        };
        Answer { nodes: Vec::new(), body }
    };
    respond(server.traffic(Asker::Top).await.map(answer))
}

/// The other metrics tell of a node agent that is held up, so they do not wait long for its counters.
async fn scrape(State(server): State<Arc<Server>>) -> Response {
    let report = tokio::time::timeout(SCRAPE_TIMEOUT, server.traffic(Asker::Scrape)).await;
    server
        .metrics
        .scrape(report.ok().and_then(Result::ok).map(|report| report.metrics).unwrap_or_default())
}

#[derive(Deserialize)]
struct Tested {
    service: String,
}

async fn connect(
    State(server): State<Arc<Server>>,
    query: extract::Query<Tested>,
) -> Result<Response, Refusal> {
    let malformed = |hint: &str| Refusal(StatusCode::BAD_REQUEST, hint.into());
    let service: Name = query.service.parse().map_err(malformed)?;
    let test = async {
        let node = server.node.as_ref().ok_or("it is no node agent")?.name.clone();
        let _permit = server
            .connecting
            .try_acquire()
            .map_err(|_| "it is busy with another connectivity test")?;
        let plan =
            move |inspection: &Inspection| NodeReport::plan(inspection.view, &node, &service);
        let Answer { nodes, body: planned } = server.inspect(plan).await?;
        Ok(Answer { nodes, body: planned.run().await })
    };
    respond(test.await)
}

/// An agent that has lost its NB still gives the rest.
async fn dump(State(server): State<Arc<Server>>) -> Result<Response, Refusal> {
    let look = |Inspection { view, .. }: &Inspection| {
        Ok(Dump {
            ejections: (&view.state.liveness).into(),
            nb: view.cache.to_json(),
            ..Dump::default()
        })
    };
    let mut answer = server.inspect(look).await.unwrap_or_default();
    answer.body.version = env!("CARGO_PKG_VERSION").into();
    answer.body.settings = server.given_settings.clone();
    if server.node.is_some() {
        answer.body.host = host_listings().await;
    }
    respond_within(MAX_DUMP_BYTES, Ok(answer))
}

#[derive(Deserialize)]
struct About {
    about: String,
    /// The only node whose clients the answer is for.
    node: Option<String>,
}

async fn explain(
    State(server): State<Arc<Server>>,
    query: extract::Query<About>,
) -> Result<Response, Refusal> {
    let question: explain::Question =
        query.about.parse().map_err(|why: &str| Refusal(StatusCode::BAD_REQUEST, why.into()))?;
    let look = move |inspection: &Inspection| {
        if question.services(inspection.view.state).len() > MAX_SERVICES {
            return Err(format!("more than {MAX_SERVICES} Services have that address; add a port"));
        }
        let node = query.node.as_ref().and_then(|node| inspection.view.topology.position(node));
        Ok(Explanation::new(inspection.view, &question, node, false))
    };
    respond(server.inspect(look).await)
}

async fn confirm(
    State(server): State<Arc<Server>>,
    query: extract::Query<ConfirmQuery>,
) -> Result<Response, Refusal> {
    let question = query.decode().map_err(|why| Refusal(StatusCode::BAD_REQUEST, why.into()))?;
    let asked = Instant::now();
    loop {
        let answer = server.confirm(&question).await;
        let is_confirmed = answer.as_ref().is_ok_and(|answer| answer.body.is_empty());
        if is_confirmed || asked.elapsed() >= CONFIRM_WAIT {
            return respond(answer);
        }
        tokio::time::sleep(CONFIRM_POLL).await;
    }
}
