//! Lists one kind of object and then watches it, as client-go's reflector does.
//!
//! `kube`'s own watcher cannot serve. It lists either from etcd or from a cache of any age, and it
//! resumes a watch even after etcd has been restored to an earlier version.

use std::io::BufReader;
use std::marker::PhantomData;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use kube::api::{ListParams, VersionMatch, WatchEvent, WatchParams};
use kube::core::{ApiResource, DynamicObject, GroupVersionKind, Request, Resource};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::compat::FuturesAsyncReadCompatExt;
use tokio_util::io::SyncIoBridge;

use super::object::Kind;
use super::store::Delta;
use super::{Client, Object, RequestError};
use crate::util::timing::Backoff;

const PAGE_SIZE: u32 = 500;
/// Fewer objects than this cost etcd too little to be worth a wait for the watch cache.
const FEW_OBJECTS: u64 = 100;
/// A watch is renewed this often, which also bounds how long a restored etcd goes unnoticed.
const WATCH_SECONDS: u32 = 45;
/// A watch that has been silent for this long has lost its connection.
const MAX_SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 10);
/// How often to look whether a missing CRD has been installed.
const CRD_POLL: Duration = Duration::from_secs(3);
/// How many times to ask a watch cache that is behind etcd. The server waits 3 s each time, and before
/// Kubernetes 1.31 a quiet kind's cache learns etcd's version only every 5 s.
const CACHE_TRIES: usize = 2;
const RETRY_AFTER: Duration = Duration::from_secs(1);
const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(3));
const READ_BUFFER_BYTES: usize = 64 << 10;

const NOT_FOUND: u16 = 404;
const EXPIRED: u16 = 410;
const TOO_MANY_REQUESTS: u16 = 429;
/// The answer of a watch cache that has not reached the version that was asked for.
const CACHE_IS_BEHIND: u16 = 504;

pub struct Reflector<K> {
    client: Client,
    connection: kube::Client,
    namespace: Option<String>,
    labels: Option<String>,
    request: Request,
    /// This channel changes when the watch should move to a new connection.
    renewals: watch::Receiver<()>,
    kind: PhantomData<K>,
}

/// An object that is parsed as it arrives, so that its JSON is never kept.
#[derive(Clone)]
struct Parsed<K>(Box<Object<K>>);

#[derive(Deserialize)]
struct List<T> {
    metadata: ListMetadata,
    items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ListMetadata {
    resource_version: String,
    r#continue: String,
    remaining_item_count: u64,
}

/// All objects of a kind, with the `resourceVersion` of their list.
struct Listing<K> {
    objects: Vec<Parsed<K>>,
    version: String,
}

impl<'de, K: Kind> Deserialize<'de> for Parsed<K> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Ok(Self(Box::new(Object::parse(K::Raw::deserialize(from)?))))
    }
}

pub fn api_resource<K: Kind>() -> ApiResource {
    let kind = GroupVersionKind::gvk(K::GROUP, K::VERSION, K::KIND);
    ApiResource::from_gvk_with_plural(&kind, K::PLURAL)
}

impl<K: Kind> Reflector<K> {
    pub fn new(
        client: Client,
        connection: kube::Client,
        namespace: Option<String>,
        labels: Option<String>,
        renewals: watch::Receiver<()>,
    ) -> Self {
        let path = DynamicObject::url_path(&api_resource::<K>(), namespace.as_deref());
        Self {
            client,
            connection,
            namespace,
            labels,
            request: Request::new(path),
            renewals,
            kind: PhantomData,
        }
    }

    /// Reports each list whole, so that the state is never that of half a list. A failure is
    /// reported unless it repeats the last one.
    pub async fn run(self, report: impl Fn(Result<Delta<K>, RequestError>) + Sync) {
        let mut backoff = RETRY;
        let mut last_failure = None;
        let mut is_reported_missing = false;
        let mut last_revision = None;
        loop {
            let error = match self.list(last_revision).await {
                Err(error) => self.explain("list", &error),
                Ok(Listing { objects, mut version }) => {
                    report(Ok(self.listed(objects, &version)));
                    let began = Instant::now();
                    let outcome = self.watch_changes(&mut version, &report).await;
                    last_revision = Some(parse_revision(&version));
                    // A watch that is refused at once must not cause a list ten times a second.
                    if began.elapsed() > CRD_POLL {
                        backoff.reset();
                        last_failure = None;
                    }
                    // After any failure the server may be one with a restored etcd, where the last
                    // version means something else. So the watch is never resumed.
                    match outcome {
                        Ok(()) => continue,
                        Err(error) => self.explain("watch", &error),
                    }
                }
            };
            // A kind that goes missing after it was listed is a failure like any other: its objects stay.
            if K::CUSTOM && error.code == Some(NOT_FOUND) && last_revision.is_none() {
                if !is_reported_missing {
                    report(Ok(Delta::Missing));
                }
                is_reported_missing = true;
                sleep(CRD_POLL).await;
                continue;
            }
            if error.code != Some(EXPIRED) {
                let is_repeat = last_failure == Some(error.code);
                last_failure = Some(error.code);
                if !is_repeat {
                    report(Err(error));
                }
            }
            sleep(backoff.next()).await;
        }
    }

    fn listed(&self, objects: Vec<Parsed<K>>, version: &str) -> Delta<K> {
        // The reader's thread allocated these. Copies leave its malloc arena empty, where the
        // originals would pin memory that this thread can never reuse.
        let objects = objects.into_iter().map(|Parsed(object)| object.clone()).collect();
        Delta::Listed {
            namespace: self.namespace.clone(),
            objects,
            revision: parse_revision(version),
        }
    }

    fn explain(&self, verb: &str, error: &kube::Error) -> RequestError {
        self.client.explain(&format!("{verb} {}", K::PLURAL), error)
    }

    fn selection(&self) -> ListParams {
        ListParams {
            label_selector: self.labels.clone(),
            field_selector: K::FIELDS.map(String::from),
            ..ListParams::default()
        }
    }

    /// Lists all objects. If there are many, they come from the API server's watch cache, which spares etcd when
    /// all nodes start at once. That cache must first have reached `last_revision` or, at a start, the version
    /// that etcd has now.
    async fn list(&self, last_revision: Option<u64>) -> kube::Result<Listing<K>> {
        let etcd = self.probe_etcd().await?;
        if etcd.remaining_item_count < FEW_OBJECTS {
            return self.list_from_etcd().await;
        }
        let oldest = parse_revision(&etcd.resource_version).min(last_revision.unwrap_or(u64::MAX));
        let from_cache = ListParams {
            resource_version: Some(oldest.to_string()),
            version_match: Some(VersionMatch::NotOlderThan),
            ..self.selection()
        };
        let mut tries = 0;
        while tries < CACHE_TRIES {
            match self.get(&self.client.without_retries, &from_cache).await {
                Err(kube::Error::Api(status)) if status.code == CACHE_IS_BEHIND => tries += 1,
                Err(kube::Error::Api(status)) if status.code == TOO_MANY_REQUESTS => {
                    sleep(RETRY_AFTER).await
                }
                Err(error) => return Err(error),
                Ok(List { metadata, items }) => {
                    return Ok(Listing {
                        objects: items.unwrap_or_default(),
                        version: metadata.resource_version,
                    });
                }
            }
        }
        self.list_from_etcd().await
    }

    async fn list_from_etcd(&self) -> kube::Result<Listing<K>> {
        let mut page = self.selection().limit(PAGE_SIZE);
        let mut objects = Vec::new();
        loop {
            let List { metadata, items } = self.get(&self.connection, &page).await?;
            objects.extend(items.into_iter().flatten());
            if metadata.r#continue.is_empty() {
                return Ok(Listing { objects, version: metadata.resource_version });
            }
            page.continue_token = Some(metadata.r#continue);
        }
    }

    /// Learns etcd's version and its number of objects by listing one object. The label selector is left out,
    /// because it would make etcd search.
    async fn probe_etcd(&self) -> kube::Result<ListMetadata> {
        let one = ListParams { label_selector: None, ..self.selection().limit(1) };
        let request = self.request.list_metadata(&one).map_err(kube::Error::BuildRequest)?;
        Ok(self.connection.request::<List<IgnoredAny>>(request).await?.metadata)
    }

    /// Parses the list while it arrives, because its JSON is many times the size of what is kept.
    async fn get(
        &self,
        connection: &kube::Client,
        parameters: &ListParams,
    ) -> kube::Result<List<Parsed<K>>> {
        let request = self.request.list(parameters).map_err(kube::Error::BuildRequest)?;
        let body = Box::pin(connection.request_stream(request).await?);
        let reader = BufReader::with_capacity(READ_BUFFER_BYTES, SyncIoBridge::new(body.compat()));
        let parsed = tokio::task::spawn_blocking(|| serde_json::from_reader(reader)).await;
        let parsed = parsed.map_err(|error| kube::Error::Service(error.into()))?;
        parsed.map_err(kube::Error::SerdeError)
    }

    /// Reports the changes since `version`. Returns `Ok` if etcd has gone back in time.
    async fn watch_changes(
        &self,
        version: &mut String,
        report: &(impl Fn(Result<Delta<K>, RequestError>) + Sync),
    ) -> kube::Result<()> {
        let parameters = WatchParams {
            label_selector: self.labels.clone(),
            field_selector: K::FIELDS.map(String::from),
            timeout: Some(WATCH_SECONDS),
            ..WatchParams::default()
        };
        let timed_out = |elapsed: tokio::time::error::Elapsed| kube::Error::Service(elapsed.into());
        let mut renewals = self.renewals.clone();
        renewals.mark_unchanged();
        loop {
            let request =
                self.request.watch(&parameters, version).map_err(kube::Error::BuildRequest)?;
            let events = timeout(MAX_SILENCE, self.connection.request_events(request)).await;
            let mut events = pin!(events.map_err(timed_out)??.take_until(renewals.changed()));
            let mut ended_with_bookmark = false;
            while let Some(event) = timeout(MAX_SILENCE, events.next()).await.map_err(timed_out)? {
                ended_with_bookmark = matches!(event, Ok(WatchEvent::Bookmark(_)));
                match event? {
                    WatchEvent::Added(Parsed(object)) | WatchEvent::Modified(Parsed(object)) => {
                        *version = object.version.to_string();
                        report(Ok(Delta::Put(object)));
                    }
                    WatchEvent::Deleted(Parsed(object)) => {
                        *version = object.version.to_string();
                        report(Ok(Delta::Deleted(object.name)));
                    }
                    WatchEvent::Bookmark(bookmark) => *version = bookmark.metadata.resource_version,
                    WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
                }
            }
            if ended_with_bookmark {
                continue;
            }
            // A server says nothing to a watch whose version is in its future, not even a bookmark.
            let etcd = self.probe_etcd().await?;
            if parse_revision(&etcd.resource_version) < parse_revision(version) {
                return Ok(());
            }
        }
    }
}

fn parse_revision(version: &str) -> u64 {
    version.parse().unwrap_or(0)
}
