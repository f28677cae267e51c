//! Runs the detector on a thread of its own, so that a long decision delays no probe.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::Context;
use k8s_openapi::jiff::Timestamp;
use tokio::sync::{Mutex, mpsc, watch};
use tracing::{info, warn};

use super::agent::AgentStatus;
use super::detector::{Action, Detector};
use super::keys::Keys;
use super::members::{Id, Members};
use super::message::{Codec, Message, Refusal};
use super::notices::{Notice, ResumedAddresses};
use super::sockets::Sockets;
use super::ticks::{SECOND, Ticks};
use crate::cluster::{Informer, State};
use crate::failover::api::{Liveness, MacsByNode};
use crate::util::metrics::Metrics;
use crate::util::{Deduper, Text};

const TICK: Duration = Duration::from_millis(1000 / SECOND as u64);
/// A tick that comes this much later than the last shows that the process was paused.
const PAUSE: Duration = Duration::from_millis(600);
/// How often the key file is read again, and an error may be logged again.
const REFRESH: Ticks = 10 * SECOND;
const LOOKUP_INTERVAL: Duration = Duration::from_secs(30);

pub struct Options {
    pub key_file: PathBuf,
    pub port: u16,
    /// The name of the node, or of the host that only listens in.
    pub host: Text,
    pub is_node: bool,
    /// The API server's host and port.
    pub api_server: (String, u16),
}

/// A process's part in noticing dead nodes.
pub struct Participant {
    host: Text,
    port: u16,
    api_server: (String, u16),
    inputs: Sender<Input>,
    views: watch::Receiver<Liveness>,
    resumed: Mutex<mpsc::UnboundedReceiver<ResumedAddresses>>,
}

enum Input {
    Members(Members),
    ApiServer(SocketAddr),
    Status(AgentStatus, BTreeSet<Text>),
    Notice(Notice),
    ForgetNotices,
    ForgetReceivedNotices,
    Recall(MacsByNode, BTreeMap<IpAddr, u64>),
    Resumed(Vec<(IpAddr, u64)>),
}

impl Participant {
    pub fn start(options: Options, informer: &Informer, metrics: &Metrics) -> anyhow::Result<Self> {
        let Options { key_file, port, host, is_node, api_server } = options;
        let own = if is_node {
            Id::from_name(&host)
        } else {
            // The ids 0 and 1 are the gateway's and the API server's.
            Id(fastrand::u64(2..))
        };
        // The chart's Secret may be empty at first, and must not keep anything from starting.
        let keys = if key_file.exists() { Some(Keys::read(&key_file)?) } else { None };
        let sockets = Sockets::bind(if is_node { port } else { 0 })
            .with_context(|| format!("cannot listen on UDP port {port}; change --liveness-port"))?;
        let detector = Detector::new(own, host.clone(), is_node);
        let first = match keys {
            Some(_) => detector.view(&Liveness::default(), Timestamp::now()),
            None => Liveness::default(),
        };
        informer.set_liveness(first.clone());
        let (inputs, received) = channel();
        let (view, views) = watch::channel(first);
        let (comparisons, resumed) = mpsc::unbounded_channel();
        let metrics = metrics.clone();
        std::thread::Builder::new().name("liveness".into()).spawn(move || {
            let mut prober = Prober { detector, sockets, has_members: false };
            let take_inputs = || received.try_iter().for_each(|input| prober.take_in(input));
            let Some(keys) = keys.or_else(|| wait_for_keys(&key_file, &view, take_inputs)) else {
                return;
            };
            let codec = Codec::new(own, keys, Timestamp::now());
            let errors = HashSet::new();
            Thread { prober, codec, key_file, view, comparisons, metrics, errors }.run(received);
        })?;
        Ok(Self { host, port, api_server, inputs, views, resumed: resumed.into() })
    }

    /// The detector's findings, for a thread that must not wait for the loops to pass them on.
    pub fn views(&self) -> watch::Receiver<Liveness> {
        self.views.clone()
    }

    pub fn members(&self, state: &State) -> Members {
        Members::from_state(state, &self.host, self.port)
    }

    /// Starts from saved state, and asks the peers whether these addresses have moved since.
    pub fn resume(&self, members: Members, addresses: Vec<(IpAddr, u64)>) {
        self.inputs.send(Input::Members(members)).ok();
        self.inputs.send(Input::Resumed(addresses)).ok();
    }

    /// Takes the [`Liveness::macs`] and the [`Liveness::superseded`] that were saved before a restart.
    pub fn recall(&self, macs: MacsByNode, superseded: BTreeMap<IpAddr, u64>) {
        self.inputs.send(Input::Recall(macs, superseded)).ok();
    }

    /// Stops asking, because the API server has answered.
    pub fn end_resumption(&self) {
        self.inputs.send(Input::Resumed(Vec::new())).ok();
    }

    /// Waits for a peer that has resumed from its saved state. Safe to cancel.
    pub async fn next_resumed_peer(&self) -> Option<ResumedAddresses> {
        self.resumed.lock().await.recv().await
    }

    pub fn forget_notices(&self) {
        self.inputs.send(Input::ForgetNotices).ok();
    }

    pub fn forget_received_notices(&self) {
        self.inputs.send(Input::ForgetReceivedNotices).ok();
    }

    pub fn notify(&self, notice: Notice) {
        self.inputs.send(Input::Notice(notice)).ok();
    }

    /// Sets what this node's agent tells the others, which holds for a little over a second. The
    /// `partners` are the nodes that are in a failover order with this one.
    pub fn report(&self, status: AgentStatus, partners: BTreeSet<Text>) {
        self.inputs.send(Input::Status(status, partners)).ok();
    }

    /// Keeps the detector's Nodes and the informer's [`Liveness`] up to date.
    pub async fn run(&self, informer: &Informer) -> anyhow::Result<Infallible> {
        tokio::select! {
            outcome = self.exchange(informer) => outcome,
            never = self.follow_api_server() => match never {},
        }
    }

    /// The API server's name may get another address, and the former one would then look like a lost API server.
    async fn follow_api_server(&self) -> Infallible {
        let mut probed = None;
        loop {
            let found = tokio::net::lookup_host(&self.api_server).await;
            let found: Vec<_> = found.into_iter().flatten().collect();
            if let Some(&first) = found.first()
                && probed.is_none_or(|probed| !found.contains(&probed))
            {
                probed = Some(first);
                self.inputs.send(Input::ApiServer(first)).ok();
            }
            tokio::time::sleep(LOOKUP_INTERVAL).await;
        }
    }

    async fn exchange(&self, informer: &Informer) -> anyhow::Result<Infallible> {
        let subscription = informer.subscribe();
        let mut views = self.views.clone();
        let mut has_sent_members = false;
        loop {
            let has_new_nodes = subscription.take().nodes;
            if informer.is_loaded() && (has_new_nodes || !has_sent_members) {
                self.inputs.send(Input::Members(self.members(&informer.state()))).ok();
                has_sent_members = true;
            }
            tokio::select! {
                () = subscription.wait() => {}
                changed = views.changed() => {
                    changed.context("the liveness thread has ended")?;
                    informer.set_liveness(views.borrow_and_update().clone());
                }
            }
        }
    }
}

/// Waits until the key file can be read, which may be never, so no input piles up meanwhile. It gives `None` if the
/// process stops first.
fn wait_for_keys(
    file: &Path,
    view: &watch::Sender<Liveness>,
    mut take_inputs: impl FnMut(),
) -> Option<Keys> {
    let mut errors = Deduper::default();
    while !view.is_closed() {
        match Keys::read(file) {
            Ok(keys) => return Some(keys),
            Err(error) => {
                for error in errors.fresh(&(), vec![format!("{error:#}")]) {
                    warn!("{error}; no node is ejected until there is a key");
                }
            }
        }
        std::thread::sleep(TICK * SECOND);
        take_inputs();
    }
    None
}

/// A kind of error that is logged only once between two refreshes.
#[derive(PartialEq, Eq, Hash)]
enum LoggedError {
    Probe,
    Message(Refusal),
}

/// The part of the thread that needs no key.
struct Prober {
    detector: Detector,
    sockets: Sockets,
    has_members: bool,
}

impl Prober {
    fn take_in(&mut self, input: Input) {
        match input {
            Input::Members(members) => {
                self.has_members = true;
                self.sockets.gateway_interface = members.gateway_interface.clone();
                self.detector.set_members(members);
            }
            Input::ApiServer(socket) => self.detector.set_api_server(socket),
            Input::Status(status, partners) => self.detector.set_status(status, partners),
            Input::Notice(notice) => self.detector.notify(notice),
            Input::ForgetNotices => self.detector.forget_notices(),
            Input::ForgetReceivedNotices => self.detector.forget_received_notices(),
            Input::Recall(macs, superseded) => {
                self.detector.recall(macs);
                self.detector.recall_notices(superseded);
            }
            Input::Resumed(addresses) => self.detector.set_resumed(addresses),
        }
    }
}

struct Thread {
    prober: Prober,
    codec: Codec,
    key_file: PathBuf,
    view: watch::Sender<Liveness>,
    comparisons: mpsc::UnboundedSender<ResumedAddresses>,
    metrics: Metrics,
    /// The kinds of error that have been logged since the last refresh.
    errors: HashSet<LoggedError>,
}

impl Thread {
    fn run(mut self, inputs: Receiver<Input>) {
        // A node's fence is lifted only after the others have had time to speak, so the ticks start
        // once they are known.
        while !self.prober.has_members
            && let Ok(input) = inputs.recv()
        {
            self.prober.take_in(input);
        }
        let mut last = Instant::now();
        for tick in (0..REFRESH).cycle() {
            if self.view.is_closed() {
                return;
            }
            std::thread::sleep(TICK.saturating_sub(last.elapsed()));
            let previous = last;
            last = Instant::now();
            if previous.elapsed() > PAUSE {
                self.prober.detector.was_paused();
            }
            for input in inputs.try_iter() {
                self.prober.take_in(input);
            }
            self.listen();
            for action in self.prober.detector.tick() {
                self.carry_out(action, None);
            }
            self.publish();
            if tick == 0 {
                self.refresh();
            }
        }
    }

    fn listen(&mut self) {
        for (peer, target) in self.prober.sockets.take_answers() {
            self.prober.detector.answered(peer, target);
        }
        for (datagram, source) in self.prober.sockets.receive() {
            match self.codec.open(&datagram, Timestamp::now()) {
                Ok((_, Message::Subscribe)) => self.prober.sockets.subscribe(source),
                Ok((from, message)) => {
                    if matches!(message, Message::Silent(_)) {
                        self.prober.sockets.send_to_subscribers(&datagram);
                    }
                    if let Some(reply) = self.prober.detector.receive(from, message) {
                        self.carry_out(reply, Some(source));
                    }
                }
                Err(Refusal::Repeated) => {}
                Err(why) => {
                    self.metrics.refused_messages.inc();
                    if self.errors.insert(LoggedError::Message(why)) {
                        warn!("refused a message from {}: {why}", source.ip().to_canonical());
                    }
                }
            }
        }
    }

    /// The `source` is that of the message which caused the action.
    fn carry_out(&mut self, action: Action, source: Option<SocketAddr>) {
        match action {
            Action::Probe(peer, target) => {
                if let Err(error) = self.prober.sockets.probe(peer, target)
                    && self.prober.detector.could_not_probe(peer)
                    && self.errors.insert(LoggedError::Probe)
                {
                    warn!("cannot probe {target}, so no node is ejected: {error}");
                }
            }
            Action::Send(to, socket, message) => {
                let datagram = self.codec.seal(Some(to), message, Timestamp::now());
                self.prober.sockets.send(&datagram, socket);
            }
            Action::Relay { to, socket, gateway, message } => {
                let datagram = self.codec.seal(Some(to), message, Timestamp::now());
                // The gateway may be lost too, and every message is repeated.
                self.prober.sockets.relay(&datagram, socket, gateway).ok();
            }
            Action::Reply(to, message) => {
                if let Some(source) = source {
                    let datagram = self.codec.seal(Some(to), message, Timestamp::now());
                    self.prober.sockets.send(&datagram, source);
                }
            }
            Action::Compare(resumed) => {
                self.comparisons.send(resumed).ok();
            }
            Action::Broadcast(message) => {
                let datagram = self.codec.seal(None, message, Timestamp::now());
                self.prober.sockets.send_to_subscribers(&datagram);
                for socket in self.prober.detector.sockets() {
                    self.prober.sockets.send(&datagram, socket);
                }
            }
        }
    }

    fn publish(&self) {
        self.view.send_if_modified(|view| {
            let new = self.prober.detector.view(view, Timestamp::now());
            let old = std::mem::replace(view, new);
            for node in view.ejected.keys().filter(|&node| !old.ejected.contains_key(node)) {
                self.metrics.ejections.inc();
                warn!(%node, "node {node} does not answer, and is ejected");
            }
            for node in old.ejected.keys().filter(|&node| !view.ejected.contains_key(node)) {
                info!(%node, "node {node} is no longer ejected");
            }
            if view.is_fenced && !old.is_fenced {
                warn!("this node is cut off or was paused, and announces nothing");
            } else if old.is_fenced && !view.is_fenced {
                info!("this node may announce addresses");
            }
            self.metrics.ejected_nodes.set(view.ejected.len() as i64);
            self.metrics.fenced.set(view.is_fenced.into());
            old != *view
        });
    }

    fn refresh(&mut self) {
        self.errors.clear();
        match Keys::read(&self.key_file) {
            Ok(keys) => self.codec.keys = keys,
            Err(error) => warn!("{error:#}; the last keys stay in use"),
        }
    }
}
