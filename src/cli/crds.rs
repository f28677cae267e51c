//! `crds`

use clap::{Args, ValueEnum};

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
        let all = [
            (Crd::EgressServices, include_str!("../../deploy/chart/crds/egressservices.yaml")),
            (Crd::ExternalIpPools, include_str!("../../deploy/chart/crds/externalippools.yaml")),
        ];
        let chosen = all.into_iter().filter(|(crd, _)| self.only.is_none_or(|only| only == *crd));
        super::output::print(chosen.map(|(_, text)| format!("---\n{text}")).collect::<String>())
    }
}
