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

use super::client::CONFLICT;
use super::{Client, RequestError};
use crate::util::timing::sleep_until_some;

const RESIGN_TIMEOUT: Duration = Duration::from_secs(1);
/// A leader asks for a Lease that lasts at least this many of its recent round trips.
const ROUND_TRIPS_PER_LEASE: u32 = 6;
/// An API server that takes longer than this for a request cannot have a leader.
const MAX_ROUND_TRIP: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct LeaseOptions {
    pub namespace: String,
    pub name: String,
    /// How long the others wait for a silent leader. A leader with a slow API server asks for more.
    pub duration: Duration,
}

/// A term that this agent leads. Nobody else can have begun a later term before `until`.
#[derive(Clone, Copy)]
struct Tenure {
    term: i32,
    until: Instant,
}

/// Contends on a thread of its own, so that a renewal never waits for a decision. It gives the
/// Lease up when it is dropped.
pub struct Leadership {
    // The thread ends once this receiver is dropped, so the receiver must be the first field.
    tenure: watch::Receiver<Option<Tenure>>,
    _thread: JoinOnDrop,
}

struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            thread.join().ok();
        }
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
            let duration = options.duration;
            let store = Remote { client, api, options };
            runtime.block_on(Contender::new(store, identity, duration).run(sender));
        });
        Ok(Self { tenure, _thread: JoinOnDrop(Some(thread)) })
    }

    /// The number of the present term, if this agent leads it. It is judged by the clock, so an
    /// agent that was paused knows at once.
    pub fn term(&self) -> Option<i32> {
        let tenure = *self.tenure.borrow();
        match tenure {
            Some(Tenure { term, until }) if Instant::now() < until => Some(term),
            _ => None,
        }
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
    /// Returns the Lease, or a blank one with no version.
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

/// A version of the Lease, and when this agent first saw it. The clocks of others are never trusted.
struct Observation {
    version: Option<String>,
    since: Instant,
}

struct Contender<S> {
    store: S,
    identity: String,
    duration: Duration,
    observed: Option<Observation>,
    /// The Lease as this agent last wrote it.
    held: Option<Lease>,
    /// The longest recent round trip to the API server.
    round_trip: Duration,
}

impl<S: Store> Contender<S> {
    fn new(store: S, identity: String, duration: Duration) -> Self {
        Self { store, identity, duration, observed: None, held: None, round_trip: Duration::ZERO }
    }

    /// Contends until nobody listens, and then lets a standby lead at once. If that fails, the
    /// Lease runs out by itself.
    async fn run(mut self, tenure: watch::Sender<Option<Tenure>>) {
        tokio::select! {
            () = self.contend(&tenure) => {}
            () = tenure.closed() => {}
        }
        if let Some(mut lease) = self.held {
            lease.spec.get_or_insert_default().holder_identity = None;
            timeout(RESIGN_TIMEOUT, self.store.put(&lease)).await.ok();
        }
    }

    async fn contend(&mut self, tenure: &watch::Sender<Option<Tenure>>) {
        let mut last_error = None;
        loop {
            let started = Instant::now();
            let outcome = tokio::select! {
                outcome = self.attempt() => outcome,
                never = expire(tenure) => match never {},
            };
            match outcome {
                Ok(new_tenure) => {
                    last_error = None;
                    publish(tenure, new_tenure);
                }
                Err(error) if error.code == Some(CONFLICT) => self.held = None,
                Err(error) => {
                    if last_error.replace(error.code) != Some(error.code) {
                        warn!("{error}");
                    }
                }
            }
            let is_leading = tenure.borrow().is_some();
            let period = if is_leading { self.duration / 5 } else { self.duration / 10 };
            sleep(period.saturating_sub(started.elapsed())).await;
        }
    }

    /// Renews or takes the Lease if it can. A renewal is one request.
    async fn attempt(&mut self) -> Result<Option<Tenure>, RequestError> {
        let mut lease = match &self.held {
            Some(held) => held.clone(),
            None => self.timed(async |store| store.get().await).await?,
        };
        let unchanged_for = self.observe(lease.metadata.resource_version.clone());
        let old = lease.spec.take().unwrap_or_default();
        let holder = old.holder_identity.as_deref().filter(|holder| !holder.is_empty());
        let is_ours = holder == Some(&self.identity);
        let old_seconds = old.lease_duration_seconds.unwrap_or(0).unsigned_abs();
        let old_duration = Duration::from_secs(old_seconds.into());
        if !is_ours && holder.is_some() && unchanged_for < old_duration {
            return Ok(None);
        }
        let now = Some(MicroTime(Timestamp::now()));
        let old_term = old.lease_transitions.unwrap_or(0);
        let term = if is_ours { old_term } else { old_term.saturating_add(1) };
        let duration = self.desired_duration(if is_ours { old_duration } else { Duration::ZERO });
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(duration.as_secs_f64().ceil() as i32),
            acquire_time: if is_ours { old.acquire_time } else { now.clone() },
            renew_time: now,
            lease_transitions: Some(term),
            ..Default::default()
        });
        let sent = Instant::now();
        let written = self.timed(async |store| store.put(&lease).await).await;
        // The Lease may have been deleted, or a write whose answer was lost may have landed.
        self.held = written.as_ref().ok().cloned();
        written?;
        Ok(Some(Tenure { term, until: sent + duration * 3 / 4 }))
    }

    /// Notes the Lease's version, and returns for how long it has had that version.
    fn observe(&mut self, version: Option<String>) -> Duration {
        self.observed.take_if(|observed| observed.version != version);
        let observed = self.observed.get_or_insert(Observation { version, since: Instant::now() });
        observed.since.elapsed()
    }

    /// The duration to ask for. It shrinks slowly, so that a renewal which lands unanswered cannot
    /// let a standby in before the tenure of the `present` duration has ended.
    fn desired_duration(&self, present: Duration) -> Duration {
        self.duration.max(self.round_trip * ROUND_TRIPS_PER_LEASE).max(present * 3 / 4)
    }

    /// Makes one request, and learns from it how slow the API server is.
    async fn timed(
        &mut self,
        request: impl AsyncFnOnce(&S) -> Result<Lease, RequestError>,
    ) -> Result<Lease, RequestError> {
        let limit = (self.round_trip * 2).min(MAX_ROUND_TRIP).max(self.duration / 2);
        let started = Instant::now();
        let outcome = timeout(limit, request(&self.store)).await;
        self.round_trip = started.elapsed().max(self.round_trip / 2);
        outcome.unwrap_or_else(|_| {
            let message = format!(
                "cannot hold the Lease, because the API server did not answer within {limit:.1?}"
            );
            Err(RequestError { message, ..RequestError::default() })
        })
    }
}

/// Publishes the new tenure, and logs if the leadership has begun or ended.
fn publish(tenure: &watch::Sender<Option<Tenure>>, new: Option<Tenure>) {
    match (tenure.send_replace(new), new) {
        (None, Some(_)) => info!("this agent now leads the cluster role"),
        (Some(_), None) => warn!("this agent no longer leads the cluster role"),
        _ => {}
    }
}

/// Ends the tenure on time, even while a request hangs.
async fn expire(tenure: &watch::Sender<Option<Tenure>>) -> std::convert::Infallible {
    loop {
        let end = tenure.borrow().map(|tenure| tenure.until);
        sleep_until_some(end).await;
        publish(tenure, None);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;

    const DURATION: Duration = Duration::from_secs(5);

    const HANGS: Duration = Duration::from_secs(86_400);

    /// One agent's way to a Lease in memory.
    struct Link<'a> {
        lease: &'a RefCell<Lease>,
        delay: &'a Cell<Duration>,
    }

    impl Store for Link<'_> {
        async fn get(&self) -> Result<Lease, RequestError> {
            sleep(self.delay.get()).await;
            Ok(self.lease.borrow().clone())
        }

        async fn put(&self, lease: &Lease) -> Result<Lease, RequestError> {
            sleep(self.delay.get()).await;
            let mut stored = self.lease.borrow_mut();
            if stored.metadata.resource_version != lease.metadata.resource_version {
                return Err(RequestError { code: Some(409), ..Default::default() });
            }
            *stored = lease.clone();
            stored.metadata.resource_version = Some(fastrand::u64(..).to_string());
            Ok(stored.clone())
        }
    }

    fn contend<'a>(
        lease: &'a RefCell<Lease>,
        delay: &'a Cell<Duration>,
        identity: &str,
    ) -> (Leadership, impl Future<Output = ()>) {
        let (sender, tenure) = watch::channel(None);
        let running = Contender::new(Link { lease, delay }, identity.into(), DURATION).run(sender);
        (Leadership { tenure, _thread: JoinOnDrop(None) }, running)
    }

    #[tokio::test(start_paused = true)]
    async fn one_agent_leads_without_a_break_while_each_request_takes_seconds() {
        for seconds in [1, 3, 6] {
            let lease = RefCell::default();
            let delay = Cell::new(Duration::from_secs(seconds));
            let (first, first_runs) = contend(&lease, &delay, "a");
            let (second, second_runs) = contend(&lease, &delay, "b");
            let observe = async move {
                sleep(Duration::from_secs(30)).await;
                let terms = (first.term(), second.term());
                assert!(terms.0.is_some() != terms.1.is_some(), "{seconds} s: {terms:?}");
                for _ in 0..3000 {
                    sleep(Duration::from_millis(100)).await;
                    assert_eq!((first.term(), second.term()), terms, "{seconds} s");
                }
            };
            tokio::join!(first_runs, second_runs, observe);
        }
    }

    /// How long after the leader's `fault` the standby leads. It checks that both never do.
    async fn takeover(fault: impl FnOnce(&Cell<Duration>, &mut Option<Leadership>)) -> Duration {
        let lease = RefCell::default();
        let delays = [Cell::new(Duration::ZERO), Cell::new(Duration::from_millis(1))];
        let (leader, leading) = contend(&lease, &delays[0], "leader");
        let (standby, waiting) = contend(&lease, &delays[1], "standby");
        let observe = async {
            sleep(10 * DURATION).await;
            assert_eq!((leader.term(), standby.term()), (Some(1), None));
            let mut leader = Some(leader);
            let start = Instant::now();
            fault(&delays[0], &mut leader);
            while standby.term().is_none() {
                assert!(start.elapsed() < 10 * DURATION);
                sleep(Duration::from_millis(10)).await;
            }
            assert_eq!((leader.and_then(|leader| leader.term()), standby.term()), (None, Some(2)));
            drop(standby);
            start.elapsed()
        };
        let ((), (), took) = tokio::join!(leading, waiting, observe);
        took
    }

    #[tokio::test(start_paused = true)]
    async fn a_leader_that_is_cut_off_has_stepped_down_when_the_standby_takes_over() {
        let took = takeover(|delay, _| delay.set(HANGS)).await;
        assert!((DURATION * 4 / 5..DURATION * 5 / 4).contains(&took), "{took:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_leader_that_stops_hands_over_at_the_standbys_next_look() {
        let took = takeover(|_, leader| *leader = None).await;
        assert!(took < DURATION / 8, "{took:?}");
    }
}
