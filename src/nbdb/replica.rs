//! The cache together with the means to write. Users of this module start here.

use itertools::chain;
use serde_json::value::to_raw_value;
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio_util::task::AbortOnDropHandle;

use super::connection::Caller;
use super::models::{ChassisTemplateVar, LogicalRouterStaticRoute, Meter};
use super::session::{Event, Session};
use super::transaction::{OperationResult, Transaction};
use super::{
    Cache, Changes, Condition, DATABASE, Error, Options, Outcome, Remote, Text, Touched, Uuid,
};

const GLOBAL_TABLE: &str = "NB_Global";

/// What just happened to a [`Replica`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Notice {
    /// The cache has caught up with a server, and any row may have changed.
    Connected {
        /// The server.
        remote: Remote,
        /// Whether the server sent only what had changed.
        resumed: bool,
        /// What the server's schema lacks.
        notes: Vec<String>,
    },
    /// The cache changed.
    Changed(Touched),
    /// This replica became the elected writer, or found that another is.
    Writer(bool),
    /// The connection broke. The cache is stale until the next `Connected`.
    Lost(Remote, Error),
    /// No remote could be used; they will be tried again.
    Unreachable(Vec<(Remote, Error)>),
}

/// A cache of the northbound database that follows the server as its notices are read.
pub struct Replica {
    cache: Cache,
    events: UnboundedReceiver<Event>,
    caller: Option<Caller>,
    program: Text,
    needs_lock: bool,
    /// Whether this replica has the writer's lock. It is `None` until the server has said so on this connection.
    has_lock: Option<bool>,
    token: Option<Uuid>,
    bytes_sent: u64,
    _session: AbortOnDropHandle<()>,
}

impl Replica {
    /// Starts connecting in the background, on the current Tokio runtime.
    pub fn connect(options: Options) -> Self {
        let (sender, events) = unbounded_channel();
        Self {
            cache: Cache::default(),
            events,
            caller: None,
            program: options.program.clone(),
            needs_lock: options.elect_writer,
            has_lock: None,
            token: None,
            bytes_sent: 0,
            _session: AbortOnDropHandle::new(tokio::spawn(Session::new(options, sender).run())),
        }
    }

    /// The rows, as of the last notice read.
    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    /// Whether the cache follows a server.
    pub fn is_live(&self) -> bool {
        self.caller.is_some()
    }

    /// Whether the cache is live and, if there is an election, this replica has won it.
    pub fn may_write(&self) -> bool {
        self.is_live() && (self.has_lock == Some(true) || !self.needs_lock)
    }

    /// Whether the cache is live and another replica is the writer.
    pub fn is_standby(&self) -> bool {
        self.is_live() && self.has_lock == Some(false)
    }

    /// Whether this replica has taken the token on this connection, and not yet been fenced.
    pub fn has_token(&self) -> bool {
        self.token.is_some()
    }

    /// The size of all transactions sent so far.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    /// Waits for the next notice. Safe to cancel.
    pub async fn notice(&mut self) -> Notice {
        match self.events.recv().await {
            Some(event) => self.absorb(event),
            None => Notice::Unreachable(Vec::new()),
        }
    }

    /// A notice that is already waiting. Read them all between a commit and the next diff.
    pub fn waiting_notice(&mut self) -> Option<Notice> {
        let event = self.events.try_recv().ok()?;
        Some(self.absorb(event))
    }

    /// Fences every earlier writer. Their last writes may arrive with the reply, so diff again.
    pub async fn take_token(&mut self) -> Outcome {
        let token = Uuid::new_v4();
        let replacement = Transaction::replacing_token(&self.program, token, self.needs_lock);
        let outcome = self.transact(replacement).await;
        self.token = match outcome {
            Outcome::Committed => Some(token),
            Outcome::Refused(_) | Outcome::Fenced | Outcome::Unknown(_) => None,
        };
        outcome
    }

    /// Commits `changes` if this replica's token is still the latest.
    pub async fn commit(&mut self, changes: Changes) -> Outcome {
        match self.token {
            Some(token) => self.transact(Transaction::fenced(token, changes)).await,
            None => Outcome::Fenced,
        }
    }

    /// For each list of conditions, whether a row of `table` meets them all, be it monitored or
    /// not.
    pub async fn exist(&self, table: &str, tests: &[Vec<Condition>]) -> Result<Vec<bool>, Error> {
        let results = self.select(table, tests, &[]).await?;
        Ok(results.iter().map(|rows| !rows.is_empty()).collect())
    }

    /// For each list of conditions, some columns of the rows of `table` that meet them all, as the
    /// server spells them.
    pub async fn select(
        &self,
        table: &str,
        tests: &[Vec<Condition>],
        columns: &[&str],
    ) -> Result<Vec<Vec<Value>>, Error> {
        let mut parameters = vec![json!(DATABASE)];
        for test in tests {
            parameters
                .push(json!({"op": "select", "table": table, "where": test, "columns": columns}));
        }
        let caller = self.caller.as_ref().ok_or(Error::Closed)?;
        let results: Vec<OperationResult> =
            caller.call("transact", to_raw_value(&parameters)?).await?;
        Ok(results.into_iter().map(|result| result.rows).collect())
    }

    /// Raises `NB_Global.nb_cfg`, as `ovn-nbctl --wait` does, and gives its new value. The result is `None` if
    /// the database has no such row.
    pub async fn next_sequence(&self) -> Result<Option<i64>, Error> {
        let mutations = [("nb_cfg", "+=", 1)];
        let raise =
            json!({"op": "mutate", "table": GLOBAL_TABLE, "where": [], "mutations": mutations});
        self.read_sequence(Some(raise), "nb_cfg").await
    }

    /// The last value of [`Self::next_sequence`] up to which every ovn-controller has installed all changes.
    pub async fn installed_sequence(&self) -> Result<Option<i64>, Error> {
        self.read_sequence(None, "hv_cfg").await
    }

    async fn read_sequence(
        &self,
        before: Option<Value>,
        column: &str,
    ) -> Result<Option<i64>, Error> {
        let select =
            json!({"op": "select", "table": GLOBAL_TABLE, "where": [], "columns": [column]});
        let parameters = Vec::from_iter(chain!([json!(DATABASE)], before, [select]));
        let caller = self.caller.as_ref().ok_or(Error::Closed)?;
        let results: Vec<Value> = caller.call("transact", to_raw_value(&parameters)?).await?;
        Ok(results.last().and_then(|result| result["rows"][0][column].as_i64()))
    }

    async fn transact(&mut self, transaction: Result<Transaction, Error>) -> Outcome {
        let reply = async {
            let Transaction { parameters, reader } = transaction?;
            self.bytes_sent += parameters.get().len() as u64;
            let caller = self.caller.as_ref().ok_or(Error::Closed)?;
            Ok(reader.read(caller.call("transact", parameters).await?))
        };
        let outcome = reply.await.unwrap_or_else(Outcome::Unknown);
        match outcome {
            Outcome::Fenced => self.token = None,
            // Only a new connection and a new token can settle what became of the transaction.
            Outcome::Unknown(_) => self.disconnect(),
            Outcome::Committed | Outcome::Refused(_) => {}
        }
        outcome
    }

    fn disconnect(&mut self) {
        if let Some(caller) = self.caller.take() {
            caller.hang_up();
        }
        self.has_lock = None;
        self.token = None;
    }

    fn absorb(&mut self, event: Event) -> Notice {
        match event {
            Event::Connected { remote, caller, fit, resumed, rows } => {
                if !resumed {
                    self.cache = Cache::default();
                }
                self.cache.has_templates = fit.has::<ChassisTemplateVar>();
                self.cache.has_static_routes = fit.has::<LogicalRouterStaticRoute>();
                self.cache.has_meters = fit.has::<Meter>();
                self.cache.has_qos_marks = fit.has_qos_marks;
                self.cache.selection_fields = fit.selection_fields;
                self.cache.apply(*rows);
                self.caller = Some(caller);
                Notice::Connected { remote, resumed, notes: fit.notes }
            }
            Event::Update(rows) => Notice::Changed(self.cache.apply(*rows)),
            Event::Writer(elected) => {
                self.has_lock = Some(elected);
                self.token = None;
                Notice::Writer(elected)
            }
            Event::Lost(remote, error) => {
                self.disconnect();
                Notice::Lost(remote, error)
            }
            Event::Unreachable(failures) => Notice::Unreachable(failures),
        }
    }
}
