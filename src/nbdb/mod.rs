//! A client for OVN's northbound database that knows nothing of Kubernetes.
//!
//! A [`Replica`] keeps a [`Cache`] of typed rows in step with the server, and commits [`Changes`]
//! under a token that fences every earlier writer.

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
pub use operation::{Changes, Condition, Members, Operation, Slot};
pub use owner::Owner;
pub use remote::Remote;
pub use replica::{Notice, Replica};
pub use session::Options;
pub use table::Table;
pub use tls::TlsFiles;
pub use transaction::Outcome;
pub use value::{Map, Set, Text, Uuid};

pub(crate) use owner::{GROUP_PREFIX, KIND_KEY};
pub(crate) use transaction::TOKEN_GROUP;
pub(crate) use vip::Vip;

/// The name under which a server offers the northbound database.
const DATABASE: &str = "OVN_Northbound";
