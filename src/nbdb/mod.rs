//! A client for OVN's northbound database that knows nothing of Kubernetes.
//!
//! A [`Replica`] keeps a [`Cache`] of typed rows in step with the server, and commits [`Changes`]
//! under a token that fences every earlier writer of the same program.
//!
//! This attaches a load balancer to a switch, and sees it in the cache:
//!
//! ```
//! use ovn_nb_agent::nbdb::models::{LoadBalancer, LogicalSwitch};
//! use ovn_nb_agent::nbdb::{Changes, Notice, Options, Outcome, Replica, ColumnRef};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let start = "ovsdb-tool create db /usr/share/ovn/ovn-nb.ovsschema &&
//! #     ovsdb-tool transact db \"$0\" && exec ovsdb-server db --remote punix:$PWD/nb --unixctl $PWD/ctl";
//! # let switch = r#"["OVN_Northbound", {"op": "insert", "table": "Logical_Switch", "row": {"name": "n1"}}]"#;
//! # let mut server = tokio::process::Command::new("sh");
//! # let mut server = server.args(["-c", start, switch]).current_dir(&folder).kill_on_drop(true).spawn()?;
//! # let remote = format!("unix:{}/nb", folder.path().display());
//! let mut nb = Replica::connect(Options::for_program("my-tool", vec![remote.parse()?]));
//! while !matches!(nb.notice().await, Notice::Connected { .. }) {
//! #   assert!(server.try_wait()?.is_none(), "cannot start ovsdb-server; run the tests through make");
//!     eprintln!("waiting for {remote}");
//! }
//! assert!(matches!(nb.take_token().await, Outcome::Committed));
//!
//! let (switch, _) = nb.cache().switches.named("n1").ok_or("there is no switch n1")?;
//! let mut row = LoadBalancer::default();
//! row.name = "web".into();
//! row.vips = [("10.96.0.10:80", "10.244.1.3:8080")].into_iter().collect();
//! let mut changes = Changes::default();
//! let web = changes.insert(row);
//! changes.attach(ColumnRef::of::<LogicalSwitch>(switch, "load_balancer"), web);
//! assert!(matches!(nb.commit(changes).await, Outcome::Committed));
//!
//! // The cache moves only as notices are read.
//! while nb.waiting_notice().is_some() {}
//! assert_eq!(nb.cache().parents(web), [switch]);
//! # Ok(())
//! # }
//! ```

mod cache;
mod connection;
pub(crate) mod diff;
mod error;
mod frame;
mod label;
mod lock;
mod member;
mod message;
mod model;
pub mod models;
mod operation;
mod owner;
mod remote;
mod replica;
mod schema;
mod session;
mod table;
mod tls;
mod transaction;
mod value;
mod vip;

pub use cache::{Cache, Touched};
pub use error::{Error, OperationError};
pub use model::{Columns, Model};
pub use operation::{Changes, ColumnRef, Condition, Members, Operation};
pub use owner::Owner;
pub use remote::Remote;
pub use replica::{Notice, Replica};
pub use session::Options;
pub use table::Table;
pub use tls::TlsFiles;
pub use transaction::Outcome;
pub use value::{Map, Set, SharedSet, Text, Uuid};

pub(crate) use owner::{GROUP_PREFIX, KIND_KEY};
pub(crate) use transaction::token_group;
pub(crate) use vip::Vip;

use model::DATABASE;
