//! Keeps a host whose nftables rules have been flushed from forwarding what they would have stopped.
//!
//! Our drops go with our table. An xfrm policy does not, and it can block the forwarding of packets that our
//! table has not marked. An `ip rule` could do the same, but the kernel also consults those for its reverse
//! path check, without the mark, and would then drop the pods' replies.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use anyhow::Context;
use ipnet::IpNet;
use nix::libc;

use crate::egress::HostedPod;
use crate::node::netlink::Notifications;
use crate::node::plan::NodePlan;
use crate::util::command::run_line;
use crate::util::net::{Family, complement};

/// The priority marks a policy as the agent's.
const OURS: &str = "dir fwd priority 177 action block";
/// `XFRMNLGRP_POLICY` in `linux/xfrm.h`.
const POLICY_GROUP: u32 = 4;

pub fn monitor() -> anyhow::Result<Notifications> {
    Notifications::subscribe(libc::NETLINK_XFRM, &[POLICY_GROUP])
        .context("cannot monitor xfrm policies")
}

/// What a policy blocks. The kernel compares it with a packet's addresses from before any NAT.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Selector {
    source: IpNet,
    destination: IpNet,
}

impl Selector {
    fn with_source(source: IpNet) -> Self {
        Self { source, destination: Family::of(source.addr()).everything() }
    }

    fn with_destination(destination: IpNet) -> Self {
        Self { source: Family::of(destination.addr()).everything(), destination }
    }

    /// Parses a line of `ip -oneline xfrm policy list`.
    fn parse(policy: &str) -> Option<Self> {
        let mut subnets = policy.split(' ').filter_map(|word| word.parse().ok());
        Some(Self { source: subnets.next()?, destination: subnets.next()? })
    }

    fn contains(&self, other: &Self) -> bool {
        self.source.contains(&other.source) && self.destination.contains(&other.destination)
    }
}

impl Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "src {} dst {}", self.source, self.destination)
    }
}

/// Lists what to block: the restricted addresses, and the sources whose packets may be here because of a
/// reroute. Those sources are other nodes' pods, and this node's pods that belong to an egress service.
pub fn selectors(plan: &NodePlan) -> BTreeSet<Selector> {
    let mut selectors = BTreeSet::new();
    for (address, ()) in plan.xfrm_addresses.iter() {
        selectors.insert(Selector::with_destination(address.into()));
    }
    let Some(subnets) = &plan.subnets else { return selectors };
    for &all_pods in &subnets.pods {
        for other_pods in complement(all_pods, &subnets.own_pods) {
            selectors.insert(Selector::with_source(other_pods));
        }
    }
    for (pod, hosted) in plan.egress_pods.iter() {
        if *hosted != HostedPod::Untranslated
            && subnets.own_pods.iter().any(|own| own.contains(&pod))
        {
            selectors.insert(Selector::with_source(pod.into()));
        }
    }
    selectors
}

/// Leaves the host with exactly these policies of ours.
pub async fn reconcile(desired: &BTreeSet<Selector>) -> anyhow::Result<()> {
    let listed = match run_line(&format!("ip -oneline xfrm policy list {OURS}"), "").await {
        // A kernel without xfrm has no policy either.
        Err(error) if desired.is_empty() && error.to_string().contains("not supported") => {
            return Ok(());
        }
        listed => listed?,
    };
    let mut present: BTreeSet<_> = listed.lines().filter_map(Selector::parse).collect();
    let stale: Vec<_> = present.difference(desired).copied().collect();
    for selector in stale {
        // `delete` cannot name a mark of zero, and `deleteall` takes the narrower selectors along.
        run_line(&format!("ip xfrm policy deleteall {selector} {OURS}"), "").await?;
        present.retain(|other| !selector.contains(other));
    }
    let add = |selector| format!("xfrm policy update {selector} {OURS} mark 0 mask 0xffffffff\n");
    let additions: String = desired.difference(&present).map(add).collect();
    if !additions.is_empty() {
        run_line("ip -batch -", &additions).await?;
    }
    Ok(())
}
