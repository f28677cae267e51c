//! Moves Services between ovnkube and the agent, by their label.

use std::fmt;
use std::time::Duration;

use itertools::Itertools;
use serde::Serialize;
use serde_json::json;
use tokio::time::MissedTickBehavior;

use crate::base::settings::Settings;
use crate::base::text::{Escaped, count};
use crate::base::{AGENT, Name};
use crate::k8s::{Client, PROXY_LABEL, Proxy, RequestError, State};
use crate::services::hand_over::{Verdict, verdict};

/// Services a second, unless the operator says otherwise.
pub const USUAL_RATE: u32 = 10;

#[derive(Debug, Serialize)]
pub struct Plan {
    #[serde(skip)]
    to: Proxy,
    pub moves: Vec<Move>,
    pub skipped: Vec<Skipped>,
    unchanged: usize,
}

#[derive(Debug, Serialize)]
pub struct Move {
    service: Name,
    /// What is different under the agent than under ovnkube.
    differences: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Skipped {
    service: Name,
    reason: String,
}

impl Plan {
    pub fn of<'a>(
        names: impl Iterator<Item = &'a Name>,
        to: Proxy,
        state: &State,
        settings: &Settings,
    ) -> Self {
        let mut plan = Self { to, moves: Vec::new(), skipped: Vec::new(), unchanged: 0 };
        for service in names.sorted().dedup().cloned() {
            match verdict(&service, to, state, settings) {
                Verdict::Go(differences) => plan.moves.push(Move { service, differences }),
                Verdict::Skip(reason) => plan.skipped.push(Skipped { service, reason }),
                Verdict::Done => plan.unchanged += 1,
            }
        }
        plan
    }

    /// Returns how many Services could not be labelled. One that is refused stops no other.
    pub async fn carry_out(&self, client: &Client, rate: u32, progress: impl Fn()) -> usize {
        let (mut pace, mut failures) = (tokio::time::interval(Duration::from_secs(1) / rate), 0);
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        for Move { service, .. } in &self.moves {
            pace.tick().await;
            if let Err(error) = relabel(client, service, self.to).await {
                tracing::error!(%service, "Service {service}: {error}");
                failures += 1;
            }
            progress();
        }
        failures
    }
}

/// Leaves alone a Service that another proxy has taken since the plan was made.
async fn relabel(
    client: &Client,
    Name { namespace, name }: &Name,
    to: Proxy,
) -> Result<(), RequestError> {
    let (path, mut tries) = (format!("/api/v1/namespaces/{namespace}/services/{name}"), 0..5);
    loop {
        let Some(service) = client.get(&path).await? else { return Ok(()) };
        let (metadata, wanted) = (&service["metadata"], (to == Proxy::Ours).then_some(AGENT));
        let label = metadata["labels"][PROXY_LABEL].as_str();
        if label == wanted || label.is_some_and(|proxy| proxy != AGENT) {
            return Ok(());
        }
        let patch = json!({"metadata": {"resourceVersion": metadata["resourceVersion"], "labels": {PROXY_LABEL: wanted}}});
        match client.patch(&path, &patch).await {
            Err(error) if error.code == Some(409) && tries.next().is_some() => {}
            outcome => return outcome,
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (tense, way) = if self.to == Proxy::Ours {
            ("from now on", "over")
        } else {
            ("no longer holds", "back")
        };
        for Move { service, differences } in &self.moves {
            differences
                .iter()
                .try_for_each(|it| writeln!(f, "{service}: {tense}: {}", Escaped(it)))?;
        }
        for Skipped { service, reason } in &self.skipped {
            writeln!(f, "{service}: skipped: {}", Escaped(reason))?;
        }
        let (moves, skipped, unchanged) =
            (count(self.moves.len(), "Service"), self.skipped.len(), self.unchanged);
        writeln!(f, "{moves} to hand {way}, {skipped} skipped, {unchanged} with nothing to do.")?;
        match self.moves.is_empty() {
            true => Ok(()),
            false => writeln!(f, "Open connections to them may be reset."),
        }
    }
}
