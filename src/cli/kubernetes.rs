//! The flags that say which cluster to use.

use std::path::PathBuf;

use clap::Args;

use crate::kube::Client;

#[derive(Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct Kubernetes {
    /// As in kubectl [default: $KUBECONFIG, ~/.kube/config, then the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// As in kubectl
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

impl Kubernetes {
    pub async fn client(&self) -> anyhow::Result<Client> {
        Client::new(self.kubeconfig.as_deref(), self.context.as_deref()).await
    }
}
