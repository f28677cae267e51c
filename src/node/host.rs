//! Puts a node's plan into its kernel and its Open vSwitch, and takes it out again.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Context;
use tracing::warn;

use super::conntrack::Conntrack;
use super::egress::EgressPlan;
use super::nftables::{self, Nftables};
use super::plan::NodePlan;
use super::ruleset::Layout;
use super::{ip_rules, steering_port};
use crate::cluster::GatewayMode;

pub struct HostOptions {
    pub management_interface: String,
    pub integration_bridge: String,
    pub ovs_db: Option<String>,
}

pub struct Host {
    options: HostOptions,
    /// The index of the steering port, once the helper has set it up.
    steering_port: Option<u32>,
    nftables: Nftables,
    conntrack: Conntrack,
    tables: Option<BTreeSet<(IpAddr, u32)>>,
}

impl Host {
    pub fn new(options: HostOptions) -> Self {
        let (nftables, conntrack) = Default::default();
        Self { options, steering_port: None, nftables, conntrack, tables: None }
    }

    /// Applies what has changed and, to `repair`, also what someone else has undone. A steering
    /// port that cannot be opened does not keep the other rules from being applied.
    pub(super) async fn reconcile(
        &mut self,
        plan: &mut NodePlan,
        repair: bool,
    ) -> anyhow::Result<()> {
        let steering =
            self.open_steering_port(plan, repair).await.context("cannot open the steering port");
        let port = self.steering_port.map(|_| steering_port::NAME);
        let layout = Layout::of(plan, &self.options.management_interface, port);
        let changes = plan.take_changes();
        let makes_flows_stale = self.conntrack.note(plan, &changes);
        let replaced = self.nftables.reconcile(layout, plan, &changes).await?;
        if replaced {
            self.conntrack.schedule();
        }
        if (makes_flows_stale || replaced || repair)
            && let Err(error) = self.conntrack.sweep(plan).await
        {
            warn!("cannot delete stale conntrack entries: {error:#}");
        }
        let tables = plan.egress.as_ref().map(EgressPlan::tables).unwrap_or_default();
        if self.tables.as_ref() != Some(&tables) || (repair && !tables.is_empty()) {
            self.tables = None;
            ip_rules::reconcile(&tables).await?;
            self.tables = Some(tables);
        }
        steering
    }

    async fn open_steering_port(&mut self, plan: &NodePlan, repair: bool) -> anyhow::Result<()> {
        let is_intact = |index| !repair || steering_port::index() == Some(index);
        if plan.gateway_mode() != Some(GatewayMode::Shared) {
            self.steering_port = None;
        } else if !self.steering_port.is_some_and(is_intact) {
            // The rules name the port by its index.
            if self.steering_port.take().is_some() {
                self.nftables = Nftables::default();
            }
            steering_port::open(&self.options, plan).await?;
            self.steering_port = steering_port::index();
        }
        Ok(())
    }

    /// Removes all that the helper has made.
    pub async fn clear(&self) -> anyhow::Result<()> {
        nftables::remove_tables().await?;
        ip_rules::reconcile(&BTreeSet::new()).await?;
        steering_port::remove(&self.options).await
    }
}
