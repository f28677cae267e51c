//! Chooses one writer among the replicas on a server, without writing to the database.
//!
//! The server passes the writer's lock on as soon as its holder's connection closes. It does not
//! notice a holder that hangs, so the writer shows that it is alive by briefly stealing a second
//! lock from the first standby, which steals the writer's lock when these pulses stop.

use std::time::Duration;

use tokio::time::Instant;

// A lock's name on the server is the program's name, followed by one of these.
pub const WRITER: &str = "writer";
const PULSE: &str = "pulse";

const PULSE_INTERVAL: Duration = Duration::from_secs(2);
const PULSE_TIMEOUT: Duration = Duration::from_secs(9);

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
const SEND_PULSE: &[Request] = &[tell("steal", PULSE), tell("unlock", PULSE)];
const TAKE_OVER: &[Request] = &[tell("unlock", WRITER), ask("steal", WRITER)];

/// One session's part in the election.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Candidate {
    /// The session has asked for the writer's lock, and watches no pulses.
    Waiting,
    /// The session is the first standby, and takes over unless a pulse comes in time.
    Watching { take_over_at: Instant },
    /// The session holds the writer's lock.
    Writing { next_pulse: Instant },
}

impl Candidate {
    pub fn is_writer(self) -> bool {
        matches!(self, Self::Writing { .. })
    }

    /// When [`Self::wake`] is due.
    pub fn deadline(self) -> Option<Instant> {
        match self {
            Self::Waiting => None,
            Self::Watching { take_over_at: at } | Self::Writing { next_pulse: at } => Some(at),
        }
    }

    /// Takes in the grant of a lock, and returns the requests to send.
    pub fn locked(&mut self, lock: &str, now: Instant) -> &'static [Request] {
        if self.is_writer() {
            return &[];
        }
        if lock == WRITER {
            *self = Self::Writing { next_pulse: now + PULSE_INTERVAL };
            return STOP_WATCHING;
        }
        *self = Self::Watching { take_over_at: now + PULSE_TIMEOUT };
        &[]
    }

    /// Takes in the loss of a lock, and returns the requests to send.
    pub fn stolen(&mut self, lock: &str) -> &'static [Request] {
        if lock != WRITER || !self.is_writer() {
            return &[];
        }
        *self = Self::Waiting;
        REENTER
    }

    /// Acts on the deadline, and returns the requests to send: a writer sends a pulse, and a standby takes over.
    pub fn wake(&mut self, now: Instant) -> &'static [Request] {
        if self.is_writer() {
            *self = Self::Writing { next_pulse: now + PULSE_INTERVAL };
            SEND_PULSE
        } else {
            *self = Self::Waiting;
            TAKE_OVER
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_standby_takes_over_only_when_the_pulses_stop() {
        let start = Instant::now();
        let mut standby = Candidate::Waiting;
        standby.locked(PULSE, start);
        standby.stolen(PULSE);
        standby.locked(PULSE, start + PULSE_INTERVAL);
        let deadline = start + PULSE_INTERVAL + PULSE_TIMEOUT;
        assert_eq!(standby.deadline(), Some(deadline));
        assert_eq!(standby.wake(deadline), TAKE_OVER);
        assert_eq!(standby.locked(WRITER, deadline), STOP_WATCHING);
        assert!(standby.is_writer());
    }

    #[test]
    fn a_deposed_writer_goes_to_the_back_of_the_line() {
        let mut writer = Candidate::Writing { next_pulse: Instant::now() };
        assert_eq!(writer.wake(Instant::now()), SEND_PULSE);
        assert_eq!(writer.stolen(WRITER), REENTER);
        assert_eq!(writer, Candidate::Waiting);
    }
}
