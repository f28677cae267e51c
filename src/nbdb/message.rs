//! Decodes what the server sends, straight into the models.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use super::member::MemberUpdates;
use super::models::Updates;
use super::{Error, Text, Uuid};

/// The ids of requests whose replies must keep their place among the notifications.
pub const SNAPSHOT_ID: &str = "snapshot";
pub const MEMBER_ID: &str = "member";
pub const LOCK_ID_PREFIX: &str = "lock:";

/// OVSDB's errors have no code, but `jsonrpsee` needs one.
const SERVER_ERROR_CODE: i32 = -32000;

/// A message from the server.
#[derive(Debug)]
pub enum Message {
    /// A keepalive, with the text of its answer.
    Echo(String),
    /// The reply to a numbered request, rewritten as JSON-RPC 2.0.
    Reply(String),
    WatchItem(WatchItem),
    /// A message that shows only that the server is alive.
    Other,
}

/// A message whose order matters.
#[derive(Debug)]
pub enum WatchItem {
    /// The reply to the monitor request. If `resumed`, it holds only what changed meanwhile.
    Snapshot {
        resumed: bool,
        transaction: Uuid,
        rows: Box<Updates>,
    },
    Update {
        transaction: Uuid,
        rows: Box<Updates>,
    },
    Member(MemberUpdates),
    Locked(Text),
    /// Another session holds the lock that was asked for.
    Queued(Text),
    Stolen(Text),
}

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(default)]
    id: Value,
    method: Option<Text>,
    #[serde(borrow, alias = "params")]
    result: Option<&'a RawValue>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct LockReply {
    locked: bool,
}

impl Message {
    pub fn decode(frame: &[u8]) -> Result<Self, Error> {
        let Envelope { id, method, result, error } = serde_json::from_slice(frame)?;
        let body = result.map_or("null", RawValue::get);
        match (method, id, error) {
            (Some(method), id, _) => Self::notification(&method, &id, body),
            (None, Value::Number(id), None) => {
                Ok(Self::Reply(format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{body}}}"#)))
            }
            (None, id @ Value::Number(_), Some(error)) => {
                let error =
                    serde_json::json!({"code": SERVER_ERROR_CODE, "message": error.to_string()});
                Ok(Self::Reply(format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{error}}}"#)))
            }
            (None, id, Some(error)) => {
                Err(Error::Protocol(format!("the server refused the request {id}: {error}")))
            }
            (None, id, None) => Self::ordered_reply(id.as_str().unwrap_or_default(), body),
        }
    }

    fn notification(method: &str, id: &Value, body: &str) -> Result<Self, Error> {
        let item = match method {
            "echo" => {
                return Ok(Self::Echo(format!(r#"{{"id":{id},"result":{body},"error":null}}"#)));
            }
            "monitor_canceled" => return Err(Error::Converted),
            "update3" => {
                let (IgnoredAny, transaction, rows) = serde_json::from_str(body)?;
                WatchItem::Update { transaction, rows }
            }
            "update2" => {
                let (_monitor, updates): (IgnoredAny, MemberUpdates) = serde_json::from_str(body)?;
                WatchItem::Member(updates)
            }
            "locked" => {
                let (lock,): (Text,) = serde_json::from_str(body)?;
                WatchItem::Locked(lock)
            }
            "stolen" => {
                let (lock,): (Text,) = serde_json::from_str(body)?;
                WatchItem::Stolen(lock)
            }
            _ => return Ok(Self::Other),
        };
        Ok(Self::WatchItem(item))
    }

    fn ordered_reply(id: &str, body: &str) -> Result<Self, Error> {
        let item = if id == SNAPSHOT_ID {
            let (resumed, transaction, rows) = serde_json::from_str(body)?;
            WatchItem::Snapshot { resumed, transaction, rows }
        } else if id == MEMBER_ID {
            WatchItem::Member(serde_json::from_str(body)?)
        } else if let Some(lock) = id.strip_prefix(LOCK_ID_PREFIX) {
            let LockReply { locked } = serde_json::from_str(body)?;
            if locked { WatchItem::Locked(lock.into()) } else { WatchItem::Queued(lock.into()) }
        } else {
            return Ok(Self::Other);
        };
        Ok(Self::WatchItem(item))
    }
}
