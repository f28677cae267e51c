//! Hears the packets for idled Services on a node, and asks for their pods.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::cluster::{Informer, State};
use crate::kube::{IfRecorded, ObjectEvent, Recorder};
use crate::misses::bridge::{Connection, Message, connect, receive};
use crate::topology::stored::{WAKE_ACL_PREFIX, wake_acl};
use crate::util::{Deduper, Text};

const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A node asks for one Service's pods at most this often.
const REQUEST_INTERVAL: Duration = Duration::from_secs(5);

/// Runs until dropped. It is connected to the bridge at `socket` only while some Service is idled.
pub async fn run(socket: &Path, informer: &Informer, recorder: &Recorder) -> Infallible {
    let any_is_idling = |state: &State| state.idling().next().is_some();
    loop {
        informer.until(any_is_idling).await;
        tokio::select! {
            never = listen(socket, informer, recorder) => return never,
            () = informer.until(|state| !any_is_idling(state)) => {}
        }
    }
}

async fn listen(socket: &Path, informer: &Informer, recorder: &Recorder) -> Infallible {
    let mut errors = Deduper::default();
    loop {
        let Err(error) = match connect(socket).await {
            Ok(connection) => serve(connection, informer, recorder).await,
            Err(error) => Err(error),
        };
        for error in errors.fresh(&(), vec![format!("{error:#}")]) {
            warn!("cannot listen on {}, so no idled Service wakes: {error}", socket.display());
        }
        sleep(RETRY_AFTER).await;
    }
}

async fn serve(
    mut connection: Connection,
    informer: &Informer,
    recorder: &Recorder,
) -> anyhow::Result<Infallible> {
    let mut last_requests = HashMap::<Text, Instant>::new();
    loop {
        let acl = match receive(&mut connection).await? {
            Message::Logged { acl, .. } if acl.starts_with(WAKE_ACL_PREFIX.as_bytes()) => {
                Text::from_utf8_lossy(&acl)
            }
            Message::EchoRequest(reply) => {
                connection.get_mut().write_all(&reply).await?;
                continue;
            }
            _ => continue,
        };
        last_requests.retain(|_, asked| asked.elapsed() < REQUEST_INTERVAL);
        if last_requests.contains_key(&acl) {
            continue;
        }
        if let Some(event) = need_pods(&acl, &informer.state()) {
            event.log();
            recorder.record(event, IfRecorded::CountRepeat);
            last_requests.insert(acl, Instant::now());
        }
    }
}

/// The Event on which OpenShift's unidling controller acts, as ovnkube's `handleLbEmptyBackendsEvent` records it.
fn need_pods(acl: &str, state: &State) -> Option<ObjectEvent> {
    let (name, _) = state.idling().find(|(name, _)| wake_acl(name) == acl)?;
    let message = format_args!("The service {} needs pods", name.name);
    Some(ObjectEvent::normal(name, state, "NeedPods", message))
}
