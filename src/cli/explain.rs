//! `explain`

use anyhow::{Context, ensure};
use clap::Args;

use super::flags::OvnkubeRows;
use super::output::Output;
use super::remote;
use super::source::Source;
use crate::inspect::explain::{Explanation, Question};
use crate::offline::once::Pools;
use crate::rpc::protocol::encode_query;
use crate::rpc::{Answers, Part};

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
        let question = match self.question.take() {
            Some(question) => question,
            None => self
                .take_question_from_files()
                .context("say which Service, as NAMESPACE/NAME, IP or IP:PORT")?,
        };
        if self.source.is_remote() {
            return self.ask_agents(&question).await;
        }
        let input = self.source.input(Pools::List).await?;
        let snapshot = self.source.snapshot(input, OvnkubeRows::Load).await?;
        let view = snapshot.view();
        ensure!(!question.services(view.state).is_empty(), NO_SUCH_SERVICE);
        let find_node = |node: &String| {
            view.topology.position(node).with_context(|| {
                format!("there is no node {node} with a switch or router in this NB")
            })
        };
        let node = self.node.as_ref().map(find_node).transpose()?;
        self.output.show(&Explanation::new(view, &question, node, self.verbose))
    }

    /// `-f` takes every word up to the next flag, so a question that follows it arrives as the last file.
    fn take_question_from_files(&mut self) -> Option<Question> {
        let last = self.source.files.pop()?;
        if self.source.files.is_empty() {
            return None;
        }
        last.to_str()?.parse().ok()
    }

    async fn ask_agents(&self, question: &Question) -> anyhow::Result<()> {
        let query = encode_query(&[("about", &question.to_string())]);
        let (answers, mut missing) =
            remote::ask::<Explanation>(&self.source, &format!("explain?{query}")).await?;
        if let Some(only) = &self.node {
            missing.retain(|(node, _)| node == only);
        }
        let parts = answers.by_database().into_iter().map(|answer| answer.body.clone()).collect();
        let Answers(by_pod) = answers;
        let from_cluster_role = by_pod
            .into_iter()
            .filter(|(pod, _)| pod.part == Part::Cluster)
            .find_map(|(_, answer)| answer.ok())
            .map(|answer| answer.body);
        let merged =
            Explanation::merge(parts, from_cluster_role, self.node.as_deref(), self.verbose);
        ensure!(!merged.is_empty() || !missing.is_empty(), NO_SUCH_SERVICE);
        self.output.show(&merged.with_unanswered(missing))
    }
}
