//! Patches on their way to the API server.
//!
//! Each patch names the version of the object that it was decided on, so a late one is refused.
//! An object gets no further patch until the watch shows what became of the last.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use kube::api::{
    self, Api, ApiResource, DeleteParams, DynamicObject, PatchParams, PostParams, Preconditions,
};
use serde_json::Value;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use crate::cluster::{Node, Service, State};
use crate::egress::api::EgressService;
use crate::kube::{CONFLICT, Client, ObjectEvent, RequestError, api_resource};
use crate::pools::api::metallb::IpAddressPool;
use crate::pools::api::metallb::frr::FrrConfiguration;
use crate::pools::api::{ExternalIpPool, Password, PasswordSecret};
use crate::util::timing::{Backoff, sleep_until_some};
use crate::util::{Name, Text};

const MAX_IN_FLIGHT: usize = 32;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));

const BAD_REQUEST: u16 = 400;
const FORBIDDEN: u16 = 403;
const NOT_FOUND: u16 = 404;
const UNPROCESSABLE: u16 = 422;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Target {
    Service(Name),
    EgressService(Name),
    Node(Name),
    Pool(Name),
    FrrConfiguration(Name),
    Secret(Name),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verb {
    /// The body is a merge patch. If it has a `status`, it goes to that subresource.
    Patch,
    /// The body is the whole object, which is created if the state does not have it.
    Put,
    Delete,
}

#[derive(Clone)]
pub struct Patch {
    pub target: Target,
    pub verb: Verb,
    pub body: Value,
    /// The addresses that the patch gives to the target.
    pub grants: Vec<IpAddr>,
    /// The Events to record once the patch has succeeded.
    pub events: Vec<ObjectEvent>,
}

/// An object that was patched at a version that the state still shows.
struct Pending {
    version: Text,
    grants: BTreeSet<IpAddr>,
    backoff: Backoff,
    progress: Progress,
    refusal: Option<RequestError>,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Sent,
    RetryAt(Instant),
    MayRetry,
}

/// A request that has ended.
struct Ended {
    target: Target,
    /// The version that the request named.
    version: Text,
    outcome: Result<Vec<ObjectEvent>, RequestError>,
}

/// The patches whose outcome the state does not show yet.
#[derive(Default)]
pub struct PendingPatches(HashMap<Target, Pending>);

pub struct Patcher {
    client: Client,
    /// The patches that have not been sent, each with the version that it was decided on.
    queue: VecDeque<(Patch, Text)>,
    pub pending: PendingPatches,
    requests: JoinSet<Ended>,
    /// Whether patches may be needed that no change in the cluster will call for.
    needs_decision: bool,
}

impl Patch {
    pub fn new(target: Target, body: Value) -> Self {
        Self { target, verb: Verb::Patch, body, grants: Vec::new(), events: Vec::new() }
    }
}

impl Target {
    /// The target's `resourceVersion`, which is empty for an object that is yet to be created.
    fn version<'a>(&self, state: &'a State) -> Option<&'a str> {
        Some(match self {
            Self::Service(name) => &state.services.object(name)?.version,
            Self::EgressService(name) => &state.egress_services.object(name)?.version,
            Self::Node(name) => &state.nodes.object(name)?.version,
            Self::Pool(name) => &state.pools.object(name)?.version,
            Self::Secret(name) => {
                state.metallb.secrets.object(name).map_or("", |object| &object.version)
            }
            Self::FrrConfiguration(name) => {
                state.metallb.frr_configurations.object(name).map_or("", |object| &object.version)
            }
        })
    }

    fn locate(&self) -> (ApiResource, &Name) {
        match self {
            Self::Service(name) => (api_resource::<Service>(), name),
            Self::EgressService(name) => (api_resource::<EgressService>(), name),
            Self::Node(name) => (api_resource::<Node>(), name),
            Self::Pool(name) if name.namespace.is_empty() => {
                (api_resource::<ExternalIpPool>(), name)
            }
            Self::Pool(name) => (api_resource::<IpAddressPool>(), name),
            Self::Secret(name) => (api_resource::<PasswordSecret>(), name),
            Self::FrrConfiguration(name) => (api_resource::<FrrConfiguration>(), name),
        }
    }
}

impl PendingPatches {
    /// The addresses that Services may have been given although the state does not show it yet.
    pub fn unseen_grants(&self) -> impl Iterator<Item = (&Name, IpAddr)> {
        let services = self.0.iter().filter_map(|(target, pending)| match target {
            Target::Service(name) => Some((name, pending)),
            _ => None,
        });
        services
            .flat_map(|(name, pending)| pending.grants.iter().map(move |&address| (name, address)))
    }

    /// Whether the server has refused the last patch of the target for good.
    pub fn is_refused(&self, target: &Target) -> bool {
        let code = self.refusal(target).and_then(|error| error.code);
        matches!(code, Some(BAD_REQUEST | FORBIDDEN | UNPROCESSABLE))
    }

    /// Why the last patch of the target failed.
    pub fn refusal(&self, target: &Target) -> Option<&RequestError> {
        self.0.get(target)?.refusal.as_ref()
    }
}

impl Patcher {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            queue: VecDeque::new(),
            pending: PendingPatches::default(),
            requests: JoinSet::new(),
            needs_decision: false,
        }
    }

    /// Forgets the patches whose objects have moved on, and says whether to decide again.
    pub fn observe(&mut self, state: &State) -> bool {
        let before = self.pending.0.len();
        self.pending.0.retain(|target, pending| target.version(state) == Some(&pending.version));
        std::mem::take(&mut self.needs_decision) || self.pending.0.len() < before
    }

    /// Takes a new decision's patches in place of those that have not been sent.
    pub fn replace(&mut self, patches: Vec<Patch>, state: &State) {
        self.queue = VecDeque::new();
        for patch in patches {
            if let Some(version) = patch.target.version(state) {
                self.queue.push_back((patch, version.into()));
            }
        }
    }

    /// Sends as many patches as may be under way at once.
    pub fn flush(&mut self) {
        while self.requests.len() < MAX_IN_FLIGHT
            && let Some((patch, version)) = self.queue.pop_front()
        {
            self.send(patch, version);
        }
    }

    fn send(&mut self, Patch { target, verb, mut body, grants, events }: Patch, version: Text) {
        let pending = self.pending.0.entry(target.clone()).or_insert_with(|| Pending {
            version: version.clone(),
            grants: BTreeSet::new(),
            backoff: RETRY,
            progress: Progress::MayRetry,
            refusal: None,
        });
        if pending.progress != Progress::MayRetry {
            return;
        }
        pending.progress = Progress::Sent;
        pending.grants.extend(grants);
        body["metadata"]["resourceVersion"] = version.as_str().into();
        let client = self.client.clone();
        self.requests.spawn(async move {
            let (resource, name) = target.locate();
            let explain = |why| {
                let action =
                    format!("{} {} {name}", format!("{verb:?}").to_lowercase(), resource.kind);
                let RequestError { code, message, cause } = client.explain(&action, &why);
                let message = Password::redact(message, &body);
                let cause = Password::redact(cause, &body);
                RequestError { code, message, cause }
            };
            let response = request(&client, verb, &resource, name, &body);
            let outcome = match timeout(REQUEST_TIMEOUT, response).await {
                Ok(Ok(())) => Ok(events),
                Ok(Err(error)) => Err(explain(error)),
                Err(late) => Err(explain(kube::Error::Service(late.into()))),
            };
            Ended { target, version, outcome }
        });
    }

    /// Waits until a request ends or a retry is due, and returns the Events of a patch that
    /// succeeded. Safe to cancel.
    pub async fn wait(&mut self) -> Vec<ObjectEvent> {
        let retries = self.pending.0.values().filter_map(|pending| match pending.progress {
            Progress::RetryAt(at) => Some(at),
            _ => None,
        });
        tokio::select! {
            Some(Ok(ended)) = self.requests.join_next() => self.ended(ended),
            () = sleep_until_some(retries.min()) => {
                self.allow_retries();
                Vec::new()
            }
        }
    }

    fn ended(&mut self, Ended { target, version, outcome }: Ended) -> Vec<ObjectEvent> {
        if let Some(pending) = self.pending.0.get_mut(&target)
            && pending.version == version
        {
            // After a success or a conflict the watch brings a new version; the retry is a safeguard.
            let pause = match &outcome {
                Err(error)
                    if version.is_empty() || !matches!(error.code, Some(NOT_FOUND | CONFLICT)) =>
                {
                    let previous = pending.refusal.replace(error.clone());
                    if previous.as_ref() != Some(error) {
                        tracing::warn!("{error}");
                    }
                    self.needs_decision = true;
                    pending.backoff.next()
                }
                _ => REQUEST_TIMEOUT,
            };
            pending.progress = Progress::RetryAt(Instant::now() + pause);
        }
        outcome.unwrap_or_default()
    }

    fn allow_retries(&mut self) {
        let now = Instant::now();
        for pending in self.pending.0.values_mut() {
            if matches!(pending.progress, Progress::RetryAt(at) if at <= now) {
                pending.progress = Progress::MayRetry;
            }
        }
        self.needs_decision = true;
    }
}

async fn request(
    client: &Client,
    verb: Verb,
    resource: &ApiResource,
    name: &Name,
    body: &Value,
) -> kube::Result<()> {
    let api = match name.namespace.as_str() {
        "" => Api::<DynamicObject>::all_with(client.inner.clone(), resource),
        namespace => Api::namespaced_with(client.inner.clone(), namespace, resource),
    };
    let name = &name.name;
    let parameters = PatchParams::default();
    let version =
        body["metadata"]["resourceVersion"].as_str().filter(|version| !version.is_empty());
    let object = || serde_json::from_value(body.clone()).map_err(kube::Error::SerdeError);
    // A strategic patch merges conditions by their type, but custom resources do not take one.
    let patch = if resource.group.is_empty() {
        api::Patch::Strategic(body)
    } else {
        api::Patch::Merge(body)
    };
    match verb {
        Verb::Patch if body.get("status").is_some() => {
            api.patch_status(name, &parameters, &patch).await?;
        }
        Verb::Patch => {
            api.patch(name, &parameters, &patch).await?;
        }
        Verb::Put if version.is_none() => {
            api.create(&PostParams::default(), &object()?).await?;
        }
        Verb::Put => {
            api.replace(name, &PostParams::default(), &object()?).await?;
        }
        Verb::Delete => {
            let unchanged =
                Preconditions { resource_version: version.map(String::from), uid: None };
            api.delete(name, &DeleteParams::default().preconditions(unchanged)).await?;
        }
    }
    Ok(())
}
