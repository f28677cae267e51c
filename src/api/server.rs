//! Answers questions, read-only and bounded, for callers that may list Services.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{self, Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::protocol::{Answer, Status, TOKEN_HEADER};
use crate::agent::inspection::{Inspection, Query};
use crate::base::metrics::Metrics;
use crate::base::settings::Settings;
use crate::k8s::Client;
use crate::report::check::Audit;
use crate::report::explain::{Explanation, Question};
use crate::rows::Work;

const AT_ONCE: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(8);
const MOST_BYTES: usize = 4 << 20;
const MOST_SERVICES: usize = 20;
const MOST_FINDINGS: usize = 200;

struct Server {
    client: Client,
    queries: mpsc::Sender<Query>,
    flags: BTreeMap<String, String>,
    metrics: Metrics,
    turns: Semaphore,
}

/// An error in the form of the API server's own, which its clients know how to show.
struct Refusal(StatusCode, String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self(code, message) = self;
        (code, Json(json!({"kind": "Status", "status": "Failure", "code": code.as_u16(), "message": message}))).into_response()
    }
}

/// The routes, and the queries that the process must answer for them.
pub fn routes(
    client: Client,
    settings: &Settings,
    metrics: Metrics,
) -> (Router, mpsc::Receiver<Query>) {
    let (queries, receiver) = mpsc::channel(AT_ONCE);
    let server = Arc::new(Server {
        client,
        queries,
        flags: settings.shared_flags(),
        metrics,
        turns: Semaphore::new(AT_ONCE),
    });
    let routes = Router::new()
        .route("/v1/status", get(status))
        .route("/v1/check", get(check))
        .route("/v1/explain", get(explain))
        .route_layer(middleware::from_fn_with_state(server.clone(), authorize));
    (routes.with_state(server), receiver)
}

async fn authorize(
    State(server): State<Arc<Server>>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let unknown =
        || Refusal(StatusCode::UNAUTHORIZED, "the agent needs a token that is meant for it".into());
    let token = request.headers().get(TOKEN_HEADER).and_then(|it| it.to_str().ok());
    let token = token.filter(|it| !it.is_empty()).ok_or_else(unknown)?;
    let busy = |_| Refusal(StatusCode::TOO_MANY_REQUESTS, "the agent is answering others".into());
    let _turn = server.turns.try_acquire().map_err(busy)?;
    match server.client.may_bearer(token, ("list", "services")).await {
        Ok(Some(true)) => Ok(next.run(request).await),
        Ok(Some(false)) => {
            Err(Refusal(StatusCode::FORBIDDEN, "the token's account may not list Services".into()))
        }
        Ok(None) => Err(unknown()),
        Err(_) => Err(Refusal(
            StatusCode::SERVICE_UNAVAILABLE,
            "the agent cannot have the token reviewed".into(),
        )),
    }
}

impl Server {
    async fn inspect<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Inspection) -> Result<T, String> + Send + 'static,
    ) -> Result<Answer<T>, String> {
        let (sender, answer) = oneshot::channel();
        let query: Query = Box::new(move |inspection| {
            let answer = inspection.and_then(|it| {
                let nodes = it.view.topology.nodes.iter().map(|node| node.name.clone()).collect();
                Ok(Answer { nodes, body: look(&it)? })
            });
            sender.send(answer).ok();
        });
        let ask = async { self.queries.send(query).await.ok().and(answer.await.ok()) };
        let answer = tokio::time::timeout(TIMEOUT, ask).await.ok().flatten();
        answer.unwrap_or_else(|| Err("it is still waiting for NB".into()))
    }
}

fn respond(answer: Result<Answer<impl Serialize>, String>) -> Result<Response, Refusal> {
    let unavailable = |why| Refusal(StatusCode::SERVICE_UNAVAILABLE, why);
    let text = json!(answer.map_err(unavailable)?).to_string();
    match text.len() <= MOST_BYTES {
        true => Ok(([("content-type", "application/json")], text).into_response()),
        false => Err(unavailable(format!("its answer passes the limit of {MOST_BYTES} bytes"))),
    }
}

async fn status(State(server): State<Arc<Server>>) -> Result<Response, Refusal> {
    let look = |Inspection { view, schema_notes }: &Inspection| {
        let owners = view.cache.owners().into_iter().map(Work::of);
        Ok(Status {
            schema_notes: schema_notes.to_vec(),
            services_with_rows: owners.filter(|work| work.service().is_some()).count(),
            rerouted_by_ovnkube: view
                .topology
                .rerouted_by_ovnkube
                .iter()
                .take(MOST_SERVICES)
                .cloned()
                .collect(),
            ..Status::default()
        })
    };
    let failed = |why| Answer {
        nodes: Vec::new(),
        body: Status { problem: Some(why), ..Status::default() },
    };
    let mut answer = server.inspect(look).await.unwrap_or_else(failed);
    (answer.body.version, answer.body.flags) =
        (env!("CARGO_PKG_VERSION").into(), server.flags.clone());
    answer.body.host_frontends = server.metrics.host_frontends.get() as usize;
    respond(Ok(answer))
}

async fn check(State(server): State<Arc<Server>>) -> Result<Response, Refusal> {
    let audit = |it: &Inspection| match it.view.topology.nodes.is_empty() {
        true => Ok(Audit::default()),
        false => Ok(Audit::of(it.view).cut_to(MOST_FINDINGS)),
    };
    respond(server.inspect(audit).await)
}

#[derive(Deserialize)]
struct About {
    about: String,
}

async fn explain(
    State(server): State<Arc<Server>>,
    query: extract::Query<About>,
) -> Result<Response, Refusal> {
    let question: Question =
        query.about.parse().map_err(|why: &str| Refusal(StatusCode::BAD_REQUEST, why.into()))?;
    let look = move |it: &Inspection| match question.services(it.view.state).len() {
        ..=MOST_SERVICES => Ok(Explanation::of(it.view, &question, None, false)),
        _ => Err(format!("more than {MOST_SERVICES} Services have that address; add a port")),
    };
    respond(server.inspect(look).await)
}
