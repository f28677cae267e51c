//! Clients outside the product, which check all the time what no fault may cause.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use itertools::{Itertools, chain, iproduct};
use k8s_openapi::jiff::Timestamp;

use super::faults::FOREIGN_ADDRESSES;
use super::workload::{BARRED, MAIL_SERVER, Service};
use crate::lab::*;
use crate::support::*;

/// For how long an address may be unanswered, or answered twice, in milliseconds.
const LIMIT: u64 = 3000;
/// Frames may be lost, so two answers that are this far apart belong to one run.
const MAX_GAP: u64 = 500;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    NoOtherService,
    NoBarredClient,
    NoWrongSource,
    NoAddressChange,
    Answered,
    AnsweredOnce,
    NoHeldConnectionLost,
}

/// What the observers have seen, and what they are told of the network.
#[derive(Default)]
pub struct Findings {
    pub violations: Vec<(Check, String)>,
    /// How many observations each check has judged.
    pub counts: BTreeMap<Check, usize>,
    /// The longest time for which an address has been unanswered, and answered twice.
    pub longest: BTreeMap<Check, u64>,
    /// The rounds of ARP and NDP so far, which are ten in a second.
    pub rounds: usize,
    /// The clients' last connections that got no answer from a pod.
    pub failing: BTreeSet<String>,
    /// An answer with such a node's MAC counts as none.
    pub dead_nodes: Vec<String>,
    /// Each Service's announcer and then its standbys, as they were last recorded.
    pub successions: BTreeMap<Service, Vec<usize>>,
    /// The Services that have no node left to answer for them, and for how many rounds they have had none.
    pub excused: Vec<Service>,
    pub excused_rounds: usize,
}

impl Findings {
    pub fn judge(&mut self, check: Check, holds: bool, describe: impl FnOnce() -> String) {
        *self.counts.entry(check).or_default() += 1;
        if !holds {
            self.violations.push((check, describe()));
        }
    }

    /// A run is reported once, when it passes the limit.
    fn judge_run(
        &mut self,
        check: Check,
        run: &mut Run,
        now: u64,
        describe: impl FnOnce() -> String,
    ) {
        let length = now - run.start;
        let longest = self.longest.entry(check).or_default();
        *longest = length.max(*longest);
        self.judge(
            check,
            length <= LIMIT || std::mem::replace(&mut run.is_reported, true),
            describe,
        );
    }
}

/// A time in which an address has been wrong in one way.
#[derive(Clone, Copy, Default)]
struct Run {
    start: u64,
    last: u64,
    is_reported: bool,
}

impl Run {
    fn from(now: u64) -> Self {
        Self { start: now, last: now, is_reported: false }
    }
}

#[derive(Default)]
pub struct Observers {
    findings: Arc<Mutex<Findings>>,
    clients: Vec<(Child, JoinHandle<()>)>,
}

impl Observers {
    pub fn start() -> Self {
        let mut observers = Self::default();
        let lasting = |addresses: fn(Service) -> String| {
            iproduct!(Service::LASTING, FAMILIES).map(move |(service, family)| {
                (service, family.at(&addresses(service), service.port()))
            })
        };
        observers.watch_backends("outside", outside_targets());
        observers.watch_backends("p5b", lasting(Service::cluster_ips).step_by(2).collect());
        observers.watch_backends("n1", lasting(Service::cluster_ips).skip(1).step_by(2).collect());
        observers.watch_barred_clients();
        observers.watch_sources();
        observers.watch_addresses();
        observers.watch_neighbours();
        observers
    }

    pub fn findings(&self) -> MutexGuard<'_, Findings> {
        self.findings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a command until its input closes, and has `judge` look at each line.
    fn watch(
        &mut self,
        place: &str,
        line: &str,
        mut judge: impl FnMut(&mut Findings, &str) + Send + 'static,
    ) {
        let mut child =
            shell(place, line).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, findings) =
            (BufReader::new(child.stdout.take().unwrap()), self.findings.clone());
        let reader = std::thread::spawn(move || {
            output.lines().map_while(Result::ok).for_each(|line| {
                judge(&mut findings.lock().unwrap_or_else(PoisonError::into_inner), &line)
            });
        });
        self.clients.push((child, reader));
    }

    /// Whether every client still runs, without which a check would pass by seeing nothing.
    pub fn are_running(&self) -> bool {
        self.clients.iter().all(|(_, reader)| !reader.is_finished())
    }

    fn watch_backends(&mut self, place: &'static str, targets: Vec<(Service, String)>) {
        let line = stream("", targets.iter().map(|(_, target)| target));
        self.watch(place, &line, move |findings, round| {
            for ((service, target), answer) in targets.iter().zip_eq(round.split(',')) {
                let path = format!("{place} to {target}");
                let Some(server) = server_in(answer) else {
                    findings.failing.insert(path);
                    continue;
                };
                findings.failing.remove(&path);
                let holds = service.pods().contains(&server);
                findings.judge(Check::NoOtherService, holds, || {
                    format!("{path} of {service:?} reached {server}")
                });
            }
        });
    }

    fn watch_barred_clients(&mut self) {
        let restricted = [Service::Guarded, Service::Passing].map(Service::addresses);
        let targets = iproduct!(&restricted, FAMILIES)
            .map(|(both, family)| family.at(both, 80))
            .collect_vec();
        self.watch("outside", &stream(BARRED, targets.iter()), move |findings, round| {
            for (target, answer) in targets.iter().zip_eq(round.split(',')) {
                findings.judge(Check::NoBarredClient, server_in(answer).is_none(), || {
                    format!("a barred client of {target} got {answer}")
                });
            }
        });
    }

    /// A packet with a pod's address would get no answer, so the server's host looks at every packet.
    fn watch_sources(&mut self) {
        let (server, source) = (MAIL_SERVER, Service::Mail.addresses());
        let wrong = FAMILIES.map(|family| {
            format!("(dst {} and not src {})", family.pick(server), family.pick(&source))
        });
        let capture = format!(
            "tcpdump -lnqt -i lan 'tcp and ({})' 2>/dev/null & cat; kill $!",
            wrong.join(" or ")
        );
        self.watch("outside", &capture, |findings, packet| {
            findings.judge(Check::NoWrongSource, packet.is_empty(), || {
                format!("the outside saw {packet}")
            });
        });
        for pod in Service::Mail.pods() {
            let targets = FAMILIES.map(|family| family.at(server, 8080));
            let source = source.clone();
            self.watch(pod, &stream("", targets.iter()), move |findings, round| {
                for (family, answer) in FAMILIES.into_iter().zip_eq(round.split(',')) {
                    let path = format!("{pod} to {}", family.pick(server));
                    if server_in(answer).is_none() {
                        findings.failing.insert(path);
                        continue;
                    }
                    findings.failing.remove(&path);
                    findings.judge(
                        Check::NoWrongSource,
                        answer.ends_with(family.pick(&source)),
                        || format!("{path} got {answer}"),
                    );
                }
            });
        }
    }

    fn watch_addresses(&mut self) {
        let nodes = "{.metadata.annotations.ovn-nb-agent/announcer},{.metadata.annotations.ovn-nb-agent/failover-order}";
        let columns =
            format!(r#"{{.metadata.name}}={{.status.loadBalancer.ingress[*].ip}}={nodes}{{"\n"}}"#);
        let watch = format!(
            "while true; do kubectl get services -w -o jsonpath='{columns}' 2>/dev/null || sleep 1; done"
        );
        let line = format!(
            "cat >/tmp/watch.sh <<'END'\n{watch}\nEND\nsetsid sh /tmp/watch.sh & cat; kill -TERM -$!"
        );
        self.watch("outside", &line, |findings, line| {
            let Some((name, addresses, nodes)) = line.split('=').collect_tuple() else { return };
            let Some(service) = Service::LASTING.into_iter().find(|service| service.name() == name)
            else {
                return;
            };
            let nodes = nodes.split(',').filter_map(|node| node.strip_prefix('n')?.parse().ok());
            findings.successions.insert(service, nodes.unique().collect());
            let holds = addresses == service.addresses() || addresses == FOREIGN_ADDRESSES;
            findings.judge(Check::NoAddressChange, holds, || {
                format!("{service:?} has the addresses {addresses:?}")
            });
        });
    }

    /// It also asks for a node's address, which must never get a second answer.
    fn watch_neighbours(&mut self) {
        let holders = Service::LASTING.into_iter().filter(|&service| service != Service::Sharer);
        let held = iproduct!(holders, FAMILIES)
            .map(|(service, family)| (Some(service), family.pick(&service.addresses()).to_owned()));
        let addresses =
            chain(held, [(None, Family(false).pick(FOREIGN_ADDRESSES).to_owned())]).collect_vec();
        let line = format!(
            "STAMP=1 nice -n -10 peer arp lan {}",
            addresses.iter().map(|(_, address)| address).join(" ")
        );
        let mut runs = vec![None; addresses.len()];
        let mut history = Vec::<(u64, String)>::new();
        self.watch("outside", &line, move |findings, round| {
            let (stamp, answers) = round.split_once(',').unwrap();
            let now: u64 = stamp.parse().unwrap();
            findings.rounds += 1;
            if history.last().is_none_or(|(_, last)| last != answers) {
                history.push((now, answers.into()));
            }
            let describe = |what: String| {
                let change =
                    |(time, answers): &(u64, String)| format!("\n      {} {answers}", clock(*time));
                format!("{what}; the last changes:{}", history.iter().tail(12).map(change).join(""))
            };
            for (((service, address), nodes), runs) in
                addresses.iter().zip_eq(answers.split(',')).zip(&mut runs)
            {
                let (dark, double) = runs.get_or_insert((Run::from(now), Run::default()));
                let nodes = nodes.split_whitespace().collect_vec();
                let is_excused = service.is_some_and(|service| findings.excused.contains(&service));
                findings.excused_rounds += usize::from(is_excused);
                if service.is_none()
                    || is_excused
                    || nodes
                        .iter()
                        .any(|node| !findings.dead_nodes.iter().contains(&node.to_string()))
                {
                    *dark = Run::from(now);
                }
                findings.judge_run(Check::Answered, dark, now, || {
                    describe(format!("no living node answers for {address}"))
                });
                if nodes.len() > 1 {
                    *double = if now - double.last > MAX_GAP {
                        Run::from(now)
                    } else {
                        Run { last: now, ..*double }
                    };
                    findings.judge_run(Check::AnsweredOnce, double, now, || {
                        describe(format!("{nodes:?} answer for {address}"))
                    });
                }
            }
        });
    }
}

impl Drop for Observers {
    fn drop(&mut self) {
        self.clients.iter_mut().for_each(|(child, _)| drop(child.stdin.take()));
        for (mut child, reader) in self.clients.drain(..) {
            child.wait().ok();
            reader.join().ok();
        }
    }
}

/// The frontends that are open to the outside.
pub fn outside_targets() -> Vec<(Service, String)> {
    let all = iproduct!(Service::LASTING, FAMILIES);
    let open = all.filter(|&frontend| frontend != (Service::Guarded, Family(true)));
    open.map(|(service, family)| (service, family.at(&service.addresses(), service.port())))
        .collect()
}

/// The time of day, as the agents' logs have it.
pub fn clock(unix_milliseconds: u64) -> String {
    Timestamp::from_millisecond(unix_milliseconds as i64).unwrap().strftime("%T%.3f").to_string()
}

fn stream<'a>(sources: &str, mut targets: impl Iterator<Item = &'a String>) -> String {
    format!(
        "SOURCES='{sources}' PACE_MS={} TIMEOUT_MS=900 peer stream {}",
        setting("PACE_MS", 200),
        targets.join(" ")
    )
}
