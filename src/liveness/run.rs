//! Runs the detector on a thread of its own, so that a long decision delays no probe.

use std::collections::HashSet;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::Context;
use k8s_openapi::jiff::Timestamp;
use tokio::sync::watch;
use tracing::{info, warn};

use super::detector::{Action, Detector};
use super::keys::Keys;
use super::members::{Id, Members};
use super::message::{Codec, Message, Refusal};
use super::notices::Notice;
use super::peer::{SECOND, Ticks};
use super::sockets::Sockets;
use crate::base::Text;
use crate::base::metrics::Metrics;
use crate::k8s::{Informer, Liveness};

const TICK: Duration = Duration::from_millis(1000 / SECOND as u64);
/// A tick that comes this much later than the last shows that the process was paused.
const PAUSE: Duration = Duration::from_millis(600);
/// How often the key file is read again, and a complaint may be logged again.
const REFRESH: Ticks = 10 * SECOND;

pub struct Options {
    pub key_file: PathBuf,
    pub port: u16,
    /// The name of the node, or of the host that only listens in.
    pub host: Text,
    pub is_node: bool,
}

/// A process's part in noticing dead nodes.
pub struct Participant {
    host: Text,
    port: u16,
    inputs: Sender<Input>,
    views: watch::Receiver<Liveness>,
}

enum Input {
    Members(Members),
    Notice(Notice),
}

impl Participant {
    pub fn start(options: Options, informer: &Informer, metrics: &Metrics) -> anyhow::Result<Self> {
        let Options { key_file, port, host, is_node } = options;
        let own = if is_node { Id::of(&host) } else { Id(fastrand::u64(1..)) };
        let codec = Codec::new(own, Keys::read(&key_file)?, Timestamp::now());
        let sockets = Sockets::bind(if is_node { port } else { 0 })
            .with_context(|| format!("cannot listen on UDP port {port}; change --liveness-port"))?;
        let detector = Detector::new(own, host.clone(), is_node);
        let first = detector.view(&Liveness::default(), Timestamp::now());
        informer.set_liveness(first.clone());
        let ((inputs, received), (view, views)) = (channel(), watch::channel(first));
        let (metrics, complaints) = (metrics.clone(), HashSet::new());
        let thread = Thread { detector, codec, sockets, key_file, view, metrics, complaints };
        std::thread::Builder::new().name("liveness".into()).spawn(|| thread.run(received))?;
        Ok(Self { host, port, inputs, views })
    }

    pub fn notify(&self, notice: Notice) {
        self.inputs.send(Input::Notice(notice)).ok();
    }

    /// Keeps the detector's Nodes and the informer's [`Liveness`] up to date.
    pub async fn run(&self, informer: &Informer) -> anyhow::Result<Infallible> {
        let (subscription, mut views) = (informer.subscribe(), self.views.clone());
        informer.until(|_| true).await;
        let mut has_new_nodes = true;
        loop {
            if has_new_nodes {
                let members = Members::of(&informer.state(), &self.host, self.port);
                self.inputs.send(Input::Members(members)).ok();
            }
            tokio::select! {
                () = subscription.wait() => {}
                changed = views.changed() => {
                    changed.context("the liveness thread has ended")?;
                    informer.set_liveness(views.borrow_and_update().clone());
                }
            }
            has_new_nodes = subscription.take().nodes;
        }
    }
}

struct Thread {
    detector: Detector,
    codec: Codec,
    sockets: Sockets,
    key_file: PathBuf,
    view: watch::Sender<Liveness>,
    metrics: Metrics,
    /// The kinds of trouble that have been logged since the last refresh.
    complaints: HashSet<Option<Refusal>>,
}

impl Thread {
    fn run(mut self, inputs: Receiver<Input>) {
        // A node's fence is lifted only after the others have had time to speak, so the ticks start
        // once they are known.
        let mut first = inputs.recv().ok();
        let mut last = Instant::now();
        for tick in (0..REFRESH).cycle() {
            if self.view.is_closed() {
                return;
            }
            std::thread::sleep(TICK.saturating_sub(last.elapsed()));
            if std::mem::replace(&mut last, Instant::now()).elapsed() > PAUSE {
                self.detector.was_paused();
            }
            for input in first.take().into_iter().chain(inputs.try_iter()) {
                match input {
                    Input::Members(members) => self.detector.set_members(members),
                    Input::Notice(notice) => self.detector.notify(notice),
                }
            }
            self.listen();
            self.detector.tick().into_iter().for_each(|action| self.carry_out(action));
            self.publish();
            if tick == 0 {
                self.refresh();
            }
        }
    }

    fn listen(&mut self) {
        for (peer, target) in self.sockets.take_answers() {
            self.detector.answered(peer, target);
        }
        for (datagram, source) in self.sockets.receive() {
            match self.codec.open(&datagram, Timestamp::now()) {
                Ok((_, Message::Subscribe)) => self.sockets.subscribe(source),
                Ok((from, message)) => {
                    if matches!(message, Message::Silent(_)) {
                        self.sockets.send_to_subscribers(&datagram);
                    }
                    let reply = self.detector.receive(from, message);
                    reply.into_iter().for_each(|reply| self.carry_out(reply));
                }
                Err(Refusal::Repeated) => {}
                Err(why) => {
                    self.metrics.refused_messages.inc();
                    if self.complaints.insert(Some(why)) {
                        warn!("refused a message from {}: {why}", source.ip().to_canonical());
                    }
                }
            }
        }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Probe(peer, target) => {
                if let Err(error) = self.sockets.probe(peer, target)
                    && self.detector.could_not_probe(peer)
                    && self.complaints.insert(None)
                {
                    warn!("cannot probe {target}, so no node is ejected: {error}");
                }
            }
            Action::Send(to, socket, message) => {
                self.sockets.send(&self.codec.seal(Some(to), message, Timestamp::now()), socket);
            }
            Action::Broadcast(message) => {
                let datagram = self.codec.seal(None, message, Timestamp::now());
                self.sockets.send_to_subscribers(&datagram);
                self.detector.sockets().for_each(|socket| self.sockets.send(&datagram, socket));
            }
        }
    }

    fn publish(&self) {
        self.view.send_if_modified(|view| {
            let old = std::mem::replace(view, self.detector.view(view, Timestamp::now()));
            for node in view.ejected.keys().filter(|&node| !old.ejected.contains_key(node)) {
                self.metrics.ejections.inc();
                warn!(%node, "node {node} does not answer, and is ejected");
            }
            for node in old.ejected.keys().filter(|&node| !view.ejected.contains_key(node)) {
                info!(%node, "node {node} is no longer ejected");
            }
            match (old.is_fenced, view.is_fenced) {
                (false, true) => warn!("this node is cut off or was paused, and announces nothing"),
                (true, false) => info!("this node may announce addresses"),
                _ => {}
            }
            self.metrics.ejected_nodes.set(view.ejected.len() as i64);
            self.metrics.fenced.set(view.is_fenced.into());
            old != *view
        });
    }

    fn refresh(&mut self) {
        self.complaints.clear();
        match Keys::read(&self.key_file) {
            Ok(keys) => self.codec.keys = keys,
            Err(error) => warn!("{error:#}; the last keys stay in use"),
        }
    }
}
