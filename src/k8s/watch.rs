//! Paged lists and watches, decoded straight into slim values.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use kube::core::DynamicResourceScope;
use kube::runtime::watcher;
use serde::{Deserialize, Deserializer};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_util::task::AbortOnDropHandle;

use super::object::Kind;
use super::store::Delta;
use super::{
    Client, EgressService, EndpointSlice, Namespace, Node, Object, Pod, RequestError, Service,
    State, Update,
};
use crate::base::metrics::Metrics;
use crate::base::settings::{Served, Settings};
use crate::base::timing::Backoff;

const PAGE_SIZE: u32 = 500;
/// A watch is renewed this often, which also bounds how long a dead connection goes unnoticed.
const WATCH_SECONDS: u32 = 60;
/// How often to look whether a missing CRD has been installed.
const CRD_POLL: Duration = Duration::from_secs(3);

/// A kind, in all namespaces or in one.
type Subject = (&'static str, Option<String>);

enum Report {
    Listed(Update),
    Update(Update),
    Failed(RequestError),
}

/// A report, with the subject and the serial number of the watch that made it.
type Signed = (Subject, u64, Report);

struct Watch {
    serial: u64,
    has_listed: bool,
    _task: AbortOnDropHandle<()>,
}

/// The running watches, whose news come out in one stream.
pub struct Watches {
    client: Client,
    metrics: Metrics,
    follows_pods: bool,
    sender: UnboundedSender<Signed>,
    reports: UnboundedReceiver<Signed>,
    running: HashMap<Subject, Watch>,
    started: u64,
    /// The kinds without which nothing may be written, until their first list has come out.
    awaited: HashSet<&'static str>,
}

/// An update, or a failure that differs from its watch's last.
pub type News = Result<Update, RequestError>;

impl Watches {
    /// Watches all that decides rows. Pods are watched only in namespaces with an egress service.
    pub fn for_services(client: Client, settings: &Settings, metrics: Metrics) -> Self {
        let (sender, reports) = unbounded_channel();
        let follows_pods = settings.egress.is_some();
        let mut watches = Self {
            client,
            metrics,
            follows_pods,
            sender,
            reports,
            running: HashMap::new(),
            started: 0,
            awaited: HashSet::new(),
        };
        watches.watch::<EndpointSlice>();
        watches.watch::<Service>();
        watches.watch::<Node>();
        if settings.services == Served::Labelled {
            watches.watch::<Namespace>();
        }
        if follows_pods {
            watches.watch::<EgressService>();
        }
        watches.awaited = watches.running.keys().map(|(kind, _)| *kind).collect();
        watches
    }

    /// Starts to watch a kind in all namespaces, or starts over with a fresh list.
    pub fn watch<K: Kind>(&mut self)
    where
        Update: From<Delta<K>>,
    {
        self.start::<K>(None);
    }

    fn start<K: Kind>(&mut self, namespace: Option<String>)
    where
        Update: From<Delta<K>>,
    {
        self.started += 1;
        let (subject, serial, sender) =
            ((K::KIND, namespace.clone()), self.started, self.sender.clone());
        let signature = subject.clone();
        let report = move |report| drop(sender.send((signature.clone(), serial, report)));
        let renewed = self.metrics.watch_renewed.get_or_create_owned(&[("kind", K::KIND.into())]);
        let connection = self.client.observed(move || {
            renewed.set(Timestamp::now().as_second());
        });
        let task = AbortOnDropHandle::new(tokio::spawn(follow::<K>(
            self.client.clone(),
            connection,
            namespace,
            report,
        )));
        self.running.insert(subject, Watch { serial, has_listed: false, _task: task });
    }

    /// Whether every kind that all rows depend on has been listed.
    pub fn are_loaded(&self) -> bool {
        self.awaited.is_empty()
    }

    pub fn are_all_loaded(&self) -> bool {
        self.running.values().all(|watch| watch.has_listed)
    }

    /// Whether each present watch of this kind has had its list.
    pub fn have_loaded<K: Kind>(&self) -> bool {
        self.running.iter().all(|((kind, _), watch)| *kind != K::KIND || watch.has_listed)
    }

    /// Waits for news. Safe to cancel.
    pub async fn next(&mut self) -> News {
        std::future::poll_fn(|context| self.poll_next(context)).await
    }

    pub(super) fn poll_next(&mut self, context: &mut Context) -> Poll<News> {
        loop {
            // `self.sender` keeps the channel open.
            let report = ready!(self.reports.poll_recv(context));
            if let Some(news) = report.and_then(|report| self.absorb(report)) {
                return Poll::Ready(news);
            }
        }
    }

    /// News that is already waiting.
    pub(super) fn try_next(&mut self) -> Option<News> {
        loop {
            let report = self.reports.try_recv().ok()?;
            if let Some(news) = self.absorb(report) {
                return Some(news);
            }
        }
    }

    /// Watches the Pods of exactly those namespaces that have an egress service.
    pub fn follow_pods(&mut self, state: &mut State) {
        let names = state.egress_names().filter(|_| self.follows_pods);
        let mut wanted: HashSet<_> = names.map(|name| name.namespace.to_string()).collect();
        self.running.retain(|(_, namespace), _| {
            let unwanted = namespace.as_ref().filter(|&namespace| !wanted.remove(namespace));
            unwanted.inspect(|namespace| state.forget_pods_of(namespace)).is_none()
        });
        wanted.into_iter().for_each(|namespace| self.start::<Pod>(Some(namespace)));
    }

    fn absorb(&mut self, (subject, serial, report): Signed) -> Option<News> {
        let watch = self.running.get_mut(&subject).filter(|watch| watch.serial == serial)?;
        Some(match report {
            Report::Listed(update) => {
                watch.has_listed = true;
                self.awaited.remove(subject.0);
                Ok(update)
            }
            Report::Update(update) => Ok(update),
            Report::Failed(error) => Err(error),
        })
    }
}

/// Reports each list whole, so that the state is never that of half a list.
async fn follow<K: Kind>(
    client: Client,
    connection: kube::Client,
    namespace: Option<String>,
    report: impl Fn(Report) + Sync,
) where
    Update: From<Delta<K>>,
{
    let listed = |objects| {
        report(Report::Listed(Delta::Listed { namespace: namespace.clone(), objects }.into()))
    };
    let changed = |event: Delta<K>| report(Report::Update(event.into()));
    let api = match &namespace {
        Some(namespace) => kube::Api::<Watched<K>>::namespaced_with(connection, namespace, &()),
        None => kube::Api::all(connection),
    };
    let mut config = watcher::Config::default().page_size(PAGE_SIZE).timeout(WATCH_SECONDS);
    config.label_selector = K::LABELLED.map(String::from);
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
                Ok(watcher::Event::InitApply(watched)) => {
                    objects.push(watched.object);
                    continue;
                }
                Ok(watcher::Event::InitDone) => listed(std::mem::take(&mut objects)),
                Ok(watcher::Event::Apply(watched)) => changed(Delta::Put(watched.object)),
                Ok(watcher::Event::Delete(watched)) => changed(Delta::Deleted(watched.object.name)),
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
