//! Keeps a monitor running on one of the servers, reconnecting for ever.

use std::convert::Infallible;
use std::time::Duration;

use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::connection::{Caller, Connection};
use super::lock::{self, Candidate, Request};
use super::member::{self, Membership};
use super::message::{LOCK_ID_PREFIX, MEMBER_ID, SNAPSHOT_ID, WatchItem};
use super::models::Updates;
use super::schema::Fit;
use super::{Condition, DATABASE, Error, Remote, Text, TlsFiles, Uuid};
use crate::util::timing::Backoff;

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
    /// Whether to take part in the election of the one writer. In a cluster, that needs a connection to the leader.
    pub elect_writer: bool,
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
            conditions: Vec::new(),
        }
    }

    /// Like [`Self::for_program`], under the agent's own name. Taking the token then fences a running agent.
    pub fn new(remotes: Vec<Remote>) -> Self {
        Self::for_program(crate::util::AGENT, remotes)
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
    resume: Option<ResumePoint>,
}

/// Where a new connection can take up the monitor, so that the server sends only what changed meanwhile.
struct ResumePoint {
    /// The last transaction that the cache has seen.
    transaction: Uuid,
    /// The monitor requests through which the cache saw it. A monitor with other requests must start over.
    monitor: Value,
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
                    if opened.elapsed() > self.options.probe_interval {
                        backoff.reset();
                    } else {
                        sleep(backoff.next()).await;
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
        let stream = stream.map_err(|_| Error::Silent(interval))??;
        let mut connection = Connection::new(stream, interval);

        let databases: Vec<String> = connection.call("list_dbs", json!([])).await?;
        if !databases.iter().any(|name| name == DATABASE) {
            return Err(Error::WrongDatabase(databases.join(", ")));
        }
        connection.call::<IgnoredAny>("set_db_change_aware", json!([true])).await?;
        connection.send(MEMBER_ID, "monitor_cond", member::monitor_parameters());
        let first = connection.next_item().await?;
        self.handle(first)?;

        let fit = Fit::check(&connection.call("get_schema", json!([DATABASE])).await?)?;
        let monitor = fit.monitor_requests(&self.options.conditions);
        let since = match &self.resume {
            Some(resume) if resume.monitor == monitor => resume.transaction,
            _ => Uuid::nil(),
        };
        let parameters = json!([DATABASE, "nb", monitor, since]);
        connection.send(SNAPSHOT_ID, "monitor_cond_since", parameters);
        connection.timeout = SNAPSHOT_TIMEOUT.max(interval);
        loop {
            match connection.next_item().await? {
                WatchItem::Snapshot { resumed, transaction, rows } => {
                    self.resume = Some(ResumePoint { transaction, monitor });
                    let remote = remote.clone();
                    let caller = connection.caller.clone();
                    self.tell(Event::Connected { remote, caller, fit, resumed, rows });
                    connection.timeout = interval;
                    return Ok(connection);
                }
                other => self.handle(other)?,
            }
        }
    }

    /// Passes on updates, and takes part in the writer's election, until the connection fails.
    async fn follow(&mut self, mut connection: Connection) -> Result<Infallible, Error> {
        let mut candidate = Candidate::waiting(Instant::now());
        let mut requests = if self.options.elect_writer { lock::ENTER } else { &[] };
        loop {
            for &Request { method, lock, reports_grant } in std::mem::take(&mut requests) {
                let lock = lock::name(&self.options.program, lock);
                let id =
                    if reports_grant { format!("{LOCK_ID_PREFIX}{lock}") } else { method.into() };
                connection.send(&id, method, json!([lock]));
            }
            let was_writer = candidate.is_writer();
            // A writer must send its pulse however many updates are waiting. A standby must read them all before it
            // takes over, because a pulse may be among them.
            let overdue = was_writer && candidate.deadline() <= Instant::now();
            tokio::select! {
                biased;
                item = connection.next_item(), if !overdue => match item? {
                    WatchItem::Locked(name) => {
                        requests = candidate.locked(lock::from_server_name(&name), Instant::now());
                    }
                    WatchItem::Queued(name) => {
                        let lock = lock::from_server_name(&name);
                        if lock == lock::WRITER && !was_writer {
                            self.tell(Event::Writer(false));
                        }
                        requests = candidate.queued(lock, Instant::now());
                    }
                    WatchItem::Stolen(name) => {
                        requests = candidate.stolen(lock::from_server_name(&name), Instant::now());
                    }
                    other => self.handle(other)?,
                },
                () = sleep_until(candidate.deadline()), if self.options.elect_writer => {
                    requests = candidate.wake(Instant::now());
                }
            }
            if candidate.is_writer() != was_writer {
                self.tell(Event::Writer(candidate.is_writer()));
            }
        }
    }

    fn handle(&mut self, item: WatchItem) -> Result<(), Error> {
        match item {
            WatchItem::Member(updates) => {
                self.membership.apply(updates);
                self.membership.judge(self.options.elect_writer, Instant::now())
            }
            WatchItem::Update { transaction, rows } => {
                if let Some(resume) = &mut self.resume {
                    resume.transaction = transaction;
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
