//! Judges a server by what its `_Server` database says, so that only a current leader is used.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::model::{column_name, model};
use super::table::{Indexed, RowUpdate, Rows};
use super::{Condition, DATABASE, Error, Model, Text, Uuid};

/// A deposed leader steps down within an election timeout. A leader that stays behind for longer than
/// this leads a cluster that was restored from a backup.
const RESTORED_AFTER: Duration = Duration::from_secs(20);

model!(Database = "Database" {
    model: Text,
    connected: bool,
    leader: bool,
    cid: Option<Uuid>,
    index: Option<i64>,
});

impl Indexed for Database {}

#[derive(Debug, Deserialize)]
pub struct MemberUpdates {
    #[serde(rename = "Database", default)]
    rows: Rows<Database>,
}

/// The parameters of the `monitor_cond` request that follows a server's standing.
pub fn monitor_parameters() -> Value {
    let columns: Vec<_> = Database::COLUMNS.iter().map(|(name, _)| name).collect();
    let request = json!([{"columns": columns, "where": [Condition::Named(DATABASE.into())]}]);
    json!(["_Server", "member", {"Database": request}])
}

/// The standing of the present server, and the furthest that any member has been seen to get.
#[derive(Debug, Default)]
pub struct Membership {
    present: Option<Database>,
    furthest: Option<LogPosition>,
    leader_behind_since: Option<Instant>,
}

/// How far a member has come in its cluster's raft log.
#[derive(Debug, Clone, Copy)]
struct LogPosition {
    cluster: Uuid,
    index: i64,
}

impl Membership {
    pub fn apply(&mut self, updates: MemberUpdates) {
        for (_, update) in updates.rows.0 {
            match (update, &mut self.present) {
                (RowUpdate::Insert(new), present) => *present = Some(*new),
                (RowUpdate::Modify(new), Some(old)) => old.modify(new.row, new.columns),
                (_, present) => *present = None,
            }
        }
    }

    /// Whether the present server may be used.
    pub fn judge(&mut self, leader_only: bool, now: Instant) -> Result<(), Error> {
        let server = self.present.as_ref().ok_or(Error::Converted)?;
        if server.model != "clustered" {
            return Ok(());
        }
        let position = match (server.cid, server.index) {
            (Some(cluster), Some(index)) if server.connected => LogPosition { cluster, index },
            _ => return Err(Error::Member("is cut off from the others")),
        };
        if leader_only && !server.leader {
            return Err(Error::Member("is not the leader; give the addresses of all members"));
        }
        let is_behind = self
            .furthest
            .is_some_and(|seen| seen.cluster == position.cluster && seen.index > position.index);
        if is_behind {
            let mut was_restored = false;
            if server.leader {
                let behind_since = *self.leader_behind_since.get_or_insert(now);
                was_restored = now - behind_since >= RESTORED_AFTER;
            }
            if !was_restored {
                return Err(Error::Member("has older data than was already seen"));
            }
        }
        self.furthest = Some(position);
        self.leader_behind_since = None;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_connected_leader_that_is_not_behind_is_used() {
        let start = Instant::now();
        let mut membership = Membership::default();
        for (second, cluster, index, connected, leader, usable) in [
            (0, 1, 50, true, true, true),
            (1, 1, 60, true, false, false),
            (2, 1, 60, false, true, false),
            (3, 1, 49, true, true, false),
            (22, 1, 49, true, true, false),
            (23, 1, 49, true, true, true),
            (24, 2, 3, true, true, true),
        ] {
            let cid = Some(Uuid::from_u128(cluster));
            let index = Some(index);
            membership.present =
                Some(Database { model: "clustered".into(), connected, leader, cid, index });
            let verdict = membership.judge(true, start + Duration::from_secs(second));
            assert_eq!(verdict.is_ok(), usable, "at second {second}");
        }
    }
}
