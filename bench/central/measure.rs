//! The measurements that are the same for the agent and for its peer.

use std::time::Instant;

use crate::report::report;
use crate::support::*;

pub const SLICES: &str = "/apis/discovery.k8s.io/v1/endpointslices";

/// What a program took to get in sync.
pub struct Cost {
    pub seconds: f64,
    pub cpu_seconds: f64,
    /// Its peak memory.
    pub megabytes: f64,
}

impl Cost {
    pub fn of(process: &Daemon, seconds: f64) -> Self {
        Self {
            seconds,
            cpu_seconds: process.cpu_seconds(),
            megabytes: process.process().megabytes("VmHWM"),
        }
    }
}

pub fn seconds_of<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let started = Instant::now();
    let result = work();
    (started.elapsed().as_secs_f64(), result)
}

pub fn report_costs(what: &str, costs: &[Cost]) {
    report(&format!("{what}, s"), costs.iter().map(|cost| cost.seconds));
    report(&format!("{what}, CPU, s"), costs.iter().map(|cost| cost.cpu_seconds));
    report(&format!("{what}, peak memory, MB"), costs.iter().map(|cost| cost.megabytes));
}

pub fn compacted_megabytes(nb: &Nb) -> f64 {
    nb.database.appctl("ovsdb-server/compact").ok();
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

/// The SB logical flows that a database comes to, and the seconds of northd's CPU for a recompute.
pub fn northd_cost(nb: &Nb, schema: &str) -> (f64, f64) {
    let (sb, northd) = nb.northd(schema);
    nb.ctl("--wait=sb sync");
    let before = northd.cpu_seconds();
    run(
        command("ovs-appctl -t").arg(sb.folder.path().join("northd")).arg("inc-engine/recompute"),
        b"",
    )
    .ok();
    nb.ctl("--wait=sb sync");
    let took = northd.cpu_seconds() - before;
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
