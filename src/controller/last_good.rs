//! Records the last good `spec` on each of MetalLB's resources that has been edited into a mistake.

use std::convert::Infallible;
use std::time::Duration;

use serde_json::json;
use tracing::warn;

use crate::cluster::{Informer, State};
use crate::kube::CONFLICT;
use crate::kube::Client;
use crate::pools::api::metallb::LAST_GOOD_SPEC_ANNOTATION;
use crate::util::Deduper;

const PAUSE: Duration = Duration::from_secs(1);

/// Every replica writes these records, since a new leader may never have seen the good `spec`. No replica
/// replaces a record, so that two which have seen different ones do not fight.
pub async fn run(client: &Client, informer: &Informer) -> Infallible {
    let mut errors = Deduper::default();
    loop {
        let outdated = |state: &State| {
            let mut records = state.metallb.spec_records();
            records.retain(|record| record.present.is_some() != record.desired.is_some());
            records
        };
        informer.until(|state| !outdated(state).is_empty()).await;
        let records = outdated(&informer.state());
        let mut failures = Vec::new();
        for record in records {
            let annotations = json!({LAST_GOOD_SPEC_ANNOTATION: record.desired});
            let metadata = json!({"resourceVersion": record.version, "annotations": annotations});
            let resources = client.namespaced(&record.name.namespace, &record.resource);
            let patch = json!({"metadata": metadata});
            if let Err(error) = resources.merge_patch(&record.name.name, &patch).await
                && error.code != Some(CONFLICT)
            {
                // The server's own words may repeat the annotation, which may have a BGP password.
                let status = error.code.map_or("no answer".into(), |code| format!("status {code}"));
                let kind = &record.resource.kind;
                failures.push(format!("cannot annotate {kind} {}: {status}", record.name));
            }
        }
        for failure in errors.fresh(&(), failures) {
            warn!("{failure}");
        }
        tokio::time::sleep(PAUSE).await;
    }
}
