//! Records Kubernetes Events, which tell an object's owner what the agent made of it.

use std::fmt::{self, Display};
use std::time::Duration;

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, ObjectMeta, Patch, PatchParams, PostParams};
use prometheus_client::metrics::counter::Counter;
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio_util::task::AbortOnDropHandle;

use super::Client;
use super::object::Kind;
use super::store::Store;
use crate::util::text::{Escaped, digest};
use crate::util::timing::Backoff;
use crate::util::{Name, Text};

const MAX_QUEUED: usize = 10_000;
const MAX_MESSAGE_BYTES: usize = 1024;
/// How much of an object's name goes into the name of its Event, which must also have room for a digest.
const MAX_NAME_PREFIX_BYTES: usize = 200;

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
    pub fn warning_in<K: Kind>(
        store: &Store<K>,
        name: &Name,
        reason: &'static str,
        message: impl Display,
    ) -> Self {
        Self::warning_on::<K>(name, store.uid(name), reason, message)
    }

    pub fn warning_on<K: Kind>(
        name: &Name,
        uid: Text,
        reason: &'static str,
        message: impl Display,
    ) -> Self {
        let mut message = Escaped(message).to_string();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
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
        let service = if *kind == "Service" { Some(tracing::field::display(name)) } else { None };
        if self.is_warning {
            tracing::warn!(service, %reason, "{self}");
        } else {
            tracing::info!(service, %reason, "{self}");
        }
    }
}

impl Display for ObjectEvent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}: {}", self.kind, self.name, self.message)
    }
}

/// What to do if the API server has the same Event already.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IfRecorded {
    CountRepeat,
    /// An earlier leader may have recorded this very occurrence, which must not be counted twice.
    Skip,
}

struct QueuedEvent {
    event: ObjectEvent,
    if_recorded: IfRecorded,
}

/// Sends Events in the background, one at a time.
pub struct Recorder {
    queue: Sender<QueuedEvent>,
    dropped: Counter,
    _task: AbortOnDropHandle<()>,
}

impl Recorder {
    pub fn new(client: Client, dropped: Counter) -> Self {
        let (queue, events) = channel(MAX_QUEUED);
        let _task = AbortOnDropHandle::new(tokio::spawn(send_all(client, events)));
        Self { queue, dropped, _task }
    }

    /// Queues an Event, or drops it if the queue is full.
    pub fn record(&self, event: ObjectEvent, if_recorded: IfRecorded) {
        if self.queue.try_send(QueuedEvent { event, if_recorded }).is_err() {
            self.dropped.inc();
        }
    }
}

async fn send_all(client: Client, mut events: Receiver<QueuedEvent>) {
    let mut last_error_code = None;
    while let Some(QueuedEvent { event, if_recorded }) = events.recv().await {
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
        while let Err(error) = send(&client, &event, if_recorded).await {
            let error = client.explain("record an Event", &error);
            if last_error_code.replace(error.code) != Some(error.code) {
                tracing::warn!("{error}");
            }
            if !error.is_transient() {
                break;
            }
            tokio::time::sleep(backoff.next()).await;
        }
    }
}

/// Creates an Event, or counts a repeat. Its name is a digest, so the same reason and message find the same Event.
async fn send(client: &Client, event: &ObjectEvent, if_recorded: IfRecorded) -> kube::Result<()> {
    let ObjectEvent { kind, api_version, name, uid, reason, message, is_warning } = event;
    let Name { namespace, name } = name;
    let event_namespace = if namespace.is_empty() { "default" } else { namespace.as_str() };
    let api = Api::<Event>::namespaced(client.inner.clone(), event_namespace);
    let prefix =
        name[..name.floor_char_boundary(MAX_NAME_PREFIX_BYTES)].trim_end_matches(['.', '-']);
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
        source: Some(EventSource { component: Some(crate::util::AGENT.into()), host: None }),
        first_timestamp: Some(now.clone()),
        last_timestamp: Some(now.clone()),
        count: Some(1),
        ..Default::default()
    };
    match api.create(&PostParams::default(), &event).await {
        Ok(_) => return Ok(()),
        Err(kube::Error::Api(status)) if status.is_already_exists() => {}
        Err(error) => return Err(error),
    }
    if if_recorded == IfRecorded::Skip {
        return Ok(());
    }
    let count = api.get(&event_name).await?.count.unwrap_or(0).saturating_add(1);
    let repeat = Patch::Merge(serde_json::json!({"count": count, "lastTimestamp": now}));
    api.patch(&event_name, &PatchParams::default(), &repeat).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Service;

    #[tokio::test]
    async fn events_that_find_the_queue_full_are_dropped_and_counted() {
        let (queue, _unsent) = channel(MAX_QUEUED);
        let dropped = Counter::default();
        let _task = AbortOnDropHandle::new(tokio::spawn(async {}));
        let recorder = Recorder { queue, dropped: dropped.clone(), _task };
        let name = Name::new("default", "web");
        let event = ObjectEvent::warning_on::<Service>(&name, Text::default(), "Test", "a\nb");
        for _ in 0..MAX_QUEUED + 7 {
            recorder.record(event.clone(), IfRecorded::CountRepeat);
        }
        assert_eq!((dropped.get(), event.message.as_str()), (7, r"a\nb"));
    }
}
