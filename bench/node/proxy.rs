//! Starts whoever serves the Services.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::host::{self, KUBECONFIG, NB_SOCKET, Processes};
use crate::support::*;

const AGENT_PORT: &str = "127.0.0.1:9480";
/// Where `run.sh` puts the `nft` that the user has chosen for kube-proxy.
const NFT_FOLDER: &str = "/shared/for-kube-proxy";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// With these flags, and with ovnkube beside it.
    Agent(&'static [&'static str]),
    Ovnkube,
    KubeProxy,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Agent(_) => "ovn-nb-agent",
            Self::Ovnkube => "ovnkube",
            Self::KubeProxy => "kube-proxy",
        }
    }
}

pub struct Proxy {
    pub kind: Kind,
    /// Its own, and the node's daemons.
    pub processes: Processes,
    /// From its start until they were all quiet.
    pub took: Duration,
    daemon: Option<Daemon>,
}

impl Proxy {
    /// Every daemon starts anew, on databases that have only the topology. kube-proxy has no use
    /// for those, and starts on the network as it is.
    pub fn start_cold(kind: Kind) -> Self {
        let uses_ovn = kind != Kind::KubeProxy;
        host::control(if uses_ovn { "restart_ovn" } else { "stop_proxies" });
        let start = Instant::now();
        let daemon = match kind {
            Kind::Agent(flags) => Some(agent(flags)),
            Kind::KubeProxy => Some(kube_proxy()),
            Kind::Ovnkube => None,
        };
        let mut processes = Processes::new();
        if uses_ovn {
            host::control("resume_network");
            processes = host::daemons();
        }
        processes.extend(daemon.iter().map(|daemon| (kind.name(), daemon.process())));
        match kind {
            Kind::Agent(_) => until("the agent", || answer(AGENT_PORT, "readyz").is_some()),
            Kind::KubeProxy => until("kube-proxy", || has_synced(daemon.as_ref().unwrap())),
            Kind::Ovnkube => {}
        }
        let took = host::wait_until_quiet(&processes, Duration::from_secs(2)) - start;
        Self { kind, processes, took, daemon }
    }

    /// Starts the agent anew after `meanwhile`, on NB as it is.
    pub fn restart_agent(&mut self, meanwhile: impl FnOnce()) {
        let Kind::Agent(flags) = self.kind else { panic!("only the agent can be restarted") };
        self.daemon.take();
        meanwhile();
        let daemon = self.daemon.insert(agent(flags));
        *self.processes.last_mut().unwrap() = (self.kind.name(), daemon.process());
        until("the agent", || answer(AGENT_PORT, "readyz").is_some());
        host::output("ovn-nbctl --wait=hv sync");
        self.settle();
    }

    pub fn bytes_to_start(flags: &[&str]) -> u64 {
        host::control("restart_ovn");
        let (before, _agent) = (host::received_bytes(), agent(flags));
        until("the agent", || answer(AGENT_PORT, "readyz").is_some());
        host::received_bytes() - before
    }

    pub fn own(&self) -> &Process {
        &self.processes.iter().find(|(name, _)| *name == self.kind.name()).unwrap().1
    }

    /// Waits until the last change has had all its effects.
    pub fn settle(&self) {
        host::wait_until_quiet(&self.processes, Duration::from_millis(80));
    }

    /// How many series one of the agent's metrics has.
    pub fn series(&self, name: &str) -> usize {
        self.scrape().matches(&format!("ovn_nb_agent_{name}{{")).count()
    }

    pub fn scrape(&self) -> String {
        answer(AGENT_PORT, "metrics").unwrap()
    }

    /// One of the agent's counters.
    pub fn metric(&self, name: &str) -> Option<f64> {
        let start = format!("ovn_nb_agent_{name} ");
        answer(AGENT_PORT, "metrics")?
            .lines()
            .find_map(|line| line.strip_prefix(&start)?.parse().ok())
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.daemon.take();
        host::control("stop_proxies");
    }
}

fn agent(flags: &[&str]) -> Daemon {
    let mut agent = command(&format!(
        "ovn-nb-agent node --node-name n1 --nb unix:{NB_SOCKET} --listen {AGENT_PORT}"
    ));
    agent.args(flags).env_remove("OVN_NB_AGENT_EGRESS");
    agent.env("OVS_RUNDIR", "/run/openvswitch").args(["--ovs-db", "unix:/run/openvswitch/db.sock"]);
    start(agent, "agent")
}

/// It syncs at once, and not a second after the last time.
fn kube_proxy() -> Daemon {
    let line = format!(
        "kube-proxy --proxy-mode nftables --kubeconfig {KUBECONFIG} --hostname-override n1 -v 2 \
         --cluster-cidr 10.244.0.0/16,fd00::/16 --iptables-min-sync-period 1ms --oom-score-adj 0 \
         --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 \
         --conntrack-tcp-timeout-close-wait 0"
    );
    let mut kube_proxy = command(&line);
    let path = format!("{NFT_FOLDER}:{}", std::env::var("PATH").unwrap());
    kube_proxy.env("PATH", path).env("LD_LIBRARY_PATH", NFT_FOLDER);
    start(kube_proxy, "kube-proxy")
}

fn has_synced(kube_proxy: &Daemon) -> bool {
    let log = kube_proxy.log();
    let has = |family| {
        log.lines().any(|line| line.contains("ProxyRules complete") && line.contains(family))
    };
    has("IPv4") && has("IPv6")
}

fn start(command: std::process::Command, name: &str) -> Daemon {
    std::fs::write(format!("/var/log/{name}.log"), "").unwrap();
    Daemon::start(command, Path::new("/var/log"), name)
}

fn answer(address: &str, path: &str) -> Option<String> {
    let ran = run(&mut command(&format!("curl -sf {address}/{path}")), b"");
    (ran.code == Some(0)).then_some(ran.out)
}
