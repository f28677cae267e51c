//! Decides which trapped packets to hold, when to ask for their Services' rows, and when to send them on. It does
//! no I/O.
//!
//! A packet that is sent on too early meets its trap again, and comes back. So sending is always safe, and a timer
//! does it if the word that the trap has gone is lost.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use itertools::{Itertools, chain};
use tokio::time::Instant;

use super::budget::{Budgets, Client};
use super::openflow::Packet;
use crate::services::on_demand::Trap;

/// The rows of at most this many Services are asked for at a time on one client's behalf. Another client's miss then
/// waits for no more than those.
const WINDOW: usize = 16;
/// A trap that has not gone after this long no longer counts in its client's window.
const WINDOW_TIME: Duration = Duration::from_millis(250);
/// A client with more budgeted Services than this waiting outside its window is throttled.
const MAX_BACKLOG: usize = 64;

const MAX_HELD_BYTES: usize = 4 << 20;
const MAX_BYTES_PER_CLIENT: usize = 1 << 20;
const MAX_PACKETS_PER_TRAP: usize = 256;
const MAX_TRAPS: usize = 4_096;
/// How long after asking for the rows the packets are given up.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// The pause before packets are sent on without word that their trap has gone. Each pause is twice the last.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// The same after that word. The datapath may keep the trap's cached flow a little longer.
const STALE_FLOW_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_secs(1);

pub struct Miss {
    pub trap: Trap,
    pub source: IpAddr,
    /// Whether warming the Service counts against the client's budget.
    pub is_budgeted: bool,
    pub packet: Packet,
}

/// What is to be done now.
#[derive(Debug, Default)]
pub struct Due {
    /// The traps whose Services need their rows.
    pub demands: Vec<Trap>,
    pub packets: Vec<Packet>,
    /// How many packets were given up.
    pub expired: usize,
}

#[derive(Default)]
pub struct Held {
    traps: HashMap<Trap, Waiting>,
    bytes: usize,
    bytes_by_client: HashMap<Client, usize>,
    budgets: Budgets,
}

/// One trap's packets.
struct Waiting {
    packets: Vec<(Client, Packet)>,
    /// The clients whose packets came before the rows were asked for.
    clients: Vec<Client>,
    is_budgeted: bool,
    first_miss: Instant,
    request: Option<Request>,
}

/// A request for a Service's rows.
struct Request {
    client: Client,
    made: Instant,
    is_served: bool,
    pause: Duration,
    next_sending: Instant,
}

impl Held {
    /// Takes in a trapped packet, and says whether it is held.
    pub fn hold(&mut self, Miss { trap, source, is_budgeted, packet }: Miss, now: Instant) -> bool {
        let client = Client { address: source, in_port: packet.in_port };
        let own_bytes = self.bytes_by_client.get(&client).unwrap_or(&0) + packet.frame.len();
        let queued = self.traps.get(&trap).map_or(0, |waiting| waiting.packets.len());
        if own_bytes > MAX_BYTES_PER_CLIENT || queued >= MAX_PACKETS_PER_TRAP {
            // The client floods, and would use up the meter that all share.
            if is_budgeted {
                self.budgets.throttle(client, now);
            }
            return false;
        }
        if self.bytes + packet.frame.len() > MAX_HELD_BYTES {
            return false;
        }
        if !self.traps.contains_key(&trap) {
            let is_full = self.traps.len() >= MAX_TRAPS;
            if is_full || (is_budgeted && !self.budgets.spend(client, now)) {
                return false;
            }
        }
        let new = || Waiting {
            packets: Vec::new(),
            clients: Vec::new(),
            is_budgeted,
            first_miss: now,
            request: None,
        };
        let waiting = self.traps.entry(trap).or_insert_with(new);
        match &mut waiting.request {
            Some(request) if waiting.packets.is_empty() => {
                request.next_sending = now + request.pause
            }
            Some(_) => {}
            None if waiting.clients.contains(&client) => {}
            None => waiting.clients.push(client),
        }
        self.bytes += packet.frame.len();
        self.bytes_by_client.insert(client, own_bytes);
        waiting.packets.push((client, packet));
        true
    }

    /// Takes in that a trap's flows have gone. The first call for a trap returns how long its first packet has waited.
    pub fn release(&mut self, trap: Trap, now: Instant) -> Option<Duration> {
        let waiting = self.traps.get_mut(&trap)?;
        let client = *waiting.clients.first()?;
        let was_served = waiting.request.as_ref().is_some_and(|request| request.is_served);
        let made = waiting.request.as_ref().map_or(now, |request| request.made);
        // `take_due` doubles the pause when it sends the packets.
        let pause = STALE_FLOW_PAUSE / 2;
        waiting.request = Some(Request { client, made, is_served: true, pause, next_sending: now });
        if was_served { None } else { Some(now - waiting.first_miss) }
    }

    pub fn take_due(&mut self, now: Instant) -> Due {
        let mut due = Due::default();
        self.traps.retain(|&trap, Waiting { packets, request, .. }| {
            let Some(request) = request else { return true };
            if now - request.made >= MAX_WAIT {
                due.expired += packets.len();
                return false;
            }
            if packets.is_empty() {
                // No packet has come back, so the last ones got through.
                return now < request.next_sending + MAX_PAUSE;
            }
            if now >= request.next_sending {
                // The writer may not have known the Service yet, or may have evicted it again.
                due.demands.push(trap);
                due.packets.extend(packets.drain(..).map(|(_, packet)| packet));
                request.pause = MAX_PAUSE.min(request.pause * 2);
            }
            true
        });
        let held = self.traps.values().flat_map(|waiting| &waiting.packets);
        self.bytes_by_client =
            held.map(|(client, packet)| (*client, packet.frame.len())).into_grouping_map().sum();
        self.bytes = self.bytes_by_client.values().sum();
        self.make_requests(now, &mut due.demands);
        self.budgets.expire(now);
        due
    }

    /// When [`Self::take_due`] has something to do next.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let of_trap = |waiting: &Waiting| match &waiting.request {
            None => now + WINDOW_TIME,
            Some(request) if waiting.packets.is_empty() => request.next_sending + MAX_PAUSE,
            Some(request) => request.next_sending,
        };
        chain(self.traps.values().map(of_trap), self.budgets.deadline()).min()
    }

    pub fn throttled(&self) -> BTreeSet<IpAddr> {
        self.budgets.throttled()
    }

    /// Asks for the rows of the oldest traps, as far as their clients' windows allow.
    fn make_requests(&mut self, now: Instant, demands: &mut Vec<Trap>) {
        let requests = self.traps.values().filter_map(|waiting| waiting.request.as_ref());
        let open =
            requests.filter(|request| !request.is_served && now - request.made < WINDOW_TIME);
        let mut in_window = open.map(|request| request.client).counts();
        let mut backlog = Vec::<Client>::new();
        let unasked = self.traps.iter_mut().filter(|(_, waiting)| waiting.request.is_none());
        for (&trap, waiting) in unasked.sorted_by_key(|(_, waiting)| waiting.first_miss) {
            let has_room =
                |client: &Client| in_window.get(client).is_none_or(|&count| count < WINDOW);
            let Some(client) = waiting.clients.iter().copied().find(has_room) else {
                if waiting.is_budgeted {
                    backlog.extend(&waiting.clients);
                }
                continue;
            };
            *in_window.entry(client).or_default() += 1;
            let next_sending = now + FIRST_PAUSE;
            waiting.request = Some(Request {
                client,
                made: now,
                is_served: false,
                pause: FIRST_PAUSE,
                next_sending,
            });
            demands.push(trap);
        }
        for (client, count) in backlog.into_iter().counts() {
            if count > MAX_BACKLOG {
                self.budgets.throttle(client, now);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::budget::BURST;
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn trap(number: u32) -> Trap {
        Trap::Address(IpAddr::V4((0x0a60_0000 + number).into()))
    }

    fn client(number: u8) -> IpAddr {
        [10, 244, 1, number].into()
    }

    fn miss(service: u32, from: u8, byte: u8) -> Miss {
        let packet = Packet { in_port: Some(1), frame: vec![byte].into() };
        Miss { trap: trap(service), source: client(from), is_budgeted: true, packet }
    }

    fn bytes(due: &Due) -> Vec<u8> {
        due.packets.iter().map(|packet| packet.frame[0]).collect()
    }

    #[test]
    fn packets_go_on_in_order_once_their_trap_has_gone() {
        let mut held = Held::default();
        let now = Instant::now();
        assert!((1..=3).all(|byte| held.hold(miss(1, 3, byte), now)));
        let due = held.take_due(now);
        assert_eq!((bytes(&due), due.demands), (vec![], vec![trap(1)]));
        assert_eq!(held.release(trap(2), now), None);
        assert_eq!(held.release(trap(1), now + 12 * MS), Some(12 * MS));
        // Each of the trap's flows is reported.
        assert_eq!(held.release(trap(1), now + 12 * MS), None);
        assert_eq!(bytes(&held.take_due(now + 12 * MS)), [1, 2, 3]);

        // A stale flow of the datapath sends one back.
        held.hold(miss(1, 3, 3), now + 13 * MS);
        assert_eq!(held.deadline(now), Some(now + 13 * MS + STALE_FLOW_PAUSE));
        assert_eq!(bytes(&held.take_due(now + 15 * MS)), [3]);
        held.take_due(now + 2 * MAX_PAUSE);
        assert_eq!((held.deadline(now), held.bytes), (None, 0));
    }

    #[test]
    fn a_packet_whose_trap_stays_is_tried_a_few_times_and_given_up() {
        let mut held = Held::default();
        let start = Instant::now();
        let mut now = start;
        held.hold(miss(1, 3, 1), now);
        let mut tries = 0;
        loop {
            let due = held.take_due(now);
            if due.expired == 1 {
                break;
            }
            if !due.packets.is_empty() {
                assert_eq!(due.demands, [trap(1)]);
                tries += 1;
                held.hold(miss(1, 3, 1), now);
            }
            now = held.deadline(now).unwrap();
        }
        assert_eq!((tries, (now - start).as_secs()), (11, MAX_WAIT.as_secs()));
    }

    #[test]
    fn a_scan_is_bounded_and_delays_no_other_client() {
        let mut held = Held::default();
        let now = Instant::now();
        let accepted = (0..2_000).filter(|&service| held.hold(miss(service, 3, 0), now)).count();
        assert_eq!(accepted, BURST as usize);
        let first = held.take_due(now).demands;
        assert_eq!((first.len(), held.throttled()), (WINDOW, [client(3)].into()));

        // Another client asks for a Service that the scan has queued, and for one that it was refused.
        let queued = (0..).find(|&service| !first.contains(&trap(service))).unwrap();
        assert!(held.hold(miss(queued, 4, 0), now) && held.hold(miss(1_999, 4, 0), now));
        assert_eq!(
            held.take_due(now).demands.into_iter().sorted().collect_vec(),
            [trap(queued), trap(1_999)]
        );

        // The scan gets one more request for each that is served, and one more Service in each second.
        held.release(first[0], now);
        assert_eq!(held.take_due(now).demands.len(), 2, "the one that is served, and the next");
        let later = now + Duration::from_secs(3);
        assert_eq!(
            (1_000..1_999).filter(|&service| held.hold(miss(service, 3, 0), later)).count(),
            3
        );
        assert!(held.hold(Miss { is_budgeted: false, ..miss(1_500, 3, 0) }, later));
    }

    #[test]
    fn the_host_is_neither_refused_nor_throttled() {
        let mut held = Held::default();
        let now = Instant::now();
        assert!(
            (0..2_000)
                .all(|service| held.hold(Miss { is_budgeted: false, ..miss(service, 2, 0) }, now))
        );
        assert_eq!((held.take_due(now).demands.len(), held.throttled().len()), (WINDOW, 0));
    }

    #[test]
    fn a_flood_is_throttled_and_leaves_room_for_others() {
        const BYTES: usize = 60_000;
        let now = Instant::now();
        let mut held = Held::default();
        assert_eq!(
            (0..1_000).filter(|_| held.hold(miss(1, 3, 0), now)).count(),
            MAX_PACKETS_PER_TRAP
        );
        assert_eq!(held.throttled(), [client(3)].into());

        let mut held = Held::default();
        let mut flood = |from| {
            let packet = Packet { in_port: None, frame: vec![0; BYTES].into() };
            (0..200)
                .filter(|&service| {
                    held.hold(Miss { packet: packet.clone(), ..miss(service, from, 0) }, now)
                })
                .count()
        };
        let accepted = (3..10).map(&mut flood).collect_vec();
        assert_eq!(accepted[..4], [MAX_BYTES_PER_CLIENT / BYTES; 4]);
        assert_eq!(accepted.iter().sum::<usize>(), MAX_HELD_BYTES / BYTES);
    }

    #[test]
    fn pods_with_one_address_on_two_networks_have_a_budget_each() {
        let mut held = Held::default();
        let now = Instant::now();
        assert!((0..BURST).all(|service| held.hold(miss(service, 3, 0), now)));
        let packet = Packet { in_port: Some(2), frame: vec![0].into() };
        assert!(!held.hold(miss(BURST, 3, 0), now));
        assert!(held.hold(Miss { packet, ..miss(BURST, 3, 0) }, now));
    }
}
