//! Asks the nodes whether they filter a restricted address, before that is shown in its Service's status.
//!
//! ovnkube ignores source ranges, and serves an address as soon as the status has it. So the agent first
//! records the grant, on which the nodes write their ACLs and rules, and shows the address afterwards.
//! That holds however clients get to a node: by ARP, by a BGP aggregate, by a static route, or as pods.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use itertools::chain;
use tokio::sync::Mutex;

use crate::cluster::State;
use crate::failover::election::Verdict;
use crate::failover::election::reachability::Reachability;
use crate::rpc::{Agents, Answers};
use crate::services::hand_over::{Awaited, MAX_SERVICES_ASKED, Question, Unconfirmed};
use crate::util::{Name, Text};

/// The pause after a round that has confirmed nothing.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Services, each with its addresses that wait for the nodes' filters.
pub type Waiting = BTreeMap<Name, Vec<IpAddr>>;

#[derive(Default)]
pub struct Filters {
    confirmed: Waiting,
    /// Why the last round did not confirm a Service.
    obstacles: Unconfirmed,
    round: Option<LocalBoxFuture<'static, (Waiting, Unconfirmed)>>,
}

impl Filters {
    /// Takes the nodes' word as given, where there are no nodes to ask.
    #[cfg(test)]
    pub fn confirm(&mut self, waiting: Waiting) {
        self.confirmed = waiting;
    }

    pub fn is_confirmed(&self, name: &Name, addresses: &[IpAddr]) -> bool {
        self.confirmed.get(name).is_some_and(|confirmed| confirmed == addresses)
    }

    pub fn obstacle(&self, name: &Name) -> Option<&String> {
        self.obstacles.get(name)
    }

    /// Takes all Services that wait, and starts a round for those that are not confirmed.
    pub fn ask_about(
        &mut self,
        mut waiting: Waiting,
        agents: &Rc<Mutex<Agents>>,
        state: &State,
        reachability: &Reachability,
    ) {
        self.confirmed.retain(|name, addresses| waiting.get(name) == Some(addresses));
        self.obstacles.retain(|name, _| waiting.contains_key(name));
        waiting.retain(|name, _| !self.confirmed.contains_key(name));
        if self.round.is_some() || waiting.is_empty() {
            return;
        }
        // Services that stay unconfirmed must not fill every round.
        let asked = Waiting::from_iter(fastrand::choose_multiple(waiting, MAX_SERVICES_ASKED));
        let objects = asked.keys().filter_map(|name| state.services.object(name));
        let question = Question {
            awaited: Awaited::Filtered,
            services: asked.keys().cloned().collect(),
            revision: objects.map(|object| object.revision()).max().unwrap_or_default(),
        };
        // A node that has failed draws no traffic, and must not keep the others from theirs.
        let is_in_service = |node: &&str| {
            state.node(node).is_some_and(|node| node.ready)
                && Verdict::for_node(node, &state.liveness, reachability).keeps_addresses()
        };
        let nodes = state.linux_nodes().filter(is_in_service).map(Text::from).collect();
        let agents = agents.clone();
        let round = async move {
            let obstacles = match ask(&mut *agents.lock().await, &question, &nodes).await {
                Ok(answers) => obstacles_in(&answers, &question, &nodes),
                Err(error) => question.unconfirmed(|_| Some(format!("{error:#}"))),
            };
            if obstacles.len() == asked.len() {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            (asked, obstacles)
        };
        self.round = Some(round.boxed_local());
    }

    /// Waits until a round has ended. Safe to cancel.
    pub async fn wait(&mut self) {
        let Some(round) = &mut self.round else { return std::future::pending().await };
        let (asked, obstacles) = round.await;
        self.round = None;
        for (name, addresses) in asked {
            if !obstacles.contains_key(&name) {
                self.confirmed.insert(name, addresses);
            }
        }
        self.obstacles.extend(obstacles);
    }
}

async fn ask(
    agents: &mut Agents,
    question: &Question,
    nodes: &BTreeSet<Text>,
) -> anyhow::Result<Answers<Unconfirmed>> {
    agents.refresh().await?;
    agents.confirm(question, |pod| pod.programs_any_of(nodes)).await
}

fn obstacles_in(
    answers: &Answers<Unconfirmed>,
    question: &Question,
    nodes: &BTreeSet<Text>,
) -> Unconfirmed {
    let Answers(by_pod) = answers;
    // Without the chart there are no pods to ask, and only each announcer's own check is left.
    if by_pod.is_empty() {
        return Unconfirmed::new();
    }
    let names = || nodes.iter().map(Text::as_str);
    let silent = chain(answers.without_node_agent(names()), answers.missing(names())).next();
    question.unconfirmed(|name| {
        let lagging = by_pod.iter().find_map(|(pod, answer)| {
            let answer = answer.as_ref().ok()?;
            let cause = answer.body.get(name)?;
            Some((pod.node.clone(), cause.clone()))
        });
        let (node, cause) = silent.clone().or(lagging)?;
        Some(format!("{node}: {cause}"))
    })
}
