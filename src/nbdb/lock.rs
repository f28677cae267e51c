//! Chooses one writer among the replicas on a server, without writing to the database.
//!
//! The server passes the writer's lock on as soon as its holder's connection closes. It does not
//! notice a holder that hangs, so the writer shows that it is alive by briefly stealing a second
//! lock from the first standby, which steals the writer's lock when these pulses stop.
//!
//! The first standby may hang too. So each of the others now and then steals the second lock, and waits for one pulse.

use std::time::Duration;

use tokio::time::Instant;

// A lock's name on the server is the program's name, followed by one of these.
pub const WRITER: &str = "writer";
const PULSE: &str = "pulse";

const PULSE_INTERVAL: Duration = Duration::from_secs(2);
const PULSE_TIMEOUT: Duration = Duration::from_secs(9);
/// A standby mistakes another's check for a pulse. With up to four standbys, this interval leaves one of them an
/// undisturbed timeout.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);

/// A lock's name on the server, which must be an identifier.
pub fn name(program: &str, lock: &str) -> String {
    format!("{}_{lock}", program.replace(|c: char| !c.is_ascii_alphanumeric(), "_"))
}

/// The lock that a name on the server stands for.
pub fn from_server_name(name: &str) -> &str {
    name.rsplit('_').next().unwrap_or_default()
}

/// A request about a lock.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Request {
    pub method: &'static str,
    pub lock: &'static str,
    /// Whether a grant should come back through [`Candidate::locked`].
    pub reports_grant: bool,
}

/// A request whose reply the candidate must hear.
const fn ask(method: &'static str, lock: &'static str) -> Request {
    Request { method, lock, reports_grant: true }
}

/// A request whose reply is ignored.
const fn tell(method: &'static str, lock: &'static str) -> Request {
    Request { method, lock, reports_grant: false }
}

pub const ENTER: &[Request] = &[ask("lock", WRITER), ask("lock", PULSE)];
const REENTER: &[Request] = &[tell("unlock", WRITER), ask("lock", WRITER), ask("lock", PULSE)];
const STOP_WATCHING: &[Request] = &[tell("unlock", PULSE)];
const WATCH: &[Request] = &[ask("lock", PULSE)];
const START_CHECK: &[Request] = &[tell("unlock", PULSE), tell("steal", PULSE)];
/// The server does not give a lock back to one who had stolen it.
const END_CHECK: &[Request] = &[tell("unlock", PULSE), ask("lock", PULSE)];
const SEND_PULSE: &[Request] = &[tell("steal", PULSE), tell("unlock", PULSE)];
const TAKE_OVER: &[Request] = &[tell("unlock", WRITER), ask("steal", WRITER)];

/// One session's part in the election.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Candidate {
    /// The session has asked for the writer's lock, and watches no pulses.
    Waiting { check_at: Instant },
    /// The session is a later standby, and takes over unless it sees one pulse in time.
    Checking { take_over_at: Instant },
    /// The session is the first standby, and takes over unless a pulse comes in time.
    Watching { take_over_at: Instant },
    /// The session holds the writer's lock.
    Writing { next_pulse: Instant },
}

impl Candidate {
    pub fn waiting(now: Instant) -> Self {
        Self::Waiting { check_at: now + CHECK_INTERVAL }
    }

    pub fn is_writer(self) -> bool {
        matches!(self, Self::Writing { .. })
    }

    /// When [`Self::wake`] is due.
    pub fn deadline(self) -> Instant {
        match self {
            Self::Waiting { check_at } => check_at,
            Self::Checking { take_over_at } | Self::Watching { take_over_at } => take_over_at,
            Self::Writing { next_pulse } => next_pulse,
        }
    }

    /// Takes in the grant of a lock, and returns the requests to send.
    pub fn locked(&mut self, lock: &str, now: Instant) -> &'static [Request] {
        if self.is_writer() {
            return &[];
        }
        if lock == WRITER {
            // Another standby may be about to take over from the same writer.
            *self = Self::Writing { next_pulse: now };
            return STOP_WATCHING;
        }
        *self = Self::Watching { take_over_at: now + PULSE_TIMEOUT };
        &[]
    }

    /// Takes in that a lock has another holder, and returns the requests to send.
    ///
    /// A session that wakes from a hang may have read an old grant, after it has already asked for the lock anew.
    pub fn queued(&mut self, lock: &str, now: Instant) -> &'static [Request] {
        let requests = match (*self, lock) {
            (Self::Writing { .. }, WRITER) => WATCH,
            (Self::Watching { .. }, PULSE) => &[],
            _ => return &[],
        };
        *self = Self::waiting(now);
        requests
    }

    /// Takes in the loss of a lock, and returns the requests to send.
    pub fn stolen(&mut self, lock: &str, now: Instant) -> &'static [Request] {
        let requests = match (*self, lock) {
            (Self::Writing { .. }, WRITER) => REENTER,
            (Self::Checking { .. }, PULSE) => END_CHECK,
            _ => return &[],
        };
        *self = Self::waiting(now);
        requests
    }

    /// Acts on the deadline, and returns the requests to send.
    pub fn wake(&mut self, now: Instant) -> &'static [Request] {
        match self {
            // This process has been paused itself, and may not have read a pulse yet.
            Self::Checking { take_over_at } | Self::Watching { take_over_at }
                if now > *take_over_at + PULSE_INTERVAL =>
            {
                *take_over_at = now + PULSE_TIMEOUT;
                &[]
            }
            Self::Waiting { .. } => {
                *self = Self::Checking { take_over_at: now + PULSE_TIMEOUT };
                START_CHECK
            }
            Self::Checking { .. } | Self::Watching { .. } => {
                *self = Self::waiting(now);
                TAKE_OVER
            }
            Self::Writing { .. } => {
                *self = Self::Writing { next_pulse: now + PULSE_INTERVAL };
                SEND_PULSE
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_standby_takes_over_only_when_the_pulses_stop() {
        let start = Instant::now();
        let mut standby = Candidate::waiting(start);
        standby.locked(PULSE, start);
        standby.stolen(PULSE, start + PULSE_INTERVAL);
        standby.locked(PULSE, start + PULSE_INTERVAL);
        let deadline = start + PULSE_INTERVAL + PULSE_TIMEOUT;
        assert_eq!(standby.deadline(), deadline);
        assert_eq!(standby.wake(deadline), TAKE_OVER);
        assert_eq!(standby.locked(WRITER, deadline), STOP_WATCHING);
        assert!(standby.is_writer());
    }

    #[test]
    fn a_standby_that_was_paused_waits_again() {
        let mut standby = Candidate::Watching { take_over_at: Instant::now() };
        assert_eq!(standby.wake(Instant::now() + PULSE_TIMEOUT), []);
        assert_eq!(standby.wake(standby.deadline()), TAKE_OVER);
    }

    #[test]
    fn a_later_standby_takes_over_only_if_its_check_finds_no_pulse() {
        let mut standby = Candidate::waiting(Instant::now());
        assert_eq!(standby.wake(standby.deadline()), START_CHECK);
        assert_eq!(standby.stolen(PULSE, Instant::now()), END_CHECK);
        assert_eq!(standby.wake(standby.deadline()), START_CHECK);
        assert_eq!(standby.wake(standby.deadline()), TAKE_OVER);
    }

    #[test]
    fn a_deposed_writer_goes_to_the_back_of_the_line_despite_an_old_grant() {
        let now = Instant::now();
        let mut writer = Candidate::Writing { next_pulse: now };
        assert_eq!(writer.wake(now), SEND_PULSE);
        assert_eq!(writer.stolen(WRITER, now), REENTER);
        assert_eq!(writer, Candidate::waiting(now));

        assert_eq!(writer.locked(WRITER, now), STOP_WATCHING);
        assert_eq!(writer.queued(WRITER, now), WATCH);
        assert_eq!(writer, Candidate::waiting(now));
    }
}
