//! Reads from conntrack to which addresses and ports connections are open.

use std::collections::HashSet;

use crate::services::on_demand::Trap;
use crate::util::conntrack::{self, words};
use crate::util::net::Family;
use crate::util::ovs::OpenVswitch;

/// The destinations of all connections that `is_relevant` accepts.
pub async fn destinations(
    ovs: &OpenVswitch,
    is_relevant: impl Fn(Trap) -> bool,
) -> anyhow::Result<HashSet<Trap>> {
    let mut found = HashSet::new();
    let note =
        |line: &str| found.extend(traps_in(line).into_iter().filter(|&trap| is_relevant(trap)));
    conntrack::for_each_in_datapath(ovs, note).await?;
    Ok(found)
}

/// The traps that would match one connection.
fn traps_in(line: &str) -> Vec<Trap> {
    let value = |key: &str| words(line).find_map(|word| word.strip_prefix(key));
    let Some(address) = value("dst=").and_then(|text| text.parse().ok()) else { return Vec::new() };
    let mut traps = vec![Trap::Address(address)];
    if words(line).next() == Some("tcp")
        && let Some(port) = value("dport=").and_then(|text| text.parse().ok())
    {
        traps.push(Trap::NodePort(Family::of(address), port));
    }
    traps
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ip;

    #[test]
    fn a_connection_counts_for_its_original_destination() {
        let address = |text| Trap::Address(ip(text));
        for (line, expected) in [
            (
                "tcp      6 117 TIME_WAIT src=10.244.1.3 dst=10.96.0.10 sport=36888 dport=80 src=10.244.2.3 \
                 dst=10.244.1.3 sport=8080 dport=36888 [ASSURED] mark=2 zone=7 use=1",
                vec![address("10.96.0.10"), Trap::NodePort(Family::IPv4, 80)],
            ),
            (
                "tcp,orig=(src=2001:db8::21,dst=2001:db8::11,sport=5000,dport=30080),reply=(src=fd00:2::3,\
                 dst=2001:db8::21,sport=8080,dport=5000),zone=2,mark=10,protoinfo=(state=ESTABLISHED)",
                vec![address("2001:db8::11"), Trap::NodePort(Family::IPv6, 30080)],
            ),
            (
                "udp,orig=(src=10.244.1.3,dst=10.96.0.10,sport=5000,dport=30080),zone=7",
                vec![address("10.96.0.10")],
            ),
            ("", vec![]),
        ] {
            assert_eq!(traps_in(line), expected, "{line}");
        }
    }
}
