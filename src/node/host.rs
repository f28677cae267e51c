//! Puts a node's plan into its kernel and its Open vSwitch, and takes it out again.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Context;

use tokio::time::Instant;
use tracing::warn;

use super::chains::Layout;
use super::conntrack::Conntrack;
use super::netlink::Notifications;
use super::nftables::{self, Nftables};
use super::plan::{Changes, NodePlan};
use super::steering_port::SteeringPorts;
use super::{ip_rules, withheld, xfrm};
use crate::base::command::TimedOut;
use crate::base::metrics::Metrics;
use crate::k8s::GatewayMode;

pub struct HostOptions {
    pub management_interface: String,
    pub integration_bridge: String,
    pub ovs_db: Option<String>,
}

pub struct Host {
    management_interface: String,
    steering_ports: SteeringPorts,
    /// The integration bridge, as `ovs-ofctl` is given it.
    switch: String,
    pub(super) nftables: Nftables,
    conntrack: Conntrack,
    /// There once the `ip rule`s have been put in place.
    ip_rules: Option<Notifications>,
    /// What was last given xfrm policies, with the monitor of those if there is one.
    guarded: Option<(BTreeSet<xfrm::Selector>, Option<Notifications>)>,
}

impl Host {
    pub fn new(
        HostOptions { management_interface, integration_bridge, ovs_db }: HostOptions,
    ) -> Self {
        let switch = withheld::switch_of(&integration_bridge, ovs_db.as_deref());
        let steering_ports = SteeringPorts::new(integration_bridge, ovs_db);
        let (nftables, conntrack) = Default::default();
        Self {
            management_interface,
            steering_ports,
            nftables,
            conntrack,
            switch,
            ip_rules: None,
            guarded: None,
        }
    }

    /// Applies what has changed and, to `repair`, also what someone else has undone.
    pub(super) async fn reconcile(
        &mut self,
        plan: &NodePlan,
        changes: &Changes,
        repair: bool,
        metrics: &Metrics,
    ) -> anyhow::Result<()> {
        let start = Instant::now();
        metrics.set_busy(true);
        let outcome = self.apply(plan, changes, repair, metrics).await;
        metrics.set_busy(outcome.as_ref().is_err_and(|error| error.is::<TimedOut>()));
        metrics.host_apply_failures.inc_by(outcome.is_err().into());
        if *changes != Changes::default() {
            metrics.host_apply_time.observe(start.elapsed().as_secs_f64());
        }
        metrics.host_frontends.set(plan.frontends.len() as i64);
        outcome
    }

    /// A steering port that cannot be opened does not keep the other rules from being applied.
    async fn apply(
        &mut self,
        plan: &NodePlan,
        changes: &Changes,
        repair: bool,
        metrics: &Metrics,
    ) -> anyhow::Result<()> {
        let (ports, bridge) = (plan.steering_ports(), plan.node.gateway_bridge());
        let steering = self
            .steering_ports
            .reconcile(&ports, bridge, repair)
            .await
            .context("cannot open the steering port");
        let layout = Layout::new(plan, &self.management_interface, self.steering_ports.indexes());
        let needs_ip_rules = plan.ip_rules.len() + plan.ipv6_networks().count() > 0;
        self.ip_rules
            .take_if(|it| changes.ip_rules || (repair && needs_ip_rules && !it.is_quiet()));
        let makes_flows_stale = self.conntrack.note(plan, changes);
        let had_backlog = self.nftables.has_backlog();
        // The xfrm policies must go before the marks that let traffic pass them.
        if !layout.has_xfrm_policies {
            self.guard(plan, changes, repair).await;
        }
        let replaced = self.nftables.reconcile(layout, plan, changes, metrics).await?;
        self.guard(plan, changes, repair).await;
        if replaced || had_backlog {
            self.conntrack.schedule();
        }
        if self.ip_rules.is_none() {
            let monitor = ip_rules::monitor()?;
            ip_rules::reconcile(plan).await?;
            self.ip_rules = Some(monitor);
        }
        if (makes_flows_stale || replaced || repair)
            && let Err(error) = self.conntrack.sweep(plan).await
        {
            warn!(node = %plan.name, "cannot delete stale conntrack entries: {error:#}");
        }
        steering
    }

    /// The xfrm policies only back up the rules, so a kernel that lacks them still serves.
    async fn guard(&mut self, plan: &NodePlan, changes: &Changes, repair: bool) {
        let was_touched = |monitor: &Notifications| repair && !monitor.is_quiet();
        self.guarded.take_if(|(_, monitor)| monitor.as_ref().is_some_and(was_touched));
        if self.guarded.is_some()
            && !changes.subnets
            && !changes.guarded_addresses
            && changes.egress_pods.is_empty()
        {
            return;
        }
        let wanted = xfrm::selectors(plan);
        if self.guarded.as_ref().is_some_and(|(selectors, _)| *selectors == wanted) {
            return;
        }
        let monitor = if wanted.is_empty() { None } else { xfrm::monitor().ok() };
        if let Err(error) = xfrm::reconcile(&wanted).await {
            warn!(node = %plan.name, "cannot guard egress and source ranges against a flush of nftables: {error:#}");
        }
        self.guarded = Some((wanted, monitor));
    }

    /// The addresses among these whose source ranges this node enforces.
    pub(super) async fn enforced(
        &self,
        plan: &NodePlan,
        mut addresses: BTreeSet<IpAddr>,
    ) -> anyhow::Result<BTreeSet<IpAddr>> {
        addresses
            .retain(|&address| plan.at(address).any(|(_, frontend)| frontend.sources.is_some()));
        addresses
            .retain(|&address| !plan.at(address).any(|(key, _)| self.nftables.is_pending(key)));
        if plan.node.gateway_mode() != Some(GatewayMode::Shared) {
            return Ok(addresses);
        }
        withheld::with_acl_flows(&self.switch, &addresses).await
    }

    /// Fails unless OVN is ready for the traffic that the rules steer to it.
    pub(super) async fn require_steering(&self) -> anyhow::Result<()> {
        self.steering_ports.require_installed().await
    }

    /// Removes all that the helper has made.
    pub async fn clear(&self) -> anyhow::Result<()> {
        xfrm::reconcile(&BTreeSet::new()).await?;
        nftables::remove_tables().await?;
        ip_rules::reconcile(&NodePlan::default()).await?;
        self.steering_ports.remove_all().await
    }
}
