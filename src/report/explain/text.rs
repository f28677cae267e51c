//! An explanation in words: the verdict first, and no more than a screen unless all is asked for.

use std::cmp::Reverse;
use std::fmt::{Display, Formatter, Result, from_fn};

use itertools::Itertools;

use super::answer::{AddressAnswer, EjectionAnswer, Explanation, GroupAnswer, ServiceAnswer};
use super::hosts::{EgressAnswer, Held, Holder, PoolAnswer};
use crate::base::text::{count, some_of};
use crate::report::style::{BAD, FAINT, GOOD, HEADING, NOTABLE, PLAIN, Styled, say};
use crate::services::Clients;

/// The most lines that a Service's addresses may take before they are summed up.
const SCREEN: usize = 30;
const MOST_GROUPS: usize = 5;
const MOST_GROUPS_IN_SUMMARY: usize = 4;
const MOST_ITEMS: usize = 5;

impl Display for Explanation {
    fn fmt(&self, f: &mut Formatter) -> Result {
        for (node, why) in self.unanswered.iter().take(MOST_ITEMS) {
            say!(f, BAD, "No answer for node {node}: {why}")?;
        }
        if let more @ 1.. = self.unanswered.len().saturating_sub(MOST_ITEMS) {
            say!(f, BAD, "No answer for {}; -o json names them.", count(more, "more node"))?;
        }
        for (node, EjectionAnswer { by, since }) in self.ejected.iter().take(MOST_ITEMS) {
            say!(
                f,
                NOTABLE,
                "Node {node} is ejected by {}, since {since:.0}.",
                some_of(by, MOST_ITEMS)
            )?;
        }
        if let more @ 1.. = self.ejected.len().saturating_sub(MOST_ITEMS) {
            say!(f, NOTABLE, "So are {}; -o json names them.", count(more, "more node"))?;
        }
        self.services.iter().map(|it| from_fn(|f| it.write(f, self.is_verbose))).format("\n").fmt(f)
    }
}

impl ServiceAnswer {
    fn write(&self, f: &mut Formatter, is_verbose: bool) -> Result {
        let network = self.network.iter().map(|name| format!(", on the network {name}")).join("");
        say!(f, HEADING, "Service {}{network}", self.service)?;
        self.write_verdict(f)?;
        notes(f, &self.notes)?;
        let details = self.addresses.iter().join("");
        match is_verbose || details.lines().count() <= SCREEN {
            true => f.write_str(&details)?,
            false => self.write_summary(f)?,
        }
        write!(f, "{}{}", self.egress.iter().format(""), self.pool.iter().format(""))
    }

    fn write_verdict(&self, f: &mut Formatter) -> Result {
        let having = |test: fn(&GroupAnswer) -> bool| {
            self.addresses.iter().filter(|it| it.groups.iter().any(test)).count()
        };
        let (all, differing) = (self.addresses.len(), having(|it| !it.differences.is_empty()));
        let (refusing, serving) =
            (having(|it| it.backends.is_empty()), having(|it| !it.backends.is_empty()));
        let of_all = |some| {
            if some == all { "every frontend".into() } else { format!("{some} of {all} frontends") }
        };
        match (all, differing, refusing, serving) {
            (0, ..) => say!(f, NOTABLE, "  The agent has no frontend to explain."),
            (_, 1.., ..) => say!(f, BAD, "  NB differs on {}.", of_all(differing)),
            (.., 0) => say!(f, BAD, "  Every client is refused, and NB agrees."),
            (_, _, 1.., _) => say!(
                f,
                NOTABLE,
                "  Some clients are refused on {}, and NB agrees.",
                of_all(refusing)
            ),
            _ => say!(f, GOOD, "  Every client has a backend, and NB agrees."),
        }
    }

    /// Frontends that lead to the same backends stand together, and those that differ come first.
    fn write_summary(&self, f: &mut Formatter) -> Result {
        fn outcome(address: &AddressAnswer) -> impl std::hash::Hash + Eq {
            let groups = address
                .groups
                .iter()
                .map(|it| (it.clients, &it.nodes, &it.backends, &it.differences));
            groups.collect_vec()
        }
        let alike =
            self.addresses.iter().enumerate().into_group_map_by(|(_, address)| outcome(address));
        let agrees =
            |address: &AddressAnswer| address.groups.iter().all(|it| it.differences.is_empty());
        let (mut lines, mut left_out) = (0, 0);
        writeln!(f)?;
        for same in alike.into_values().sorted_by_key(|same| (agrees(same[0].1), same[0].0)) {
            let groups = same[0].1.largest_groups(MOST_GROUPS_IN_SUMMARY);
            lines += 1 + groups.len();
            if lines > SCREEN {
                left_out += same.len();
                continue;
            }
            say!(f, HEADING, "{}", some_of(same.iter().map(|(_, it)| &it.address), 3))?;
            for group in groups {
                let remark = match group.differences.first() {
                    Some(difference) => Styled(BAD, format!(" (NB differs: {difference})")),
                    None if group.backends.is_empty() => {
                        Styled(PLAIN, format!(" ({})", group.reason))
                    }
                    None => Styled(PLAIN, String::new()),
                };
                writeln!(f, "  {}{remark}", from_fn(|f| group.write_route(f, 3)))?;
            }
        }
        let more = if left_out > 0 {
            format!("{}, ", count(left_out, "more frontend"))
        } else {
            String::new()
        };
        say!(
            f,
            FAINT,
            "For {more}all nodes, the reasons and commands, add --verbose or ask about one IP:PORT."
        )
    }
}

fn notes(f: &mut Formatter, notes: &[String]) -> Result {
    notes.iter().try_for_each(|note| say!(f, NOTABLE, "  ! {note}"))
}

impl AddressAnswer {
    /// Those that differ count as the largest.
    fn largest_groups(&self, most: usize) -> Vec<&GroupAnswer> {
        let groups = self
            .groups
            .iter()
            .sorted_by_key(|it| (it.differences.is_empty(), Reverse(it.nodes.len())));
        groups.take(most).sorted_by_key(|group| group.clients).collect()
    }
}

/// Commands are shown for the first group of each kind of client.
impl Display for AddressAnswer {
    fn fmt(&self, f: &mut Formatter) -> Result {
        writeln!(f, "\n{}", Styled(HEADING, &self.address))?;
        match self.allowed_sources.as_deref() {
            None => {}
            Some([]) => writeln!(f, "  open only to nobody")?,
            Some(sources) => writeln!(f, "  open only to {}", some_of(sources, MOST_ITEMS))?,
        }
        let shown = self.largest_groups(MOST_GROUPS);
        shown.iter().format("").fmt(f)?;
        if let more @ 1.. = self.groups.len() - shown.len() {
            writeln!(
                f,
                "  and {} of nodes; see them with --node or -o json",
                count(more, "more group")
            )?;
        }
        let mut commands =
            shown.iter().unique_by(|group| group.clients).flat_map(|group| &group.commands);
        commands.try_for_each(|command| say!(f, FAINT, "  $ {command}"))
    }
}

impl GroupAnswer {
    fn write_route(&self, f: &mut Formatter, most_backends: usize) -> Result {
        let clients = match self.clients {
            Clients::All => "any client",
            Clients::Inside => "pods and nodes",
            Clients::Outside => "outside clients",
            Clients::Forwarded => "clients of its other addresses",
        };
        let backends = match self.backends.is_empty() {
            true => Styled(BAD, "refused".into()),
            false => Styled(PLAIN, some_of(&self.backends, most_backends)),
        };
        write!(f, "{clients} on {} -> {backends}", Styled(PLAIN, &self.node_list))
    }
}

impl Display for GroupAnswer {
    fn fmt(&self, f: &mut Formatter) -> Result {
        writeln!(f, "  {}", from_fn(|f| self.write_route(f, MOST_ITEMS)))?;
        let remark = match self.clients {
            Clients::All | Clients::Outside => "",
            Clients::Inside => "; short-circuited past externalTrafficPolicy: Local",
            Clients::Forwarded => "; the host forwards them here",
        };
        say!(f, PLAIN, "    why: {}{remark}", self.reason)?;
        for (why, endpoints) in &self.left_out {
            say!(f, PLAIN, "    left out: {} ({why})", some_of(endpoints, MOST_ITEMS))?;
        }
        if self.differences.is_empty() {
            say!(f, GOOD, "    NB agrees")?;
        }
        self.differences
            .iter()
            .take(MOST_ITEMS)
            .try_for_each(|it| say!(f, BAD, "    NB differs: {it}"))
    }
}

impl Holder {
    fn write(&self, f: &mut Formatter, role: &str) -> Result {
        match (self.recorded.as_deref().unwrap_or("none"), &self.elected) {
            (_, None) => say!(f, BAD, "  {role}: no node is eligible")?,
            (recorded, Some(elected)) if recorded == elected => {
                say!(f, PLAIN, "  {role}: {recorded}, which stays while it is eligible")?
            }
            (recorded, Some(elected)) => {
                let condition = "if the cluster role runs and it answers probes";
                say!(f, PLAIN, "  {role}: {recorded}; {elected} should be, {condition}")?
            }
        }
        if !self.standbys.is_empty() {
            say!(f, PLAIN, "    standbys: {}", self.standbys.join(", then "))?;
        }
        let mut passed_over = self.passed_over.iter();
        passed_over.try_for_each(|(why, nodes)| {
            say!(f, PLAIN, "    passed over: {} ({why})", some_of(nodes, MOST_ITEMS))
        })
    }
}

impl Display for EgressAnswer {
    fn fmt(&self, f: &mut Formatter) -> Result {
        writeln!(f, "\n{}", Styled(HEADING, "Egress"))?;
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
        match self.nb_agrees {
            Some(true) => say!(f, GOOD, "    NB agrees")?,
            Some(false) => say!(f, BAD, "    NB differs; see plan --egress")?,
            None => say!(
                f,
                NOTABLE,
                "    NB is not compared, because its request, slices or Pods are unknown"
            )?,
        }
        say!(f, FAINT, "  $ {}", self.command)
    }
}

impl Display for PoolAnswer {
    fn fmt(&self, f: &mut Formatter) -> Result {
        writeln!(f, "\n{}", Styled(HEADING, "Address pool"))?;
        notes(f, &self.refusals)?;
        for Held { address, pool, sharers, written } in &self.addresses {
            let pool = pool.as_ref().map_or("no pool".into(), |pool| format!("pool {pool}"));
            let shared = if sharers.is_empty() { "" } else { ", shared with " };
            let pending = if *written { "" } else { ", once the cluster role has written it" };
            say!(
                f,
                PLAIN,
                "  {address} from {pool}{shared}{}{pending}",
                some_of(sharers, MOST_ITEMS)
            )?;
        }
        write!(f, "{}", self.announcement.iter().format(""))?;
        self.announcer.iter().try_for_each(|announcer| announcer.write(f, "announcer"))
    }
}
