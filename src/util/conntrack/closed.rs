//! Deletes what the gateway bridge remembers of closed connections.
//!
//! The bridge begins to track an outside client's connection at a reply, so its entry has the frontend as the source.
//! Open vSwitch has the kernel accept any sequence number, so that entry also matches a later connection with the same
//! ports, for the two minutes of TIME_WAIT. The userspace datapath checks the numbers.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use super::kernel;
use super::tables::{TcpConnection, Tuple, is_closed, zone_in};
use crate::util::command::for_each_line;
use crate::util::netfilter;

/// If a new connection has replaced an entry meanwhile, the bridge makes the entry again at the next reply.
pub async fn delete_closed_from(frontends: &BTreeSet<IpAddr>) -> anyhow::Result<()> {
    if frontends.is_empty() {
        return Ok(());
    }
    let mut closed = Vec::new();
    let note = |line: &str| closed.extend(closed_entry_from(frontends, line));
    for_each_line("conntrack", &["-L", "-p", "tcp"], note).await?;
    let delete_all = move || -> io::Result<()> {
        let mut socket = netfilter::socket()?;
        for (original, zone) in closed {
            kernel::delete(&mut socket, original, zone)?;
        }
        Ok(())
    };
    Ok(tokio::task::spawn_blocking(delete_all).await??)
}

/// The tuple and the zone of a line's entry, if that is to be deleted. Zone 0 is the host's own.
fn closed_entry_from(frontends: &BTreeSet<IpAddr>, line: &str) -> Option<(Tuple, u16)> {
    let zone = zone_in(line);
    if zone == 0 || !is_closed(line) {
        return None;
    }
    let original = TcpConnection::parse_in_any_state(line)?.original;
    frontends.contains(&original.source.ip()).then_some((original, zone))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_bridges_closed_entries_of_these_frontends_are_deleted() {
        let line = "tcp      6 119 TIME_WAIT src=198.51.100.1 dst=192.0.2.1 sport=80 dport=5000 \
                    src=192.0.2.1 dst=198.51.100.1 sport=5000 dport=80 mark=1 zone=64000 use=1";
        let frontends = [IpAddr::from([198, 51, 100, 1])].into();
        for (old, new, expected) in [
            ("", "", Some(64000)),
            ("TIME_WAIT", "CLOSE", Some(64000)),
            ("TIME_WAIT", "CLOSE_WAIT", None),
            ("TIME_WAIT", "ESTABLISHED", None),
            ("198.51.100.1", "198.51.100.2", None),
            ("zone=64000", "", None),
        ] {
            let entry = closed_entry_from(&frontends, &line.replace(old, new));
            assert_eq!(entry.map(|(_, zone)| zone), expected, "{old} {new}");
        }
    }
}
