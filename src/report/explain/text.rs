//! An explanation in words, short enough for a screen.

use std::fmt::{Display, Formatter, Result};

use itertools::Itertools;

use super::duties::{EgressAnswer, Held, Holder, PoolAnswer};
use super::{AddressAnswer, Explanation, GroupAnswer, ServiceAnswer};
use crate::report::{BAD, FAINT, GOOD, HEADING, NOTABLE};
use crate::services::routes::Clients;
use crate::text::{count, some_of};

const MOST_GROUPS: usize = 5;
const MOST_ITEMS: usize = 5;

impl Display for Explanation {
    fn fmt(&self, f: &mut Formatter) -> Result {
        self.services.iter().format("\n").fmt(f)
    }
}

impl Display for ServiceAnswer {
    fn fmt(&self, f: &mut Formatter) -> Result {
        writeln!(f, "{HEADING}Service {}{HEADING:#}", self.service)?;
        notes(f, &self.notes)?;
        write!(
            f,
            "{}{}{}",
            self.addresses.iter().format(""),
            self.egress.iter().format(""),
            self.pool.iter().format("")
        )
    }
}

fn notes(f: &mut Formatter, notes: &[String]) -> Result {
    notes.iter().try_for_each(|note| writeln!(f, "  {NOTABLE}! {note}{NOTABLE:#}"))
}

/// The largest groups are shown, and commands for the first of each kind of client.
impl Display for AddressAnswer {
    fn fmt(&self, f: &mut Formatter) -> Result {
        writeln!(f, "\n{HEADING}{}{HEADING:#}", self.address)?;
        if let Some(sources) = &self.allowed_sources {
            writeln!(
                f,
                "  open only to {}",
                if sources.is_empty() { "nobody".into() } else { some_of(sources, MOST_ITEMS) }
            )?;
        }
        let groups = self.groups.iter().sorted_by_key(|group| {
            (group.differences.is_empty(), std::cmp::Reverse(group.nodes.len()))
        });
        let shown = groups.take(MOST_GROUPS).sorted_by_key(|group| group.clients).collect_vec();
        shown.iter().format("").fmt(f)?;
        if self.groups.len() > MOST_GROUPS {
            writeln!(
                f,
                "  and {} of nodes; see them with --node or -o json",
                count(self.groups.len() - MOST_GROUPS, "more group")
            )?;
        }
        let commands =
            shown.iter().unique_by(|group| group.clients as u8).flat_map(|group| &group.commands);
        commands.into_iter().try_for_each(|command| writeln!(f, "  {FAINT}$ {command}{FAINT:#}"))
    }
}

impl Display for GroupAnswer {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let (clients, remark) = match self.clients {
            Clients::All => ("any client", ""),
            Clients::Inside => {
                ("pods and nodes", "; short-circuited past externalTrafficPolicy: Local")
            }
            Clients::Outside => ("outside clients", ""),
            Clients::Forwarded => {
                ("clients of its other addresses", "; the host forwards them here")
            }
        };
        let backends = if self.backends.is_empty() {
            format!("{BAD}refused{BAD:#}")
        } else {
            some_of(&self.backends, MOST_ITEMS)
        };
        writeln!(
            f,
            "  {clients} on {} -> {backends}\n    why: {}{remark}",
            self.node_list, self.reason
        )?;
        for (why, endpoints) in &self.left_out {
            writeln!(f, "    left out: {} ({why})", some_of(endpoints, MOST_ITEMS))?;
        }
        match &self.differences[..] {
            [] => writeln!(f, "    {GOOD}NB agrees{GOOD:#}"),
            all => all
                .iter()
                .take(MOST_ITEMS)
                .try_for_each(|difference| writeln!(f, "    {BAD}NB differs{BAD:#}: {difference}")),
        }
    }
}

impl Holder {
    fn write(&self, f: &mut Formatter, role: &str) -> Result {
        match (&self.recorded, &self.elected) {
            (_, None) => writeln!(f, "  {role}: {BAD}no node is eligible{BAD:#}")?,
            (Some(recorded), Some(elected)) if recorded == elected => {
                writeln!(f, "  {role}: {recorded}, which stays while it is eligible")?
            }
            (recorded, Some(elected)) => {
                let recorded = recorded.as_deref().unwrap_or("none");
                writeln!(
                    f,
                    "  {role}: {recorded}; {elected} should be, \
                     if the cluster role runs and it answers probes"
                )?;
            }
        }
        self.passed_over.iter().try_for_each(|(why, nodes)| {
            writeln!(f, "    passed over: {} ({why})", some_of(nodes, MOST_ITEMS))
        })
    }
}

impl Display for EgressAnswer {
    fn fmt(&self, f: &mut Formatter) -> Result {
        writeln!(f, "\n{HEADING}Egress{HEADING:#}")?;
        notes(f, &self.notes)?;
        if let Some(host) = &self.host {
            writeln!(
                f,
                "  {} -> leave as {}",
                some_of(&self.pods, MOST_ITEMS),
                self.sources.iter().join(", ")
            )?;
            host.write(f, "host")?;
        }
        let (style, verdict) = match self.nb_agrees {
            Some(true) => (GOOD, "NB agrees"),
            Some(false) => (BAD, "NB differs; see plan --egress"),
            None => {
                (NOTABLE, "NB is not compared, because its request, slices or Pods are unknown")
            }
        };
        writeln!(f, "    {style}{verdict}{style:#}\n  {FAINT}$ {}{FAINT:#}", self.command)
    }
}

impl Display for PoolAnswer {
    fn fmt(&self, f: &mut Formatter) -> Result {
        writeln!(f, "\n{HEADING}Address pool{HEADING:#}")?;
        notes(f, &self.refusals)?;
        for Held { address, pool, sharers, written } in &self.addresses {
            let pool = pool.as_ref().map_or("no pool".into(), |pool| format!("pool {pool}"));
            let shared = if sharers.is_empty() {
                String::new()
            } else {
                format!(", shared with {}", some_of(sharers, MOST_ITEMS))
            };
            writeln!(
                f,
                "  {address} from {pool}{shared}{}",
                if *written { "" } else { ", once the cluster role has written it" }
            )?;
        }
        self.announcer.iter().try_for_each(|announcer| announcer.write(f, "announcer"))
    }
}
