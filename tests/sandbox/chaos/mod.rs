//! Seeded sequences of faults on five nodes, under observers. docs/sandbox.md says what is checked.

mod faults;
mod observers;
mod workload;

use std::collections::BTreeSet;

use fastrand::Rng;
use itertools::{Itertools, chain};

use self::faults::Fault;
use self::observers::{Check, Observers, clock, outside_targets};
use self::workload::{MAIL_SERVER, Service, node_of};
use crate::failover::unix_milliseconds;
use crate::lab::*;
use crate::moves::Held;
use crate::support::*;

/// An address has two standbys, so it outlasts the loss of two nodes.
const MAX_IMPAIRED_NODES: usize = 2;
const MAX_FAULTS: usize = 4;
/// After this many steps all faults end, and every client must be served again.
const EPISODE: usize = 100;
/// One in this many steps of an episode is a planned move. Those come last, when all faults have ended.
const STEPS_FOR_EACH_MOVE: usize = 5;
/// The rounds that a leader is given to make a node that is back a standby again.
const RECOVERY: usize = 30;

/// A fault that is over.
struct Ended {
    fault: Fault,
    /// The round by which its nodes are back, and that by which a leader has made them standbys again.
    back: usize,
    recovered: usize,
}

struct Chaos<'a> {
    lab: &'a Lab,
    observers: Observers,
    seed: u64,
    steps: Vec<String>,
    /// Each with the step at which it is to end.
    active: Vec<(Fault, usize)>,
    /// Faults that are over, but that the cluster has not had the time or the leader to get over.
    ended: Vec<Ended>,
}

impl<'a> Chaos<'a> {
    fn start(lab: &'a Lab, seed: u64) -> Self {
        workload::install(lab);
        for pod in Service::Mail.pods() {
            for family in FAMILIES {
                expect(
                    pod,
                    &family.at(MAIL_SERVER, 8080),
                    &from(family.pick(&Service::Mail.addresses()), &["outside"]),
                );
            }
        }
        let chaos = Self {
            lab,
            observers: Observers::start(),
            seed,
            steps: Vec::new(),
            active: Vec::new(),
            ended: Vec::new(),
        };
        chaos.until_all_are_served();
        chaos
    }

    fn step(&mut self, random: &mut Rng, pick: impl Fn(&mut Rng) -> Fault) {
        let is_api_server_up = !self.active.iter().any(|(fault, _)| fault.stops_api_server());
        let is_possible = |fault: Fault| is_api_server_up || !fault.needs_api_server();
        let is_due = |end: usize| end <= self.steps.len() || self.active.len() == MAX_FAULTS;
        let due = self
            .active
            .iter()
            .enumerate()
            .filter(|(_, active)| is_possible(active.0) && is_due(active.1));
        if let Some((at, _)) = due.min_by_key(|(_, (_, end))| end) {
            self.end(at);
        } else {
            let mut faults = std::iter::repeat_with(|| pick(random));
            let fault =
                faults.find(|&fault| is_possible(fault) && self.has_room_for(fault)).unwrap();
            self.begin(fault, self.steps.len() + random.choice([1, 2, 4, 6, 8, 16]).unwrap());
        }
        self.wait(random.choice([1, 3, 5, 8, 20]).unwrap());
    }

    /// Takes so many steps of routine work while connections are open.
    fn move_addresses(&mut self, random: &mut Rng, steps: usize) {
        let mut held = Vec::new();
        for step in 0..steps {
            // Later connections begin on other nodes. None can begin while a Service has no ready pod.
            if step % 4 == 0 && !self.unrecovered().any(|fault| matches!(fault, Fault::Unready(_)))
            {
                held.push((self.steps.len(), hold()));
            }
            let successions = self.observers.findings().successions.clone();
            let announcers =
                successions.values().filter_map(|nodes| nodes.first().copied()).collect_vec();
            self.step(random, |random| Fault::planned(random, &announcers));
        }
        self.end_all();
        held.into_iter().for_each(|(step, held)| self.judge_held(step, held));
    }

    /// Judges the connections that were opened after this step.
    fn judge_held(&self, step: usize, held: Held) {
        for (label, answer) in held.answers() {
            let is_kept = server_in(&answer).is_some();
            let describe = || format!("a connection from after step {step}, {label}, got {answer}");
            self.observers.findings().judge(Check::NoHeldConnectionLost, is_kept, describe);
        }
    }

    fn has_room_for(&self, fault: Fault) -> bool {
        let active = self.active.iter().map(|&(fault, _)| fault);
        let impaired = active.clone().chain([fault]).flat_map(Fault::impaired_nodes);
        impaired.count() <= MAX_IMPAIRED_NODES
            && !active.clone().any(|other| fault.clashes_with(other))
    }

    fn begin(&mut self, fault: Fault, end: usize) {
        self.note(format!("begin {fault:?}"));
        self.active.push((fault, end));
        self.tell_observers(Some(fault));
        fault.begin(self.lab);
        if fault.is_momentary() {
            self.active.pop();
            self.note_end(fault);
        }
        self.tell_observers(None);
    }

    fn end(&mut self, at: usize) {
        let (fault, _) = self.active.remove(at);
        self.note(format!("end {fault:?}"));
        fault.end(self.lab);
        self.note_end(fault);
        self.tell_observers(None);
    }

    fn note_end(&mut self, fault: Fault) {
        let back = self.rounds() + RECOVERY;
        self.ended.push(Ended { fault, back, recovered: back });
    }

    fn note(&mut self, step: String) {
        let time = clock(unix_milliseconds());
        self.steps.push(format!("{} {time} {step}", self.steps.len() + 1));
        println!("{}", self.steps[self.steps.len() - 1]);
    }

    fn rounds(&self) -> usize {
        self.observers.findings().rounds
    }

    /// The `upcoming` fault is among the active ones, but has not struck yet.
    fn tell_observers(&mut self, upcoming: Option<Fault>) {
        let now = self.rounds();
        self.ended.retain(|ended| ended.recovered > now);
        let is_leaderless = self.unrecovered().any(Fault::stops_elections);
        for ended in
            self.ended.iter_mut().filter(|ended| is_leaderless && !ended.fault.stops_elections())
        {
            ended.recovered = now + RECOVERY;
        }
        let successions = self.observers.findings().successions.clone();
        let is_excused = |service: &Service| {
            self.may_lack_standbys(*service)
                && successions.get(service).is_some_and(|nodes| self.are_all_gone(nodes, now))
        };
        let excused = Service::LASTING.into_iter().filter(is_excused).collect();
        let active = self.active.iter().map(|&(fault, _)| fault);
        let dead = active.filter(|&fault| Some(fault) != upcoming).filter_map(Fault::dead_node);
        let mut findings = self.observers.findings();
        findings.excused = excused;
        findings.dead_nodes = dead.map(|node| format!("n{node}")).collect();
    }

    fn unrecovered(&self) -> impl Iterator<Item = Fault> {
        chain(
            self.active.iter().map(|&(fault, _)| fault),
            self.ended.iter().map(|ended| ended.fault),
        )
    }

    /// Whether the leader has had no node to name, or no chance to name one.
    fn may_lack_standbys(&self, service: Service) -> bool {
        let mut impaired: BTreeSet<_> =
            self.unrecovered().flat_map(Fault::impaired_nodes).collect();
        if impaired.len() > MAX_IMPAIRED_NODES && self.unrecovered().any(Fault::stops_elections) {
            return true;
        }
        impaired.extend(self.unrecovered().filter_map(Fault::unready_local_node));
        service == Service::Local
            && service.pods().iter().all(|pod| impaired.contains(&node_of(pod)))
    }

    /// Whether the network has lost an announcer, and each of its standbys or their agents.
    fn are_all_gone(&self, succession: &[usize], now: usize) -> bool {
        let recent = self.ended.iter().filter(|ended| ended.back > now).map(|ended| ended.fault);
        let faults = chain(self.active.iter().map(|&(fault, _)| fault), recent).collect_vec();
        let is_lost = |node: &usize| faults.iter().any(|fault| fault.lost_nodes().contains(node));
        let has_no_agent =
            |node: &usize| faults.iter().any(|fault| fault.node_without_agent() == Some(*node));
        succession.first().is_none_or(is_lost)
            && succession.iter().all(|node| is_lost(node) || has_no_agent(node))
    }

    /// Lets the observers ask this many times.
    fn wait(&mut self, rounds: usize) {
        for _ in 0..rounds {
            let next = self.rounds() + 1;
            until("the observers", || self.rounds() >= next);
            self.tell_observers(None);
        }
    }

    fn end_all(&mut self) {
        self.active.sort_by_key(|(fault, _)| !fault.stops_api_server());
        while !self.active.is_empty() {
            self.end(0);
        }
        (1..=workload::NODES).for_each(faults::revive_ovnkube);
        self.until_all_are_served();
        self.wait(RECOVERY);
    }

    fn until_all_are_served(&self) {
        let start = self.rounds();
        until("every client to have asked", || self.rounds() > start + 15);
        becomes(BTreeSet::new(), || self.observers.findings().failing.clone());
        assert!(self.observers.are_running(), "an observer has ended");
    }

    /// Takes the violations so far, one line for each that differs.
    fn violations(&self) -> Vec<String> {
        let violations = std::mem::take(&mut self.observers.findings().violations);
        violations
            .iter()
            .map(|(check, what)| format!("{check:?}: {what}"))
            .unique()
            .take(10)
            .collect()
    }
}

fn hold() -> Held {
    Held::open(&outside_targets().into_iter().map(|(_, target)| target).collect_vec(), 3)
}

impl Drop for Chaos<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "SEED={} STEPS={} repeats the steps that are printed above",
                self.seed,
                self.steps.len()
            );
            self.active.sort_by_key(|(fault, _)| !fault.stops_api_server());
            let lab = self.lab;
            // A second panic must not abort the report of the first.
            let active = &self.active;
            std::thread::scope(|scope| {
                scope.spawn(|| active.iter().for_each(|(fault, _)| fault.end(lab))).join().ok()
            });
        }
    }
}

#[test]
fn no_sequence_of_faults_breaks_a_check() {
    let (lab, seed) = (Lab::new(), seed(1));
    let (mut chaos, mut random) = (Chaos::start(&lab, seed), Rng::with_seed(seed));
    let (steps, mut violations) = (setting("STEPS", 1000), Vec::new());
    while chaos.steps.len() < steps {
        let length = EPISODE.min(steps - chaos.steps.len());
        let moves = length.div_ceil(STEPS_FOR_EACH_MOVE);
        let length = if setting("ONLY_MOVES", false) { moves } else { length };
        let end = chaos.steps.len() + length - moves;
        while chaos.steps.len() < end && (violations.is_empty() || setting("KEEP_GOING", false)) {
            chaos.step(&mut random, Fault::random);
            violations.extend(
                chaos.violations().into_iter().inspect(|violation| println!("    {violation}")),
            );
        }
        chaos.end_all();
        chaos.move_addresses(&mut random, moves);
        violations.extend(chaos.violations());
        assert!(violations.is_empty() || setting("KEEP_GOING", false), "{}", violations.join("\n"));
    }
    let findings = chaos.observers.findings();
    println!("{} steps; observations: {:?}", chaos.steps.len(), findings.counts);
    let excused = 100 * findings.excused_rounds / findings.counts[&Check::Answered];
    println!(
        "the longest, in ms: {:?}; no node was left for an address in {excused}% of the time",
        findings.longest
    );
    assert!(violations.is_empty(), "{}", violations.join("\n"));
}

/// Each break is done behind the observers' backs.
#[test]
fn each_check_can_fail() {
    let lab = Lab::new();
    let mut chaos = Chaos::start(&lab, 0);
    let kubectl = |line: &'static str| || drop(lab.kubectl(line));
    let signal_agents = |signal: &'static str| {
        move || drop(on_nodes(&format!("kill -{signal} $(cat /run/node_agent.pid)")))
    };
    let address = |verb: &'static str| {
        move || drop(sh("via1", &format!("ip address {verb} 192.0.2.110/24 dev via")))
    };
    let held = hold();
    on_nodes(
        "conntrack -F; ovs-appctl dpctl/flush-conntrack; ip -all netns exec ss -K state established",
    );
    chaos.judge_held(0, held);
    assert!(chaos.violations().iter().any(|violation| violation.contains("NoHeldConnectionLost")));
    type Act<'a> = &'a dyn Fn();
    let breaks: [(Check, Act, Act); 6] = [
        (Check::AnsweredOnce, &address("add"), &address("del")),
        (Check::Answered, &signal_agents("STOP"), &signal_agents("CONT")),
        (
            Check::NoOtherService,
            &kubectl("label --overwrite pod p5b chaos=open"),
            &kubectl("label --overwrite pod p5b chaos=passing"),
        ),
        (
            Check::NoBarredClient,
            &kubectl(
                r#"patch service guarded -p '{"spec": {"loadBalancerSourceRanges": ["192.0.2.0/30"]}}'"#,
            ),
            &|| {},
        ),
        (
            Check::NoWrongSource,
            &kubectl("annotate service mail k8s.ovn.org/egress-service-"),
            &|| {},
        ),
        (
            Check::NoAddressChange,
            &kubectl(
                "annotate service open ovn-nb-agent/load-balancer-ips=192.0.2.100,2001:db8::100",
            ),
            &|| {},
        ),
    ];
    for (check, cause, undo) in breaks {
        let has_failed = |chaos: &Chaos| {
            chaos.observers.findings().violations.iter().any(|(failed, _)| *failed == check)
        };
        chaos.wait(1);
        assert!(!has_failed(&chaos), "{:?}", chaos.violations());
        cause();
        until(&format!("{check:?} to fail"), || has_failed(&chaos));
        undo();
    }
}
