//! Holds bulk work back until OVN has installed the rows before it.
//!
//! OVN's daemons do not give back the memory that a backlog took. So after every few hundred new rows, the writer does what
//! `ovn-nbctl --wait=hv` does: it raises `nb_cfg`, and waits until `hv_cfg` has reached that value. Urgent work never waits.

use std::time::Duration;

use tokio::time::Instant;

use crate::nbdb::{Error, Replica};

const ROWS_PER_STEP: usize = 300;
/// A step takes OVN several hundred milliseconds, so polling more often would only cost CPU.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// northd or ovn-controller may be down, so the writer waits no longer than this for a step.
const MAX_WAIT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Pace {
    /// How many load balancers have been made since the last wait began.
    new_rows: usize,
    /// The value of `nb_cfg` that OVN has not been seen to reach.
    awaited: Option<i64>,
    wait: Option<Wait>,
}

struct Wait {
    next_poll: Instant,
    ends: Instant,
}

impl Pace {
    pub fn add_rows(&mut self, count: usize) {
        self.new_rows += count;
    }

    pub fn holds_bulk_work(&self) -> bool {
        self.wait.is_some()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.wait.as_ref().map(|wait| wait.next_poll)
    }

    /// Begins or ends a wait, if it is time to. An NB that cannot say how far OVN is holds nothing back.
    pub async fn advance(&mut self, replica: &Replica) {
        if self.ask(replica).await.is_err() {
            *self = Self::default();
        }
    }

    async fn ask(&mut self, replica: &Replica) -> Result<(), Error> {
        let now = Instant::now();
        let is_step_full = self.wait.is_none() && self.new_rows >= ROWS_PER_STEP;
        let is_poll_due = self.deadline().is_some_and(|next_poll| next_poll <= now);
        if !is_step_full && !is_poll_due {
            return Ok(());
        }
        if self.awaited.is_some() && replica.installed_sequence().await? >= self.awaited {
            self.awaited = None;
        }
        if let Some(Wait { ends, .. }) = self.wait.take() {
            if self.awaited.is_some() && now < ends {
                self.wait = Some(Wait { next_poll: now + POLL_INTERVAL, ends });
            }
            return Ok(());
        }
        self.new_rows = 0;
        // OVN has not finished an earlier step, whose wait ran out.
        if self.awaited.is_some() {
            return Ok(());
        }
        self.awaited = replica.next_sequence().await?;
        if self.awaited.is_some() {
            self.wait = Some(Wait { next_poll: now + POLL_INTERVAL, ends: now + MAX_WAIT });
        }
        Ok(())
    }
}
