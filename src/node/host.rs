//! Puts a node's plan into its kernel and its Open vSwitch, and takes it out again.

use anyhow::Context;
use tokio::time::Instant;
use tracing::warn;

use super::chains::Layout;
use super::command::TimedOut;
use super::conntrack::Conntrack;
use super::ip_rules;
use super::nftables::{self, Nftables};
use super::plan::{Changes, NodePlan};
use super::steering_port::SteeringPorts;
use crate::base::metrics::Metrics;

pub struct HostOptions {
    pub management_interface: String,
    pub integration_bridge: String,
    pub ovs_db: Option<String>,
}

pub struct Host {
    management_interface: String,
    steering_ports: SteeringPorts,
    nftables: Nftables,
    conntrack: Conntrack,
    /// There once the `ip rule`s have been put in place.
    ip_rules: Option<ip_rules::Monitor>,
}

impl Host {
    pub fn new(
        HostOptions { management_interface, integration_bridge, ovs_db }: HostOptions,
    ) -> Self {
        let steering_ports = SteeringPorts::new(integration_bridge, ovs_db);
        let (nftables, conntrack) = Default::default();
        Self { management_interface, steering_ports, nftables, conntrack, ip_rules: None }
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
        let layout = Layout {
            management: self.management_interface.clone(),
            bridge: bridge.into(),
            steering_ports: self.steering_ports.indexes(),
            has_networks: plan.networks.len() > 0,
            has_egress: plan.subnets.is_some(),
        };
        let needs_ip_rules = plan.ip_rules.len() + plan.ipv6_networks().count() > 0;
        self.ip_rules
            .take_if(|it| changes.ip_rules || (repair && needs_ip_rules && !it.is_quiet()));
        let makes_flows_stale = self.conntrack.note(plan, changes);
        let replaced = self.nftables.reconcile(layout, plan, changes, metrics).await?;
        if replaced {
            self.conntrack.schedule();
        }
        if self.ip_rules.is_none() {
            let monitor = ip_rules::Monitor::open().context("cannot monitor ip rules")?;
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

    /// Fails unless OVN is ready for the traffic that the rules steer to it.
    pub(super) async fn require_steering(&self) -> anyhow::Result<()> {
        self.steering_ports.require_installed().await
    }

    /// Removes all that the helper has made.
    pub async fn clear(&self) -> anyhow::Result<()> {
        nftables::remove_tables().await?;
        ip_rules::reconcile(&NodePlan::default()).await?;
        self.steering_ports.remove_all().await
    }
}
