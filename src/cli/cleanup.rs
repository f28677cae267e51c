//! `cleanup`

use anyhow::{Context, ensure};
use clap::Args;

use super::flags::{Database, Kubernetes, OvnkubeRows};
use super::output::{print, spinner};
use crate::agent::{Work, once};
use crate::cluster::{Name, Proxy, State};
use crate::nbdb::Model;
use crate::nbdb::Replica;
use crate::nbdb::models::LoadBalancer;
use crate::ovnkube;
use crate::text::{count, some_of};

/// Removes everything that the agent owns
#[derive(Args)]
#[command(after_help = "Stop the agent first, or it puts everything back.

Example:
  ovn-nb-agent cleanup --nb tcp:127.0.0.1:6641")]
pub struct Cleanup {
    /// Go ahead even if that cuts off Services, and without asking Kubernetes
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    kubernetes: Kubernetes,
    #[command(flatten)]
    database: Database,
}

impl Cleanup {
    pub async fn execute(self) -> anyhow::Result<()> {
        let progress = spinner("Removing");
        let mut replica = once::connect(self.database.options(OvnkubeRows::Skip)?).await?;
        let in_use =
            replica.cache().owners().into_iter().any(|owner| Work::of(owner).service().is_some());
        if in_use && !self.force {
            let listed = async { once::list(self.kubernetes.client().await?).await }.await;
            let (state, _) = listed.context(
                "cannot tell whether Services depend on these rows; --force removes them anyway",
            )?;
            let cut_off = dependants(&replica, &state).await?;
            ensure!(
                cut_off.is_empty(),
                "this would cut off {}: {}; delete them or hand them back first, or use --force",
                count(cut_off.len(), "Service"),
                some_of(&cut_off, 5),
            );
        }
        let changes = once::remove_all(&mut replica).await?;
        drop(progress);
        print(format_args!(
            "Made {}; nothing of the agent's is left in NB.\n",
            count(changes, "change")
        ))
    }
}

/// The Services that exist, have rows of the agent's, and are not served by ovnkube as well.
async fn dependants(replica: &Replica, state: &State) -> anyhow::Result<Vec<Name>> {
    let mut dependants = Vec::new();
    for work in replica.cache().owners().into_iter().map(Work::of) {
        let Some(name) = work.service().filter(|name| state.services.object(name).is_some()) else {
            continue;
        };
        let returned = matches!(work, Work::Service(_))
            && state.services.get(name).is_some_and(|service| service.proxy == Proxy::Default);
        if !returned
            || replica.exist(LoadBalancer::TABLE, &[ovnkube::rows_of_service(name)]).await?
                != [true]
        {
            dependants.push(name.clone());
        }
    }
    dependants.sort();
    dependants.dedup();
    Ok(dependants)
}
