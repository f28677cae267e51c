//! The loops that hear a node's misses, and that look for the Services which it no longer uses.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use futures::FutureExt;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep};
use tracing::{debug, info, warn};

use super::bridge::{Connection, connect, receive};
use super::held::{Held, Miss};
use super::openflow::{self, Message, Packet};
use super::options::Options;
use super::{frame, in_use};
use crate::cluster::{Informer, State};
use crate::ovnkube::is_masquerade_address;
use crate::services::on_demand::Trap;
use crate::settings::{ProgrammingMode, Settings};
use crate::topology::stored::{COLD_ADDRESS_ACL, IDLE_ADDRESS_ACL, NODE_PORT_ACL};
use crate::util::Deduper;
use crate::util::links::mtu_of;
use crate::util::metrics::Metrics;
use crate::util::net::Family;
use crate::util::timing::{Backoff, sleep_until_some};
use crate::writer::moves::Mailbox;

const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
/// Every Service gets its rows once the bridge has been out of reach for this long. A restart of Open vSwitch is
/// shorter. A start waits less, because the writer writes nothing meanwhile.
const MAX_OUTAGE: Duration = Duration::from_secs(60);
const MAX_OUTAGE_AT_START: Duration = Duration::from_secs(5);
/// A trap's flows outlast its rows until ovn-controller has caught up, which takes long when all rows come at once.
const LAST_MISS_TIME: Duration = Duration::from_secs(600);
/// The most messages that are read before the other loops get a turn.
const MAX_MESSAGES_AT_ONCE: usize = 256;

struct Listener<'a> {
    options: &'a Options,
    informer: &'a Informer,
    mailbox: &'a Mailbox,
    metrics: &'a Metrics,
    held: Held,
    throttled: BTreeSet<IpAddr>,
    /// What the writer was last told about whether misses are heard.
    is_heard: Option<bool>,
}

/// Runs until dropped. Where every Service is programmed, it only serves the traps that an earlier run has left.
pub async fn run(
    options: &Options,
    informer: &Informer,
    settings: &Settings,
    mailbox: &Mailbox,
    metrics: &Metrics,
) -> Infallible {
    let listen = || {
        let held = Held::default();
        Listener {
            options,
            informer,
            mailbox,
            metrics,
            held,
            throttled: BTreeSet::new(),
            is_heard: None,
        }
        .run()
    };
    if settings.programming == ProgrammingMode::OnDemand {
        tokio::select! {
            never = listen() => return never,
            never = report_use(options, informer, mailbox) => return never,
        }
    }
    let mut has_traps = mailbox.has_traps.subscribe();
    loop {
        has_traps.wait_for(|&has_traps| has_traps).await.ok();
        let until_traps_have_gone = async {
            has_traps.wait_for(|&has_traps| !has_traps).await.ok();
            sleep(LAST_MISS_TIME).await;
        };
        tokio::select! {
            never = listen() => return never,
            () = until_traps_have_gone => {}
        }
    }
}

async fn report_use(options: &Options, informer: &Informer, mailbox: &Mailbox) -> Infallible {
    let mut errors = Deduper::default();
    loop {
        sleep(options.eviction_interval).await;
        if !informer.is_loaded() {
            continue;
        }
        let has_service = |trap: Trap| trap.services(&informer.state()).next().is_some();
        let mut failures = Vec::new();
        match in_use::destinations(&options.ovs, has_service).await {
            Ok(in_use) => mailbox.report(|reports| reports.in_use = Some(in_use)),
            Err(error) => failures.push(format!("{error:#}")),
        }
        for failure in errors.fresh(&(), failures) {
            warn!("cannot read the open connections, so no Service loses its rows: {failure}");
        }
    }
}

impl Listener<'_> {
    async fn run(mut self) -> Infallible {
        let socket = self.options.ovs.openflow_socket();
        self.mailbox.report(|reports| reports.throttled = Some(BTreeSet::new()));
        let mut errors = Deduper::default();
        let mut retry = RETRY;
        let mut unheard_from = Instant::now() + MAX_OUTAGE_AT_START;
        loop {
            let error = match connect(&socket).await {
                Ok(connection) => {
                    info!("listening for misses on {}", socket.display());
                    errors.fresh(&(), Vec::new());
                    retry.reset();
                    self.set_heard(true);
                    let Err(error) = self.serve(connection).await;
                    unheard_from = Instant::now() + MAX_OUTAGE;
                    error
                }
                Err(error) => error,
            };
            for error in errors.fresh(&(), vec![format!("{error:#}")]) {
                warn!("cannot listen for misses on {}: {error}", socket.display());
            }
            if Instant::now() >= unheard_from {
                self.set_heard(false);
            }
            sleep(retry.next()).await;
        }
    }

    fn set_heard(&mut self, is_heard: bool) {
        if self.is_heard.replace(is_heard) == Some(is_heard) {
            return;
        }
        if !is_heard {
            warn!("every Service gets its rows, because misses cannot be heard");
        }
        self.mailbox.report(|reports| reports.is_heard = Some(is_heard));
    }

    async fn serve(&mut self, mut connection: Connection) -> anyhow::Result<Infallible> {
        loop {
            let mut next = tokio::select! {
                message = receive(&mut connection) => Some(message),
                () = sleep_until_some(self.held.deadline(Instant::now())) => None,
            };
            let mut output = Vec::new();
            for count in 1.. {
                let Some(message) = next.take() else { break };
                self.take_in(message?, &mut output);
                if count < MAX_MESSAGES_AT_ONCE {
                    next = receive(&mut connection).now_or_never();
                }
            }
            self.carry_out(&mut output);
            connection.get_mut().write_all(&output).await?;
            tokio::task::yield_now().await;
        }
    }

    fn take_in(&mut self, message: Message, output: &mut Vec<u8>) {
        let now = Instant::now();
        match message {
            Message::EchoRequest(reply) => output.extend(reply),
            Message::Logged { acl, packet } => {
                let Some(miss) = miss(&acl, packet, &self.options.node, &self.informer.state())
                else {
                    return;
                };
                let outcome = if self.held.hold(miss, now) { "held" } else { "refused" };
                self.count(outcome, 1);
            }
            Message::FlowsRemoved(traps) => {
                for wait in traps.into_iter().filter_map(|trap| self.held.release(trap, now)) {
                    self.metrics.miss_time.observe(wait.as_secs_f64());
                }
            }
            // A packet's port may have gone with its pod.
            Message::Error { kind, code } => debug!(kind, code, "the bridge has refused a packet"),
            Message::Config { .. } | Message::Other => {}
        }
    }

    fn carry_out(&mut self, output: &mut Vec<u8>) {
        let due = self.held.take_due(Instant::now());
        self.count("expired", due.expired);
        if !due.demands.is_empty() {
            self.mailbox.report(|reports| reports.missed.extend(due.demands));
        }
        let throttled = self.held.throttled();
        if throttled != self.throttled {
            for client in throttled.difference(&self.throttled) {
                warn!(%client, "{client} reaches for too many cold Services, and is throttled");
            }
            self.metrics.throttled.set(throttled.len() as i64);
            self.throttled = throttled.clone();
            self.mailbox.report(|reports| reports.throttled = Some(throttled));
        }
        if due.packets.is_empty() {
            return;
        }
        let mtu = mtu_of(&self.options.management_interface).map_or(usize::MAX, |mtu| mtu as usize);
        let state = self.informer.state();
        for Packet { in_port, frame } in due.packets {
            let Some(in_port) = in_port else { continue };
            let vlan = vlan_of(&frame, &self.options.node, &state);
            for mut frame in frame::fit_to_mtu(&frame, mtu) {
                if let Some(vlan) = vlan {
                    frame = frame::with_vlan(&frame, vlan);
                }
                output.extend(openflow::packet_out(in_port, &frame));
            }
        }
    }

    fn count(&self, outcome: &str, packets: usize) {
        self.metrics.misses.get_or_create(&[("outcome", outcome.into())]).inc_by(packets as u64);
    }
}

/// Returns `None` for a packet that another owner's ACL has logged.
fn miss(acl: &[u8], packet: Packet, node: &str, state: &State) -> Option<Miss> {
    let acl = str::from_utf8(acl).ok()?;
    let frame::Headers { source, destination, tcp_port } = frame::headers(&packet.frame)?;
    let trap = match acl {
        COLD_ADDRESS_ACL | IDLE_ADDRESS_ACL => Trap::Address(destination),
        NODE_PORT_ACL => Trap::NodePort(Family::of(destination), tcp_port?),
        _ => return None,
    };
    let management_address =
        state.node(node).and_then(|node| node.management_address(Family::of(source)));
    let is_from_host =
        management_address == Some(source) || is_from_gateway_bridge(source, node, state);
    // After a failover, the outside clients of all the node's new addresses come at once, and must not wait.
    let is_budgeted =
        acl == COLD_ADDRESS_ACL && state.exposed_at(destination).is_empty() && !is_from_host;
    Some(Miss { trap, source, is_budgeted, packet })
}

/// The gateway bridge gives a masquerade address to what the host sends or forwards to a cluster IP.
fn is_from_gateway_bridge(source: IpAddr, node: &str, state: &State) -> bool {
    let Some(node) = state.node(node) else { return false };
    is_masquerade_address(&node.masquerade_subnets, source)
}

/// The tag that a frame had when it entered the integration bridge.
fn vlan_of(frame: &[u8], node: &str, state: &State) -> Option<u16> {
    let vlan = state.node(node)?.gateway.as_ref()?.vlan?;
    if is_from_gateway_bridge(frame::headers(frame)?.source, node, state) {
        Some(vlan)
    } else {
        None
    }
}
