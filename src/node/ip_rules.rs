//! The `ip rule`s that give an egress service its network's routing table.

use std::collections::BTreeSet;
use std::net::IpAddr;

use itertools::chain;
use serde::Deserialize;

use super::command::{TimedOut, run_line};

const PRIORITY: &str = "5000";
/// The routing protocol number that marks a rule as the helper's.
const PROTOCOL: &str = "177";

#[derive(Deserialize)]
struct Rule {
    src: String,
    table: Option<String>,
    protocol: Option<String>,
}

/// Leaves exactly these sources with a rule of the helper's, each for its table.
pub async fn reconcile(wanted: &BTreeSet<(IpAddr, u32)>) -> anyhow::Result<()> {
    let mut present = BTreeSet::new();
    for family in ["-4", "-6"] {
        // A kernel without policy routing for a family has no rule of ours either.
        let line = format!("ip {family} -N -d -j rule show priority {PRIORITY}");
        let listed = match run_line(&line, "").await {
            Err(error) if error.is::<TimedOut>() => return Err(error),
            listed => listed.unwrap_or_default(),
        };
        let rules: Vec<Rule> = serde_json::from_str(&listed).unwrap_or_default();
        let ours = rules.into_iter().filter(|rule| rule.protocol.as_deref() == Some(PROTOCOL));
        present.extend(
            ours.filter_map(|rule| Some((rule.src.parse().ok()?, rule.table?.parse().ok()?))),
        );
    }
    let missing = wanted.difference(&present).map(|rule| ("add", rule));
    for (verb, (source, table)) in
        chain(missing, present.difference(wanted).map(|rule| ("del", rule)))
    {
        let family = if source.is_ipv4() { "-4" } else { "-6" };
        let rule = format!("priority {PRIORITY} from {source} table {table} protocol {PROTOCOL}");
        run_line(&format!("ip {family} rule {verb} {rule}"), "").await?;
    }
    Ok(())
}
