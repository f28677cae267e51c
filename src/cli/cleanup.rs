//! `cleanup`

use anyhow::{Context, ensure};
use clap::Args;
use itertools::Itertools;

use super::flags::{Database, Kubernetes, OvnkubeRows, Serving};
use super::node::HostFlags;
use super::output::{print, spinner};
use crate::agent::{Work, once};
use crate::cluster::{Name, Proxy, State};
use crate::nbdb::Model;
use crate::nbdb::Replica;
use crate::nbdb::models::LoadBalancer;
use crate::node::Host;
use crate::ovnkube;
use crate::settings::Settings;
use crate::text::{count, some_of};

/// Removes everything that the agent owns
#[derive(Args)]
#[command(after_help = "Stop the agent first, or it puts everything back.

Examples:
  ovn-nb-agent cleanup --nb tcp:127.0.0.1:6641
  ovn-nb-agent cleanup --node          # on each node")]
pub struct Cleanup {
    /// Go ahead even if that cuts off Services, and without asking Kubernetes
    #[arg(long)]
    force: bool,
    /// Clean this node of what the node helper made, in place of NB
    #[arg(long)]
    node: bool,
    #[command(flatten)]
    kubernetes: Kubernetes,
    #[command(flatten)]
    database: Database,
    #[command(flatten)]
    host: HostFlags,
    #[command(flatten)]
    serving: Serving,
}

impl Cleanup {
    pub async fn execute(self) -> anyhow::Result<()> {
        if self.node {
            if !self.force {
                let (settings, state) = (self.serving.settings(), self.list().await?);
                let steered = state.exposed().filter(|(_, service)| {
                    settings.serves(service)
                        || service.pool.as_ref().is_some_and(|marks| marks.assigned)
                });
                let hosted = state.egress_names().filter(|name| {
                    state.services.get(name).is_some_and(|service| {
                        service.egress.as_ref().is_some_and(|marks| marks.last_good.is_some())
                    })
                });
                spare(
                    &steered.map(|(name, _)| name).chain(hosted).unique().cloned().collect_vec(),
                )?;
            }
            Host::new(self.host.into()).clear().await?;
            return print("Nothing of the agent's is left on this node.\n");
        }
        let progress = spinner("Removing");
        let mut replica = once::connect(self.database.options(OvnkubeRows::Skip)?).await?;
        let in_use =
            replica.cache().owners().into_iter().any(|owner| Work::of(owner).service().is_some());
        if in_use && !self.force {
            spare(&dependants(&replica, &self.list().await?).await?)?;
        }
        let changes = once::remove_all(&mut replica).await?;
        drop(progress);
        print(format_args!(
            "Made {}; nothing of the agent's is left in NB.\n",
            count(changes, "change")
        ))
    }

    async fn list(&self) -> anyhow::Result<State> {
        let listed = async {
            once::list(self.kubernetes.client().await?, &Settings::default(), false).await
        }
        .await;
        Ok(listed
            .context("cannot tell whether Services would be cut off; --force goes ahead anyway")?
            .0)
    }
}

fn spare(services: &[Name]) -> anyhow::Result<()> {
    let (many, names) = (count(services.len(), "Service"), some_of(services, 5));
    ensure!(
        services.is_empty(),
        "this would cut off {many}: {names}; delete them or hand them back first, or use --force"
    );
    Ok(())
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
