//! What can go wrong between the agent and the server.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

/// Why a connection could not be made or kept.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The socket failed.
    #[error("{0}; check the address, and that ovsdb-server listens there")]
    Io(#[from] std::io::Error),
    /// The server hung up.
    #[error("the server closed the connection")]
    Closed,
    /// The server did not answer in time.
    #[error("the server was silent for {0:?}")]
    Silent(Duration),
    /// The server sent something that is not OVSDB, or refused a request.
    #[error("{0}; check that the address is that of an OVSDB server, with the right scheme")]
    Protocol(String),
    /// A message passed the size limit.
    #[error("the server sent a message of more than {0} bytes, which is the limit")]
    TooLarge(usize),
    /// The server holds some other database.
    #[error("the server has {0} but no OVN_Northbound; give the northbound database's address")]
    WrongDatabase(String),
    /// The schema lacks something that the agent cannot do without.
    #[error("the schema does not fit: {0}; OVN 23.03.1 or later is needed")]
    Schema(String),
    /// A member of a clustered database cannot be used now.
    #[error("this member of the cluster {0}")]
    Member(&'static str),
    /// The server cancelled the monitor, as it does for a schema conversion.
    #[error("the database was converted or removed")]
    Converted,
    /// A key or certificate cannot be used.
    #[error("cannot use {}: {cause}", path.display())]
    Credentials {
        /// The file at fault.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// The TLS handshake failed, or could not start.
    #[error("TLS failed: {0}; check -p, -c and -C")]
    Tls(String),
}

impl Error {
    /// Whether the set-up is wrong, so that waiting is unlikely to help.
    pub fn is_misconfiguration(&self) -> bool {
        matches!(self, Self::WrongDatabase(_) | Self::Schema(_) | Self::Credentials { .. })
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Protocol(format!("unreadable message: {error}"))
    }
}

/// The server's reason for refusing a transaction.
#[derive(Debug, Clone, PartialEq, Deserialize, thiserror::Error)]
#[error("{error}: {details}")]
#[non_exhaustive]
pub struct OperationError {
    /// The class of error that RFC 7047 names, such as `constraint violation`.
    pub error: String,
    /// The server's explanation.
    #[serde(default)]
    pub details: String,
}
