//! The loop that keeps a node's rules and health ports.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::anyhow;
use tokio::sync::mpsc::Receiver;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tracing::info;

use super::hand_back::HandBack;
use super::health::HealthPorts;
use super::host::Host;
use super::plan::{Changes, NodePlan};
use super::state_file::StateFile;
use super::status::{NodeAgent, Pass, repairs};
use crate::cluster::Changed;
use crate::ovnkube::OvnkubeRules;
use crate::services::hand_over::{
    Awaited, Confirmation, Inquiry, MAX_SERVICES_ASKED, Question, Unconfirmed,
};
use crate::services::{Inputs, resolve};
use crate::topology::ForeignVips;
use crate::util::Name;
use crate::util::timing::{Backoff, sleep_until_some};

/// How long the first rules wait for NB to tell of other owners' VIPs.
const NB_WAIT: Duration = Duration::from_secs(2);

/// How soon to look again whether a withheld address's source ranges are enforced.
const ENFORCEMENT_RETRY: Backoff = Backoff::new(Duration::from_millis(40), Duration::from_secs(2));

/// What the loop that writes this node's NB says, if this process has one.
pub struct FromNb {
    pub foreign: watch::Receiver<ForeignVips>,
    /// The Services whose rows wait for ovnkube's. This is `None` while they are not known.
    pub returning: watch::Receiver<Option<BTreeSet<Name>>>,
    pub is_connected: watch::Receiver<bool>,
}

pub struct Rules<'a> {
    agent: &'a NodeAgent<'a>,
    host: Host,
    hand_back: HandBack,
    /// ovnkube-node serves these Services. This process cannot read NB, so their rules stay until
    /// their phase label goes.
    awaiting_label: BTreeSet<Name>,
    from_nb: FromNb,
    health_ports: HealthPorts,
    file: StateFile<NodePlan>,
    /// Until the cluster has been listed, this is the saved plan, if there is one.
    plan: Option<NodePlan>,
    /// The `resourceVersion` of the Services that the plan follows. The saved plan has none.
    revision: Option<u64>,
}

impl<'a> Rules<'a> {
    pub fn new(
        agent: &'a NodeAgent<'a>,
        host: Host,
        hand_back: HandBack,
        from_nb: FromNb,
        file: StateFile<NodePlan>,
    ) -> Self {
        let health_ports = HealthPorts::default();
        Self {
            agent,
            host,
            hand_back,
            awaiting_label: BTreeSet::new(),
            from_nb,
            health_ports,
            plan: file.load(),
            file,
            revision: None,
        }
    }

    pub async fn run(mut self, inquiries: &mut Receiver<Inquiry>) -> Infallible {
        let informer = self.agent.informer;
        let subscription = informer.subscribe();
        let mut repair = repairs();
        let is_resuming = self.plan.is_some() && !informer.is_loaded();
        if is_resuming {
            info!(
                "the API server does not answer, so the node's rules are those of the saved state"
            );
        } else {
            informer.until(|state| !state.liveness.is_starting).await;
            timeout(NB_WAIT, self.from_nb.foreign.changed()).await.ok();
        }
        let mut withheld = self.agent.withheld.subscribe();
        let mut retry = ENFORCEMENT_RETRY;
        let mut next_enforcement_check = Some(Instant::now());
        loop {
            let mut pass = Pass::Update;
            let mut has_new_vips = false;
            let mut inquiry = None;
            tokio::select! {
                () = subscription.wait() => {}
                Ok(()) = self.from_nb.foreign.changed() => has_new_vips = true,
                Ok(()) = self.from_nb.is_connected.changed() => {}
                Ok(()) = withheld.changed() => {
                    retry.reset();
                    next_enforcement_check = Some(Instant::now());
                }
                () = sleep_until_some(next_enforcement_check) => {}
                _ = repair.tick() => pass = Pass::Repair,
                () = tokio::task::yield_now(), if self.host.nftables.has_backlog() => {}
                () = self.host.nftables.wait_for_damage(self.agent.metrics) => pass = Pass::Repair,
                () = sleep_until_some(self.health_ports.next_try()) => {}
                Some(asked) = inquiries.recv() => inquiry = Some(asked),
            }
            let has_nb = *self.from_nb.is_connected.borrow();
            self.agent.report(&self.agent.nb_works, has_nb).await;
            let was_live = self.revision.is_some();
            self.follow_cluster(subscription.take(), has_new_vips);
            let is_live = self.revision.is_some();
            self.agent.metrics.set_ready("cluster state", is_live);
            if is_live && pass == Pass::Repair {
                self.release_taken_back().await;
                self.release_freed_ports().await;
            }
            // The first live plan replaces the saved one, so all that the host has is looked at.
            if is_live != was_live {
                pass = Pass::Repair;
            }
            if is_live || is_resuming {
                self.apply(pass).await;
            }
            if next_enforcement_check.is_some_and(|next| next <= Instant::now()) {
                self.release_withheld().await;
                let is_waiting = !self.agent.withheld.borrow().is_empty();
                next_enforcement_check =
                    if is_waiting { Some(Instant::now() + retry.next()) } else { None };
            }
            if let Some(Inquiry { question, reply }) = inquiry {
                let outcome = self.confirm(&question).await;
                let answer =
                    outcome.map(|unconfirmed| Confirmation { nodes: Vec::new(), unconfirmed });
                reply.send(answer).ok();
            }
        }
    }

    /// Updates the plan, or makes the first live one once all that it depends on is known.
    fn follow_cluster(&mut self, mut changed: Changed, has_new_vips: bool) {
        let NodeAgent { node, informer, settings, .. } = *self.agent;
        let state = &*informer.state();
        let inputs = Inputs { state, settings, foreign: &self.from_nb.foreign.borrow() };
        if self.revision.is_some()
            && let Some(plan) = &mut self.plan
        {
            if has_new_vips {
                changed.services.extend(state.with_external_ips().cloned());
            }
            plan.update(&changed, inputs);
        } else if !informer.is_loaded()
            || !informer.watches().have_loaded_dependent_watches()
            || state.liveness.is_starting
        {
            return;
        } else if let Some(own) = state.node(node) {
            self.plan = Some(NodePlan::new(node, own, self.plan.take(), inputs));
            self.file.mark_dirty();
        } else {
            let error = anyhow!("there is no well-formed Node {node:?}; check --node-name");
            self.agent.log("rules", [error]);
            return;
        }
        self.revision = Some(state.services.revision());
    }

    /// Removes the rules of the Services that were handed back and that ovnkube now serves.
    async fn release_taken_back(&mut self) {
        let Some(plan) = &mut self.plan else { return };
        let with_rows = self.from_nb.returning.borrow().clone();
        let taken_over = self.hand_back.poll(&plan.handed_back).await;
        self.agent.log("hand-back", taken_over.as_ref().err().map(|error| anyhow!("{error:#}")));
        self.awaiting_label.clear();
        for name in taken_over.unwrap_or_default() {
            // ovnkube-node's rules may lead to VIPs that only ovnkube's rows have, so ours must stay
            // until those are there. The phase label goes once every NB has confirmed that.
            match &with_rows {
                Some(with_rows) if with_rows.contains(&name) => {}
                None if plan.handed_back[&name].has_phase_label => {
                    self.awaiting_label.insert(name);
                }
                Some(_) | None => {
                    self.hand_back.forget(&name);
                    let NodeAgent { informer, settings, .. } = *self.agent;
                    plan.release(&name, &informer.state(), settings);
                    self.file.mark_dirty();
                }
            }
        }
        self.agent.metrics.set_overdue_hand_backs("rules", self.hand_back.overdue());
    }

    async fn release_freed_ports(&mut self) {
        let Some(plan) = &mut self.plan else { return };
        if plan.with_freed_ports().is_empty() {
            return;
        }
        match OvnkubeRules::read().await {
            Ok(rules) => plan.release_freed_ports(|port| rules.matches(port)),
            Err(error) => self.agent.log("freed ports", [error]),
        }
    }

    async fn apply(&mut self, pass: Pass) {
        let Self { agent, plan: Some(plan), health_ports, .. } = self else { return };
        let checks = plan.health_ports.take_changes();
        health_ports.open(checks.keys().map(|&port| (port, plan.health_ports.get(port).cloned())));
        plan.set_health_detours(health_ports.detours());
        let changes = plan.take_changes();
        let has_changes = changes != Changes::default();
        if pass == Pass::Repair || has_changes || self.host.nftables.has_backlog() {
            let outcome = self.host.reconcile(plan, &changes, pass, agent.metrics).await;
            agent.report(&agent.rules_work, outcome.is_ok()).await;
            agent.log("rules", outcome.err());
        }
        agent.log("health", health_ports.settle(agent.works()));
        if has_changes || !checks.is_empty() {
            self.file.mark_dirty();
        }
        self.file.save(plan);
    }

    /// Lets the announcing loop have the withheld addresses whose source ranges are now enforced.
    async fn release_withheld(&mut self) {
        let Some(plan) = &self.plan else { return };
        let withheld = self.agent.withheld.borrow().clone();
        if withheld.is_empty() || self.revision.is_none() || !self.agent.rules_work.get() {
            return;
        }
        match self.host.enforced(plan, withheld).await {
            Ok(enforced) => {
                self.agent.log("source ranges", []);
                self.agent.withheld.send_if_modified(|withheld| {
                    withheld.retain(|address| !enforced.contains(address));
                    !enforced.is_empty()
                });
            }
            Err(error) => {
                let context = "cannot tell whether source ranges are enforced, so new addresses with ranges are not announced";
                self.agent.log("source ranges", [error.context(context)]);
            }
        }
    }

    /// Answers a hand-over's question with the Services that have yet to get that far on this node.
    async fn confirm(&mut self, question: &Question) -> Result<Unconfirmed, String> {
        let (Some(plan), Some(revision)) = (&self.plan, self.revision) else {
            return Err("it has not listed the cluster, or has not found its Node".into());
        };
        question.require_revision(revision)?;
        if !self.agent.rules_work.get() {
            return Err("it cannot apply its rules; see its log".into());
        }
        if matches!(question.awaited, Awaited::Ready | Awaited::Programmed) {
            self.host.require_steering().await.map_err(|error| format!("{error:#}"))?;
        }
        if question.awaited == Awaited::OvnkubeGone {
            let rules = OvnkubeRules::read().await.map_err(|error| format!("{error:#}"))?;
            self.hand_back.note_rules(rules);
        }
        let NodeAgent { informer, settings, .. } = *self.agent;
        let state = &*informer.state();
        let inputs = Inputs { state, settings, foreign: &self.from_nb.foreign.borrow() };
        let why_pending = |name: &Name| {
            let mut frontends = plan.frontends.keys_of(name).iter();
            let is_pending = frontends.any(|&key| self.host.nftables.is_pending(key));
            if is_pending { Some("its rules are still being written".to_owned()) } else { None }
        };
        Ok(match question.awaited {
            Awaited::Ready => Unconfirmed::new(),
            Awaited::Programmed => question
                .unconfirmed(|name| why_pending(name).or_else(|| resolve(name, inputs).obstacle())),
            Awaited::Filtered => question.unconfirmed(why_pending),
            Awaited::OvnkubeGone => question.unconfirmed(|name| {
                let cause =
                    "ovnkube has not caught up with the hand-over, and still has its old rules";
                let cluster_ips = &state.services.get(name)?.cluster_ips;
                let is_behind =
                    plan.has_rules(name) && self.hand_back.is_behind_with(name, cluster_ips);
                if is_behind { Some(cause.into()) } else { None }
            }),
            Awaited::Released => question.unconfirmed(|name| {
                let is_held =
                    plan.handed_back.contains_key(name) && !self.awaiting_label.contains(name);
                if is_held { Some("ovnkube has no rules yet".into()) } else { None }
            }),
            Awaited::AllReleased => {
                // Names with no namespace own the freed ports and the health detours, and are no Services.
                let with_rules = plan
                    .frontends
                    .services()
                    .filter(|name| !name.namespace.is_empty() && plan.has_rules(name));
                let with_rules = with_rules.take(MAX_SERVICES_ASKED);
                with_rules.map(|name| (name.clone(), "it has rules".into())).collect()
            }
        })
    }
}

impl Drop for Rules<'_> {
    fn drop(&mut self) {
        if let Some(plan) = &self.plan {
            self.file.save_at_exit(plan);
        }
    }
}
