//! Puts a node's plan into its kernel and its Open vSwitch, and takes it out again.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Context;

use tokio::time::Instant;
use tracing::warn;

use super::netlink::Notifications;
use super::nft::{Layout, Nftables, remove_tables};
use super::plan::{Changes, NodePlan};
use super::routing::conntrack::Conntrack;
use super::routing::steering_port::SteeringPorts;
use super::routing::uplinks::Uplinks;
use super::routing::{ip_rules, xfrm};
use super::status::Pass;
use super::withheld;
use crate::ovnkube::GatewayMode;
use crate::util::command::TimedOut;
use crate::util::metrics::Metrics;
use crate::util::ovs::OpenVswitch;

pub struct HostOptions {
    pub management_interface: String,
    pub ovs: OpenVswitch,
    pub counts_traffic: bool,
}

pub struct Host {
    management_interface: String,
    counts_traffic: bool,
    steering_ports: SteeringPorts,
    uplinks: Uplinks,
    ovs: OpenVswitch,
    pub(super) nftables: Nftables,
    conntrack: Conntrack,
    /// The monitor of `ip rule`s. It is absent while the rules have yet to be put in place.
    ip_rules: Option<Notifications>,
    xfrm_policies: Option<XfrmPolicies>,
}

/// The xfrm policies that were last written.
struct XfrmPolicies {
    selectors: BTreeSet<xfrm::Selector>,
    /// The monitor is absent if there is no policy, or if the kernel refused to open it.
    monitor: Option<Notifications>,
}

impl Host {
    pub fn new(options: HostOptions) -> Self {
        let HostOptions { management_interface, ovs, counts_traffic } = options;
        let steering_ports = SteeringPorts::new(ovs.clone());
        Self {
            management_interface,
            counts_traffic,
            steering_ports,
            uplinks: Uplinks::default(),
            nftables: Nftables::default(),
            conntrack: Conntrack::default(),
            ovs,
            ip_rules: None,
            xfrm_policies: None,
        }
    }

    /// Applies what has changed. A [`Pass::Repair`] also restores what someone else has undone.
    pub(super) async fn reconcile(
        &mut self,
        plan: &NodePlan,
        changes: &Changes,
        pass: Pass,
        metrics: &Metrics,
    ) -> anyhow::Result<()> {
        let start = Instant::now();
        metrics.set_busy(true);
        let outcome = self.apply(plan, changes, pass, metrics).await;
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
        pass: Pass,
        metrics: &Metrics,
    ) -> anyhow::Result<()> {
        let ports = plan.steering_ports();
        let bridge = plan.node.gateway_bridge();
        let steering = self
            .steering_ports
            .reconcile(&ports, bridge, pass)
            .await
            .context("cannot open the steering port");
        let layout = Layout {
            counts_traffic: self.counts_traffic,
            ..Layout::new(plan, &self.management_interface, self.steering_ports.indexes())
        };
        if self.nftables.lacks_uplinks(&layout) {
            self.uplinks.request(&self.ovs, bridge);
        }
        let needs_ip_rules = plan.ip_rules.len() + plan.ipv6_networks().count() > 0;
        if let Some(monitor) = &self.ip_rules
            && (changes.ip_rules || (pass == Pass::Repair && needs_ip_rules && !monitor.is_quiet()))
        {
            self.ip_rules = None;
        }
        let makes_flows_stale = self.conntrack.note(plan, changes);
        let had_backlog = self.nftables.has_backlog();
        // The xfrm policies must go before the marks that let traffic pass them.
        if !layout.has_xfrm_policies {
            self.reconcile_xfrm(plan, changes, pass).await;
        }
        let replaced = self.nftables.reconcile(layout.clone(), plan, changes, metrics).await?;
        self.reconcile_xfrm(plan, changes, pass).await;
        if replaced || had_backlog {
            self.conntrack.schedule();
        }
        if self.ip_rules.is_none() {
            let monitor = ip_rules::monitor()?;
            ip_rules::reconcile(plan).await?;
            self.ip_rules = Some(monitor);
        }
        if (makes_flows_stale || replaced || pass == Pass::Repair)
            && let Err(error) = self.conntrack.delete_stale(plan).await
        {
            warn!(node = %plan.name, "cannot delete stale conntrack entries: {error:#}");
        }
        self.count_at_uplinks(plan, &layout, metrics).await;
        steering
    }

    async fn count_at_uplinks(&mut self, plan: &NodePlan, layout: &Layout, metrics: &Metrics) {
        let outcome = match self.uplinks.take() {
            Some(Ok(uplinks)) if self.nftables.lacks_uplinks(layout) => {
                self.nftables.add_uplinks(&uplinks, metrics).await
            }
            Some(Err(error)) => Err(error),
            Some(Ok(_)) | None => Ok(()),
        };
        if let Err(error) = outcome {
            warn!(node = %plan.name, "cannot count the packets of outside clients: {error:#}");
            self.uplinks.pause();
        }
    }

    /// The xfrm policies only back up the rules, so a kernel that lacks them still serves.
    async fn reconcile_xfrm(&mut self, plan: &NodePlan, changes: &Changes, pass: Pass) {
        if pass == Pass::Repair
            && let Some(XfrmPolicies { monitor: Some(monitor), .. }) = &self.xfrm_policies
            && !monitor.is_quiet()
        {
            self.xfrm_policies = None;
        }
        let may_have_changed =
            changes.subnets || changes.xfrm_addresses || !changes.egress_pods.is_empty();
        if self.xfrm_policies.is_some() && !may_have_changed {
            return;
        }
        let desired = xfrm::selectors(plan);
        if self.xfrm_policies.as_ref().is_some_and(|written| written.selectors == desired) {
            return;
        }
        let monitor = if desired.is_empty() { None } else { xfrm::monitor().ok() };
        if let Err(error) = xfrm::reconcile(&desired).await {
            warn!(node = %plan.name, "cannot protect egress and source ranges against a flush of nftables: {error:#}");
        }
        self.xfrm_policies = Some(XfrmPolicies { selectors: desired, monitor });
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
        withheld::with_acl_flows(&self.ovs, &addresses).await
    }

    /// Fails unless OVN is ready for the traffic that the rules steer to it.
    pub(super) async fn require_steering(&self) -> anyhow::Result<()> {
        self.steering_ports.require_installed().await
    }

    /// Removes all that the node agent has made.
    pub async fn clear(&self) -> anyhow::Result<()> {
        xfrm::reconcile(&BTreeSet::new()).await?;
        remove_tables().await?;
        ip_rules::reconcile(&NodePlan::default()).await?;
        self.steering_ports.remove_all().await
    }
}
