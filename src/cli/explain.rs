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
    #[arg(value_name = "SERVICE", required_unless_present = "files")]
    question: Option<Question>,
    /// Every frontend in full, even if that takes more than a screen
    #[arg(short, long)]
    verbose: bool,
    /// Only for clients on this node
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    source: Source,
}

impl Explain {
    pub async fn execute(mut self) -> anyhow::Result<()> {
        let question = match self.question {
            Some(question) => question,
            // -f takes every word up to the next flag.
            None => {
                let last = self.source.files.pop().filter(|_| !self.source.files.is_empty());
                let question = last.and_then(|word| word.to_str()?.parse().ok());
                question.context("say which Service, as NAMESPACE/NAME, IP or IP:PORT")?
            }
        };
        let input = self.source.input(Pools::List).await?;
        let snapshot = self.source.snapshot(input, OvnkubeRows::Load).await?;
        let view = snapshot.view();
        ensure!(
            !question.services(view.state).is_empty(),
            "no Service has that name or address; kubectl get services -A lists them"
        );
        let node = |node: &String| {
            view.topology.position(node).with_context(|| {
                format!("there is no node {node} with a switch or router in this NB")
            })
        };
        let node = self.node.as_ref().map(node).transpose()?;
        self.output.show(&Explanation::of(view, &question, node, self.verbose))
    }
}
