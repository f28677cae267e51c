//! The parts of an install that a rendered chart cannot do, because they depend on what the cluster
//! already has. The `cluster` role does them.

pub mod cluster_key;
pub mod crds;

use std::convert::Infallible;
use std::time::Duration;

use crate::kube::CONFLICT;
use crate::kube::RequestError;
use crate::util::Deduper;

const RETRY: Duration = Duration::from_secs(3);
const RECHECK: Duration = Duration::from_secs(60);

/// Runs `ensure` now and then, since what it makes may be deleted at any time.
pub async fn keep(ensure: impl AsyncFn() -> Result<(), RequestError>) -> Infallible {
    let mut errors = Deduper::default();
    loop {
        let outcome = ensure().await;
        let pause = if outcome.is_ok() { RECHECK } else { RETRY };
        let failures = match outcome {
            Ok(()) => Vec::new(),
            // A conflict means that another replica was quicker.
            Err(error) if error.code == Some(CONFLICT) => Vec::new(),
            Err(error) => vec![error.to_string()],
        };
        for error in errors.fresh(&(), failures) {
            tracing::warn!("{error}");
        }
        tokio::time::sleep(pause).await;
    }
}
