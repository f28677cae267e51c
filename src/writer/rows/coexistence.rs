//! Keeps the agent from serving Services that ovnkube serves too.

use crate::nbdb::Cache;
use crate::nbdb::models::LoadBalancer;
use crate::ovnkube::service_of;
use crate::settings::{Served, Settings};

/// Fails if the agent serves all Services and ovnkube serves some, since both would serve each VIP.
pub fn refuse_double_serving(cache: &Cache, settings: &Settings) -> anyhow::Result<()> {
    refuse_double_serving_among(cache.load_balancers.iter().map(|(_, row)| row), settings)
}

/// Does what [`refuse_double_serving`] does, for some rows only.
pub fn refuse_double_serving_among<'a>(
    rows: impl Iterator<Item = &'a LoadBalancer>,
    settings: &Settings,
) -> anyhow::Result<()> {
    if settings.services == Served::Labelled {
        return Ok(());
    }
    match rows.filter_map(service_of).min() {
        Some(service) => anyhow::bail!(
            "NB has ovnkube's own load balancers, such as those of {service}, so --services all \
             would serve them twice; run with --services labelled, and label the Services to hand \
             over"
        ),
        None => Ok(()),
    }
}
