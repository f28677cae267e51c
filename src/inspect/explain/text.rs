//! An explanation in words: the verdict first, and no more than a screen unless all is asked for.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt::{Display, Formatter, Result, from_fn};

use itertools::Itertools;

use super::answer::{
    AddressAnswer, EjectionAnswer, Explanation, GroupAnswer, HealthAnswer, ServiceAnswer,
};
use super::hosts::{Departure, EgressAnswer, Fate, Held, Holder, PoolAnswer};
use crate::inspect::announcement::Announcement;
use crate::inspect::style::{BAD, FAINT, GOOD, HEADING, NOTABLE, PLAIN, Styled, say};
use crate::services::{Clients, Rule};
use crate::util::text::{count, percent, some_of};

/// The most lines that a Service's addresses may take before they are summed up.
const MAX_LINES: usize = 30;
const MAX_GROUPS: usize = 5;
const MAX_GROUPS_IN_SUMMARY: usize = 4;
const MAX_ITEMS: usize = 5;
const MAX_ITEMS_IN_SUMMARY: usize = 3;

impl Display for Explanation {
    fn fmt(&self, f: &mut Formatter) -> Result {
        for (node, why) in self.unanswered.iter().take(MAX_ITEMS) {
            say!(f, BAD, "No answer for node {node}: {why}")?;
        }
        if self.unanswered.len() > MAX_ITEMS {
            let more = self.unanswered.len() - MAX_ITEMS;
            say!(f, BAD, "No answer for {}; -o json names them.", count(more, "more node"))?;
        }
        for (node, EjectionAnswer { by, since }) in self.ejected.iter().take(MAX_ITEMS) {
            let by = some_of(by, MAX_ITEMS);
            say!(f, NOTABLE, "Node {node} is ejected by {by}, since {since:.0}.")?;
        }
        if self.ejected.len() > MAX_ITEMS {
            let more = self.ejected.len() - MAX_ITEMS;
            say!(f, NOTABLE, "So are {}; -o json names them.", count(more, "more node"))?;
        }
        for (index, service) in self.services.iter().enumerate() {
            if index > 0 {
                writeln!(f)?;
            }
            service.write(f, self)?;
        }
        Ok(())
    }
}

impl ServiceAnswer {
    fn write(&self, f: &mut Formatter, whole: &Explanation) -> Result {
        match &self.network {
            Some(network) => {
                say!(f, HEADING, "Service {}, on the network {network}", self.service)?
            }
            None => say!(f, HEADING, "Service {}", self.service)?,
        }
        // The worst comes first, and good news is not given beside it.
        let troubles = self.troubles();
        for trouble in &troubles {
            say!(f, BAD, "  {trouble}")?;
        }
        self.write_verdict(f, !troubles.is_empty(), !whole.unanswered.is_empty())?;
        write_notes(f, &self.notes)?;
        if let Some(health) = &self.health_check {
            write!(f, "{health}")?;
        }
        for (warmth, nodes) in self.on_demand.iter().filter(|(_, nodes)| !nodes.is_empty()) {
            let nodes = some_of(nodes.iter().sorted(), MAX_ITEMS);
            say!(f, PLAIN, "  On {nodes} it is {warmth}.")?;
        }
        let details = self.addresses.iter().join("");
        if whole.is_verbose || details.lines().count() <= MAX_LINES {
            f.write_str(&details)?;
        } else {
            self.write_summary(f)?;
        }
        if let Some(egress) = &self.egress {
            write!(f, "{egress}")?;
        }
        if let Some(pool) = &self.pool {
            write!(f, "{pool}")?;
        }
        Ok(())
    }

    /// What keeps packets from their way although the rows may be right.
    fn troubles(&self) -> Vec<String> {
        let mut troubles = Vec::from_iter(self.pool.as_ref().and_then(PoolAnswer::trouble));
        troubles.extend(self.egress.as_ref().and_then(EgressAnswer::trouble));
        if self
            .health_check
            .as_ref()
            .is_some_and(|health| health.not_failing.is_empty() && !health.failing.is_empty())
        {
            troubles.push("Every endpoint fails its health check.".into());
        }
        if self.egress.as_ref().is_some_and(|egress| egress.nb_agrees == Some(false)) {
            troubles.push("NB differs on its egress.".into());
        }
        let is_closed = |address: &AddressAnswer| {
            address.allowed_sources.as_ref().is_some_and(|sources| sources.is_empty())
        };
        if self.addresses.iter().any(is_closed) {
            troubles.push("Its source ranges admit nobody to one of its addresses.".into());
        }
        troubles
    }

    fn write_verdict(&self, f: &mut Formatter, has_trouble: bool, lacks_nodes: bool) -> Result {
        let frontends_with = |test: fn(&GroupAnswer) -> bool| {
            self.addresses.iter().filter(|address| address.groups.iter().any(test)).count()
        };
        let all = self.addresses.len();
        let differing = frontends_with(|group| !group.differences.is_empty());
        let rejecting = frontends_with(|group| group.backends.is_empty());
        let serving = frontends_with(|group| !group.backends.is_empty());
        let of_all = |some: usize| {
            if some == all { "every frontend".into() } else { format!("{some} of {all} frontends") }
        };
        if all == 0 {
            say!(f, NOTABLE, "  The agent has no frontend to explain.")
        } else if differing > 0 {
            say!(f, BAD, "  NB differs on {}.", of_all(differing))
        } else if frontends_with(GroupAnswer::is_idled) == all {
            say!(f, NOTABLE, "  It is idled, so its clients wait for pods, and NB agrees.")
        } else if serving == 0 {
            say!(f, BAD, "  Every client is refused, and NB agrees.")
        } else if rejecting > 0 {
            say!(f, NOTABLE, "  Some clients are refused on {}, and NB agrees.", of_all(rejecting))
        } else if has_trouble {
            say!(f, PLAIN, "  Apart from that, every frontend has a backend, and NB agrees.")
        } else if lacks_nodes {
            say!(
                f,
                NOTABLE,
                "  On the nodes that answered, every client has a backend, and NB agrees."
            )
        } else {
            say!(f, GOOD, "  Every client has a backend, and NB agrees.")
        }
    }

    /// Groups the frontends that lead to the same backends. Those on which NB differs come first.
    fn frontends_by_outcome(&self) -> Vec<Vec<&AddressAnswer>> {
        let mut alike = Vec::<Vec<&AddressAnswer>>::new();
        let mut index_by_outcome = HashMap::new();
        for address in &self.addresses {
            let groups = address.groups.iter();
            let outcome = groups
                .map(|group| (group.clients, &group.nodes, &group.backends, &group.differences))
                .collect_vec();
            let index = *index_by_outcome.entry(outcome).or_insert(alike.len());
            if index == alike.len() {
                alike.push(Vec::new());
            }
            alike[index].push(address);
        }
        alike.sort_by_key(|addresses| addresses[0].nb_agrees());
        alike
    }

    fn write_summary(&self, f: &mut Formatter) -> Result {
        let mut lines = 0;
        let mut left_out = 0;
        writeln!(f)?;
        for alike in self.frontends_by_outcome() {
            let groups = alike[0].largest_groups(MAX_GROUPS_IN_SUMMARY);
            lines += 1 + groups.len();
            if lines > MAX_LINES {
                left_out += alike.len();
                continue;
            }
            let addresses = alike.iter().map(|answer| &answer.address);
            say!(f, HEADING, "{}", some_of(addresses, MAX_ITEMS_IN_SUMMARY))?;
            for group in groups {
                let remark = match group.differences.first() {
                    Some(difference) => Styled(BAD, format!(" (NB differs: {difference})")),
                    None if group.backends.is_empty() => {
                        Styled(PLAIN, format!(" ({})", group.reason))
                    }
                    None => Styled(PLAIN, String::new()),
                };
                writeln!(
                    f,
                    "  {}{remark}",
                    from_fn(|f| group.write_route(f, MAX_ITEMS_IN_SUMMARY))
                )?;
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

impl Display for HealthAnswer {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let Self { check, not_failing, failing } = self;
        let all = count(not_failing.len() + failing.len(), "endpoint");
        if failing.is_empty() {
            return say!(f, PLAIN, "  Health check {check}: no failure is recorded for its {all}.");
        }
        if not_failing.is_empty() {
            return say!(
                f,
                BAD,
                "  Health check {check}: every endpoint fails, so all stay in use."
            );
        }
        say!(
            f,
            NOTABLE,
            "  Health check {check}: failing at {}, of {all}.",
            some_of(failing, MAX_ITEMS)
        )
    }
}

fn write_notes(f: &mut Formatter, notes: &[String]) -> Result {
    for note in notes {
        say!(f, NOTABLE, "  ! {note}")?;
    }
    Ok(())
}

impl AddressAnswer {
    fn nb_agrees(&self) -> bool {
        self.groups.iter().all(|group| group.differences.is_empty())
    }

    /// The groups with the most nodes. A group on which NB differs goes before all others, so that it is shown.
    fn largest_groups(&self, max: usize) -> Vec<&GroupAnswer> {
        let groups = self
            .groups
            .iter()
            .sorted_by_key(|group| (group.differences.is_empty(), Reverse(group.nodes.len())));
        groups.take(max).sorted_by_key(|group| group.clients).collect()
    }
}

/// Commands are shown for the first group of each kind of client.
impl Display for AddressAnswer {
    fn fmt(&self, f: &mut Formatter) -> Result {
        writeln!(f, "\n{}", Styled(HEADING, &self.address))?;
        if !self.port_ranges.is_empty() {
            writeln!(f, "  ports {}", self.port_ranges)?;
        }
        match self.allowed_sources.as_deref() {
            None => {}
            Some([]) => writeln!(f, "  open to nobody")?,
            Some(sources) => writeln!(f, "  open only to {}", some_of(sources, MAX_ITEMS))?,
        }
        let shown = self.largest_groups(MAX_GROUPS);
        for group in &shown {
            write!(f, "{group}")?;
        }
        if self.groups.len() > shown.len() {
            let more = count(self.groups.len() - shown.len(), "more group");
            writeln!(f, "  and {more} of nodes; see them with --node or -o json")?;
        }
        for group in shown.iter().unique_by(|group| group.clients) {
            for command in &group.commands {
                say!(f, FAINT, "  $ {command}")?;
            }
        }
        Ok(())
    }
}

impl GroupAnswer {
    fn is_idled(&self) -> bool {
        self.rule == Rule::Idled
    }

    fn write_route(&self, f: &mut Formatter, max_backends: usize) -> Result {
        let clients = match self.clients {
            Clients::All => "any client",
            Clients::Inside => "pods and nodes",
            Clients::Outside | Clients::Fallback => "outside clients",
            Clients::Forwarded => "clients of its other addresses",
        };
        let backends = if self.is_idled() {
            Styled(PLAIN, "waits".into())
        } else if self.backends.is_empty() {
            Styled(BAD, "refused".into())
        } else if self.shares.iter().all_equal() {
            Styled(PLAIN, some_of(&self.backends, max_backends))
        } else {
            let with_shares = self.backends.iter().zip(&self.shares);
            let with_shares =
                with_shares.map(|(backend, &share)| format!("{backend} ({})", percent(share)));
            Styled(PLAIN, some_of(with_shares, max_backends))
        };
        write!(f, "{clients} on {} -> {backends}", Styled(PLAIN, &self.node_list))
    }
}

impl Display for GroupAnswer {
    fn fmt(&self, f: &mut Formatter) -> Result {
        writeln!(f, "  {}", from_fn(|f| self.write_route(f, MAX_ITEMS)))?;
        let remark = match self.clients {
            Clients::All | Clients::Outside => "",
            Clients::Inside if self.is_direct => "",
            Clients::Fallback if self.is_direct => {
                "; only if no node on this link has one, and then masqueraded"
            }
            Clients::Inside => "; short-circuited past externalTrafficPolicy: Local",
            Clients::Forwarded => "; the host forwards them here",
            Clients::Fallback => "; as a fallback, masqueraded, since these nodes have none",
        };
        say!(f, PLAIN, "    why: {}{remark}", self.reason)?;
        for (why, endpoints) in &self.left_out {
            say!(f, PLAIN, "    left out: {} ({why})", some_of(endpoints, MAX_ITEMS))?;
        }
        if self.differences.is_empty() {
            say!(f, GOOD, "    NB agrees")?;
        }
        for difference in self.differences.iter().take(MAX_ITEMS) {
            say!(f, BAD, "    NB differs: {difference}")?;
        }
        Ok(())
    }
}

impl Holder {
    fn write(&self, f: &mut Formatter, role: &str) -> Result {
        let recorded = self.recorded.as_deref().unwrap_or("none");
        match &self.elected {
            None => say!(f, BAD, "  {role}: no node is eligible")?,
            Some(elected) if recorded == elected => {
                say!(f, PLAIN, "  {role}: {recorded}, which stays while it is eligible")?
            }
            Some(elected) => {
                let condition = "if the cluster role runs and it answers probes";
                say!(f, PLAIN, "  {role}: {recorded}; {elected} should be, {condition}")?
            }
        }
        if !self.standbys.is_empty() {
            say!(f, PLAIN, "    standbys: {}", self.standbys.join(", then "))?;
        }
        for (why, nodes) in &self.passed_over {
            say!(f, PLAIN, "    passed over: {} ({why})", some_of(nodes, MAX_ITEMS))?;
        }
        Ok(())
    }
}

impl Display for Departure {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let pods = some_of(&self.pods, MAX_ITEMS);
        let because = match &self.reason {
            Some(reason) => format!(", because {reason}"),
            None => String::new(),
        };
        match self.fate {
            Fate::LeavesAs(source) => say!(f, PLAIN, "  {pods} -> leave as {source}"),
            Fate::LeavesAsNode => say!(f, NOTABLE, "  {pods} -> leave as their own node{because}"),
            Fate::Dropped => say!(f, BAD, "  {pods} -> dropped (fail-closed){because}"),
        }
    }
}

impl EgressAnswer {
    fn trouble(&self) -> Option<String> {
        // A family without an ingress IP is a choice, unless its packets are dropped.
        let has_no_host = self.host.as_ref().is_some_and(|host| host.recorded.is_none());
        self.departures.iter().find_map(|Departure { fate, reason, .. }| {
            let effect = match fate {
                Fate::Dropped => "is dropped",
                Fate::LeavesAsNode if has_no_host => "leaves with their nodes' addresses",
                Fate::LeavesAs(_) | Fate::LeavesAsNode => return None,
            };
            Some(format!("Its pods' outside traffic {effect}, because {}.", reason.as_ref()?))
        })
    }
}

impl PoolAnswer {
    fn trouble(&self) -> Option<String> {
        if self.addresses.is_empty() {
            return Some(format!(
                "It has no address for outside clients: {}.",
                self.refusals.first()?
            ));
        }
        let unannounced = "Outside clients do not reach it, because nothing announces its address";
        if let Some(why) =
            self.announcement.as_ref().and_then(|announcement| announcement.not_announced.as_ref())
        {
            return Some(format!("{unannounced}: {why}."));
        }
        let has_route = self.announcement.as_ref().is_some_and(Announcement::has_route);
        let announcer = self
            .announcer
            .as_ref()
            .filter(|announcer| !has_route && announcer.recorded.is_none())?;
        if announcer.elected.is_some() {
            return Some(format!("{unannounced}: the cluster role has chosen no node."));
        }
        let reasons = announcer
            .passed_over
            .iter()
            .map(|(why, nodes)| format!("{} ({why})", some_of(nodes, MAX_ITEMS_IN_SUMMARY)));
        Some(format!(
            "{unannounced}: no node is eligible, of {}.",
            some_of(reasons, MAX_ITEMS_IN_SUMMARY)
        ))
    }
}

impl Display for EgressAnswer {
    fn fmt(&self, f: &mut Formatter) -> Result {
        writeln!(f, "\n{}", Styled(HEADING, "Egress"))?;
        write_notes(f, &self.notes)?;
        for departure in &self.departures {
            write!(f, "{departure}")?;
        }
        if let Some(host) = &self.host {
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
        write_notes(f, &self.refusals)?;
        for Held { address, pool, sharers, written } in &self.addresses {
            let pool = pool.as_ref().map_or("no pool".into(), |pool| format!("pool {pool}"));
            let shared = if sharers.is_empty() { "" } else { ", shared with " };
            let pending = if *written { "" } else { ", once the cluster role has written it" };
            let sharers = some_of(sharers, MAX_ITEMS);
            say!(f, PLAIN, "  {address} from {pool}{shared}{sharers}{pending}")?;
        }
        if let Some(announcement) = &self.announcement {
            write!(f, "{announcement}")?;
        }
        if let Some(announcer) = &self.announcer {
            announcer.write(f, "announcer")?;
        }
        Ok(())
    }
}
