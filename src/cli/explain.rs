//! `explain`

use anyhow::{Context, ensure};
use clap::Args;

use super::flags::OvnkubeRows;
use super::output::Output;
use super::source::Source;
use crate::agent::once::Pools;
use crate::report::explain::{Explanation, Question};

/// Says where a Service's traffic goes, from where, and why
#[derive(Args)]
#[command(after_help = "Examples:
  ovn-nb-agent explain shop/web
  ovn-nb-agent explain 10.96.0.10:80 --node worker-2
  ovn-nb-agent explain shop/web --egress -f saved/")]
pub struct Explain {
    /// NAMESPACE/NAME, IP or IP:PORT
    #[arg(value_name = "SERVICE")]
    question: Question,
    /// Only for clients on this node
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    source: Source,
}

impl Explain {
    pub async fn execute(self) -> anyhow::Result<()> {
        let snapshot = self.source.snapshot(OvnkubeRows::Load, Pools::List).await?;
        let view = snapshot.view();
        ensure!(
            !self.question.services(view.state).is_empty(),
            "no Service has that name or address; kubectl get services -A lists them"
        );
        let site = |node: &String| {
            view.topology.site(node).with_context(|| {
                format!("there is no node {node} with a switch or router in this NB")
            })
        };
        self.output.show(&Explanation::of(
            view,
            &self.question,
            self.node.as_ref().map(site).transpose()?,
        ))
    }
}
