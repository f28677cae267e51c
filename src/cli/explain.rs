//! `explain`

use anyhow::{Context, ensure};
use clap::Args;

use super::flags::OvnkubeRows;
use super::output::Output;
use super::remote;
use super::source::Source;
use crate::agent::once::Pools;
use crate::k8s::{Part, query};
use crate::report::explain::{Explanation, Question};

const NO_SUCH_SERVICE: &str =
    "no Service has that name or address; kubectl get services -A lists them";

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
    pub source: Source,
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
        if self.source.is_remote() {
            let about = query(&[("about", &question.to_string())]);
            let (answers, mut missing) =
                remote::ask::<Explanation>(&self.source, &format!("explain?{about}")).await?;
            missing.retain(|(node, _)| self.node.as_ref().is_none_or(|only| node == only));
            let parts =
                answers.by_database().into_iter().map(|answer| answer.body.clone()).collect();
            let of_cluster_role = answers
                .0
                .into_iter()
                .filter(|(pod, _)| pod.part == Part::Cluster)
                .find_map(|(_, it)| it.ok());
            let merged = Explanation::merge(
                parts,
                of_cluster_role.map(|it| it.body),
                self.node.as_deref(),
                self.verbose,
            );
            ensure!(!merged.is_empty() || !missing.is_empty(), NO_SUCH_SERVICE);
            return self.output.show(&merged.with_unanswered(missing));
        }
        let input = self.source.input(Pools::List).await?;
        let snapshot = self.source.snapshot(input, OvnkubeRows::Load).await?;
        let view = snapshot.view();
        ensure!(!question.services(view.state).is_empty(), NO_SUCH_SERVICE);
        let node = |node: &String| {
            view.topology.position(node).with_context(|| {
                format!("there is no node {node} with a switch or router in this NB")
            })
        };
        let node = self.node.as_ref().map(node).transpose()?;
        self.output.show(&Explanation::of(view, &question, node, self.verbose))
    }
}
