//! The node agent's loops. Announcing has its own, so that a hung `nft` cannot keep a node
//! announcing an address that has moved.

use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::mpsc::Receiver;

use super::announcing::Announcing;
use super::endpoint_checks;
use super::hand_back::HandBack;
use super::host::{Host, HostOptions};
use super::passing;
use super::rules::{FromNb, Rules};
use super::state_file::{ADDRESSES_FILE, PASSING_FILE, RULES_FILE, StateDir, TRAFFIC_FILE};
use super::status::NodeAgent;
use super::traffic::{self, TrafficRequest};
use super::unanswered;
use crate::cluster::Informer;
use crate::failover::liveness::Participant;
use crate::services::hand_over::Inquiry;
use crate::settings::Settings;
use crate::util::metrics::Metrics;

/// How long a start waits for a silent API server before it resumes from the saved state.
const API_PATIENCE: Duration = Duration::from_secs(3);

pub struct Options {
    pub state_dir: StateDir,
    pub probe_port: u16,
    /// Where to announce addresses, if not on the gateway bridge.
    pub announce_interface: Option<String>,
    pub hand_back_timeout: Duration,
    pub host: HostOptions,
}

/// What the HTTP port asks the node agent's loops.
pub struct Questions {
    pub about_rules: Receiver<Inquiry>,
    pub about_traffic: Receiver<TrafficRequest>,
}

/// Runs until dropped. The rules stay behind, so that a restart disturbs no traffic.
pub async fn run(
    informer: &Informer,
    settings: &Settings,
    metrics: &Metrics,
    from_nb: FromNb,
    questions: &mut Questions,
    peers: Option<&Participant>,
    options: Options,
) -> anyhow::Result<Infallible> {
    let Options { state_dir, probe_port, announce_interface, hand_back_timeout, host } = options;
    informer.watches().watch_for_announcing(settings);
    let agent = &NodeAgent::new(&state_dir.node, informer, settings, metrics, probe_port).await?;
    informer.try_to_load(API_PATIENCE).await;
    let hand_back = HandBack::new(hand_back_timeout);
    let ovs = &host.ovs.clone();
    let passing =
        passing::run(agent, ovs.clone(), from_nb.foreign.clone(), state_dir.file(PASSING_FILE));
    let unanswered = unanswered::run(agent, ovs, from_nb.foreign.clone());
    let Questions { about_rules, about_traffic } = questions;
    let counts_traffic = host.counts_traffic;
    let foreign = from_nb.foreign.clone();
    let counting = async {
        if !counts_traffic {
            return traffic::stay_off(agent, about_traffic).await;
        }
        traffic::run(agent, ovs, foreign, state_dir.file(TRAFFIC_FILE), about_traffic).await
    };
    let rules = Rules::new(agent, Host::new(host), hand_back, from_nb, state_dir.file(RULES_FILE));
    let interface = announce_interface.as_deref();
    let announcing = Announcing::new(agent, interface, peers, state_dir.file(ADDRESSES_FILE));
    tokio::select! {
        never = rules.run(about_rules) => Ok(never),
        never = announcing.run() => Ok(never),
        never = passing => Ok(never),
        never = unanswered => Ok(never),
        never = counting => Ok(never),
        never = endpoint_checks::run(agent) => Ok(never),
    }
}
