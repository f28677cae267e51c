//! Which kinds are watched, and which of them have been listed.

use std::any::TypeId;
use std::collections::{HashMap, HashSet};
use std::task::{Context, Poll, ready};

use itertools::{Itertools, chain};
use k8s_openapi::jiff::Timestamp;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tracing::info;

use super::{Changed, EndpointSlice, Namespace, Node, PROXY_LABEL, Pod, Service, State, Update};
use crate::egress::api::EgressService;
use crate::handover::api::{MovingService, UninstallStep};
use crate::kube::object::Kind;
use crate::kube::{Client, Delta, Reflector, RequestError};
use crate::ovnkube::NetworkAttachment;
use crate::pools::api::metallb::frr::FrrConfiguration;
use crate::pools::api::metallb::{
    BfdTimers, BgpAdvertisement, BgpPeer, CommunityAliases, IpAddressPool, L2Advertisement,
    MetalLbPod, Resource,
};
use crate::pools::api::{ExternalIpPool, PasswordSecret};
use crate::settings::Settings;
use crate::util::AGENT;
use crate::util::metrics::Metrics;

/// What one watch covers: a kind, in one namespace or in all.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Subject {
    kind: TypeId,
    namespace: Option<String>,
}

impl Subject {
    fn new<K: Kind>(namespace: Option<String>) -> Self {
        Self { kind: TypeId::of::<K>(), namespace }
    }

    fn is<K: Kind>(&self) -> bool {
        self.kind == TypeId::of::<K>()
    }
}

/// What waits for a watch's first list. A watch that fails holds up only the work that shares its purpose.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Services,
    Pools,
    Bgp,
    /// No work waits for the copies of passwords. At worst, a copy that is yet to be listed is written again.
    Passwords,
    Uninstall,
}

/// Which Services and slices are watched.
#[derive(Clone, Copy, PartialEq)]
enum Breadth {
    /// Only those with the agent's label are watched.
    Labelled,
    /// All are watched, but the new watches have yet to list them.
    Widening,
    All,
}

/// A watch event, with the watch that it comes from.
struct Report {
    subject: Subject,
    /// Tells the running watch from an earlier one of the same subject, whose events may still be queued.
    serial: u64,
    item: WatchItem,
}

struct Watch {
    serial: u64,
    purpose: Purpose,
    has_listed: bool,
    _task: AbortOnDropHandle<()>,
}

/// The running watches, whose events come out in one stream.
pub struct Watches {
    client: Client,
    metrics: Metrics,
    follows_pods: bool,
    breadth: Breadth,
    sender: UnboundedSender<Report>,
    reports: UnboundedReceiver<Report>,
    running: HashMap<Subject, Watch>,
    last_serial: u64,
    renewals: watch::Sender<()>,
    /// The kinds without which nothing may be written, until their first list has come out.
    awaited: HashSet<TypeId>,
}

/// A watch event: an update, or a failure that differs from the same watch's previous failure.
pub type WatchItem = Result<Update, RequestError>;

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
            last_serial: 0,
            renewals: watch::Sender::new(()),
            awaited: HashSet::new(),
        };
        watches.watch_services();
        watches.watch::<Node>();
        watches.watch::<Namespace>();
        if settings.watches_only_labelled {
            watches.watch::<MovingService>();
        }
        if follows_pods {
            watches.watch::<EgressService>();
        }
        watches.awaited = watches.running.keys().map(|subject| subject.kind).collect();
        watches
    }

    fn watch_services(&mut self) {
        let proxy_selector = match self.breadth {
            Breadth::Labelled => Some(format!("{PROXY_LABEL}={AGENT}")),
            Breadth::Widening | Breadth::All => None,
        };
        let slice_selector = chain(EndpointSlice::LABELLED, proxy_selector.as_deref()).join(",");
        self.start::<EndpointSlice>(Purpose::Services, None, Some(&slice_selector));
        self.start::<Service>(Purpose::Services, None, proxy_selector.as_deref());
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

    /// Watches how far an uninstall in the agent's namespace has come.
    pub fn watch_uninstall(&mut self, namespace: &str) {
        self.watch_in::<UninstallStep>(Purpose::Uninstall, namespace);
    }

    /// Watches all that decides addresses, and how they are announced.
    pub fn watch_pools(&mut self, settings: &Settings) {
        self.start::<ExternalIpPool>(Purpose::Pools, None, None);
        self.watch_for_announcing(settings);
        let Some(metallb) = &settings.metallb else { return };
        self.start::<Namespace>(Purpose::Pools, None, None);
        self.watch_in::<MetalLbPod>(Purpose::Pools, &metallb.namespace);
        self.watch_bgp_resources(&metallb.namespace);
        self.watch_in::<PasswordSecret>(Purpose::Bgp, &metallb.namespace);
        self.watch_in::<FrrConfiguration>(Purpose::Bgp, &metallb.frr_k8s_namespace);
    }

    pub fn watch_bgp_resources(&mut self, namespace: &str) {
        self.watch_in::<Resource<BgpAdvertisement>>(Purpose::Pools, namespace);
        self.watch_in::<Resource<BgpPeer>>(Purpose::Bgp, namespace);
        self.watch_in::<Resource<BfdTimers>>(Purpose::Bgp, namespace);
        self.watch_in::<Resource<CommunityAliases>>(Purpose::Bgp, namespace);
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
        self.last_serial += 1;
        let serial = self.last_serial;
        let subject = Subject::new::<K>(namespace.clone());
        let sender = self.sender.clone();
        let reported_subject = subject.clone();
        let report = move |event: Result<Delta<K>, _>| {
            let item = event.map(Update::from);
            sender.send(Report { subject: reported_subject.clone(), serial, item }).ok();
        };
        let renewed = self.metrics.watch_renewed.get_or_create_owned(&[("kind", K::KIND.into())]);
        let connection = self.client.observed(move || {
            renewed.set(Timestamp::now().as_second());
        });
        let labels = labels.map(String::from);
        let reflector = Reflector::<K>::new(
            self.client.clone(),
            connection,
            namespace,
            labels,
            self.renewals.subscribe(),
        );
        let _task = AbortOnDropHandle::new(tokio::spawn(reflector.run(report)));
        self.running.insert(subject, Watch { serial, purpose, has_listed: false, _task });
    }

    /// Resumes every watch on a new connection.
    pub fn renew(&self) {
        self.renewals.send_replace(());
    }

    /// Whether every kind that all rows depend on has been listed.
    pub fn are_loaded(&self) -> bool {
        self.awaited.is_empty()
    }

    pub fn has_loaded_any(&self) -> bool {
        self.running.values().any(|watch| watch.has_listed)
    }

    pub fn are_all_loaded(&self) -> bool {
        self.running.values().all(|watch| watch.has_listed)
    }

    /// Whether each present watch of this kind has had its list.
    pub fn have_loaded<K: Kind>(&self) -> bool {
        self.running.iter().all(|(subject, watch)| !subject.is::<K>() || watch.has_listed)
    }

    fn have_loaded_services(&self) -> bool {
        self.have_loaded::<Service>() && self.have_loaded::<EndpointSlice>()
    }

    /// Whether the Pods, networks and unlabelled Services have been listed, as far as they are needed.
    pub fn have_loaded_dependent_watches(&self) -> bool {
        self.have_loaded::<Pod>()
            && self.have_loaded::<NetworkAttachment>()
            && self.breadth != Breadth::Widening
    }

    /// Whether all that the nodes' BGP configurations depend on has been listed.
    pub fn have_loaded_bgp(&self) -> bool {
        self.have_loaded_for(Purpose::Pools) && self.have_loaded_for(Purpose::Bgp)
    }

    /// Whether there are watches for this purpose, and each has had its list.
    fn have_loaded_for(&self, purpose: Purpose) -> bool {
        let mut watches = self.running.values().filter(|watch| watch.purpose == purpose).peekable();
        watches.peek().is_some() && watches.all(|watch| watch.has_listed)
    }

    /// Applies an update from one of these watches to the state.
    pub fn apply(&self, update: Update, state: &mut State, changed: &mut Changed) {
        // Even an empty list may be the last that was awaited.
        changed.pools |= update.is_list();
        state.apply(update, changed);
        state.pools_listed = state.pools_listed || self.have_loaded_for(Purpose::Pools);
    }

    /// Waits for the next watch event. Safe to cancel.
    pub async fn next(&mut self) -> WatchItem {
        std::future::poll_fn(|context| self.poll_next(context)).await
    }

    pub(super) fn poll_next(&mut self, context: &mut Context) -> Poll<WatchItem> {
        loop {
            // `self.sender` keeps the channel open.
            let report = ready!(self.reports.poll_recv(context));
            if let Some(item) = report.and_then(|report| self.absorb(report)) {
                return Poll::Ready(item);
            }
        }
    }

    /// Takes a watch event that is already waiting.
    pub(super) fn try_next(&mut self) -> Option<WatchItem> {
        loop {
            let report = self.reports.try_recv().ok()?;
            if let Some(item) = self.absorb(report) {
                return Some(item);
            }
        }
    }

    /// Watches the copies of BGP passwords from when a peer first has its password in a Secret.
    pub fn follow_passwords(&mut self, state: &State, settings: &Settings) {
        let Some(metallb) = &settings.metallb else { return };
        let subject = Subject::new::<PasswordSecret>(Some(metallb.frr_k8s_namespace.clone()));
        let has_secret =
            state.metallb.peers.specs().any(|(_, peer)| peer.password_secret.is_some());
        if has_secret && !self.running.contains_key(&subject) {
            self.watch_in::<PasswordSecret>(Purpose::Passwords, &metallb.frr_k8s_namespace);
        }
    }

    /// Watches networks from when the first namespace has one of its own.
    pub fn follow_networks(&mut self, state: &State) {
        let subject = Subject::new::<NetworkAttachment>(None);
        if !state.networks.is_empty() && !self.running.contains_key(&subject) {
            self.watch::<NetworkAttachment>();
        }
    }

    /// Watches all Services and slices from when the first Service needs more than the labelled ones.
    pub fn follow_unlabelled(
        &mut self,
        state: &mut State,
        changed: &mut Changed,
        was_loaded: bool,
    ) {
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
            // At a start, the rows of a Service that is changing proxies must not pass for orphans.
            if !was_loaded {
                self.awaited.extend([TypeId::of::<Service>(), TypeId::of::<EndpointSlice>()]);
            }
            self.watch_services();
        }
    }

    /// Watches the Pods of exactly those namespaces that have an egress service.
    pub fn follow_pods(&mut self, state: &mut State) {
        let mut to_start: HashSet<String> = HashSet::new();
        if self.follows_pods {
            to_start.extend(state.egress_names().map(|name| name.namespace.to_string()));
        }
        self.running.retain(|subject, _| {
            let Some(namespace) = &subject.namespace else { return true };
            if !subject.is::<Pod>() {
                return true;
            }
            let is_desired = to_start.remove(namespace);
            if !is_desired {
                state.forget_pods_of(namespace);
            }
            is_desired
        });
        for namespace in &to_start {
            self.watch_in::<Pod>(Purpose::Services, namespace);
        }
    }

    /// Records a list's arrival, and drops the event if its watch has since been stopped or replaced.
    fn absorb(&mut self, Report { subject, serial, item }: Report) -> Option<WatchItem> {
        let watch = self.running.get_mut(&subject)?;
        if watch.serial != serial {
            return None;
        }
        if item.as_ref().is_ok_and(Update::is_list) {
            watch.has_listed = true;
            self.awaited.remove(&subject.kind);
        }
        Some(item)
    }
}
