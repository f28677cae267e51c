//! Keeps a monitor running on one of the servers, reconnecting for ever.

use std::convert::Infallible;
use std::time::Duration;

use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, sleep, timeout};

use super::connection::{Caller, Connection};
use super::lock::{self, Candidate, Request};
use super::member::{self, Membership};
use super::message::{LOCK_ID_PREFIX, MEMBER_ID, News, SNAPSHOT_ID};
use super::models::Updates;
use super::schema::Fit;
use super::{Condition, DATABASE, Error, Remote, Text, TlsFiles, Uuid};
use crate::base::timing::{Backoff, sleep_until_some};

/// A server is silent while it puts a snapshot together, which takes long on a large database.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(90);

/// How to connect, and what to monitor.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Options {
    /// The program's name, which names its locks and its token. Only replicas under the same name
    /// elect and fence one another.
    pub program: Text,
    /// The server, or the members of a cluster.
    pub remotes: Vec<Remote>,
    /// Needed for `ssl:` remotes.
    pub tls: Option<TlsFiles>,
    /// The silence after which the server is probed. After as much again it is given up.
    pub probe_interval: Duration,
    /// Whether to stand in line to be the one writer, which in a cluster needs the leader.
    pub elect_writer: bool,
    /// Whether to go to the front of that line on each connection.
    pub takes_over: bool,
    /// Limits a table to the rows that meet any of its conditions.
    pub conditions: Vec<(&'static str, Condition)>,
}

impl Options {
    /// Monitors every row of the modelled tables, and takes part in no election.
    pub fn for_program(program: &str, remotes: Vec<Remote>) -> Self {
        Self {
            program: program.into(),
            remotes,
            tls: None,
            probe_interval: Duration::from_secs(5),
            elect_writer: false,
            takes_over: false,
            conditions: Vec::new(),
        }
    }

    /// The same under the agent's own name. Taking the token then fences a running agent.
    pub fn new(remotes: Vec<Remote>) -> Self {
        Self::for_program(crate::base::AGENT, remotes)
    }
}

/// What the session tells the replica, in the server's order.
pub enum Event {
    Connected {
        remote: Remote,
        caller: Caller,
        fit: Fit,
        resumed: bool,
        rows: Box<Updates>,
    },
    Update(Box<Updates>),
    Writer(bool),
    Lost(Remote, Error),
    /// Every remote has been tried in vain.
    Unreachable(Vec<(Remote, Error)>),
}

pub struct Session {
    options: Options,
    events: UnboundedSender<Event>,
    membership: Membership,
    /// The last transaction that the cache has seen, and the monitor that it was seen through.
    resume: Option<(Uuid, Value)>,
}

impl Session {
    pub fn new(options: Options, events: UnboundedSender<Event>) -> Self {
        Self { options, events, membership: Membership::default(), resume: None }
    }

    pub async fn run(mut self) {
        let remotes = self.options.remotes.clone();
        let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
        let mut failures = Vec::new();
        for remote in remotes.iter().cycle() {
            match self.open(remote).await {
                Ok(connection) => {
                    let opened = Instant::now();
                    let Err(error) = self.follow(connection).await;
                    self.tell(Event::Lost(remote.clone(), error));
                    failures.clear();
                    match opened.elapsed() > self.options.probe_interval {
                        true => backoff.reset(),
                        false => sleep(backoff.next()).await,
                    }
                }
                Err(error) => failures.push((remote.clone(), error)),
            }
            if failures.len() == remotes.len() {
                self.tell(Event::Unreachable(std::mem::take(&mut failures)));
                sleep(backoff.next()).await;
            }
        }
    }

    /// Connects, checks the server and loads the snapshot.
    async fn open(&mut self, remote: &Remote) -> Result<Connection, Error> {
        let interval = self.options.probe_interval;
        let stream = timeout(interval, remote.connect(self.options.tls.as_ref())).await;
        let mut connection =
            Connection::new(stream.map_err(|_| Error::Silent(interval))??, interval);

        let databases: Vec<String> = connection.call("list_dbs", json!([])).await?;
        if !databases.iter().any(|name| name == DATABASE) {
            return Err(Error::WrongDatabase(databases.join(", ")));
        }
        connection.call::<IgnoredAny>("set_db_change_aware", json!([true])).await?;
        connection.send(MEMBER_ID, "monitor_cond", member::monitor_parameters());
        let first = connection.news().await?;
        self.hear(first)?;

        let fit = Fit::check(&connection.call("get_schema", json!([DATABASE])).await?)?;
        let monitor = fit.monitor_requests(&self.options.conditions);
        let since = self.resume.as_ref().filter(|(_, old)| *old == monitor).map(|(id, _)| *id);
        let parameters = json!([DATABASE, "nb", monitor, since.unwrap_or_default()]);
        connection.send(SNAPSHOT_ID, "monitor_cond_since", parameters);
        connection.timeout = SNAPSHOT_TIMEOUT.max(interval);
        loop {
            match connection.news().await? {
                News::Snapshot { resumed, transaction, rows } => {
                    self.resume = Some((transaction, monitor));
                    let (remote, caller) = (remote.clone(), connection.caller.clone());
                    self.tell(Event::Connected { remote, caller, fit, resumed, rows });
                    connection.timeout = interval;
                    return Ok(connection);
                }
                other => self.hear(other)?,
            }
        }
    }

    /// Passes on updates, and stands in line for the writer's lock, until the connection fails.
    async fn follow(&mut self, mut connection: Connection) -> Result<Infallible, Error> {
        let mut candidate = Candidate::Waiting;
        let mut requests = match (self.options.elect_writer, self.options.takes_over) {
            (false, _) => &[],
            (true, false) => lock::ENTER,
            (true, true) => lock::ENTER_FIRST,
        };
        loop {
            for &Request { method, lock, report } in std::mem::take(&mut requests) {
                let lock = lock::name(&self.options.program, lock);
                let id = if report { format!("{LOCK_ID_PREFIX}{lock}") } else { method.into() };
                connection.send(&id, method, json!([lock]));
            }
            let was_writer = candidate.is_writer();
            // A writer must beat however much news there is; a standby must read before it gives
            // up.
            let overdue = was_writer && candidate.deadline().is_some_and(|at| at <= Instant::now());
            tokio::select! {
                biased;
                news = connection.news(), if !overdue => match news? {
                    News::Locked(name) => {
                        requests = candidate.locked(lock::named(&name), Instant::now());
                    }
                    News::Queued(name) if lock::named(&name) == lock::WRITER && !was_writer => {
                        self.tell(Event::Writer(false));
                    }
                    News::Queued(_) => {}
                    News::Stolen(name) => requests = candidate.stolen(lock::named(&name)),
                    other => self.hear(other)?,
                },
                () = sleep_until_some(candidate.deadline()) => {
                    requests = candidate.wake(Instant::now());
                }
            }
            if candidate.is_writer() != was_writer {
                self.tell(Event::Writer(candidate.is_writer()));
            }
        }
    }

    fn hear(&mut self, news: News) -> Result<(), Error> {
        match news {
            News::Member(updates) => {
                self.membership.apply(updates);
                self.membership.judge(self.options.elect_writer, Instant::now())
            }
            News::Update { transaction, rows } => {
                if let Some((last, _)) = &mut self.resume {
                    *last = transaction;
                }
                self.tell(Event::Update(rows));
                Ok(())
            }
            _ => Err(Error::Protocol("the server sent a message out of turn".into())),
        }
    }

    /// The task ends with its replica, so a closed channel needs no handling.
    fn tell(&self, event: Event) {
        self.events.send(event).ok();
    }
}
