//! The parts of an install that a rendered chart cannot do, because they depend on what the cluster
//! already has. The `cluster` role does them.

pub mod cluster_key;
pub mod crds;

use std::convert::Infallible;
use std::time::Duration;

use crate::base::Deduper;
use crate::k8s::RequestError;

const RETRY: Duration = Duration::from_secs(3);
const RECHECK: Duration = Duration::from_secs(60);

/// Runs `ensure` now and then, since what it makes may be deleted at any time.
pub async fn keep(ensure: impl AsyncFn() -> Result<(), RequestError>) -> Infallible {
    let mut errors = Deduper::default();
    loop {
        let error = ensure().await.err();
        let pause = if error.is_some() { RETRY } else { RECHECK };
        // A conflict means that another replica was quicker.
        let error = error.filter(|error| error.code != Some(409)).map(|error| error.to_string());
        for error in errors.fresh(&(), error.into_iter().collect()) {
            tracing::warn!("{error}");
        }
        tokio::time::sleep(pause).await;
    }
}
