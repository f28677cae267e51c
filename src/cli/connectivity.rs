//! `connectivity-test`

use std::collections::{BTreeMap, HashMap};

use anyhow::ensure;
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tracing::warn;

use super::flags::InstalledCluster;
use super::output::{Exit, Output, spinner};
use super::remote::linux_nodes;
use super::selection::Selection;
use crate::inspect::connectivity::{NodeReport, Policies, Report};
use crate::inspect::silence::{dead_nodes, silent_nodes};
use crate::rpc::protocol::encode_query;
use crate::rpc::{Access, AgentPod, Part, Status};
use crate::util::Text;

/// Connects from every node to Services and to each of their backends, and says what fails and why
#[derive(Args)]
#[command(after_help = "Examples:
  ovn-nb-agent connectivity-test shop/web
  ovn-nb-agent connectivity-test -A

A node opens at most 100 TCP connections a second, and sends nothing on them.
Exit status: 0 all passed, 1 a fault, a silent node or nothing to test, 2 could not test.")]
pub struct ConnectivityTest {
    #[command(flatten)]
    selection: Selection,
    /// How many nodes connect at the same time
    #[arg(long, value_name = "COUNT", default_value_t = 8)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=64))]
    parallel: u16,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pub cluster: InstalledCluster,
}

impl ConnectivityTest {
    pub async fn execute(self) -> anyhow::Result<Exit> {
        let asking = spinner("Asking the agents");
        let mut agents = self.cluster.agents().await?;
        ensure!(!agents.installation.pods.is_empty(), "the cluster has no agent to connect from");
        let services = self.selection.services(&agents.client).await?;
        let nodes = linux_nodes(&agents.client).await?;
        let statuses = agents.ask_briefly::<Status>("status").await?;
        let dead_nodes = dead_nodes(&statuses);
        let mut report = Report::default();
        report.silent_nodes = silent_nodes(&statuses, nodes.iter().map(Text::as_str));
        report.is_by_name = self.selection.is_by_name();
        drop(asking);

        agents.access = Access::Debug;
        agents.concurrency = self.parallel.into();
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} Services, {eta} left")?;
        let progress = ProgressBar::new(services.len() as u64)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        let mut policies = HashMap::new();
        for service in progress.wrap_iter(services.iter()) {
            if !policies.contains_key(&service.namespace) {
                let listed = Policies::list(&agents.client, &service.namespace).await;
                let listed = listed.inspect_err(|error| {
                    warn!("a NetworkPolicy's drop may look like a fault, because {error}")
                });
                policies.insert(&service.namespace, listed.unwrap_or_default());
            }
            let question =
                format!("connect?{}", encode_query(&[("service", &service.to_string())]));
            let is_asked = |pod: &AgentPod| {
                pod.part == Part::Node && !report.silent_nodes.contains_key(&pod.node)
            };
            let mut reports = BTreeMap::new();
            for (pod, answer) in agents.ask_some::<NodeReport>(&question, is_asked).await?.0 {
                match answer {
                    Ok(answer) => {
                        reports.insert(pod.node, answer.body);
                    }
                    Err(why) => {
                        report.silent_nodes.insert(pod.node, why);
                    }
                }
            }
            report.add(service, &reports, &dead_nodes, &policies[&service.namespace]);
        }
        self.output.show(&report)?;
        Ok(Exit::fine_if(report.is_fine()))
    }
}
