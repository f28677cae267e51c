//! `explain`

use anyhow::{Context, bail, ensure};
use clap::Args;

use super::flags::OvnkubeRows;
use super::output::Output;
use super::remote::{BundleFlag, Replies};
use super::source::Source;
use crate::inspect::explain::{Explanation, Question};
use crate::offline::once::Pools;
use crate::rpc::protocol::encode_query;
use crate::writer::rows::View;

const NO_SUCH_SERVICE: &str =
    "no Service has that name or address; kubectl get services -A lists them";

/// Says where a Service's traffic goes, from where, and why
#[derive(Args)]
#[command(after_help = "Examples:
  ovn-nb-agent explain shop/web
  ovn-nb-agent explain 10.96.0.10:80 --node worker-2
  ovn-nb-agent explain shop/web --egress -f saved/")]
pub struct Explain {
    /// NAMESPACE/NAME, a name in the namespace, or the IP or IP:PORT of a Service or of its endpoint
    #[arg(value_name = "SERVICE", required_unless_present = "files")]
    question: Option<String>,
    /// The namespace of a Service that is given by its name alone [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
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
    #[command(flatten)]
    pub bundle: BundleFlag,
}

impl Explain {
    pub async fn execute(mut self) -> anyhow::Result<()> {
        let question = match self.question.take() {
            Some(question) => question,
            None => self
                .take_question_from_files()
                .context("say which Service, as NAMESPACE/NAME, IP or IP:PORT")?,
        };
        let question = self.parse(&question).await?;
        if self.bundle.is_given() || self.source.is_remote() {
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
    fn take_question_from_files(&mut self) -> Option<String> {
        let last = self.source.files.pop()?;
        if self.source.files.is_empty() {
            return None;
        }
        let is_question = |text: &&str| {
            let is_file = *text == "-" || last.exists();
            text.parse::<Question>().is_ok() || !is_file
        };
        last.to_str().filter(is_question).map(String::from)
    }

    /// As in kubectl, a bare name is in the given namespace, or else in the context's.
    /// `service/` is a kind only with `--namespace`, because it could otherwise be a namespace.
    async fn parse(&self, text: &str) -> anyhow::Result<Question> {
        let after_kind =
            ["svc/", "service/", "services/"].iter().find_map(|kind| text.strip_prefix(kind));
        let name = match after_kind {
            Some(name) if self.namespace.is_some() => name,
            _ => text,
        };
        if let Ok(question) = name.parse() {
            return Ok(question);
        }
        let namespace = match &self.namespace {
            Some(namespace) => namespace.clone(),
            None if self.bundle.is_given() || !self.source.files.is_empty() => "default".into(),
            None => self.source.kubernetes.client().await?.namespace,
        };
        let question = format!("{namespace}/{name}").parse().ok();
        question.with_context(|| {
            format!("{text:?} cannot be a Service; write NAMESPACE/NAME, IP or IP:PORT")
        })
    }

    async fn ask_agents(&self, question: &Question) -> anyhow::Result<()> {
        let only = self.node.as_deref();
        let about = question.to_string();
        let mut pairs = vec![("about", about.as_str())];
        pairs.extend(only.map(|node| ("node", node)));
        let look = |view: View| {
            let node = only.and_then(|node| view.topology.position(node));
            Explanation::new(view, question, node, self.verbose)
        };
        let Replies { mut by_database, with_pools, mut missing } = self
            .bundle
            .ask(&self.source, &format!("explain?{}", encode_query(&pairs)), look)
            .await?;
        if let Some(only) = only {
            by_database.retain(|answer| answer.nodes.iter().any(|node| node == only));
            missing.retain(|(node, _)| node == only);
            ensure!(
                !by_database.is_empty() || !missing.is_empty(),
                "there is no node {only}; kubectl get nodes lists them"
            );
        }
        if by_database.is_empty()
            && let Some((node, why)) = missing.first()
        {
            bail!("no answer for node {node}: {why}");
        }
        if with_pools.is_none() {
            tracing::warn!(
                "the cluster role does not answer, so pools and announcers were not looked at"
            );
        }
        let parts = by_database.into_iter().map(|answer| answer.body).collect();
        let merged = Explanation::merge(parts, with_pools, only, self.verbose);
        ensure!(!merged.is_empty(), NO_SUCH_SERVICE);
        self.output.show(&merged.with_unanswered(missing))
    }
}
