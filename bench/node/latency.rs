//! The time from a write to the first connection that takes the new path, by stage.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use futures::{AsyncBufReadExt, StreamExt};

use crate::changes::{Change, NAMESPACE, Series};
use crate::host::{self, NB_SOCKET, SB_SOCKET};
use crate::proxy::{Kind, Proxy};
use crate::report::report_percentiles;
use crate::support::*;

mod floor;

use self::floor::Floor;

const STAGES: [&str; 4] = ["watch", "NB commit", "SB commit", "first packet"];
const NODE_ADDRESS: &str = "192.0.2.11";
const DEADLINE: Duration = Duration::from_secs(60);

/// The milliseconds from the write to the end of each stage that it has.
type Sample = [Option<f64>; 4];

struct Observers {
    watched: Receiver<Instant>,
    databases: [Monitor; 2],
}

pub fn report_all(api: &Api, proxy: &Proxy) {
    let databases = [(NB_SOCKET, "OVN_Northbound"), (SB_SOCKET, "OVN_Southbound")];
    let databases = databases.map(|(socket, name)| Monitor::at(socket.as_ref(), name));
    let observers = Observers { watched: watch(), databases };
    for change in Change::ALL {
        let series = Series { api, proxy, change };
        series.begin();
        host::engines("clear-stats");
        let (mut samples, mut floors, mut floor) = (Vec::new(), Vec::new(), None);
        for at in 0..setting("SAMPLES", 100) {
            let (pod, address) = series.pod(at);
            let target = |ip: &str, port: Option<u16>| {
                port.map_or(format!("{ip}:80"), |port| format!("{NODE_ADDRESS}:{port}"))
            };
            // A pod's connections never pass kube-proxy's rules.
            let client = match (change, proxy.kind) {
                (Change::NewNodePort, _) => "ip netns exec via1",
                (_, Kind::KubeProxy) => "",
                _ => "ip netns exec p1a",
            };
            let own = target(&series.cluster_ip(at), series.node_port(at));
            samples.push(observers.time(client, &own, pod, || series.make(at)));
            if matches!(proxy.kind, Kind::Agent(_)) {
                let floor = floor.get_or_insert_with(|| Floor::like(&series, at));
                series.undo(at);
                let copy = target(&Floor::cluster_ip(&series, at), Floor::node_port(&series, at));
                let write = || floor.make(&series, at, address);
                floors.push(observers.time("ip netns exec p1a", &copy, pod, write));
                proxy.settle();
                floor.undo(&series);
            }
            series.undo(at);
        }
        report_samples(&format!("{change:?}"), &samples);
        report_samples(&format!("{change:?}, floor"), &floors);
        for (daemon, statistics) in host::engines("show-stats") {
            println!("  {change:?}: {daemon} recomputed {:?}", recomputes(&statistics));
        }
        drop(floor);
        series.end();
    }
}

impl Observers {
    /// A connection starts every 4 ms. The first that `pod` answers counts, by its start.
    fn time(&self, client: &str, target: &str, pod: &str, write: impl FnOnce()) -> Sample {
        let mut stream = command(&format!("{client} peer stream {target}"));
        stream.envs([("STAMP", ""), ("PACE_MS", "4"), ("TIMEOUT_MS", "60")]);
        let mut stream = stream.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(stream.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut starts = lines.map(|line| {
            let (start, answer) = line.split_once(',').unwrap();
            answer.starts_with(pod).then(|| start.parse::<f64>().unwrap())
        });
        assert_eq!(starts.next(), Some(None), "{target} has the new path before the write");
        self.first_news();
        let (sent, clock) = (Instant::now(), SystemTime::now().duration_since(UNIX_EPOCH).unwrap());
        write();
        let first = starts.by_ref().take_while(|_| sent.elapsed() < DEADLINE).flatten().next();
        let first = first.unwrap_or_else(|| panic!("{pod} never answered at {target}"));
        stream.stdin.take();
        let packet = starts.flatten().fold(first, f64::min) - clock.as_secs_f64() * 1e3;
        stream.wait().unwrap();
        let [watch, nb, sb] =
            self.first_news().map(|heard| Some((heard? - sent).as_secs_f64() * 1e3));
        [watch, nb, sb, Some(packet)]
    }

    /// When each observer first heard something since the last call.
    fn first_news(&self) -> [Option<Instant>; 3] {
        let [nb, sb] = self.databases.each_ref().map(|database| database.waiting().min());
        [self.watched.try_iter().min(), nb, sb]
    }
}

/// When a bare watcher hears of each change.
fn watch() -> Receiver<Instant> {
    let (sender, events) = channel();
    for (root, plural) in [("api/v1", "services"), ("apis/discovery.k8s.io/v1", "endpointslices")] {
        let sender = sender.clone();
        let path = format!("/{root}/namespaces/{NAMESPACE}/{plural}?watch=1");
        std::thread::spawn(move || {
            let api = host::api();
            api.runtime.block_on(async {
                let mut lines =
                    Box::pin(api.client.request_stream(get(&path)).await.unwrap()).lines();
                while lines.next().await.is_some() && sender.send(Instant::now()).is_ok() {}
            });
        });
    }
    events
}

fn report_samples(what: &str, samples: &[Sample]) {
    for (at, stage) in STAGES.iter().enumerate() {
        let times = samples.iter().filter_map(|sample| sample[at]);
        report_percentiles(&format!("{what}: to the {stage}, ms"), times);
    }
}
