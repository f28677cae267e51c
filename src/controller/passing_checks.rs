//! Asks node agents whether they have their rules for a move.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, select_all};
use tokio::time::{sleep, timeout};
use tonic::Code;

use super::holds::Revisions;
use super::probe::check_health;
use crate::failover::drains::PASSING_CHECK;
use crate::util::Text;

/// A node agent answers a check only once it passes. After this time the leader connects again, in case the connection is lost.
const TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// One check for each node. Each ends with the revision that the node has confirmed.
#[derive(Default)]
pub struct PassingChecks(BTreeMap<Text, BoxFuture<'static, (Text, u64)>>);

impl PassingChecks {
    /// Asks exactly these nodes from now on. A check that is under way keeps its earlier revision.
    pub fn follow(&mut self, awaited: &Revisions, socket_of: impl Fn(&str) -> Option<SocketAddr>) {
        self.0.retain(|node, _| awaited.contains_key(node));
        for (node, &revision) in awaited {
            if !self.0.contains_key(node)
                && let Some(socket) = socket_of(node)
            {
                let confirmation = (node.clone(), revision);
                let check = until_confirmed(socket, revision).map(|()| confirmation);
                self.0.insert(node.clone(), check.boxed());
            }
        }
    }

    /// Waits until a node confirms a revision. Safe to cancel.
    pub async fn next(&mut self) -> (Text, u64) {
        if self.0.is_empty() {
            return std::future::pending().await;
        }
        let ((node, revision), ..) = select_all(self.0.values_mut()).await;
        self.0.remove(&node);
        (node, revision)
    }
}

async fn until_confirmed(node_agent: SocketAddr, revision: u64) {
    while !timeout(TIMEOUT, confirms(node_agent, revision)).await.unwrap_or(false) {
        sleep(RETRY_PAUSE).await;
    }
}

async fn confirms(node_agent: SocketAddr, revision: u64) -> bool {
    match check_health(node_agent, format!("{PASSING_CHECK}{revision}")).await {
        Ok(_) => true,
        // During an upgrade, an older node agent does not know the check. It has no rules for passing to wait for.
        Err(code) => code == Code::NotFound,
    }
}
