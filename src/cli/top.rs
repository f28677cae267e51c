//! `top`

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::flags::InstalledCluster;
use super::output::{Exit, Output, spinner};
use super::screen::{Key, Page, Screen};
use super::selection::service_name;
use crate::cluster::{Informer, Watches};
use crate::config::values::positive_duration;
use crate::inspect::installed;
use crate::inspect::top::{Cluster, ClusterRates};
use crate::rpc::protocol::encode_query;
use crate::rpc::traffic::Traffic;
use crate::rpc::{Agents, Part};
use crate::settings::Settings;
use crate::util::metrics::Metrics;
use crate::util::{Name, Text};

/// A rate needs two different readings, and a busy node repeats its last one. Printing once asks at most this often.
const MAX_READINGS: usize = 6;

/// Shows every Service with who serves it and its rates, or one Service by port, node and backend
#[derive(Args)]
#[command(after_help = "Examples:
  ovn-nb-agent top
  ovn-nb-agent top shop/web
  ovn-nb-agent top -n shop -o json

Without a terminal, or with -o json, it prints once.
Exit status: 0 fine, 1 printed once without some node's rates, 2 failed.")]
pub struct Top {
    /// NAMESPACE/NAME, or a name in the namespace
    service: Option<String>,
    /// Only the Services of this namespace [default: all]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// The time between two readings
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = positive_duration)]
    interval: Duration,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pub cluster: InstalledCluster,
}

/// The cluster's objects and the nodes' rates, both kept up to date.
struct Live<'a> {
    informer: &'a Informer,
    settings: &'a Settings,
    /// What each node is asked. With a namespace, its answer is shorter.
    question: String,
    rates: RefCell<ClusterRates>,
}

impl Top {
    pub async fn execute(self) -> anyhow::Result<Exit> {
        let listing = spinner("Listing the cluster");
        let mut agents = self.cluster.agents().await?;
        ensure!(!agents.installation.pods.is_empty(), "the cluster has no agent to ask");
        let namespace = self.namespace.as_ref().unwrap_or(&agents.client.namespace);
        let service =
            self.service.as_ref().map(|text| service_name(text, namespace)).transpose()?;
        let statuses = agents.ask_briefly("status").await?;
        let settings = &installed::settings(self.cluster.settings(), &statuses);
        let mut watches =
            Watches::for_services(agents.client.clone(), settings, Metrics::default());
        if settings.metallb.is_some() {
            watches.watch_pools(settings);
        }
        let informer = &Informer::new(watches);
        // A Service that is named may be outside the namespace whose others are listed.
        let only = self
            .namespace
            .as_ref()
            .filter(|&only| service.as_ref().is_none_or(|name| name.namespace == only));
        let question = match only {
            Some(namespace) => format!("traffic?{}", encode_query(&[("namespace", namespace)])),
            None => "traffic".into(),
        };
        let live = &Live { informer, settings, question, rates: RefCell::default() };
        let show = async {
            informer.load().await?;
            if let Some(name) = &service {
                ensure!(
                    informer.state().services.get(name).is_some(),
                    "there is no well-formed Service {name}"
                );
            }
            drop(listing);
            if self.output.is_text()
                && std::io::stdout().is_terminal()
                && std::io::stdin().is_terminal()
            {
                return self.show_live(live, &mut agents, service).await;
            }
            self.print_once(live, &mut agents, service).await
        };
        informer.run_beside(show).await
    }

    async fn print_once(
        &self,
        live: &Live<'_>,
        agents: &mut Agents,
        service: Option<Name>,
    ) -> anyhow::Result<Exit> {
        let measuring = spinner("Measuring");
        live.read_nodes(agents).await;
        for _ in 1..MAX_READINGS {
            if live.rates.borrow().unmeasured_nodes().next().is_none() {
                break;
            }
            sleep(self.interval).await;
            live.read_nodes(agents).await;
        }
        drop(measuring);
        live.look(|cluster| match &service {
            Some(name) => {
                let detail =
                    cluster.detail(name).with_context(|| format!("the Service {name} has gone"))?;
                self.output.show(&detail)?;
                Ok(Exit::fine_if(detail.without_rates.is_empty()))
            }
            None => {
                let overview = cluster.overview(self.namespace.as_deref());
                self.output.show(&overview)?;
                Ok(Exit::fine_if(overview.without_rates.is_empty()))
            }
        })
    }

    async fn show_live(
        &self,
        live: &Live<'_>,
        agents: &mut Agents,
        opened: Option<Name>,
    ) -> anyhow::Result<Exit> {
        let has_new_rates = &Notify::new();
        // A silent node holds up only the readings, and not the keys.
        let measure = async {
            loop {
                let start = Instant::now();
                live.read_nodes(agents).await;
                has_new_rates.notify_one();
                // Every answer passes through the API server, which must get a rest in a large cluster.
                sleep(self.interval.max(start.elapsed())).await;
            }
        };
        tokio::select! {
            failure = measure => failure,
            outcome = self.follow_keys(live, has_new_rates, opened) => outcome.map(|()| Exit::Fine),
        }
    }

    async fn follow_keys(
        &self,
        live: &Live<'_>,
        has_new_rates: &Notify,
        mut opened: Option<Name>,
    ) -> anyhow::Result<()> {
        let mut screen = Screen::enter()?;
        // The cursor stays on a Service while the order changes.
        let mut chosen = opened.clone();
        let mut scrolled: usize = 0;
        loop {
            let detail = opened.as_ref().and_then(|name| live.look(|cluster| cluster.detail(name)));
            // The overview covers every Service, so it is worked out only while it is shown.
            let mut services = Vec::new();
            let mut cursor = 0;
            if let Some(detail) = &detail {
                let text = detail.to_string();
                scrolled = scrolled.min(text.lines().count().saturating_sub(screen.body_lines()));
                let help = "Up, Down: scroll   Esc: all Services   q: quit";
                screen.draw(Page {
                    text: &text,
                    fixed_lines: 0,
                    first: scrolled,
                    cursor: None,
                    help,
                })?;
            } else {
                let overview = live.look(|cluster| cluster.overview(self.namespace.as_deref()));
                let mut names = overview.services.iter().map(|row| &row.service);
                cursor = names.position(|name| Some(name) == chosen.as_ref()).unwrap_or(0);
                let fixed_lines = overview.heading_lines();
                let first = (fixed_lines + cursor + 1).saturating_sub(screen.body_lines());
                let help = "Up, Down: choose   Enter: ports, nodes and backends   q: quit";
                let text = &overview.to_string();
                screen.draw(Page { text, fixed_lines, first, cursor: Some(cursor), help })?;
                services = overview.services;
            }

            let key = tokio::select! {
                () = has_new_rates.notified() => continue,
                key = screen.key() => key?,
            };
            match key {
                Key::Quit => return Ok(()),
                Key::Redraw => {}
                Key::Back => opened = None,
                Key::Move(lines) if detail.is_some() => {
                    scrolled = scrolled.saturating_add_signed(lines)
                }
                Key::Move(lines) => {
                    cursor =
                        cursor.saturating_add_signed(lines).min(services.len().saturating_sub(1));
                    chosen = services.get(cursor).map(|row| row.service.clone());
                }
                Key::Open if detail.is_some() => {}
                Key::Open => {
                    chosen = services.get(cursor).map(|row| row.service.clone());
                    opened.clone_from(&chosen);
                    scrolled = 0;
                }
            }
        }
    }
}

impl Live<'_> {
    fn look<T>(&self, look: impl FnOnce(&Cluster) -> T) -> T {
        look(&Cluster::new(&self.informer.state(), self.settings, &self.rates.borrow()))
    }

    async fn read_nodes(&self, agents: &mut Agents) {
        if !self.rates.borrow().silent_nodes.is_empty() {
            // A node's agent may have been replaced.
            agents.refresh().await.ok();
        }
        let answers = agents.ask_briefly::<Traffic>(&self.question).await;
        let cause = match &answers {
            Ok(_) => "it has no agent".to_owned(),
            Err(error) => format!("{error:#}"),
        };
        let state = self.informer.state();
        let mut by_node: BTreeMap<Text, _> =
            state.linux_nodes().map(|node| (node.into(), Err(cause.clone()))).collect();
        for (pod, answer) in answers.into_iter().flat_map(|answers| answers.0) {
            if pod.part == Part::Node {
                by_node.insert(pod.node, answer.map(|answer| answer.body));
            }
        }
        self.rates.borrow_mut().update(by_node);
    }
}
