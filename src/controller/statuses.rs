//! Writes MetalLB's status objects while this replica leads.
//!
//! There may be many thousands, so they have watches and requests of their own, and hold up no failover.

use std::cell::RefCell;
use std::convert::Infallible;
use std::time::Duration;

use futures::StreamExt;
use itertools::chain;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use crate::cluster::Informer;
use crate::kube::{Client, Collection, Delta, Reflector, RequestError, Store, api_resource};
use crate::pools::api::metallb::frr::MANAGED;
use crate::pools::api::metallb::status::{
    ConfigurationState, ServiceBgpStatus, ServiceL2Status, StatusKind,
};
use crate::pools::statuses::{Statuses, StatusesByName, labels_for};
use crate::settings::Settings;
use crate::util::{Deduper, Name};

/// The least time between two rounds. It also lets a watch show the last round's writes.
const MIN_PAUSE: Duration = Duration::from_secs(1);
/// Working out the statuses looks at every pool user, so the pause is also this many times as long as that took.
const PAUSE_RATIO: u32 = 20;
const RETRY_AFTER: Duration = Duration::from_secs(10);
const MAX_IN_FLIGHT: usize = 4;

/// `None` until the statuses have been worked out for the first time.
type Desired = watch::Receiver<Option<Statuses>>;

/// Runs until dropped. `namespace` is MetalLB's.
pub async fn run(
    client: &Client,
    informer: &Informer,
    settings: &Settings,
    namespace: &str,
    mut is_leading: watch::Receiver<bool>,
) -> Infallible {
    loop {
        is_leading.wait_for(|&is_leading| is_leading).await.ok();
        let (sender, desired) = watch::channel(None);
        tokio::select! {
            never = decide(informer, settings, sender) => return never,
            never = keep::<ServiceL2Status>(client, namespace, desired.clone(), |all| &all.l2) => return never,
            never = keep::<ServiceBgpStatus>(client, namespace, desired.clone(), |all| &all.bgp) => return never,
            never = keep::<ConfigurationState>(client, namespace, desired, |all| &all.configuration) => return never,
            Ok(_) = is_leading.wait_for(|&is_leading| !is_leading) => {}
        }
    }
}

async fn decide(
    informer: &Informer,
    settings: &Settings,
    desired: watch::Sender<Option<Statuses>>,
) -> Infallible {
    let subscription = informer.subscribe();
    informer.until(|_| informer.watches().have_loaded_bgp()).await;
    let mut was_cut_short = false;
    loop {
        let start = Instant::now();
        let statuses = Statuses::new(&informer.state(), settings);
        if statuses.is_cut_short && !was_cut_short {
            warn!("only {} ServiceBGPStatus objects are written", statuses.bgp.len());
        }
        was_cut_short = statuses.is_cut_short;
        if desired.borrow().as_ref() != Some(&statuses) {
            desired.send_replace(Some(statuses));
        }
        sleep(MIN_PAUSE.max(start.elapsed() * PAUSE_RATIO)).await;
        loop {
            let changed = subscription.take();
            if changed.pools || changed.nodes || changed.liveness {
                break;
            }
            subscription.wait().await;
        }
    }
}

/// Keeps the objects of one kind as they are desired. A kind that the cluster lacks is left out.
async fn keep<K: StatusKind>(
    client: &Client,
    namespace: &str,
    mut desired: Desired,
    of_kind: fn(&Statuses) -> &StatusesByName,
) -> Infallible {
    let (sender, mut events) = mpsc::unbounded_channel();
    let (_renewal, renewals) = watch::channel(());
    let connection = client.observed(|| ());
    let labels = K::LABELLED.map(String::from);
    let reflector =
        Reflector::<K>::new(client.clone(), connection, Some(namespace.into()), labels, renewals);
    let _watch = AbortOnDropHandle::new(tokio::spawn(reflector.run(move |event| {
        sender.send(event).ok();
    })));

    let collection = client.namespaced(namespace, &api_resource::<K>());
    let mut present = Store::<K>::default();
    let mut is_listed = false;
    let mut errors = Deduper::default();
    loop {
        while let Ok(event) = events.try_recv() {
            is_listed |= take_in(event, &mut present);
        }
        let writes = match &*desired.borrow_and_update() {
            Some(statuses) if is_listed => writes(of_kind(statuses), &present, namespace),
            _ => Vec::new(),
        };
        if writes.is_empty() {
            tokio::select! {
                Ok(()) = desired.changed() => {}
                Some(event) = events.recv() => is_listed |= take_in(event, &mut present),
            }
            sleep(MIN_PAUSE).await;
            continue;
        }
        let first_failure = RefCell::new(None);
        let send = async |write| {
            if let Err(error) = send::<K>(&collection, write).await {
                first_failure.borrow_mut().get_or_insert(error.to_string());
            }
        };
        futures::stream::iter(writes).for_each_concurrent(MAX_IN_FLIGHT, send).await;
        let failures = Vec::from_iter(first_failure.take());
        let pause = if failures.is_empty() { MIN_PAUSE } else { RETRY_AFTER };
        for failure in errors.fresh(&(), failures) {
            warn!("{failure}");
        }
        sleep(pause).await;
    }
}

/// Takes in a watch event, and says whether it was a list.
fn take_in<K: StatusKind>(event: Result<Delta<K>, RequestError>, present: &mut Store<K>) -> bool {
    match event {
        Ok(delta) => {
            let is_list = matches!(delta, Delta::Listed { .. });
            present.take_in(delta);
            is_list
        }
        Err(error) => {
            warn!("{error}");
            false
        }
    }
}

enum Write {
    Put { name: Name, status: String },
    Delete(Name),
}

/// Deletions go first, so that an address that has moved never shows two announcers.
fn writes<K: StatusKind>(
    desired: &StatusesByName,
    present: &Store<K>,
    namespace: &str,
) -> Vec<Write> {
    let obsolete = present.names().filter(|name| !desired.contains_key(&name.name));
    let mut writes: Vec<_> = obsolete.cloned().map(Write::Delete).collect();
    for (name, status) in desired {
        let name = Name::new(namespace, name);
        if present.get(&name).map(K::status) != Some(status) {
            writes.push(Write::Put { name, status: status.clone() });
        }
    }
    writes
}

async fn send<K: StatusKind>(
    collection: &Collection<'_>,
    write: Write,
) -> Result<(), RequestError> {
    let (name, status) = match write {
        Write::Delete(name) => return collection.delete(&name.name).await,
        Write::Put { name, status } => (name.name, status),
    };
    let status: Value = serde_json::from_str(&status).unwrap_or_default();
    let labels: Value = chain(labels_for(&status), MANAGED.split_once('=')).collect();
    let mut object = json!({
        "apiVersion": api_resource::<K>().api_version,
        "kind": K::KIND,
        "metadata": {"name": name, "labels": labels},
    });
    collection.apply(&name, &object).await?;
    object["status"] = status;
    collection.apply_status(&name, &object).await
}
