//! Hands over the Services that are created in some namespaces while the `cluster` role runs.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tracing::{info, warn};

use super::hand_over::{Plan, USUAL_RATE};
use crate::base::settings::Settings;
use crate::base::text::some_of;
use crate::base::{Deduper, Name, Text};
use crate::k8s::{Client, Informer, Installation, Proxy, RequestError, State, name_of};

const PAUSE: Duration = Duration::from_secs(1);

/// The new Services. Each waits once, so one that is handed back stays so.
struct Newcomers {
    since: i64,
    uids: HashMap<Name, Text>,
    waiting: BTreeSet<Name>,
}

impl Newcomers {
    fn observe<'a>(&mut self, names: impl Iterator<Item = &'a Name>, state: &State) {
        for name in names {
            let service = state.services.get(name).filter(|service| service.created >= self.since);
            let is_first_sight = match service.and(state.services.object(name)) {
                Some(object) => {
                    self.uids.insert(name.clone(), object.uid.clone()).as_ref() != Some(&object.uid)
                }
                None => self.uids.remove(name).is_some(),
            };
            if service.is_none_or(|service| service.proxy != Proxy::Default) {
                self.waiting.remove(name);
            } else if is_first_sight {
                self.waiting.insert(name.clone());
            }
        }
    }
}

/// Every replica does this, since labelling twice does no harm. `namespace` has the agent's pods.
pub async fn run(
    client: &Client,
    informer: &Informer,
    settings: &Settings,
    selector: &str,
    namespace: &str,
) -> Infallible {
    let (subscription, mut reported) = (informer.subscribe(), Deduper::default());
    let mut new = Newcomers {
        since: Timestamp::now().as_second(),
        uids: HashMap::new(),
        waiting: BTreeSet::new(),
    };
    informer.until(|_| true).await;
    {
        let state = informer.state();
        new.observe(state.services.names(), &state);
    }
    loop {
        new.observe(subscription.take().services.iter(), &informer.state());
        if new.waiting.is_empty() {
            subscription.wait().await;
            continue;
        }
        let obstacle = match hand_over(
            &mut new.waiting,
            client,
            informer,
            settings,
            selector,
            namespace,
        )
        .await
        {
            Ok(obstacle) => obstacle,
            Err(error) => Some(error.to_string()),
        };
        for why in reported.fresh(&(), obstacle.into_iter().collect()) {
            warn!("new Services stay with ovnkube for now: {why}");
        }
        tokio::time::sleep(PAUSE).await;
    }
}

/// Returns why those that are left in `waiting` must wait.
async fn hand_over(
    waiting: &mut BTreeSet<Name>,
    client: &Client,
    informer: &Informer,
    settings: &Settings,
    selector: &str,
    namespace: &str,
) -> Result<Option<String>, RequestError> {
    let selected = client.list("/api/v1/namespaces", selector).await?;
    let selected: BTreeSet<_> = selected.iter().map(|it| name_of(it).name).collect();
    waiting.retain(|name| selected.contains(&name.namespace));
    if waiting.is_empty() {
        return Ok(None);
    }
    let installation = Installation::of_chart(client, namespace).await?;
    // The nodes' agents are looked at again after each batch.
    let batch: Vec<_> = waiting.iter().take(5 * USUAL_RATE as usize).cloned().collect();
    let plan = {
        let state = informer.state();
        match &installation.unready_nodes(&state, false)[..] {
            [] => Plan::of(batch.iter(), Proxy::Ours, &state, settings),
            nodes => return Ok(Some(format!("no agent is ready on {}", some_of(nodes, 5)))),
        }
    };
    plan.to_string().lines().for_each(|line| info!("{line}"));
    if plan.carry_out(client, USUAL_RATE, || ()).await > 0 {
        return Ok(Some("some could not be labelled".into()));
    }
    batch.iter().for_each(|name| _ = waiting.remove(name));
    Ok(None)
}
