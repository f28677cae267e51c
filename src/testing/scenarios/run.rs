//! Takes a cluster through a scenario's steps, and writes down what the agent does in each.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt::Write;

use itertools::{Itertools, iproduct};
use serde_json::{Value, json};

use super::api_server::ApiServer;
use super::file::{Layout, Scenario, Step};
use super::northbound::Northbound;
use crate::active_checks::Verdict;
use crate::cluster::{Changed, Pod};
use crate::config::ConfigFile;
use crate::controller::{
    Addresses, Decider, DecisionInputs, FENCE_ANNOTATION, Holds, PendingPatches, service_warnings,
};
use crate::failover::election::reachability::Reachability;
use crate::inspect::explain::Explanation;
use crate::inspect::plan::Plan;
use crate::kube::{Delta, ObjectEvent};
use crate::nbdb::Touched;
use crate::node::simulated::SimulatedNode;
use crate::ovnkube::NetworkAttachment;
use crate::testing::{Cluster, ejecting, node};
use crate::util::metrics::Metrics;
use crate::util::net::Family;
use crate::util::text::digest;
use crate::writer::Tracker;
use crate::writer::moves::Reports;
use crate::writer::rows::{Derived, ReconcileKey, parse_member};

/// The leader and the writer must each come to rest within this many rounds.
const MAX_ROUNDS: usize = 20;
const MAX_LINE: usize = 1000;

struct Run {
    layout: Layout,
    api_server: ApiServer,
    cluster: Cluster,
    leader: Decider,
    /// The warnings that held after the last step.
    warnings: HashSet<ObjectEvent>,
    northbound: Northbound,
    tracker: Tracker,
    nodes: BTreeMap<String, SimulatedNode>,
    /// What each node had after the last step.
    programmed: BTreeMap<String, BTreeSet<String>>,
}

pub fn transcript(scenario: Scenario) -> String {
    let mut run = Run::start(scenario.cluster, Value::Object(scenario.settings));
    let steps = scenario.steps.iter().map(|step| run.step(step)).join("\n");
    anstream::adapter::strip_str(&steps)
        .to_string()
        .lines()
        .map(|line| abridged(line) + "\n")
        .collect()
}

/// Cuts a line that lists hundreds of slots short. A digest stands for the rest, so that a change still shows.
fn abridged(line: &str) -> String {
    if line.len() <= MAX_LINE {
        return line.to_owned();
    }
    format!("{}… {}", &line[..line.floor_char_boundary(MAX_LINE / 5)], digest(line))
}

impl Run {
    /// What the agent does for a cluster with no Services is left out of the transcript.
    fn start(layout: Layout, settings: Value) -> Self {
        let settings = ConfigFile::parse(&settings.to_string()).unwrap().alone().settings();
        let mut cluster = Cluster { settings, ..Cluster::default() };
        list_nothing(&mut cluster);
        cluster.set_liveness(ejecting(&[]));
        let mut api_server = ApiServer::default();
        for number in 1..=layout.nodes {
            api_server.apply(&node_object(number, &layout));
        }
        let mut run = Self {
            leader: new_leader(&cluster),
            layout,
            api_server,
            cluster,
            warnings: HashSet::new(),
            northbound: Northbound::default(),
            tracker: Tracker::new(true, false),
            nodes: BTreeMap::new(),
            programmed: BTreeMap::new(),
        };
        run.tracker.derived.demand.is_unheard = false;
        run.deliver_watch_events();
        run.write_rows();
        run.node_changes();
        run
    }

    fn step(&mut self, step: &Step) -> String {
        if step.restart {
            self.leader = new_leader(&self.cluster);
            for (name, node) in &mut self.nodes {
                *node = SimulatedNode::start(name, Some(node), self.cluster.inputs());
            }
        }
        step.delete.iter().for_each(|reference| self.api_server.delete(reference));
        for object in &step.apply {
            if object["kind"] == "Pod"
                && let Some(namespace) = object["metadata"]["namespace"].as_str()
            {
                self.watch_pods_of(namespace);
            }
            self.api_server.apply(object);
        }
        if let Some(dead) = &step.dead {
            let dead = dead.iter().map(String::as_str).collect_vec();
            let changed = self.cluster.set_liveness(ejecting(&dead));
            self.follow(&changed);
        }
        if let Some(failing) = &step.failing {
            let checks = &mut self.leader.checks;
            for target in &checks.targets {
                let verdict = if failing.contains(&target.socket.ip()) {
                    Verdict::Failing
                } else {
                    Verdict::Passing
                };
                checks.verdicts.insert(target.clone(), verdict);
            }
        }
        let (patches, events) = self.lead(step);
        self.report_traffic(step);
        let mut sections = vec![
            ("Patches".to_owned(), patches),
            ("Events".to_owned(), events),
            ("NB".to_owned(), self.write_rows()),
        ];
        sections.extend(self.node_changes());
        for question in &step.explain {
            sections.push((format!("explain {question}"), self.explain(question)));
        }
        sections.retain(|(_, text)| !text.is_empty());

        let mut transcript = format!("# {}\n", step.name);
        for (heading, text) in &sections {
            write!(transcript, "\n## {heading}\n{text}").unwrap();
        }
        if sections.is_empty() {
            transcript += "\nNothing changes.\n";
        }
        transcript
    }

    fn report_traffic(&mut self, step: &Step) {
        let traps = |members: &Vec<String>| {
            let both = iproduct!(members, Family::BOTH);
            both.filter_map(|(member, family)| parse_member(member, family)).collect()
        };
        let reports = Reports {
            missed: traps(&step.miss),
            in_use: step.evict.as_ref().map(traps),
            ..Reports::default()
        };
        let Cluster { state, settings, .. } = &self.cluster;
        self.tracker.take_in_reports(reports, state, &self.northbound.cache(), settings);
    }

    /// Pods are listed for each namespace, and its egress services are frozen until they are.
    fn watch_pods_of(&mut self, namespace: &str) {
        if self.cluster.state.knows_pods_of(namespace) {
            return;
        }
        let mut changed = Changed::default();
        self.cluster.state.apply(no_pods_in(namespace).into(), &mut changed);
        self.follow(&changed);
    }

    fn deliver_watch_events(&mut self) {
        let changed = self.cluster.change(self.api_server.take_watch_events());
        self.follow(&changed);
    }

    fn follow(&mut self, changed: &Changed) {
        let inputs = self.cluster.inputs();
        self.leader.egress.update(changed, inputs.state, inputs.settings);
        self.tracker.cluster_changed(changed, inputs.state, inputs.settings);
        self.nodes.retain(|name, _| inputs.state.node(name).is_some());
        self.nodes.values_mut().for_each(|node| node.update(changed, inputs));
        for (name, _) in inputs.state.nodes.iter() {
            let start = || SimulatedNode::start(&name.name, None, inputs);
            self.nodes.entry(name.name.to_string()).or_insert_with(start);
        }
    }

    /// Lets the leader decide until it has nothing more to write. Returns its patches and its Events.
    fn lead(&mut self, step: &Step) -> (String, String) {
        let mut patches = String::new();
        let mut events = Vec::new();
        for _ in 0..MAX_ROUNDS {
            self.deliver_watch_events();
            let Cluster { state, settings, .. } = &self.cluster;
            let decision = self.leader.decide(DecisionInputs {
                state,
                settings,
                metrics: &Metrics::default(),
                reachability: &Reachability::default(),
                pending: &PendingPatches::default(),
                now: Default::default(),
                has_listed_services: true,
                has_listed_bgp: true,
            });
            let addresses = &mut self.leader.addresses;
            let unfiltered = std::mem::take(&mut addresses.unfiltered);
            let holds = &mut self.leader.drains.holds;
            let do_nodes_confirm = !holds.awaited.is_empty() && !step.slow_nodes;
            let asks_nodes = !unfiltered.is_empty() || do_nodes_confirm;
            if decision.patches.is_empty() && !asks_nodes && !addresses.is_waiting() {
                events.extend(self.new_warnings(decision.warnings));
                return (patches, events.iter().map(event_line).collect());
            }
            addresses.filters.confirm(unfiltered);
            // An object gets one patch for each of its versions.
            for patch in decision.patches.iter().unique_by(|patch| &patch.target) {
                let line = self.api_server.receive(patch);
                // A fence has a random value, and no meaning.
                if !line.contains(FENCE_ANNOTATION) {
                    writeln!(patches, "{line}").unwrap();
                }
                events.extend(patch.events.iter().cloned());
            }
            if do_nodes_confirm {
                writeln!(patches, "wait for the rules of {}", holds.awaited.keys().join(", "))
                    .unwrap();
                holds.confirmed.append(&mut holds.awaited);
            }
        }
        panic!("the leader never comes to rest:\n{patches}");
    }

    fn new_warnings(&mut self, mut warnings: Vec<ObjectEvent>) -> Vec<ObjectEvent> {
        let Cluster { state, settings, .. } = &self.cluster;
        for name in state.services.names() {
            warnings.extend(service_warnings(name, state, settings));
        }
        let before = std::mem::replace(&mut self.warnings, warnings.iter().cloned().collect());
        warnings.into_iter().unique().filter(|warning| !before.contains(warning)).collect()
    }

    /// Writes until NB agrees with the cluster, and returns the changes as `plan` prints them.
    fn write_rows(&mut self) -> String {
        let Cluster { state, settings, .. } = &self.cluster;
        let nodes = self.nodes.keys().map(String::as_str);
        let nodes = if self.layout.interconnect { vec!["n1"] } else { nodes.collect() };
        self.northbound.add_topology(&nodes, state);
        let mut text = String::new();
        for _ in 0..MAX_ROUNDS {
            let cache = self.northbound.cache();
            let mut derived = Derived::new(state, &cache, settings);
            derived.demand.moves = self.tracker.derived.demand.moves.clone();
            let view = derived.view(state, &cache, settings);
            let plan = Plan::new(view, view.all_keys());
            let touched = Touched { layout: true, ..Touched::default() };
            self.tracker.database_changed(touched, &cache, state, settings);
            self.tracker.refresh(state, &cache, settings);
            if plan.owners.is_empty() {
                self.tracker.queue = Default::default();
                self.tracker.derived.demand.moves.clear();
                return text;
            }
            // The writer commits the traps' shared rows before it looks at any Service.
            if plan.owners.iter().any(|owner| owner.key == ReconcileKey::Traps) {
                self.northbound.transact(&view.step(&ReconcileKey::Traps).changes);
                continue;
            }
            for owner in &plan.owners {
                // This plans everything, but the real writer looks only at what a change has marked.
                let needs_mark =
                    owner.key.service().is_some() || matches!(owner.key, ReconcileKey::Trap(_));
                let is_missed = needs_mark && !self.tracker.queue.is_marked(&owner.key);
                assert!(!is_missed, "the rows of {} change, but nothing marked it", owner.owner);
                write!(text, "{}\n{}", owner.owner, owner.rows.iter().format("")).unwrap();
                self.northbound.transact(&view.step(&owner.key).changes);
            }
        }
        panic!("the writer never comes to rest:\n{text}");
    }

    /// What the nodes have gained and lost since the last call, under the names of those nodes.
    fn node_changes(&mut self) -> BTreeMap<String, String> {
        let mut nodes_by_change = BTreeMap::<_, Vec<_>>::new();
        for (name, node) in &self.nodes {
            let now = node.describe(&self.cluster.state);
            let before = self.programmed.insert(name.clone(), now.clone()).unwrap_or_default();
            for line in now.symmetric_difference(&before) {
                nodes_by_change.entry((now.contains(line), line.clone())).or_default().push(name);
            }
        }
        let mut sections = BTreeMap::<_, String>::new();
        for ((is_new, line), nodes) in nodes_by_change {
            let section = sections.entry(format!("On {}", nodes.iter().join(", "))).or_default();
            writeln!(section, "{} {line}", if is_new { '+' } else { '-' }).unwrap();
        }
        sections
    }

    fn explain(&self, question: &str) -> String {
        let Cluster { state, settings, .. } = &self.cluster;
        let cache = self.northbound.cache();
        let derived = Derived::new(state, &cache, settings);
        let view = derived.view(state, &cache, settings);
        let explanation = Explanation::new(view, &question.parse().unwrap(), None, false);
        self.northbound.with_names_for_uuids(explanation.to_string())
    }
}

fn new_leader(cluster: &Cluster) -> Decider {
    Decider::new(Addresses::new(1, false), Holds::new(true), &cluster.state, &cluster.settings)
}

/// Gives the state the empty lists with which the watches of a new cluster begin.
fn list_nothing(cluster: &mut Cluster) {
    let state = &mut cluster.state;
    let changed = &mut Changed::default();
    state.apply(no_pods_in("default").into(), changed);
    let networks =
        Delta::<NetworkAttachment>::Listed { namespace: None, objects: vec![], revision: 0 };
    state.apply(networks.into(), changed);
    state.pools_listed = true;
}

fn no_pods_in(namespace: &str) -> Delta<Pod> {
    Delta::Listed { namespace: Some(namespace.into()), objects: vec![], revision: 0 }
}

fn node_object(number: usize, layout: &Layout) -> Value {
    let gateway = json!({"default": {"mode": layout.gateway, "next-hops": ["172.18.0.254"]}});
    let mut node = node(number).annotate("k8s.ovn.org/l3-gateway-config", &gateway.to_string());
    let masquerade = json!({"ipv4": "169.254.169.0/29", "ipv6": "fd69::/125"});
    node = node.annotate("k8s.ovn.org/node-masquerade-subnet", &masquerade.to_string());
    if layout.interconnect {
        let transit =
            json!({"ipv4": format!("100.88.0.{number}/16"), "ipv6": format!("fd97::{number}/64")});
        node = node.annotate("k8s.ovn.org/node-transit-switch-port-ifaddr", &transit.to_string());
    }
    node.into()
}

fn event_line(event: &ObjectEvent) -> String {
    let kind = if event.is_warning { "Warning" } else { "Normal" };
    format!("{kind} {} {event}\n", event.reason)
}
