//! Paged lists and watches, decoded straight into slim values.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use kube::api::ObjectMeta;
use kube::core::DynamicResourceScope;
use kube::runtime::watcher;
use serde::{Deserialize, Deserializer};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_util::task::AbortOnDropHandle;

use super::object::Kind;
use super::store::Event;
use super::{Client, Node, Object, RequestError, Service, Slice, Update};
use crate::timing::Backoff;

const PAGE_SIZE: u32 = 500;
/// A watch is renewed this often, which also bounds how long a dead connection goes unnoticed.
const WATCH_SECONDS: u32 = 60;
/// How often to look whether a missing CRD has been installed.
const CRD_POLL: Duration = Duration::from_secs(3);

/// A kind, in all namespaces or in one.
type Subject = (&'static str, Option<String>);

enum Report {
    Listed(Subject, Update),
    Update(Subject, Update),
    Failed(RequestError),
}

/// The running watches, whose news come out in one stream.
pub struct Watches {
    client: Client,
    sender: UnboundedSender<Report>,
    reports: UnboundedReceiver<Report>,
    tasks: HashMap<Subject, AbortOnDropHandle<()>>,
    loading: HashSet<Subject>,
}

impl Watches {
    /// Watches Services, EndpointSlices and Nodes.
    pub fn for_services(client: Client) -> Self {
        let (sender, reports) = unbounded_channel();
        let mut watches =
            Self { client, sender, reports, tasks: HashMap::new(), loading: HashSet::new() };
        watches.watch::<Service>();
        watches.watch::<Slice>();
        watches.watch::<Node>();
        watches
    }

    /// Starts to watch a kind in all namespaces, or starts over with a fresh list.
    pub fn watch<K: Kind>(&mut self)
    where
        Update: From<Event<K>>,
    {
        self.start::<K>(None);
    }

    fn start<K: Kind>(&mut self, namespace: Option<String>)
    where
        Update: From<Event<K>>,
    {
        let subject = (K::KIND, namespace);
        let task =
            tokio::spawn(follow::<K>(self.client.clone(), subject.clone(), self.sender.clone()));
        self.tasks.insert(subject.clone(), AbortOnDropHandle::new(task));
        self.loading.insert(subject);
    }

    /// Whether the first list of every watch has come out.
    pub fn are_loaded(&self) -> bool {
        self.loading.is_empty()
    }

    /// The next update, or a failure that differs from its watch's last. Safe to cancel.
    pub async fn next(&mut self) -> Result<Update, RequestError> {
        loop {
            // `self.sender` keeps the channel open.
            if let Some(news) = self.reports.recv().await.and_then(|report| self.absorb(report)) {
                return news;
            }
        }
    }

    /// News that is already waiting.
    pub fn waiting(&mut self) -> Option<Result<Update, RequestError>> {
        loop {
            let report = self.reports.try_recv().ok()?;
            if let Some(news) = self.absorb(report) {
                return Some(news);
            }
        }
    }

    fn absorb(&mut self, report: Report) -> Option<Result<Update, RequestError>> {
        match report {
            Report::Listed(subject, update) => {
                self.loading.remove(&subject);
                self.tasks.contains_key(&subject).then_some(Ok(update))
            }
            Report::Update(subject, update) => {
                self.tasks.contains_key(&subject).then_some(Ok(update))
            }
            Report::Failed(error) => Some(Err(error)),
        }
    }
}

/// Reports each list whole, so that the state is never that of half a list.
async fn follow<K: Kind>(client: Client, subject: Subject, reports: UnboundedSender<Report>)
where
    Update: From<Event<K>>,
{
    let report = |report| drop(reports.send(report));
    let namespace = subject.1.clone();
    let listed = |objects| {
        report(Report::Listed(
            subject.clone(),
            Event::Listed { namespace: namespace.clone(), objects }.into(),
        ));
    };
    let changed = |event: Event<K>| report(Report::Update(subject.clone(), event.into()));
    let api = match &namespace {
        Some(namespace) => {
            kube::Api::<Watched<K>>::namespaced_with(client.inner.clone(), namespace, &())
        }
        None => kube::Api::all(client.inner.clone()),
    };
    let config = watcher::Config::default().page_size(PAGE_SIZE).timeout(WATCH_SECONDS);
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(3));
    let (mut objects, mut last_failure, mut absent) = (Vec::new(), None, false);
    loop {
        let mut events = pin!(watcher(api.clone(), config.clone()));
        while let Some(event) = events.next().await {
            match event.map_err(|error| explain::<K>(&client, error)) {
                Ok(watcher::Event::Init) => {
                    objects.clear();
                    continue;
                }
                Ok(watcher::Event::InitApply(watched)) => objects.push(watched.object),
                Ok(watcher::Event::InitDone) => listed(std::mem::take(&mut objects)),
                Ok(watcher::Event::Apply(watched)) => changed(Event::Put(watched.object)),
                Ok(watcher::Event::Delete(watched)) => changed(Event::Deleted(watched.object.name)),
                Err(error) if K::CUSTOM && error.code == Some(404) => break,
                Err(error) => {
                    let expired = error.code == Some(410);
                    if !expired && last_failure.replace(error.code) != Some(error.code) {
                        report(Report::Failed(error));
                    }
                    tokio::time::sleep(backoff.next()).await;
                    continue;
                }
            }
            (last_failure, absent) = (None, false);
            backoff.reset();
        }
        if !std::mem::replace(&mut absent, true) {
            listed(Vec::new());
        }
        tokio::time::sleep(CRD_POLL).await;
    }
}

fn explain<K: Kind>(client: &Client, error: watcher::Error) -> RequestError {
    use watcher::Error::*;
    let (verb, error) = match error {
        InitialListFailed(error) => ("list", error),
        WatchStartFailed(error) | WatchFailed(error) => ("watch", error),
        WatchError(status) => ("watch", kube::Error::Api(status)),
        other => ("watch", kube::Error::Service(other.into())),
    };
    client.explain(&format!("{verb} {}", K::PLURAL), &error)
}

/// An object in the form that `kube` needs: of its metadata, only the version is filled in.
#[derive(Debug, Clone)]
pub(super) struct Watched<K> {
    metadata: ObjectMeta,
    pub object: Box<Object<K>>,
}

impl<'de, K: Kind> Deserialize<'de> for Watched<K> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let object = Box::new(Object::<K>::parse(K::Raw::deserialize(from)?));
        let metadata =
            ObjectMeta { resource_version: Some(object.version.to_string()), ..Default::default() };
        Ok(Self { metadata, object })
    }
}

impl<K: Kind> kube::Resource for Watched<K> {
    type DynamicType = ();
    type Scope = DynamicResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        K::KIND.into()
    }

    fn group((): &()) -> Cow<'_, str> {
        K::GROUP.into()
    }

    fn version((): &()) -> Cow<'_, str> {
        K::VERSION.into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        K::PLURAL.into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
