//! Sets of ports, as ranges.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::net::Protocol;
use super::text::some_of;

/// Stands where a port would, for a frontend that is made of ranges and for its backends. Such a connection keeps
/// the port that the client asked for. Kubernetes allows no port 0.
pub const ANY_PORT: u16 = 0;

/// How many ranges a message lists.
const MAX_SHOWN: usize = 6;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PortRange {
    pub protocol: Protocol,
    pub first: u16,
    pub last: u16,
}

/// Ranges that are sorted, and that neither overlap nor touch.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortRanges(Box<[PortRange]>);

impl PortRange {
    pub fn single(protocol: Protocol, port: u16) -> Self {
        Self { protocol, first: port, last: port }
    }

    pub fn whole(protocol: Protocol) -> Self {
        Self { protocol, first: 1, last: u16::MAX }
    }

    /// The numbers without the protocol, as in `10000-20000` or `5060`.
    pub fn numbers(self) -> String {
        let Self { first, last, .. } = self;
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    }
}

impl PortRanges {
    /// Every port of TCP, UDP and SCTP.
    pub fn all() -> Self {
        Protocol::ALL.into_iter().map(PortRange::whole).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = PortRange> {
        self.0.iter().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_protocol(&self, protocol: Protocol) -> bool {
        self.iter().any(|range| range.protocol == protocol)
    }

    pub fn contains(&self, protocol: Protocol, port: u16) -> bool {
        let position =
            self.0.partition_point(|range| (range.protocol, range.last) < (protocol, port));
        self.0.get(position).is_some_and(|range| range.protocol == protocol && range.first <= port)
    }

    /// These ranges with some single ports cut out.
    pub fn without(&self, ports: impl IntoIterator<Item = (Protocol, u16)>) -> Self {
        let holes = ports.into_iter().filter(|&(protocol, port)| self.contains(protocol, port));
        let mut holes = holes.sorted().dedup().peekable();
        let mut left = Vec::new();
        for range in self.iter() {
            // The next port to keep. It is `None` after a hole at port 65535.
            let mut next = Some(range.first);
            while let Some((_, hole)) = holes.next_if(|&hole| hole <= (range.protocol, range.last))
            {
                if let Some(first) = next
                    && first < hole
                {
                    left.push(PortRange { first, last: hole - 1, ..range });
                }
                next = hole.checked_add(1);
            }
            if let Some(first) = next
                && first <= range.last
            {
                left.push(PortRange { first, ..range });
            }
        }
        Self(left.into())
    }

    /// An OVN match for the packets that have one of these ports in `field`, which is `src` or `dst`.
    pub fn ovn_match(&self, field: &str) -> String {
        let one = |range: PortRange| {
            let PortRange { protocol, first, last } = range;
            let keyword = protocol.keyword();
            if range == PortRange::whole(protocol) {
                keyword.to_owned()
            } else if first == last {
                format!("{keyword}.{field} == {first}")
            } else {
                format!("{first} <= {keyword}.{field} <= {last}")
            }
        };
        self.iter().map(one).join(" || ")
    }
}

impl FromIterator<PortRange> for PortRanges {
    fn from_iter<I: IntoIterator<Item = PortRange>>(ranges: I) -> Self {
        let merged = ranges.into_iter().sorted().coalesce(|low, high| {
            if low.protocol == high.protocol && high.first <= low.last.saturating_add(1) {
                return Ok(PortRange { last: low.last.max(high.last), ..low });
            }
            Err((low, high))
        });
        Self(merged.collect())
    }
}

impl fmt::Display for PortRanges {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ranges = self.iter().map(|range| format!("{}/{}", range.numbers(), range.protocol));
        f.write_str(&some_of(ranges, MAX_SHOWN))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Few enough to collide often, with both ends of the scale among them.
    const PORTS: [u16; 9] = [1, 2, 3, 4, 5, 65_532, 65_533, 65_534, 65_535];

    fn port() -> impl Strategy<Value = (Protocol, u16)> {
        (prop::sample::select(&Protocol::ALL[..2]), prop::sample::select(&PORTS[..]))
    }

    proptest! {
        #[test]
        fn merged_ranges_with_holes_have_exactly_the_ports_that_were_given(
            ends in prop::collection::vec((port(), port()), 0..5),
            holes in prop::collection::vec(port(), 0..6),
        ) {
            let range = |&((protocol, a), (_, b)): &((Protocol, u16), (Protocol, u16))| {
                PortRange { protocol, first: a.min(b), last: a.max(b) }
            };
            let given = ends.iter().map(range).collect_vec();
            let ranges = given.iter().copied().collect::<PortRanges>().without(holes.clone());
            for (protocol, port) in Protocol::ALL.into_iter().cartesian_product(PORTS) {
                let is_given = given.iter().any(|range| {
                    range.protocol == protocol && (range.first..=range.last).contains(&port)
                });
                let expected = is_given && !holes.contains(&(protocol, port));
                prop_assert_eq!(ranges.contains(protocol, port), expected);
            }
            prop_assert_eq!(&ranges, &ranges.iter().collect());
        }
    }
}
