//! Patches on their way to the API server.
//!
//! Each patch names the version of the object that it was decided on, so a late one is refused.
//! An object gets no further patch until the watch shows what became of the last.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use serde_json::Value;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::object::Kind;
use super::{Client, EgressService, Name, Node, Pool, RequestError, Service, State};
use crate::nbdb::Text;
use crate::timing::{Backoff, sleep_until_some};

const AT_ONCE: usize = 32;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Target {
    Service(Name),
    EgressService(Name),
    Node(Name),
    Pool(Name),
}

#[derive(Debug, Clone)]
pub struct Write {
    pub target: Target,
    /// A merge patch. If it has a `status`, it goes to that subresource.
    pub patch: Value,
    /// The addresses that it gives to the target.
    pub grants: Vec<IpAddr>,
}

struct Flight {
    version: Text,
    grants: Vec<IpAddr>,
    backoff: Backoff,
    /// Set after a failure. Once it has passed, the target may be written again.
    retry: Option<Instant>,
    retry_noticed: bool,
    refusal: Option<RequestError>,
}

/// A request's target, the version that it named, and how it went.
type Ended = (Target, Text, Result<(), RequestError>);

pub struct Outbox {
    client: Client,
    flights: HashMap<Target, Flight>,
    requests: JoinSet<Ended>,
    /// Whether writes may be due that no change in the cluster will call for.
    stirred: bool,
    was_full: bool,
}

impl Write {
    pub fn new(target: Target, patch: Value) -> Self {
        Self { target, patch, grants: Vec::new() }
    }
}

type Resource = fn() -> ApiResource;

impl Target {
    /// The version of the object in `state`, and where it lives.
    fn locate<'a>(&'a self, state: &'a State) -> Option<(&'a Text, &'a Name, Resource)> {
        Some(match self {
            Self::Service(name) => {
                (&state.services.object(name)?.version, name, resource::<Service>)
            }
            Self::EgressService(name) => {
                (&state.egress_services.object(name)?.version, name, resource::<EgressService>)
            }
            Self::Node(name) => (&state.nodes.object(name)?.version, name, resource::<Node>),
            Self::Pool(name) => (&state.pools.object(name)?.version, name, resource::<Pool>),
        })
    }
}

fn resource<K: Kind>() -> ApiResource {
    ApiResource::from_gvk_with_plural(
        &GroupVersionKind::gvk(K::GROUP, K::VERSION, K::KIND),
        K::PLURAL,
    )
}

impl Outbox {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            flights: HashMap::new(),
            requests: JoinSet::new(),
            stirred: false,
            was_full: false,
        }
    }

    /// Forgets the writes whose objects have moved on, and says whether to decide again.
    pub fn settle(&mut self, state: &State) -> bool {
        let before = self.flights.len();
        self.flights.retain(|target, flight| {
            target.locate(state).is_some_and(|(version, ..)| *version == flight.version)
        });
        std::mem::take(&mut self.stirred) || self.flights.len() < before
    }

    /// The addresses that Services may have been given although the state does not show it yet.
    pub fn unseen_grants(&self) -> impl Iterator<Item = (&Name, IpAddr)> {
        let services = self.flights.iter().filter_map(|(target, flight)| match target {
            Target::Service(name) => Some((name, flight)),
            _ => None,
        });
        services
            .flat_map(|(name, flight)| flight.grants.iter().map(move |&address| (name, address)))
    }

    /// Whether the server has refused the last write to the target for good.
    pub fn is_refused(&self, target: &Target) -> bool {
        let code = self.flights.get(target).and_then(|flight| flight.refusal.as_ref()?.code);
        matches!(code, Some(400 | 403 | 422))
    }

    /// Sends a write unless an earlier one must be waited for.
    pub fn send(&mut self, Write { target, mut patch, grants }: Write, state: &State) {
        let Some((version, name, resource)) = target.locate(state) else { return };
        let waits = self
            .flights
            .get(&target)
            .is_some_and(|flight| flight.retry.is_none_or(|at| at > Instant::now()));
        self.was_full |= self.requests.len() >= AT_ONCE;
        if waits || self.requests.len() >= AT_ONCE {
            return;
        }
        let (version, name, resource) = (version.clone(), name.clone(), resource());
        let first = || Flight {
            version: version.clone(),
            grants: Vec::new(),
            backoff: RETRY,
            retry: None,
            retry_noticed: false,
            refusal: None,
        };
        let flight = self.flights.entry(target.clone()).or_insert_with(first);
        flight.retry = None;
        flight.grants.extend(
            grants.into_iter().filter(|new| !flight.grants.contains(new)).collect::<Vec<_>>(),
        );
        patch["metadata"]["resourceVersion"] = version.as_str().into();
        let client = self.client.clone();
        self.requests.spawn(async move {
            let outcome = timeout(REQUEST_TIMEOUT, request(&client, &resource, &name, patch)).await;
            let outcome = outcome.unwrap_or_else(|late| Err(kube::Error::Service(late.into())));
            (
                target,
                version,
                outcome.map_err(|error| {
                    client.explain(&format!("patch {} {name}", resource.kind), &error)
                }),
            )
        });
    }

    /// Waits until a request ends or a retry is due. Safe to cancel.
    pub async fn wake(&mut self) {
        let waiting = |flight: &Flight| flight.retry.filter(|_| !flight.retry_noticed);
        let alarm = self.flights.values().filter_map(waiting).min();
        tokio::select! {
            Some(Ok(ended)) = self.requests.join_next() => self.ended(ended),
            () = sleep_until_some(alarm) => self.notice_retries(),
        }
    }

    fn ended(&mut self, (target, version, outcome): Ended) {
        self.stirred |= std::mem::take(&mut self.was_full);
        let Some(flight) = self.flights.get_mut(&target).filter(|flight| flight.version == version)
        else {
            return;
        };
        // After a success or a conflict the watch brings a new version; the retry is a safeguard.
        let pause = match outcome {
            Err(error) if !matches!(error.code, Some(404 | 409)) => {
                if flight.refusal.as_ref() != Some(&error) {
                    tracing::warn!("{error}");
                }
                flight.refusal = Some(error);
                self.stirred = true;
                flight.backoff.next()
            }
            _ => REQUEST_TIMEOUT,
        };
        (flight.retry, flight.retry_noticed) = (Some(Instant::now() + pause), false);
    }

    fn notice_retries(&mut self) {
        let now = Instant::now();
        for flight in self.flights.values_mut() {
            flight.retry_noticed = flight.retry.is_some_and(|at| at <= now);
        }
        self.stirred = true;
    }
}

async fn request(
    client: &Client,
    resource: &ApiResource,
    name: &Name,
    patch: Value,
) -> kube::Result<()> {
    let api = match name.namespace.as_str() {
        "" => Api::<DynamicObject>::all_with(client.inner.clone(), resource),
        namespace => Api::namespaced_with(client.inner.clone(), namespace, resource),
    };
    let (parameters, of_status) = (PatchParams::default(), patch.get("status").is_some());
    // A strategic patch merges conditions by their type, but custom resources do not take one.
    let patch =
        if resource.group.is_empty() { Patch::Strategic(patch) } else { Patch::Merge(patch) };
    match of_status {
        true => api.patch_status(&name.name, &parameters, &patch).await.map(drop),
        false => api.patch(&name.name, &parameters, &patch).await.map(drop),
    }
}
