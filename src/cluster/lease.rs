//! Leader election through a Lease.

use std::sync::Mutex;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, ObjectMeta, PostParams};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::Client;

#[derive(Clone)]
pub struct LeaseOptions {
    pub namespace: String,
    pub name: String,
    /// How long the others wait for a silent leader.
    pub duration: Duration,
    pub held: std::sync::Arc<Held>,
}

/// The Lease as this agent last wrote it, kept so that it can be given up on the way out.
#[derive(Default)]
pub struct Held(Mutex<Option<(Api<Lease>, Lease)>>);

impl Held {
    fn swap(&self, new: Option<(Api<Lease>, Lease)>) -> Option<(Api<Lease>, Lease)> {
        std::mem::replace(&mut *self.0.lock().ok()?, new)
    }

    /// Lets a standby lead at once. If this fails, the Lease runs out by itself.
    pub async fn resign(&self) {
        let Some((api, mut lease)) = self.swap(None) else { return };
        lease.spec.get_or_insert_default().holder_identity = None;
        let name = lease.metadata.name.clone().unwrap_or_default();
        timeout(Duration::from_secs(1), api.replace(&name, &PostParams::default(), &lease))
            .await
            .ok();
    }
}

/// A term's number, and until when nobody else can have begun a later one.
type Tenure = Option<(i32, Instant)>;

pub struct Leadership {
    tenure: watch::Receiver<Tenure>,
    _task: AbortOnDropHandle<()>,
}

impl Leadership {
    pub fn contend(client: Client, options: LeaseOptions) -> Self {
        let (sender, tenure) = watch::channel(None);
        let api = Api::namespaced(client.inner.clone(), &options.namespace);
        let host = nix::unistd::gethostname().unwrap_or_default();
        let identity = format!("{}_{:08x}", host.to_string_lossy(), fastrand::u32(..));
        let contender = Contender { client, api, options, identity, seen: None };
        Self { tenure, _task: AbortOnDropHandle::new(tokio::spawn(contender.run(sender))) }
    }

    /// The number of the present term, if this agent leads it. It is judged by the clock, so an
    /// agent that was paused knows at once.
    pub fn term(&self) -> Option<i32> {
        self.tenure.borrow().filter(|(_, until)| Instant::now() < *until).map(|(term, _)| term)
    }

    /// Waits for the next renewal or loss.
    pub async fn changed(&mut self) {
        if self.tenure.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

struct Contender {
    client: Client,
    api: Api<Lease>,
    options: LeaseOptions,
    identity: String,
    /// The Lease's version, and since when it has stood. Others' clocks are never trusted.
    seen: Option<(Option<String>, Instant)>,
}

impl Contender {
    async fn run(mut self, tenure: watch::Sender<Tenure>) {
        let (duration, mut last_error) = (self.options.duration, None);
        loop {
            let started = Instant::now();
            let was_leading = tenure.borrow().is_some();
            match timeout(duration / 2, self.attempt()).await {
                Ok(Ok(term)) => {
                    last_error = None;
                    tenure.send_replace(term.map(|term| (term, started + duration * 3 / 4)));
                }
                Ok(Err(kube::Error::Api(status))) if status.code == 409 => {}
                Ok(Err(error)) => {
                    let LeaseOptions { namespace, name, .. } = &self.options;
                    let error =
                        self.client.explain(&format!("hold the Lease {namespace}/{name}"), &error);
                    if last_error.replace(error.code) != Some(error.code) {
                        warn!("{error}");
                    }
                }
                Err(_) => {}
            }
            tenure.send_if_modified(|tenure| {
                tenure.take_if(|(_, until)| *until <= Instant::now()).is_some()
            });
            let leading = tenure.borrow().is_some();
            match (was_leading, leading) {
                (false, true) => info!("this agent now leads the cluster role"),
                (true, false) => warn!("this agent no longer leads the cluster role"),
                _ => {}
            }
            sleep(if leading { duration / 5 } else { duration / 10 }).await;
        }
    }

    /// Renews or takes the Lease if it can, and returns the term.
    async fn attempt(&mut self) -> kube::Result<Option<i32>> {
        let name = &self.options.name;
        let blank = || Lease {
            metadata: ObjectMeta { name: Some(name.clone()), ..Default::default() },
            spec: None,
        };
        let mut lease = self.api.get_opt(name).await?.unwrap_or_else(blank);
        let (version, old) =
            (lease.metadata.resource_version.clone(), lease.spec.take().unwrap_or_default());
        self.seen.take_if(|(seen, _)| *seen != version);
        let standing = self.seen.get_or_insert((version.clone(), Instant::now())).1.elapsed();
        let holder = old.holder_identity.as_deref().filter(|holder| !holder.is_empty());
        let ours = holder == Some(&self.identity);
        let lasts =
            Duration::from_secs(old.lease_duration_seconds.unwrap_or(0).unsigned_abs().into());
        if !ours && holder.is_some() && standing < lasts {
            self.options.held.swap(None);
            return Ok(None);
        }
        let now = Some(MicroTime(Timestamp::now()));
        let term = old.lease_transitions.unwrap_or(0).saturating_add((!ours).into());
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(self.options.duration.as_secs_f64().ceil() as i32),
            acquire_time: if ours { old.acquire_time } else { now.clone() },
            renew_time: now,
            lease_transitions: Some(term),
            ..Default::default()
        });
        let written = match version {
            Some(_) => self.api.replace(name, &PostParams::default(), &lease).await?,
            None => self.api.create(&PostParams::default(), &lease).await?,
        };
        self.options.held.swap(Some((self.api.clone(), written)));
        Ok(Some(term))
    }
}
