//! `crds`

use clap::{Args, ValueEnum};

use crate::install::crds::{EGRESS_SERVICES, EXTERNAL_IP_POOLS};

/// Prints the CRDs
#[derive(Args)]
#[command(
    after_help = "ovn-kubernetes may have installed egressservices, and Antrea externalippools.

Example:
  ovn-nb-agent crds externalippools | kubectl apply -f -"
)]
pub struct Crds {
    /// The one to print [default: both]
    only: Option<Crd>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "lower")]
enum Crd {
    EgressServices,
    ExternalIpPools,
}

impl Crds {
    pub fn execute(self) -> anyhow::Result<()> {
        let all =
            [(Crd::EgressServices, EGRESS_SERVICES), (Crd::ExternalIpPools, EXTERNAL_IP_POOLS)];
        let mut documents = String::new();
        for (crd, text) in all {
            if self.only.is_none_or(|only| only == crd) {
                documents.push_str("---\n");
                documents.push_str(text);
            }
        }
        super::output::print(documents)
    }
}
