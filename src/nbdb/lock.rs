//! Chooses one writer among the replicas on a server, without writing to the database.
//!
//! The server passes the writer's lock on as soon as its holder's connection closes. It does not
//! notice a holder that hangs, so the writer shows that it is alive by briefly stealing a second
//! lock from the first standby, which steals the writer's lock when these pulses stop.

use std::time::Duration;

use tokio::time::Instant;

/// What the locks' names end in, after the program's.
pub const WRITER: &str = "writer";
const PULSE: &str = "pulse";

const PULSE_INTERVAL: Duration = Duration::from_secs(2);
const PULSE_TIMEOUT: Duration = Duration::from_secs(9);

/// A lock's name on the server, which must be an identifier.
pub fn name(program: &str, lock: &str) -> String {
    format!("{}_{lock}", program.replace(|c: char| !c.is_ascii_alphanumeric(), "_"))
}

/// The lock that a name on the server stands for.
pub fn named(name: &str) -> &str {
    name.rsplit('_').next().unwrap_or_default()
}

/// A request about a lock.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Request {
    pub method: &'static str,
    pub lock: &'static str,
    /// Whether a grant should come back through [`Candidate::locked`].
    pub report: bool,
}

const fn ask(method: &'static str, lock: &'static str) -> Request {
    Request { method, lock, report: true }
}

const fn tell(method: &'static str, lock: &'static str) -> Request {
    Request { method, lock, report: false }
}

pub const ENTER: &[Request] = &[ask("lock", WRITER), ask("lock", PULSE)];
pub const ENTER_FIRST: &[Request] = &[ask("steal", WRITER), ask("lock", PULSE)];
const REENTER: &[Request] = &[tell("unlock", WRITER), ask("lock", WRITER), ask("lock", PULSE)];
const STOP_WATCHING: &[Request] = &[tell("unlock", PULSE)];
const BEAT: &[Request] = &[tell("steal", PULSE), tell("unlock", PULSE)];
const TAKE_OVER: &[Request] = &[tell("unlock", WRITER), ask("steal", WRITER)];

/// One session's place in the line.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Candidate {
    Waiting,
    Watching { give_up: Instant },
    Writing { beat: Instant },
}

impl Candidate {
    pub fn is_writer(self) -> bool {
        matches!(self, Self::Writing { .. })
    }

    /// When [`Self::wake`] is due.
    pub fn deadline(self) -> Option<Instant> {
        match self {
            Self::Waiting => None,
            Self::Watching { give_up: at } | Self::Writing { beat: at } => Some(at),
        }
    }

    pub fn locked(&mut self, lock: &str, now: Instant) -> &'static [Request] {
        match lock {
            _ if self.is_writer() => {}
            WRITER => {
                *self = Self::Writing { beat: now + PULSE_INTERVAL };
                return STOP_WATCHING;
            }
            _ => *self = Self::Watching { give_up: now + PULSE_TIMEOUT },
        }
        &[]
    }

    pub fn stolen(&mut self, lock: &str) -> &'static [Request] {
        if lock != WRITER || !self.is_writer() {
            return &[];
        }
        *self = Self::Waiting;
        REENTER
    }

    pub fn wake(&mut self, now: Instant) -> &'static [Request] {
        let (next, requests) = match self {
            Self::Writing { .. } => (Self::Writing { beat: now + PULSE_INTERVAL }, BEAT),
            _ => (Self::Waiting, TAKE_OVER),
        };
        *self = next;
        requests
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_standby_takes_over_only_when_the_pulses_stop() {
        let (start, mut standby) = (Instant::now(), Candidate::Waiting);
        standby.locked(PULSE, start);
        standby.stolen(PULSE);
        standby.locked(PULSE, start + PULSE_INTERVAL);
        let due = start + PULSE_INTERVAL + PULSE_TIMEOUT;
        assert_eq!(standby.deadline(), Some(due));
        assert_eq!(standby.wake(due), TAKE_OVER);
        assert_eq!(standby.locked(WRITER, due), STOP_WATCHING);
        assert!(standby.is_writer());
    }

    #[test]
    fn a_deposed_writer_goes_to_the_back_of_the_line() {
        let mut writer = Candidate::Writing { beat: Instant::now() };
        assert_eq!(writer.wake(Instant::now()), BEAT);
        assert_eq!(writer.stolen(WRITER), REENTER);
        assert_eq!(writer, Candidate::Waiting);
    }
}
