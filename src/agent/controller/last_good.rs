//! Records the last good `spec` on each of MetalLB's resources that has been edited into a mistake.

use std::convert::Infallible;
use std::time::Duration;

use serde_json::json;
use tracing::warn;

use crate::base::Deduper;
use crate::k8s::metallb::LAST_GOOD_SPEC_ANNOTATION;
use crate::k8s::{Client, Informer, State};

const PAUSE: Duration = Duration::from_secs(1);
const CONFLICT: u16 = 409;

/// Every replica does this, since a new one may never have seen the good `spec`. None replaces a
/// record, so that two which have seen different ones do not fight.
pub async fn run(client: &Client, informer: &Informer) -> Infallible {
    let mut errors = Deduper::default();
    loop {
        let due = |state: &State| {
            let mut records = state.metallb.spec_records();
            records.retain(|record| record.present.is_some() != record.wanted.is_some());
            records
        };
        informer.until(|state| !due(state).is_empty()).await;
        let records = due(&informer.state());
        let mut failures = Vec::new();
        for record in records {
            let annotations = json!({LAST_GOOD_SPEC_ANNOTATION: record.wanted});
            let metadata = json!({"resourceVersion": record.version, "annotations": annotations});
            if let Err(error) = client.patch(&record.path, &json!({"metadata": metadata})).await
                && error.code != Some(CONFLICT)
            {
                // The server's own words may repeat the annotation, which may have a BGP password.
                let status = error.code.map_or("no answer".into(), |code| format!("status {code}"));
                failures.push(format!("cannot annotate {}: {status}", record.path));
            }
        }
        errors.fresh(&(), failures).iter().for_each(|failure| warn!("{failure}"));
        tokio::time::sleep(PAUSE).await;
    }
}
