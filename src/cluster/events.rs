//! Warning Events.

use std::fmt::Display;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, ObjectMeta, Patch, PatchParams, PostParams};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_util::task::AbortOnDropHandle;

use super::object::Kind;
use super::{Client, Name, Service, State};
use crate::nbdb::Text;
use crate::text::digest;
use crate::timing::Backoff;

const MESSAGE_LIMIT: usize = 1024;
const TOO_MANY_REQUESTS: u16 = 429;

/// Something that an object's owner should hear of.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Remark {
    kind: &'static str,
    api_version: String,
    name: Name,
    uid: Text,
    reason: &'static str,
    message: String,
}

impl Remark {
    /// A remark on a Service.
    pub fn new(name: &Name, state: &State, reason: &'static str, message: impl Display) -> Self {
        let uid = state.services.object(name).map(|object| object.uid.clone());
        Self::on::<Service>(name, uid.unwrap_or_default(), reason, message)
    }

    pub fn on<K: Kind>(
        name: &Name,
        uid: Text,
        reason: &'static str,
        message: impl Display,
    ) -> Self {
        let api_version = kube::core::GroupVersion::gv(K::GROUP, K::VERSION).api_version();
        Self {
            kind: K::KIND,
            api_version,
            name: name.clone(),
            uid,
            reason,
            message: message.to_string(),
        }
    }
}

impl Display for Remark {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} {}: {}", self.kind, self.name, self.message)
    }
}

/// Sends remarks in the background, one at a time.
pub struct Recorder {
    queue: UnboundedSender<(Remark, bool)>,
    _task: AbortOnDropHandle<()>,
}

impl Recorder {
    pub fn new(client: Client) -> Self {
        let (queue, remarks) = unbounded_channel();
        Self { queue, _task: AbortOnDropHandle::new(tokio::spawn(send_all(client, remarks))) }
    }

    /// A remark that an earlier leader `may_have_made` is not counted again if its Event is there.
    pub fn record(&self, remark: Remark, may_have_made: bool) {
        self.queue.send((remark, may_have_made)).ok();
    }
}

async fn send_all(client: Client, mut remarks: UnboundedReceiver<(Remark, bool)>) {
    let mut last_error = None;
    while let Some((remark, may_have_made)) = remarks.recv().await {
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
        while let Err(error) = send(&client, &remark, may_have_made).await {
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

/// The same remark always has the same Event.
async fn send(client: &Client, remark: &Remark, may_have_made: bool) -> kube::Result<()> {
    let Remark { kind, api_version, name: Name { namespace, name }, uid, reason, message } = remark;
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
        type_: Some("Warning".into()),
        reason: Some(reason.to_string()),
        message: Some(message[..message.floor_char_boundary(MESSAGE_LIMIT)].into()),
        source: Some(EventSource { component: Some(crate::NAME.into()), host: None }),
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
