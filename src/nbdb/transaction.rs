//! Transactions on the wire: the writer token that fences them, and how they end.
//!
//! OVSDB's locks do not fence a clustered database, so a writer proves that it is the latest with a
//! token: the UUID of an empty group, which each new writer replaces.

use itertools::chain;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::models::LoadBalancerGroup;
use super::{
    Changes, Condition, DATABASE, Error, Model, Operation, OperationError, Text, Uuid, lock,
};

/// The name of the group whose UUID is a program's token.
pub fn token_group(program: &str) -> Text {
    compact_str::format_compact!("{program}_writer")
}

/// How a transaction ended.
#[derive(Debug)]
#[must_use]
pub enum Outcome {
    /// The transaction committed, and the cache will show it once its waiting notices have been read.
    Committed,
    /// The server refused the transaction, and nothing changed.
    Refused(OperationError),
    /// Another writer has taken over, and nothing changed.
    Fenced,
    /// The connection broke, and the transaction may or may not have committed.
    Unknown(Error),
}

#[derive(Serialize)]
#[serde(untagged)]
enum Parameter<'a> {
    Other(&'a Value),
    Operation(&'a Operation),
}

/// The parameters of `transact`, with the reader of its reply.
pub struct Transaction {
    pub parameters: Box<RawValue>,
    pub reader: ReplyReader,
}

impl Transaction {
    /// A transaction that commits `changes` only if `token` is still the latest.
    pub fn fenced(token: Uuid, changes: Changes) -> Result<Self, Error> {
        let precondition = json!({
            "op": "wait", "table": LoadBalancerGroup::TABLE, "where": [Condition::Is(token)],
            "columns": ["_uuid"], "until": "!=", "rows": [], "timeout": 0,
        });
        Self::new(precondition, None, &changes.merged())
    }

    /// A transaction that makes `token` the latest. With `needs_lock`, it commits only if this session holds the
    /// writer's lock.
    pub fn replacing_token(program: &str, token: Uuid, needs_lock: bool) -> Result<Self, Error> {
        let precondition = if needs_lock {
            json!({"op": "assert", "lock": lock::name(program, lock::WRITER)})
        } else {
            json!({"op": "comment", "comment": format!("{program} takes the writer token")})
        };
        let old = [Condition::Named(token_group(program))];
        let delete = json!({"op": "delete", "table": LoadBalancerGroup::TABLE, "where": old});
        let group = LoadBalancerGroup { name: token_group(program), ..Default::default() };
        Self::new(precondition, Some(delete), &[Operation::Insert(token, group.into())])
    }

    fn new(
        precondition: Value,
        first: Option<Value>,
        operations: &[Operation],
    ) -> Result<Self, Error> {
        let database = json!(DATABASE);
        let head = chain!([&database, &precondition], &first).map(Parameter::Other);
        let all: Vec<_> = head.chain(operations.iter().map(Parameter::Operation)).collect();
        let reader = ReplyReader { operations: usize::from(first.is_some()) + operations.len() };
        Ok(Self { parameters: to_raw_value(&all)?, reader })
    }
}

/// One element of the reply to `transact`.
#[derive(Deserialize)]
pub struct OperationResult {
    error: Option<String>,
    details: Option<String>,
    #[serde(default)]
    pub rows: Vec<serde_json::Value>,
}

/// Turns the reply to a transaction into its outcome.
pub struct ReplyReader {
    /// How many operations follow the precondition, whose result comes first in the reply.
    operations: usize,
}

impl ReplyReader {
    pub fn read(&self, results: Vec<Option<OperationResult>>) -> Outcome {
        let answered = results.len();
        for (position, result) in results.into_iter().enumerate() {
            let Some(OperationResult { error: Some(error), details, .. }) = result else {
                continue;
            };
            let details = details.unwrap_or_default();
            let is_precondition = position == 0;
            return match error.as_str() {
                "timed out" | "not owner" if is_precondition => Outcome::Fenced,
                "cluster error" => Outcome::Unknown(Error::Protocol(format!("{error}: {details}"))),
                _ => Outcome::Refused(OperationError { error, details }),
            };
        }
        if answered > self.operations {
            Outcome::Committed
        } else {
            Outcome::Unknown(Error::Protocol("a reply lacks results".into()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(reply: &str) -> Outcome {
        ReplyReader { operations: 2 }.read(serde_json::from_str(reply).unwrap())
    }

    #[test]
    fn a_reply_says_how_the_transaction_ended() {
        assert!(matches!(outcome(r#"[{},{"count":0},{}]"#), Outcome::Committed));
        assert!(matches!(outcome(r#"[{"error":"timed out"},null,null]"#), Outcome::Fenced));
        assert!(matches!(outcome("[{}]"), Outcome::Unknown(_)));
        for (reply, error) in [
            (r#"[{},{},{"error":"syntax error"}]"#, "syntax error"),
            (r#"[{},{},{},{"error":"constraint violation"}]"#, "constraint violation"),
        ] {
            assert!(matches!(outcome(reply), Outcome::Refused(why) if why.error == error));
        }
    }
}
