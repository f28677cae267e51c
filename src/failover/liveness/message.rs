//! What nodes tell each other, in datagrams that cannot be forged, and that a process takes only once.

use std::collections::HashMap;
use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::agent::AgentStatus;
use super::keys::{Keys, TAG_BYTES};
use super::members::Id;
use super::ticks::Ticks;

/// This many entries fit a datagram that no IPv6 path fragments.
pub const MAX_ENTRIES: usize = 40;
pub const MAX_BYTES: usize = 1232;

/// How far a sender's clock may be off, in microseconds.
const MAX_SKEW: i64 = 30_000_000;

/// Other versions read these, so a new kind goes at the end, and a new field is an `Option` at the end
/// of its kind. A reader ignores the fields that it does not know.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// The recipient should look at these nodes and their agents. The sender has found each node silent
    /// for this long.
    Silent(Vec<(Id, Ticks)>),
    /// The sender has ejected the recipient, and its watchers agreed. It has the nodes that the sender
    /// would act in place of.
    Ejected(Option<Vec<Id>>),
    /// Each address has had other announcers since this `resourceVersion`.
    Superseded(Vec<(IpAddr, u64)>),
    /// The reply to `Superseded`.
    Noted(Vec<(IpAddr, u64)>),
    /// The sender is no node, and asks to be passed each `Silent` for a while.
    Subscribe,
    /// The sender asks for the status of the recipient's agent.
    Hello,
    /// The reply to `Hello` and to `Ejected`.
    Present(Option<AgentStatus>),
    /// The sender has restarted without the API server. It holds each address by what it knew at this
    /// `resourceVersion`, and asks to be told if that is `Superseded`.
    Resumed(Vec<(IpAddr, u64)>),
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    from: Id,
    /// The recipient, or `None` in a broadcast.
    to: Option<Id>,
    /// The time of sending, in microseconds since 1970. It always grows, so that a replay shows.
    sent: i64,
    message: Message,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Refusal {
    #[error("it is not signed with this cluster's key")]
    Forged,
    #[error("it is malformed, or meant for another")]
    Malformed,
    #[error("it is old, or its sender's clock is more than 30 s off")]
    Untimely,
    /// This is usual where several nodes pass a message on.
    #[error("it has been seen")]
    Repeated,
}

pub struct Codec {
    pub keys: Keys,
    own: Id,
    /// The latest time that the clock has shown.
    latest: i64,
    last_sent: i64,
    last_seen: HashMap<Id, i64>,
}

impl Codec {
    pub fn new(own: Id, keys: Keys, now: Timestamp) -> Self {
        Self { keys, own, latest: now.as_microsecond(), last_sent: 0, last_seen: HashMap::new() }
    }

    pub fn seal(&mut self, to: Option<Id>, message: Message, now: Timestamp) -> Vec<u8> {
        self.last_sent = self.microseconds(now).max(self.last_sent + 1);
        let envelope = Envelope { from: self.own, to, sent: self.last_sent, message };
        let body = postcard::to_stdvec(&envelope).expect("a vector takes any message");
        [&self.keys.sign(&body)[..], &body].concat()
    }

    /// Checks a datagram, and gives its sender and message. Nothing is parsed before it is authenticated.
    pub fn open(&mut self, datagram: &[u8], now: Timestamp) -> Result<(Id, Message), Refusal> {
        let (tag, body) = datagram.split_at_checked(TAG_BYTES).ok_or(Refusal::Forged)?;
        if !self.keys.accept(body, tag) {
            return Err(Refusal::Forged);
        }
        // The zero reads as `None`, in place of a field that the sender's version lacks.
        let padded = [body, &[0]].concat();
        let Ok(Envelope { from, to, sent, message }) = postcard::from_bytes::<Envelope>(&padded)
        else {
            return Err(Refusal::Malformed);
        };
        if to.is_some_and(|recipient| recipient != self.own) {
            return Err(Refusal::Malformed);
        }
        let now = self.microseconds(now);
        if !(now - MAX_SKEW..now + MAX_SKEW).contains(&sent) {
            return Err(Refusal::Untimely);
        }
        if !self.last_seen.contains_key(&from) {
            self.last_seen.retain(|_, seen| *seen >= now - MAX_SKEW);
        }
        // A sender's clock may be behind, so its first message may seem to be from before this process started.
        let last = self.last_seen.entry(from).or_insert(i64::MIN);
        if sent <= *last {
            return Err(Refusal::Repeated);
        }
        *last = sent;
        Ok((from, message))
    }

    /// Gives the time in microseconds. If the clock has been set back, the codec forgets the times that it has seen.
    fn microseconds(&mut self, now: Timestamp) -> i64 {
        let now = now.as_microsecond();
        self.latest = self.latest.max(now);
        if self.latest > now + MAX_SKEW {
            self.latest = now;
            self.last_sent = 0;
            self.last_seen.clear();
        }
        now
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const OLD: &str = "the key that is retired";
    const NEW: &str = "the key that replaces it";

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 + second).unwrap()
    }

    fn codec(own: u64, keys: &str) -> Codec {
        Codec::new(Id(own), Keys::parse(keys.as_bytes()).unwrap(), at(0))
    }

    #[test]
    fn only_a_fresh_message_with_a_known_key_is_taken_and_only_once() {
        use Refusal::*;
        for (case, key, to, sent, expected) in [
            ("to all", NEW, None, 100, Ok(())),
            ("with the other key of a rotation", OLD, Some(Id(2)), 100, Ok(())),
            ("with a foreign key", "some other cluster's key", None, 100, Err(Forged)),
            ("for another node", NEW, Some(Id(3)), 100, Err(Malformed)),
            ("long ago", NEW, None, 60, Err(Untimely)),
            ("from the future", NEW, None, 140, Err(Untimely)),
        ] {
            let mut receiver = codec(2, &format!("{NEW}\n{OLD}"));
            let datagram = codec(1, key).seal(to, Message::Hello, at(sent));
            assert_eq!(receiver.open(&datagram, at(100)).map(drop), expected, "{case}");
            assert!(receiver.open(&datagram, at(100)).is_err(), "{case}");
        }
        let from_a_slow_clock = codec(1, NEW).seal(None, Message::Hello, at(-5));
        assert!(codec(2, NEW).open(&from_a_slow_clock, at(1)).is_ok());
    }

    #[test]
    fn a_clock_that_is_set_back_loses_only_a_moment() {
        let mut corrected = codec(1, NEW);
        let mut other = codec(2, NEW);
        corrected.seal(None, Message::Hello, at(3600));
        assert!(other.open(&corrected.seal(None, Message::Hello, at(1)), at(1)).is_ok());
        assert!(corrected.open(&other.seal(None, Message::Present(None), at(2)), at(2)).is_ok());
    }

    #[test]
    fn a_field_that_the_sender_does_not_know_reads_as_absent() {
        for message in [Message::Present(None), Message::Ejected(None)] {
            let mut sender = codec(1, NEW);
            let sealed = sender.seal(None, message.clone(), at(1));
            let body = &sealed[TAG_BYTES..sealed.len() - 1];
            let datagram = [&sender.keys.sign(body)[..], body].concat();
            assert_eq!(codec(2, NEW).open(&datagram, at(1)), Ok((Id(1), message)));
        }
    }

    #[test]
    fn the_largest_message_fits() {
        let message = Message::Superseded(vec![([0xff; 16].into(), u64::MAX); MAX_ENTRIES]);
        assert!(codec(u64::MAX, NEW).seal(Some(Id(u64::MAX)), message, at(1)).len() <= MAX_BYTES);
    }

    proptest! {
        /// Signed again, the damage reaches the parser.
        #[test]
        fn a_damaged_message_is_refused_and_none_panics(
            edits in prop::collection::vec((0..60_usize, 1..=255_u8), 1..6),
            tail in prop::collection::vec(any::<u8>(), 0..40),
            length in 0..100_usize,
        ) {
            let mut sender = codec(1, NEW);
            let mut receiver = codec(2, NEW);
            let whole = sender.seal(None, Message::Silent(vec![(Id(u64::MAX), 7); 2]), at(1));
            let mut damaged = [&whole[..], &tail].concat();
            for (place, bits) in edits {
                damaged[(place + TAG_BYTES) % whole.len()] ^= bits;
            }
            damaged.truncate(length);
            prop_assume!(damaged != whole);
            prop_assert_eq!(receiver.open(&damaged, at(1)), Err(Refusal::Forged));
            let body = damaged.get(TAG_BYTES..).unwrap_or_default();
            let signed = [&sender.keys.sign(body)[..], body].concat();
            prop_assert_ne!(receiver.open(&signed, at(1)), Err(Refusal::Forged));
        }
    }
}
