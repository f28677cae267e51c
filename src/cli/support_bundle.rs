//! `support-bundle`

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use k8s_openapi::jiff::Timestamp;
use tracing::{info, warn};

use super::flags::InstalledCluster;
use super::output::{Exit, spinner};
use super::remote::Replies;
use crate::inspect::bundle::Bundle;
use crate::inspect::check::Audit;
use crate::inspect::doctor::{Diagnosis, Facts};
use crate::inspect::installed;
use crate::rpc::{Access, Answers};

const MAX_WARNINGS: usize = 10;

/// Saves versions, settings, objects, rows, rules, logs and the tools' answers, with no secret
#[derive(Args)]
#[command(after_help = "Examples:
  ovn-nb-agent support-bundle incident.tar.gz
  ovn-nb-agent explain shop/web --bundle incident.tar.gz
  ovn-nb-agent check --bundle incident.tar.gz

Exit status: 0 complete, 1 written with something missing, 2 not written.")]
pub struct SupportBundle {
    /// The archive to make, which must not exist [default: ovn-nb-agent-TIME.tar.gz]
    archive: Option<PathBuf>,
    #[command(flatten)]
    pub cluster: InstalledCluster,
}

impl SupportBundle {
    pub async fn execute(self) -> anyhow::Result<Exit> {
        let by_time =
            || Timestamp::now().strftime("ovn-nb-agent-%Y%m%d-%H%M%S.tar.gz").to_string().into();
        let path = self.archive.clone().unwrap_or_else(by_time);
        let unwritable = || format!("cannot write {}", path.display());
        let mut agents = self.cluster.agents().await?;
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)
            .with_context(unwritable)?;

        let progress = spinner("Collecting");
        let mut bundle = Bundle::default();
        let statuses = agents.ask_briefly("status").await.unwrap_or(Answers(Vec::new()));
        let settings = installed::settings(self.cluster.settings(), &statuses);
        // The objects and the rows are taken one right after the other, so that they agree.
        bundle.collect_objects(&agents, &settings).await;
        agents.access = Access::Debug;
        bundle.collect_from_agents(&agents).await;
        agents.access = Access::Read;
        let plain =
            |report: &dyn ToString| anstream::adapter::strip_str(&report.to_string()).to_string();
        match Replies::<Audit>::ask(&agents, "check").await {
            Ok(replies) => {
                for (node, why) in &replies.missing {
                    bundle.note_missing(format_args!("the rows of {node}"), why);
                }
                bundle.add("check.txt", plain(&replies.audit()));
            }
            Err(error) => bundle.note_missing("check", format_args!("{error:#}")),
        }
        match Facts::gather(agents, self.cluster.settings()).await {
            Ok(facts) => bundle.add("doctor.txt", plain(&Diagnosis::from_facts(&facts))),
            Err(error) => bundle.note_missing("doctor", format_args!("{error:#}")),
        }
        bundle.write(file).with_context(unwritable)?;
        drop(progress);

        for line in bundle.missing().take(MAX_WARNINGS) {
            warn!("the bundle lacks {line}");
        }
        info!("wrote {}", path.display());
        Ok(Exit::fine_if(bundle.missing().next().is_none()))
    }
}
