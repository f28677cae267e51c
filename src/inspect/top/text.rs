//! Lays the reports out as tables.

use std::collections::BTreeMap;
use std::fmt;

use anstyle::Style;
use itertools::{Itertools, chain};

use super::rates::Rates;
use super::report::{Detail, Overview, Summary};
use crate::inspect::style::{BAD, HEADING, MAX_NAMED_NODES, NOTABLE, PLAIN, say};
use crate::util::Text;
use crate::util::text::some_of;

const RATE_HEADINGS: [&str; 4] = ["CONN/S", "REJECTED/S", "PKT/S", "BYTES/S"];
const MAX_ADDRESSES: usize = 2;
const MAX_CAUSES: usize = 3;
const NONE: &str = "-";

/// The cells of one line, and its style.
type Row = (Vec<String>, Style);

impl Overview {
    /// How many lines come before that of the first Service.
    pub fn heading_lines(&self) -> usize {
        causes(&self.without_rates).len() + 1
    }
}

impl fmt::Display for Overview {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write_summaries(f, &self.without_rates, &self.services)
    }
}

impl fmt::Display for Detail {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write_summaries(f, &self.without_rates, std::slice::from_ref(&self.summary))?;
        write_rates(f, "PORT", &self.by_port)?;
        write_rates(f, "NODE", &self.by_node)?;

        let mut rows = Vec::new();
        for backend in &self.by_backend {
            let cells = vec![
                backend.address.to_string(),
                or_none(backend.node.as_ref()),
                backend.state.to_owned(),
                backend.connections_per_second.map_or(NONE.into(), number),
            ];
            rows.push((cells, PLAIN));
        }
        // The two counters are not read at the same instant, so a small difference means nothing.
        let served = self.summary.per_second.map_or(0.0, |rates| rates.connections);
        if self.to_unknown_backends > served / 20.0 {
            let cells = ["(not told apart)", NONE, NONE, &number(self.to_unknown_backends)];
            rows.push((cells.map(String::from).into(), NOTABLE));
        }
        writeln!(f)?;
        write_table(f, &["BACKEND", "NODE", "STATE", RATE_HEADINGS[0]], rows)
    }
}

/// A line for each reason why the rates lack some nodes' traffic.
fn causes(without_rates: &BTreeMap<Text, String>) -> Vec<String> {
    let by_cause = without_rates.iter().map(|(node, cause)| (cause, node)).into_group_map();
    let by_size = by_cause
        .into_iter()
        .sorted_by_key(|(cause, nodes)| (std::cmp::Reverse(nodes.len()), *cause));
    let line =
        |(cause, nodes)| format!("The rates lack {}: {cause}", some_of(nodes, MAX_NAMED_NODES));
    by_size.take(MAX_CAUSES).map(line).collect()
}

fn write_summaries(
    f: &mut fmt::Formatter,
    without_rates: &BTreeMap<Text, String>,
    summaries: &[Summary],
) -> fmt::Result {
    for cause in causes(without_rates) {
        say!(f, BAD, "{cause}")?;
    }
    let mut rows = Vec::new();
    for summary in summaries {
        let Summary { service, served_by, ready_backends, backends, per_second, .. } = summary;
        let announcer = match summary.advertisers.len() {
            nodes if nodes > 0 && summary.announcer.is_none() => format!("{nodes} by BGP"),
            _ => or_none(summary.announcer.as_ref()),
        };
        let cells = chain!(
            [service.to_string(), served_by.to_string(), format!("{ready_backends}/{backends}")],
            rate_cells(*per_second),
            [
                announcer,
                or_none(summary.egress_host.as_ref()),
                some_of(&summary.addresses, MAX_ADDRESSES)
            ]
        );
        rows.push((cells.collect(), style_for(*per_second)));
    }
    let headings = chain!(
        ["SERVICE", "SERVED BY", "READY"],
        RATE_HEADINGS,
        ["ANNOUNCER", "EGRESS", "ADDRESSES"]
    );
    write_table(f, &headings.collect_vec(), rows)
}

fn write_rates(
    f: &mut fmt::Formatter,
    heading: &str,
    rates: &BTreeMap<impl fmt::Display, Rates>,
) -> fmt::Result {
    if rates.is_empty() {
        return Ok(());
    }
    let busiest_first =
        rates.iter().sorted_by(|(_, a), (_, b)| b.connections.total_cmp(&a.connections));
    let rows = busiest_first.map(|(name, &rates)| {
        (chain([name.to_string()], rate_cells(Some(rates))).collect(), style_for(Some(rates)))
    });
    writeln!(f)?;
    write_table(f, &chain([heading], RATE_HEADINGS).collect_vec(), rows.collect())
}

/// Rates stand on the right of their columns, and all else on the left.
fn write_table(f: &mut fmt::Formatter, headings: &[&str], mut rows: Vec<Row>) -> fmt::Result {
    rows.insert(0, (headings.iter().copied().map(String::from).collect(), HEADING));
    let width =
        |column: usize| rows.iter().map(|(cells, _)| cells[column].len()).max().unwrap_or(0);
    let widths = (0..headings.len()).map(width).collect_vec();
    for (cells, style) in &rows {
        let mut padded =
            cells.iter().zip(&widths).zip(headings).map(|((cell, &width), heading)| {
                if RATE_HEADINGS.contains(heading) {
                    format!("{cell:>width$}")
                } else {
                    format!("{cell:width$}")
                }
            });
        say!(f, *style, "{}", padded.join("  ").trim_end())?;
    }
    Ok(())
}

fn style_for(rates: Option<Rates>) -> Style {
    if rates.is_some_and(|rates| rates.rejected > 0.0) { BAD } else { PLAIN }
}

fn rate_cells(rates: Option<Rates>) -> [String; 4] {
    match rates {
        Some(Rates { connections, rejected, packets, bytes }) => {
            [connections, rejected, packets, bytes].map(number)
        }
        None => [NONE; 4].map(String::from),
    }
}

fn or_none(text: Option<&Text>) -> String {
    text.map_or(NONE.into(), Text::to_string)
}

/// A rate in few digits, as in "0", "2.5", "310" and "1.2M".
fn number(mut rate: f64) -> String {
    let mut prefixes = ["k", "M", "G"].into_iter();
    let mut prefix = "";
    while rate >= 999.5
        && let Some(next) = prefixes.next()
    {
        rate /= 1000.0;
        prefix = next;
    }
    let decimals = usize::from(rate > 0.0 && rate < 9.95);
    format!("{rate:.decimals$}{prefix}")
}
