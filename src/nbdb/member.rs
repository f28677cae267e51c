//! Judges a server by what its `_Server` database says, so that only a current leader is used.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::model::{column_name, model};
use super::table::{Indexed, RowUpdate, Rows};
use super::{Condition, DATABASE, Error, Model, Text, Uuid};

/// A deposed leader steps down within an election timeout. One that stays behind for longer than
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
    furthest: Option<(Uuid, i64)>,
    leader_behind_since: Option<Instant>,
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
        let (true, Some(cluster), Some(index)) = (server.connected, server.cid, server.index)
        else {
            return Err(Error::Member("is cut off from the others"));
        };
        if leader_only && !server.leader {
            return Err(Error::Member("is not the leader; give the addresses of all members"));
        }
        if self.furthest.is_some_and(|seen| seen.0 == cluster && seen.1 > index) {
            let since = server.leader.then(|| *self.leader_behind_since.get_or_insert(now));
            if since.is_none_or(|since| now - since < RESTORED_AFTER) {
                return Err(Error::Member("has older data than was already seen"));
            }
        }
        (self.furthest, self.leader_behind_since) = (Some((cluster, index)), None);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_connected_leader_that_is_not_behind_is_used() {
        let (start, mut membership) = (Instant::now(), Membership::default());
        for (second, cluster, index, connected, leader, usable) in [
            (0, 1, 50, true, true, true),
            (1, 1, 60, true, false, false),
            (2, 1, 60, false, true, false),
            (3, 1, 49, true, true, false),
            (22, 1, 49, true, true, false),
            (23, 1, 49, true, true, true),
            (24, 2, 3, true, true, true),
        ] {
            let (cid, index) = (Some(Uuid::from_u128(cluster)), Some(index));
            membership.present =
                Some(Database { model: "clustered".into(), connected, leader, cid, index });
            let verdict = membership.judge(true, start + Duration::from_secs(second));
            assert_eq!(verdict.is_ok(), usable, "at second {second}");
        }
    }
}
