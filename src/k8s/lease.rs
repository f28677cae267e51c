//! Leader election through a Lease.

use std::thread::JoinHandle;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, ObjectMeta, PostParams};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::{Client, RequestError};

const RESIGN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct LeaseOptions {
    pub namespace: String,
    pub name: String,
    /// How long the others wait for a silent leader.
    pub duration: Duration,
}

/// A term's number, and until when nobody else can have begun a later one.
type Tenure = Option<(i32, Instant)>;

/// Contends on a thread of its own, so that a renewal never waits for a decision. It gives the
/// Lease up when it is dropped.
pub struct Leadership {
    // The thread ends once this is gone, so it comes first.
    tenure: watch::Receiver<Tenure>,
    _thread: JoinOnDrop,
}

struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        self.0.take().map(JoinHandle::join);
    }
}

impl Leadership {
    pub fn contend(client: &Client, options: LeaseOptions) -> anyhow::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let client = {
            let _context = runtime.enter();
            client.duplicate()?
        };
        let host = nix::unistd::gethostname().unwrap_or_default();
        let identity = format!("{}_{:08x}", host.to_string_lossy(), fastrand::u32(..));
        let (sender, tenure) = watch::channel(None);
        let thread = std::thread::spawn(move || {
            let api = Api::namespaced(client.inner.clone(), &options.namespace);
            let (duration, store) = (options.duration, Remote { client, api, options });
            runtime.block_on(Contender::new(store, identity, duration).run(sender));
        });
        Ok(Self { tenure, _thread: JoinOnDrop(Some(thread)) })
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

/// Where the Lease is kept.
trait Store {
    /// The Lease, or a blank one with no version.
    async fn get(&self) -> Result<Lease, RequestError>;
    /// Fails with 409 unless the version is the present one.
    async fn put(&self, lease: &Lease) -> Result<Lease, RequestError>;
}

struct Remote {
    client: Client,
    api: Api<Lease>,
    options: LeaseOptions,
}

impl Remote {
    fn explain(&self, error: kube::Error) -> RequestError {
        let LeaseOptions { namespace, name, .. } = &self.options;
        self.client.explain(&format!("hold the Lease {namespace}/{name}"), &error)
    }
}

impl Store for Remote {
    async fn get(&self) -> Result<Lease, RequestError> {
        let name = &self.options.name;
        let metadata = ObjectMeta { name: Some(name.clone()), ..Default::default() };
        let found = self.api.get_opt(name).await.map_err(|error| self.explain(error))?;
        Ok(found.unwrap_or(Lease { metadata, spec: None }))
    }

    async fn put(&self, lease: &Lease) -> Result<Lease, RequestError> {
        let written = match lease.metadata.resource_version {
            Some(_) => self.api.replace(&self.options.name, &PostParams::default(), lease).await,
            None => self.api.create(&PostParams::default(), lease).await,
        };
        written.map_err(|error| self.explain(error))
    }
}

struct Contender<S> {
    store: S,
    identity: String,
    duration: Duration,
    /// The Lease's version, and since when it has stood. Others' clocks are never trusted.
    seen: Option<(Option<String>, Instant)>,
    /// The Lease as this agent last wrote it.
    held: Option<Lease>,
}

impl<S: Store> Contender<S> {
    fn new(store: S, identity: String, duration: Duration) -> Self {
        Self { store, identity, duration, seen: None, held: None }
    }

    /// Contends until nobody listens, and then lets a standby lead at once. If that fails, the
    /// Lease runs out by itself.
    async fn run(mut self, tenure: watch::Sender<Tenure>) {
        tokio::select! {
            () = self.contend(&tenure) => {}
            () = tenure.closed() => {}
        }
        if let Some(mut lease) = self.held {
            lease.spec.get_or_insert_default().holder_identity = None;
            timeout(RESIGN_TIMEOUT, self.store.put(&lease)).await.ok();
        }
    }

    async fn contend(&mut self, tenure: &watch::Sender<Tenure>) {
        let (duration, mut last_error) = (self.duration, None);
        loop {
            let started = Instant::now();
            let was_leading = tenure.borrow().is_some();
            match timeout(duration / 2, self.attempt()).await {
                Ok(Ok(term)) => {
                    last_error = None;
                    tenure.send_replace(term.map(|term| (term, started + duration * 3 / 4)));
                }
                Ok(Err(error)) if error.code != Some(409) && last_error != Some(error.code) => {
                    last_error = Some(error.code);
                    warn!("{error}");
                }
                Ok(Err(_)) | Err(_) => {}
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
    async fn attempt(&mut self) -> Result<Option<i32>, RequestError> {
        let mut lease = self.store.get().await?;
        let (version, old) =
            (lease.metadata.resource_version.clone(), lease.spec.take().unwrap_or_default());
        self.seen.take_if(|(seen, _)| *seen != version);
        let standing = self.seen.get_or_insert((version, Instant::now())).1.elapsed();
        let holder = old.holder_identity.as_deref().filter(|holder| !holder.is_empty());
        let ours = holder == Some(&self.identity);
        let lasts =
            Duration::from_secs(old.lease_duration_seconds.unwrap_or(0).unsigned_abs().into());
        if !ours && holder.is_some() && standing < lasts {
            self.held = None;
            return Ok(None);
        }
        let now = Some(MicroTime(Timestamp::now()));
        let term = old.lease_transitions.unwrap_or(0).saturating_add((!ours).into());
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(self.duration.as_secs_f64().ceil() as i32),
            acquire_time: if ours { old.acquire_time } else { now.clone() },
            renew_time: now,
            lease_transitions: Some(term),
            ..Default::default()
        });
        self.held = Some(self.store.put(&lease).await?);
        Ok(Some(term))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;

    const DURATION: Duration = Duration::from_secs(5);

    /// One agent's way to a Lease in memory.
    struct Link<'a> {
        lease: &'a RefCell<Lease>,
        hangs: &'a Cell<bool>,
    }

    impl Store for Link<'_> {
        async fn get(&self) -> Result<Lease, RequestError> {
            if self.hangs.get() {
                std::future::pending::<()>().await;
            }
            Ok(self.lease.borrow().clone())
        }

        async fn put(&self, lease: &Lease) -> Result<Lease, RequestError> {
            let mut stored = self.lease.borrow_mut();
            if stored.metadata.resource_version != lease.metadata.resource_version {
                return Err(RequestError { code: Some(409), ..Default::default() });
            }
            *stored = lease.clone();
            stored.metadata.resource_version = Some(fastrand::u64(..).to_string());
            Ok(stored.clone())
        }
    }

    /// How long after the leader's `fault` the standby leads. It checks that both never do.
    async fn takeover(fault: impl FnOnce(&Cell<bool>, &mut Option<Leadership>)) -> Duration {
        let (lease, hangs) = (RefCell::default(), [Cell::new(false), Cell::new(false)]);
        let contend = |at: usize| {
            let (sender, tenure) = watch::channel(None);
            let link = Link { lease: &lease, hangs: &hangs[at] };
            let running = Contender::new(link, at.to_string(), DURATION).run(sender);
            (Leadership { tenure, _thread: JoinOnDrop(None) }, running)
        };
        let ((leader, leading), (standby, waiting)) = (contend(0), contend(1));
        let observe = async {
            sleep(10 * DURATION).await;
            assert_eq!((leader.term(), standby.term()), (Some(1), None));
            let (mut leader, start) = (Some(leader), Instant::now());
            fault(&hangs[0], &mut leader);
            while standby.term().is_none() {
                assert!(start.elapsed() < 10 * DURATION);
                sleep(Duration::from_millis(10)).await;
            }
            assert_eq!((leader.and_then(|it| it.term()), standby.term()), (None, Some(2)));
            drop(standby);
            start.elapsed()
        };
        tokio::join!(leading, waiting, observe).2
    }

    #[tokio::test(start_paused = true)]
    async fn a_leader_that_is_cut_off_has_stepped_down_when_the_standby_takes_over() {
        let took = takeover(|hangs, _| hangs.set(true)).await;
        assert!((DURATION * 4 / 5..DURATION * 5 / 4).contains(&took), "{took:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_leader_that_stops_hands_over_at_the_standbys_next_look() {
        let took = takeover(|_, leader| *leader = None).await;
        assert!(took < DURATION / 8, "{took:?}");
    }
}
