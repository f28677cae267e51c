//! Paged lists and watches, decoded straight into slim values.

use std::any::TypeId;
use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::StreamExt;
use itertools::{Itertools, chain};
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use kube::core::DynamicResourceScope;
use kube::runtime::watcher;
use serde::{Deserialize, Deserializer};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_util::task::AbortOnDropHandle;
use tracing::info;

use super::frr::FrrConfiguration;
use super::metallb::{
    BfdTimers, BgpAdvertisement, BgpPeer, CommunityAliases, IpAddressPool, L2Advertisement,
    MetalLbPod, Resource,
};
use super::object::Kind;
use super::store::Delta;
use super::{
    Changed, Client, EgressService, EndpointSlice, ExternalIpPool, Namespace, NetworkAttachment,
    Node, Object, PROXY_LABEL, PasswordSecret, Pod, RequestError, Service, State, Update,
};
use crate::base::AGENT;
use crate::base::metrics::Metrics;
use crate::base::settings::{Served, Settings};
use crate::base::timing::Backoff;

const PAGE_SIZE: u32 = 500;
/// A watch is renewed this often, which also bounds how long a dead connection goes unnoticed.
const WATCH_SECONDS: u32 = 60;
/// How often to look whether a missing CRD has been installed.
const CRD_POLL: Duration = Duration::from_secs(3);

/// A kind, in all namespaces or in one.
type Subject = (TypeId, Option<String>);

/// What waits for a watch's first list. One that fails holds up only that.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Services,
    Pools,
    Bgp,
}

/// Which Services and slices are watched.
#[derive(Clone, Copy, PartialEq)]
enum Breadth {
    Labelled,
    /// All, but those are yet to be listed.
    Widening,
    All,
}

enum Report {
    Listed(Update),
    Update(Update),
    Failed(RequestError),
}

/// A report, with the subject and the serial number of the watch that made it.
type Signed = (Subject, u64, Report);

struct Watch {
    serial: u64,
    purpose: Purpose,
    has_listed: bool,
    _task: AbortOnDropHandle<()>,
}

/// The running watches, whose news come out in one stream.
pub struct Watches {
    client: Client,
    metrics: Metrics,
    follows_pods: bool,
    breadth: Breadth,
    sender: UnboundedSender<Signed>,
    reports: UnboundedReceiver<Signed>,
    running: HashMap<Subject, Watch>,
    started: u64,
    /// The kinds without which nothing may be written, until their first list has come out.
    awaited: HashSet<TypeId>,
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
            breadth: if settings.watches_only_labelled { Breadth::Labelled } else { Breadth::All },
            sender,
            reports,
            running: HashMap::new(),
            started: 0,
            awaited: HashSet::new(),
        };
        watches.watch_services();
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

    fn watch_services(&mut self) {
        let ours = (self.breadth == Breadth::Labelled).then(|| format!("{PROXY_LABEL}={AGENT}"));
        let of_slices = chain(EndpointSlice::LABELLED, ours.as_deref()).join(",");
        self.start::<EndpointSlice>(Purpose::Services, None, Some(&of_slices));
        self.start::<Service>(Purpose::Services, None, ours.as_deref());
    }

    /// Starts to watch a kind in all namespaces, or starts over with a fresh list.
    pub fn watch<K: Kind>(&mut self)
    where
        Update: From<Delta<K>>,
    {
        self.start::<K>(Purpose::Services, None, K::LABELLED);
    }

    /// Watches what a node needs in order to announce addresses on the right interfaces.
    pub fn watch_for_announcing(&mut self, settings: &Settings) {
        if self.breadth == Breadth::Labelled {
            self.watch::<ExternalIpPool>();
        }
        let Some(metallb) = &settings.metallb else { return };
        self.watch_in::<IpAddressPool>(Purpose::Pools, &metallb.namespace);
        self.watch_in::<Resource<L2Advertisement>>(Purpose::Pools, &metallb.namespace);
    }

    /// Watches all that decides addresses, and how they are announced.
    pub fn watch_pools(&mut self, settings: &Settings) {
        self.start::<ExternalIpPool>(Purpose::Pools, None, None);
        self.watch_for_announcing(settings);
        let Some(metallb) = &settings.metallb else { return };
        self.start::<Namespace>(Purpose::Pools, None, None);
        self.watch_in::<MetalLbPod>(Purpose::Pools, &metallb.namespace);
        self.watch_in::<Resource<BgpAdvertisement>>(Purpose::Pools, &metallb.namespace);
        self.watch_in::<Resource<BgpPeer>>(Purpose::Bgp, &metallb.namespace);
        self.watch_in::<Resource<BfdTimers>>(Purpose::Bgp, &metallb.namespace);
        self.watch_in::<Resource<CommunityAliases>>(Purpose::Bgp, &metallb.namespace);
        self.watch_in::<PasswordSecret>(Purpose::Bgp, &metallb.namespace);
        self.watch_in::<FrrConfiguration>(Purpose::Bgp, &metallb.frr_k8s_namespace);
    }

    fn watch_in<K: Kind>(&mut self, purpose: Purpose, namespace: &str)
    where
        Update: From<Delta<K>>,
    {
        self.start::<K>(purpose, Some(namespace.into()), K::LABELLED);
    }

    fn start<K: Kind>(&mut self, purpose: Purpose, namespace: Option<String>, labels: Option<&str>)
    where
        Update: From<Delta<K>>,
    {
        self.started += 1;
        let (subject, serial, sender) =
            ((TypeId::of::<K>(), namespace.clone()), self.started, self.sender.clone());
        let signature = subject.clone();
        let report = move |report| drop(sender.send((signature.clone(), serial, report)));
        let renewed = self.metrics.watch_renewed.get_or_create_owned(&[("kind", K::KIND.into())]);
        let connection = self.client.observed(move || {
            renewed.set(Timestamp::now().as_second());
        });
        let mut config = watcher::Config::default().page_size(PAGE_SIZE).timeout(WATCH_SECONDS);
        config.label_selector = labels.map(String::from);
        config.field_selector = K::FIELDS.map(String::from);
        let follow = follow::<K>(self.client.clone(), connection, namespace, config, report);
        let _task = AbortOnDropHandle::new(tokio::spawn(follow));
        self.running.insert(subject, Watch { serial, purpose, has_listed: false, _task });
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
        self.running.iter().all(|((kind, _), watch)| *kind != TypeId::of::<K>() || watch.has_listed)
    }

    fn have_loaded_services(&self) -> bool {
        self.have_loaded::<Service>() && self.have_loaded::<EndpointSlice>()
    }

    /// Whether the Pods, networks and unlabelled Services are in, as far as they are needed.
    pub fn have_loaded_followers(&self) -> bool {
        self.have_loaded::<Pod>()
            && self.have_loaded::<NetworkAttachment>()
            && self.breadth != Breadth::Widening
    }

    /// Whether all that the nodes' BGP configurations depend on has been listed.
    pub fn have_loaded_bgp(&self) -> bool {
        self.have_loaded_for(Purpose::Pools) && self.have_loaded_for(Purpose::Bgp)
    }

    fn have_loaded_for(&self, purpose: Purpose) -> bool {
        let watches = self.running.values().filter(|watch| watch.purpose == purpose);
        watches.map(|watch| watch.has_listed).min() == Some(true)
    }

    /// Applies news of these watches.
    pub fn apply(&self, update: Update, state: &mut State, changed: &mut Changed) {
        // Even an empty list may be the last that was awaited.
        changed.pools |= update.is_list();
        state.apply(update, changed);
        state.pools_listed = state.pools_listed || self.have_loaded_for(Purpose::Pools);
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

    /// Watches networks from when the first namespace has one of its own.
    pub fn follow_networks(&mut self, state: &State) {
        if !state.networks.is_empty()
            && !self.running.contains_key(&(TypeId::of::<NetworkAttachment>(), None))
        {
            self.watch::<NetworkAttachment>();
        }
    }

    /// Watches all Services and slices from when the first Service needs more than the labelled ones.
    pub fn follow_unlabelled(&mut self, state: &mut State, changed: &mut Changed) {
        if self.breadth == Breadth::Widening && self.have_loaded_services() {
            self.breadth = Breadth::All;
            changed.services.extend(state.services.names().cloned());
        }
        state.has_only_labelled = self.breadth != Breadth::All;
        if self.breadth == Breadth::Labelled
            && let Some(why) = state.reason_to_read_all(changed)
        {
            info!("watching all Services from now on, because {why}");
            self.breadth = Breadth::Widening;
            self.watch_services();
        }
    }

    /// Watches the Pods of exactly those namespaces that have an egress service.
    pub fn follow_pods(&mut self, state: &mut State) {
        let names = state.egress_names().filter(|_| self.follows_pods);
        let mut wanted: HashSet<_> = names.map(|name| name.namespace.to_string()).collect();
        self.running.retain(|(kind, namespace), _| {
            let of_pods = namespace.as_ref().filter(|_| *kind == TypeId::of::<Pod>());
            let unwanted = of_pods.filter(|&namespace| !wanted.remove(namespace));
            unwanted.inspect(|namespace| state.forget_pods_of(namespace)).is_none()
        });
        wanted.iter().for_each(|namespace| self.watch_in::<Pod>(Purpose::Services, namespace));
    }

    fn absorb(&mut self, (subject, serial, report): Signed) -> Option<News> {
        let watch = self.running.get_mut(&subject).filter(|watch| watch.serial == serial)?;
        Some(match report {
            Report::Listed(update) => {
                watch.has_listed = true;
                self.awaited.remove(&subject.0);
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
    config: watcher::Config,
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
