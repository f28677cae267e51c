//! The measurements that are the same for the agent and for its peer.

use std::collections::HashMap;
use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use futures::{AsyncBufReadExt, StreamExt};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::support::*;
use crate::workload;

const SLICES: &str = "/apis/discovery.k8s.io/v1/endpointslices";
const CHANGES: usize = 2000;
const PACE: Duration = Duration::from_millis(5);

pub fn seconds_of<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let started = Instant::now();
    let result = work();
    (started.elapsed().as_secs_f64(), result)
}

pub fn cpu_seconds(process: &Daemon) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", process.pid())).unwrap();
    stat.rsplit(')')
        .next()
        .unwrap()
        .split_whitespace()
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<f64>().unwrap() / 100.0)
        .sum()
}

/// `field` is `VmHWM` for the peak, or `VmRSS`.
pub fn megabytes(process: &Daemon, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
}

pub fn compacted_megabytes(nb: &Nb) -> f64 {
    run(
        command("ovs-appctl -t")
            .arg(nb.database.folder.path().join("ctl"))
            .arg("ovsdb-server/compact"),
        b"",
    )
    .ok();
    nb.size() as f64 / 1e6
}

/// A new server with a copy of a database that is at rest.
pub fn copy(nb: &Nb) -> Nb {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(nb.database.file(), folder.path().join("db")).unwrap();
    let copy = Nb { database: Database::serve(folder, "") };
    copy.ctl("--columns=_uuid list NB_Global");
    copy
}

fn get(path: &str) -> axum::http::Request<Vec<u8>> {
    axum::http::Request::get(path).body(Vec::new()).unwrap()
}

/// Lists the three kinds at once, in pages of 500, and reads only each page's token.
pub fn list(kube: &Kube) {
    let pages = async |path: &str| {
        let mut token = String::new();
        loop {
            let page = kube
                .client
                .request_text(get(&format!("{path}?limit=500&continue={token}")))
                .await
                .unwrap();
            let Some((_, rest)) = page[..page.len().min(1000)].split_once("\"continue\":\"") else {
                return;
            };
            token = rest.split('"').next().unwrap().into();
        }
    };
    kube.runtime.block_on(futures::future::join_all(
        [SLICES, "/api/v1/services", "/api/v1/nodes"].map(pages),
    ));
}

/// The seconds that a server takes over the transactions among some recorded requests.
pub fn replay(requests: &[u8], nb: &Nb) -> f64 {
    let messages = serde_json::Deserializer::from_slice(requests)
        .into_iter::<&RawValue>()
        .map(|message| message.unwrap().get());
    let transactions: Vec<_> =
        messages.filter(|text| text.contains(r#""method":"transact""#)).collect();
    let mut stream = UnixStream::connect(nb.database.folder.path().join("sock")).unwrap();
    let mut replies =
        serde_json::Deserializer::from_reader(BufReader::new(stream.try_clone().unwrap()))
            .into_iter::<Box<RawValue>>();
    let mut call = |request: &str| {
        stream.write_all(request.as_bytes()).unwrap();
        assert!(!replies.next().unwrap().unwrap().get().contains(r#""error":""#));
    };
    call(r#"{"id":0,"method":"lock","params":["ovn_nb_agent_writer"]}"#);
    seconds_of(|| transactions.into_iter().for_each(call)).0
}

/// The p99 in milliseconds from a slice write to a bare watcher, and to NB's commit. A change that
/// a later one of the same Service overtook counts as committed with that.
pub fn latency(kube: &Kube, nb: &Nb, first: usize) -> (f64, f64) {
    let monitor = Monitor::start(nb, json!([true]));
    let changes: Vec<_> = (first..first + CHANGES).map(workload::change).collect();
    let version = kube.request("GET", &format!("{SLICES}?limit=1"), &Value::Null).unwrap()["metadata"]["resourceVersion"].as_str().unwrap().to_owned();
    let (sent, watched): (Vec<_>, Vec<_>) = kube.runtime.block_on(async {
        let events = kube
            .client
            .request_stream(get(&format!("{SLICES}?watch=1&resourceVersion={version}")))
            .await
            .unwrap();
        let watch = Box::pin(events)
            .lines()
            .take(CHANGES)
            .map(|line| (Instant::now(), line.unwrap()))
            .collect();
        let start = tokio::time::Instant::now();
        let write = async |(at, (slice, _)): (usize, &(Object, String))| {
            tokio::time::sleep_until(start + PACE * at as u32).await;
            let sent = Instant::now();
            kube.send("PUT", &paths(&slice.0).1, &slice.0).await.unwrap();
            sent
        };
        tokio::join!(
            futures::stream::iter(changes.iter().enumerate()).map(write).buffered(64).collect(),
            watch
        )
    });
    let p99 = |sightings: &mut dyn Iterator<Item = (Instant, String)>| {
        let numbers: HashMap<&str, usize> =
            changes.iter().enumerate().map(|(at, (_, marker))| (marker.as_str(), at)).collect();
        let mut delays = vec![None; CHANGES];
        while delays.contains(&None) {
            let (when, text) = sightings.next().expect("a change never arrived");
            for &at in text.split(['"', ',', ':']).filter_map(|word| numbers.get(word)) {
                (at % 100..=at).step_by(100).for_each(|earlier| {
                    delays[earlier] = delays[earlier].or(Some(when - sent[earlier]))
                });
            }
        }
        delays.sort();
        delays[CHANGES * 99 / 100].unwrap().as_secs_f64() * 1000.0
    };
    (
        p99(&mut watched.into_iter()),
        p99(&mut std::iter::from_fn(|| {
            monitor.updates.recv_timeout(Duration::from_secs(300)).ok()
        })),
    )
}

/// The SB logical flows that a database comes to, and the seconds of northd's CPU for a recompute.
pub fn northd_cost(nb: &Nb, schema: &str) -> (f64, f64) {
    let (sb, northd) = nb.northd(schema);
    nb.ctl("--wait=sb sync");
    let before = cpu_seconds(&northd);
    run(
        command("ovs-appctl -t").arg(sb.folder.path().join("northd")).arg("inc-engine/recompute"),
        b"",
    )
    .ok();
    nb.ctl("--wait=sb sync");
    let took = cpu_seconds(&northd) - before;
    let flows = run(
        &mut command(&format!(
            "ovsdb-client -f csv --no-headings dump {} Logical_Flow priority _uuid",
            sb.remote()
        )),
        b"",
    )
    .ok();
    (flows.lines().count() as f64 - 1.0, took)
}
