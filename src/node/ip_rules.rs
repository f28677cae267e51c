//! The `ip rule`s that give an egress service its network's routing table, and that lead IPv6 to
//! a user-defined network where ovnkube has no rule for that.

use std::collections::BTreeSet;

use std::net::IpAddr;

use anyhow::Context;
use itertools::chain;
use nix::libc;
use serde::Deserialize;

use super::netlink::Notifications;
use super::plan::NodePlan;
use crate::base::command::run_line;
use crate::base::net::Family;
use crate::topology::ovnkube::{NETWORK_RULE_PRIORITY, network_mark};

const PRIORITY: u32 = 5000;
/// The routing protocol number that marks a rule as the helper's.
const PROTOCOL: &str = "177";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Selector {
    Source(IpAddr),
    Mark(Family, u32),
}

/// With the number of its routing table.
type Rule = (Selector, u32);

/// As `ip` lists it.
#[derive(Deserialize)]
struct Listed {
    src: String,
    fwmark: Option<String>,
    table: Option<String>,
    protocol: Option<String>,
}

pub fn monitor() -> anyhow::Result<Notifications> {
    let groups = [libc::RTNLGRP_IPV4_RULE, libc::RTNLGRP_IPV6_RULE];
    Notifications::subscribe(libc::NETLINK_ROUTE, &groups).context("cannot monitor ip rules")
}

/// Leaves the helper with exactly the rules that the plan needs.
pub async fn reconcile(plan: &NodePlan) -> anyhow::Result<()> {
    let sources =
        plan.ip_rules.iter().map(|((source, table), ())| (Selector::Source(source), table));
    let mut wanted: BTreeSet<_> = sources.collect();
    if plan.ipv6_networks().next().is_some() {
        let ovnkubes = list(NETWORK_RULE_PRIORITY, |_| true).await?;
        wanted.extend(missing_for_ipv6(plan.ipv6_networks(), &ovnkubes));
    }
    let present = list(PRIORITY, |it| it.protocol.as_deref() == Some(PROTOCOL)).await?;
    let missing = wanted.difference(&present).map(|rule| ("add", rule));
    for (verb, &(selector, table)) in
        chain(missing, present.difference(&wanted).map(|rule| ("del", rule)))
    {
        let (family, selector) = match selector {
            Selector::Source(source) => (Family::of(source), format!("from {source}")),
            Selector::Mark(family, mark) => (family, format!("fwmark {mark:#x}")),
        };
        let rule = format!("priority {PRIORITY} {selector} table {table} protocol {PROTOCOL}");
        run_line(&format!("ip -{} rule {verb} {rule}", family.version()), "").await?;
    }
    Ok(())
}

/// In a dual-stack cluster, ovnkube v1.3.0 makes only the IPv4 rule of each network.
fn missing_for_ipv6(networks: impl Iterator<Item = u16>, ovnkubes: &BTreeSet<Rule>) -> Vec<Rule> {
    let find = |selector| ovnkubes.range((selector, 0)..=(selector, u32::MAX)).next();
    let missing = networks.map(network_mark).filter_map(|mark| {
        let [v4, v6] = Family::BOTH.map(|family| Selector::Mark(family, mark));
        find(v4).filter(|_| find(v6).is_none()).map(|&(_, table)| (v6, table))
    });
    missing.collect()
}

async fn list(priority: u32, test: impl Fn(&Listed) -> bool) -> anyhow::Result<BTreeSet<Rule>> {
    let mut rules = BTreeSet::new();
    for family in Family::BOTH {
        let line = format!("ip -{} -N -d -j rule show priority {priority}", family.version());
        let listed = match run_line(&line, "").await {
            // A kernel without policy routing for a family has no rule in it either.
            Err(error) if error.to_string().contains("not supported") => continue,
            listed => listed?,
        };
        let listed: Vec<Listed> = serde_json::from_str(&listed)?;
        rules.extend(listed.into_iter().filter(&test).filter_map(|it| it.parse(family)));
    }
    Ok(rules)
}

impl Listed {
    fn parse(self, family: Family) -> Option<Rule> {
        let selector = match self.fwmark {
            Some(mark) => Selector::Mark(family, u32::from_str_radix(mark.get(2..)?, 16).ok()?),
            None => Selector::Source(self.src.parse().ok()?),
        };
        Some((selector, self.table?.parse().ok()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_is_read_as_ip_lists_it() {
        let read = |text| serde_json::from_str::<Listed>(text).unwrap().parse(Family::IPv6);
        assert_eq!(
            read(r#"{"priority":5000,"src":"all","fwmark":"0x1007","table":"1010"}"#),
            Some((Selector::Mark(Family::IPv6, network_mark(7)), 1010))
        );
        assert_eq!(
            read(r#"{"priority":5000,"src":"fd00::3","table":"7"}"#),
            Some((Selector::Source("fd00::3".parse().unwrap()), 7))
        );
    }

    #[test]
    fn only_a_network_that_has_just_its_ipv4_rule_gets_one_for_ipv6() {
        let rule = |family, id, table| (Selector::Mark(family, network_mark(id)), table);
        let ovnkubes = [
            rule(Family::IPv4, 1, 1010),
            rule(Family::IPv4, 2, 1012),
            rule(Family::IPv6, 2, 1012),
            rule(Family::IPv4, 4, 1014),
        ];
        assert_eq!(missing_for_ipv6(1..=3, &ovnkubes.into()), [rule(Family::IPv6, 1, 1010)]);
    }
}
