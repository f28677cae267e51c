//! Events.

use std::fmt::{self, Display};
use std::time::Duration;

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, ObjectMeta, Patch, PatchParams, PostParams};
use prometheus_client::metrics::counter::Counter;
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio_util::task::AbortOnDropHandle;

use super::metallb::IpAddressPool;
use super::object::Kind;
use super::store::Store;
use super::{Client, ExternalIpPool, Service, State};
use crate::base::Name;
use crate::base::Text;
use crate::base::text::{Escaped, digest};
use crate::base::timing::Backoff;

const QUEUE_LIMIT: usize = 10_000;
const MESSAGE_LIMIT: usize = 1024;
const TOO_MANY_REQUESTS: u16 = 429;

/// Something that an object's owner should hear of.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ObjectEvent {
    kind: &'static str,
    api_version: String,
    name: Name,
    uid: Text,
    pub reason: &'static str,
    message: String,
    pub is_warning: bool,
}

impl ObjectEvent {
    /// A warning on a Service.
    pub fn warning(
        name: &Name,
        state: &State,
        reason: &'static str,
        message: impl Display,
    ) -> Self {
        Self::warning_in(&state.services, name, reason, message)
    }

    pub fn warning_in<K: Kind>(
        store: &Store<K>,
        name: &Name,
        reason: &'static str,
        message: impl Display,
    ) -> Self {
        Self::warning_on::<K>(name, store.uid(name), reason, message)
    }

    /// A warning on one of MetalLB's resources that cannot be used as it is.
    pub fn invalid<K: Kind>(store: &Store<K>, name: &Name, message: impl Display) -> Self {
        Self::warning_in(store, name, "InvalidResource", message)
    }

    pub fn warning_on_pool(
        name: &Name,
        state: &State,
        reason: &'static str,
        message: impl Display,
    ) -> Self {
        match (name.namespace.is_empty(), state.pools.uid(name)) {
            (true, uid) => Self::warning_on::<ExternalIpPool>(name, uid, reason, message),
            (false, uid) => Self::warning_on::<IpAddressPool>(name, uid, reason, message),
        }
    }

    /// A `Normal` Event on a Service.
    pub fn normal(name: &Name, state: &State, reason: &'static str, message: impl Display) -> Self {
        Self { is_warning: false, ..Self::warning(name, state, reason, message) }
    }

    fn warning_on<K: Kind>(
        name: &Name,
        uid: Text,
        reason: &'static str,
        message: impl Display,
    ) -> Self {
        let mut message = Escaped(message).to_string();
        message.truncate(message.floor_char_boundary(MESSAGE_LIMIT));
        let api_version = kube::core::GroupVersion::gv(K::GROUP, K::VERSION).api_version();
        Self {
            kind: K::KIND,
            api_version,
            name: name.clone(),
            uid,
            reason,
            message,
            is_warning: true,
        }
    }

    pub fn log(&self) {
        let Self { kind, name, reason, .. } = self;
        let service = (*kind == Service::KIND).then(|| tracing::field::display(name));
        match self.is_warning {
            true => tracing::warn!(service, %reason, "{self}"),
            false => tracing::info!(service, %reason, "{self}"),
        }
    }
}

impl Display for ObjectEvent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}: {}", self.kind, self.name, self.message)
    }
}

/// Sends Events in the background, one at a time.
pub struct Recorder {
    queue: Sender<(ObjectEvent, bool)>,
    dropped: Counter,
    _task: AbortOnDropHandle<()>,
}

impl Recorder {
    pub fn new(client: Client, dropped: Counter) -> Self {
        let (queue, events) = channel(QUEUE_LIMIT);
        let _task = AbortOnDropHandle::new(tokio::spawn(send_all(client, events)));
        Self { queue, dropped, _task }
    }

    /// An Event that an earlier leader `may_have_made` is not counted again if it is there.
    pub fn record(&self, event: ObjectEvent, may_have_made: bool) {
        if self.queue.try_send((event, may_have_made)).is_err() {
            self.dropped.inc();
        }
    }
}

async fn send_all(client: Client, mut events: Receiver<(ObjectEvent, bool)>) {
    let mut last_error = None;
    while let Some((event, may_have_made)) = events.recv().await {
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
        while let Err(error) = send(&client, &event, may_have_made).await {
            let error = client.explain("record an Event", &error);
            if last_error.replace(error.code) != Some(error.code) {
                tracing::warn!("{error}");
            }
            if error.code.is_some_and(|code| code < 500 && code != TOO_MANY_REQUESTS) {
                break;
            }
            tokio::time::sleep(backoff.next()).await;
        }
    }
}

/// The same reason and message always have the same Event.
async fn send(client: &Client, event: &ObjectEvent, may_have_made: bool) -> kube::Result<()> {
    let ObjectEvent { kind, api_version, name, uid, reason, message, is_warning } = event;
    let Name { namespace, name } = name;
    let api = Api::<Event>::namespaced(
        client.inner.clone(),
        if namespace.is_empty() { "default" } else { namespace },
    );
    let prefix = name[..name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
    let event_name = format!("{prefix}.{}", digest(&format!("{uid} {reason} {message}")));
    let now = Time(Timestamp::now());
    let event = Event {
        metadata: ObjectMeta { name: Some(event_name.clone()), ..Default::default() },
        involved_object: ObjectReference {
            api_version: Some(api_version.clone()),
            kind: Some(kind.to_string()),
            namespace: Some(namespace.to_string()),
            name: Some(name.to_string()),
            uid: Some(uid.to_string()),
            ..Default::default()
        },
        type_: Some(if *is_warning { "Warning" } else { "Normal" }.into()),
        reason: Some(reason.to_string()),
        message: Some(message.clone()),
        source: Some(EventSource { component: Some(crate::base::AGENT.into()), host: None }),
        first_timestamp: Some(now.clone()),
        last_timestamp: Some(now.clone()),
        count: Some(1),
        ..Default::default()
    };
    match api.create(&PostParams::default(), &event).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() && may_have_made => Ok(()),
        Err(kube::Error::Api(status)) if status.is_already_exists() => {
            let count = api.get(&event_name).await?.count.unwrap_or(0).saturating_add(1);
            let again = Patch::Merge(serde_json::json!({"count": count, "lastTimestamp": now}));
            api.patch(&event_name, &PatchParams::default(), &again).await.map(drop)
        }
        other => other.map(drop),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn events_that_find_the_queue_full_are_dropped_and_counted() {
        let ((queue, _unsent), dropped) = (channel(QUEUE_LIMIT), Counter::default());
        let _task = AbortOnDropHandle::new(tokio::spawn(async {}));
        let recorder = Recorder { queue, dropped: dropped.clone(), _task };
        let event =
            ObjectEvent::warning(&Name::new("default", "web"), &State::default(), "Test", "a\nb");
        (0..QUEUE_LIMIT + 7).for_each(|_| recorder.record(event.clone(), false));
        assert_eq!((dropped.get(), event.message.as_str()), (7, r"a\nb"));
    }
}
