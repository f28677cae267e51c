//! The flags that choose Services, as in kubectl.

use anyhow::{Context, ensure};
use clap::Args;

use crate::cluster::Service;
use crate::kube::{Client, api_resource, name_of};
use crate::util::{Name, is_name};

#[derive(Args)]
#[group(required = true, multiple = true)]
pub struct Selection {
    /// NAMESPACE/NAME, or a name in the namespace
    #[arg(value_name = "SERVICE", conflicts_with_all = ["selector", "all_namespaces"])]
    names: Vec<String>,
    /// All Services of this namespace, or those that are named [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// The Services with these labels, as in kubectl
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    selector: Option<String>,
    /// In all namespaces
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    all_namespaces: bool,
}

impl Selection {
    pub fn is_by_name(&self) -> bool {
        !self.names.is_empty()
    }

    /// A Service that is named need not exist.
    pub async fn services(&self, client: &Client) -> anyhow::Result<Vec<Name>> {
        let namespace = self.namespace.as_ref().unwrap_or(&client.namespace);
        ensure!(is_name(namespace), "{namespace:?} cannot be a namespace");
        if self.is_by_name() {
            return self.names.iter().map(|text| service_name(text, namespace)).collect();
        }
        let resource = api_resource::<Service>();
        let collection = if self.all_namespaces {
            client.all(&resource)
        } else {
            client.namespaced(namespace, &resource)
        };
        let selector = self.selector.as_deref().unwrap_or_default();
        let services = collection.list_labelled(selector).await?;
        ensure!(!services.is_empty(), "no Service matches");
        Ok(services.iter().map(name_of).collect())
    }
}

/// Reads `NAMESPACE/NAME`, or a name in this namespace.
pub fn service_name(text: &str, namespace: &str) -> anyhow::Result<Name> {
    let name = text.parse().or_else(|_| format!("{namespace}/{text}").parse());
    name.ok().with_context(|| format!("{text:?} cannot be a Service; write NAMESPACE/NAME"))
}
