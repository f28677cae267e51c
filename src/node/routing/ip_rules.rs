//! The `ip rule`s that give an egress service its network's routing table, and that lead IPv6 to
//! a user-defined network where ovnkube has no rule for that.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Context;
use futures::TryStreamExt;
use ipnet::IpNet;
use itertools::chain;
use nix::libc;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use rtnetlink::{Handle, IpVersion};

use crate::node::netlink::Notifications;
use crate::node::plan::NodePlan;
use crate::ovnkube::{NETWORK_RULE_PRIORITY, network_mark};
use crate::util::net::Family;
use crate::util::rtnetlink::Connection;

/// ovnkube-node's egress services have 5000, and delete every other rule of that priority when they start.
const PRIORITY: u32 = 4999;
/// The priority in 0.2.0 and earlier.
const FORMER_PRIORITY: u32 = 5000;
/// The routing protocol number that marks a rule as the agent's.
const PROTOCOL: u8 = 177;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Selector {
    Source(IpAddr),
    Mark(Family, u32),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rule {
    selector: Selector,
    /// The number of a routing table.
    table: u32,
}

pub fn monitor() -> anyhow::Result<Notifications> {
    let groups = [libc::RTNLGRP_IPV4_RULE, libc::RTNLGRP_IPV6_RULE];
    Notifications::subscribe(libc::NETLINK_ROUTE, &groups).context("cannot monitor ip rules")
}

/// Leaves the host with exactly the rules of ours that the plan needs.
pub async fn reconcile(plan: &NodePlan) -> anyhow::Result<()> {
    let kernel = Connection::open()?;
    let listed = list(&kernel.handle).await.context("cannot list ip rules")?;

    let mut desired = BTreeSet::new();
    for ((source, table), ()) in plan.ip_rules.iter() {
        desired.insert(Rule { selector: Selector::Source(source), table });
    }
    let ovnkubes = rules_with(&[RuleAttribute::Priority(NETWORK_RULE_PRIORITY)], &listed);
    desired.extend(missing_for_ipv6(plan.ipv6_networks(), &ovnkubes));

    let present = rules_with(&our_attributes(PRIORITY), &listed);
    for rule in desired.difference(&present) {
        let mut request = kernel.handle.rule().add();
        *request.message_mut() = rule.to_message(PRIORITY);
        request.execute().await.with_context(|| format!("cannot add the ip rule {rule:?}"))?;
    }
    let former = rules_with(&our_attributes(FORMER_PRIORITY), &listed);
    let stale = chain(
        present.difference(&desired).map(|rule| (rule, PRIORITY)),
        former.iter().map(|rule| (rule, FORMER_PRIORITY)),
    );
    for (rule, priority) in stale {
        let request = kernel.handle.rule().del(rule.to_message(priority));
        request.execute().await.with_context(|| format!("cannot delete the ip rule {rule:?}"))?;
    }
    Ok(())
}

/// In a dual-stack cluster, ovnkube v1.3.0 makes only the IPv4 rule of each network.
fn missing_for_ipv6(networks: impl Iterator<Item = u16>, ovnkubes: &BTreeSet<Rule>) -> Vec<Rule> {
    let find = |selector| {
        ovnkubes.range(Rule { selector, table: 0 }..=Rule { selector, table: u32::MAX }).next()
    };
    let mut missing = Vec::new();
    for mark in networks.map(network_mark) {
        let for_ipv6 = Selector::Mark(Family::IPv6, mark);
        if let Some(ipv4_rule) = find(Selector::Mark(Family::IPv4, mark))
            && find(for_ipv6).is_none()
        {
            missing.push(Rule { selector: for_ipv6, table: ipv4_rule.table });
        }
    }
    missing
}

/// The rules of every family for which the kernel has policy routing.
async fn list(kernel: &Handle) -> Result<Vec<RuleMessage>, rtnetlink::Error> {
    let mut request = kernel.rule().get(IpVersion::V4);
    request.message_mut().header.family = AddressFamily::Unspec;
    match request.execute().try_collect().await {
        // A kernel without policy routing has no rules either.
        Err(rtnetlink::Error::NetlinkError(error)) if error.raw_code() == -libc::EOPNOTSUPP => {
            Ok(Vec::new())
        }
        listed => listed,
    }
}

fn our_attributes(priority: u32) -> [RuleAttribute; 2] {
    [RuleAttribute::Priority(priority), RuleAttribute::Protocol(PROTOCOL.into())]
}

fn rules_with(attributes: &[RuleAttribute], listed: &[RuleMessage]) -> BTreeSet<Rule> {
    let has_all = |message: &&RuleMessage| {
        attributes.iter().all(|attribute| message.attributes.contains(attribute))
    };
    listed.iter().filter(has_all).filter_map(Rule::from_message).collect()
}

impl Rule {
    fn from_message(message: &RuleMessage) -> Option<Self> {
        let family = match message.header.family {
            AddressFamily::Inet => Family::IPv4,
            AddressFamily::Inet6 => Family::IPv6,
            _ => return None,
        };
        let mut source = None;
        let mut mark = None;
        let mut table = None;
        for attribute in &message.attributes {
            match *attribute {
                RuleAttribute::Source(address) => source = Some(Selector::Source(address)),
                RuleAttribute::FwMark(value) => mark = Some(Selector::Mark(family, value)),
                RuleAttribute::Table(number) => table = Some(number),
                _ => {}
            }
        }
        Some(Self { selector: mark.or(source)?, table: table? })
    }

    fn to_message(self, priority: u32) -> RuleMessage {
        let mut message = RuleMessage::default();
        message.header.action = RuleAction::ToTable;
        message.attributes.extend(our_attributes(priority));
        message.attributes.push(RuleAttribute::Table(self.table));
        let family = match self.selector {
            Selector::Source(source) => {
                message.header.src_len = IpNet::from(source).prefix_len();
                message.attributes.push(RuleAttribute::Source(source));
                Family::of(source)
            }
            Selector::Mark(family, mark) => {
                message.attributes.push(RuleAttribute::FwMark(mark));
                family
            }
        };
        message.header.family = match family {
            Family::IPv4 => AddressFamily::Inet,
            Family::IPv6 => AddressFamily::Inet6,
        };
        message
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ip;

    fn marked(family: Family, network: u16, table: u32) -> Rule {
        Rule { selector: Selector::Mark(family, network_mark(network)), table }
    }

    #[test]
    fn only_a_rule_with_our_priority_and_protocol_is_ours() {
        let from_pod = Rule { selector: Selector::Source(ip("fd00::3")), table: 7 };
        let ours = [from_pod, marked(Family::IPv6, 7, 1010)];
        let mut listed = ours.map(|rule| rule.to_message(PRIORITY)).to_vec();
        for lacking in our_attributes(PRIORITY) {
            let mut foreign = marked(Family::IPv4, 8, 1012).to_message(PRIORITY);
            foreign.attributes.retain(|attribute| *attribute != lacking);
            listed.push(foreign);
        }
        assert_eq!(rules_with(&our_attributes(PRIORITY), &listed), ours.into());
    }

    #[test]
    fn only_a_network_that_has_just_its_ipv4_rule_gets_one_for_ipv6() {
        let ovnkubes = [
            marked(Family::IPv4, 1, 1010),
            marked(Family::IPv4, 2, 1012),
            marked(Family::IPv6, 2, 1012),
            marked(Family::IPv4, 4, 1014),
        ];
        assert_eq!(missing_for_ipv6(1..=3, &ovnkubes.into()), [marked(Family::IPv6, 1, 1010)]);
    }
}
