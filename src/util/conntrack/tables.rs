//! Reads both tables through the programs that print them.

use std::net::SocketAddr;

use itertools::Itertools;

use crate::util::command::for_each_line;
use crate::util::ovs::OpenVswitch;

pub(super) const USERSPACE_DATAPATH: &str = "netdev@ovs-netdev";

/// One entry of a TCP connection.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TcpConnection {
    pub original: Tuple,
    pub reply: Tuple,
    pub is_established: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tuple {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

impl TcpConnection {
    /// Whether this node has chosen a backend for the connection.
    pub fn has_dnat(&self) -> bool {
        self.reply.source != self.original.destination
    }

    pub fn has_snat(&self) -> bool {
        self.reply.destination.ip() != self.original.source.ip()
    }

    /// Returns `None` for a closed connection too.
    pub(super) fn parse(line: &str) -> Option<Self> {
        // Most entries of a busy node are of closed connections, so those are not parsed.
        if is_closed(line) {
            return None;
        }
        Self::parse_in_any_state(line)
    }

    pub(super) fn parse_in_any_state(line: &str) -> Option<Self> {
        let mut words = words(line);
        if words.next() != Some("tcp") {
            return None;
        }
        // Each direction has its source, its destination, and then their ports.
        let mut addresses = Vec::with_capacity(4);
        let mut ports = Vec::with_capacity(4);
        let mut is_established = false;
        for word in words {
            match word.split_once('=').unwrap_or(("state", word)) {
                ("src" | "dst", address) => addresses.push(address.parse().ok()?),
                ("sport" | "dport", port) => ports.push(port.parse().ok()?),
                ("state", "ESTABLISHED") => is_established = true,
                _ => {}
            }
        }
        let sockets =
            addresses.into_iter().zip(ports).map(|(address, port)| SocketAddr::new(address, port));
        let tuples = sockets.tuples().map(|(source, destination)| Tuple { source, destination });
        let (original, reply) = tuples.collect_tuple()?;
        Some(Self { original, reply, is_established })
    }
}

/// The words of one entry. Both programs print its protocol first, and its original direction before the other.
pub fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split([' ', ',', '(', ')'])
}

pub(super) fn is_closed(line: &str) -> bool {
    ["CLOSED", " CLOSE ", "TIME_WAIT"].iter().any(|state| line.contains(state))
}

/// Both programs leave zone 0 out.
pub(super) fn zone_in(line: &str) -> u16 {
    words(line).find_map(|word| word.strip_prefix("zone=")?.parse().ok()).unwrap_or(0)
}

/// Goes through the open connections of OVN and of the host. A connection comes once for each zone that it passes.
pub async fn for_each_tcp_connection(
    ovs: &OpenVswitch,
    mut take: impl FnMut(TcpConnection),
) -> anyhow::Result<()> {
    let mut take_line = |line: &str| TcpConnection::parse(line).into_iter().for_each(&mut take);
    if ovs.has_userspace_datapath().await? {
        for_each_in_userspace(ovs, &mut take_line).await?;
    }
    for_each_line("conntrack", &["-L", "-p", "tcp"], take_line).await
}

/// Goes through the entries of the table that OVN uses.
pub async fn for_each_in_datapath(ovs: &OpenVswitch, take: impl FnMut(&str)) -> anyhow::Result<()> {
    if ovs.has_userspace_datapath().await? {
        return for_each_in_userspace(ovs, take).await;
    }
    for_each_line("conntrack", &["-L"], take).await
}

pub(super) async fn for_each_in_userspace(
    ovs: &OpenVswitch,
    take: impl FnMut(&str),
) -> anyhow::Result<()> {
    let target = format!("--target={}", ovs.control_socket()?.display());
    let dump = [&target, "dpctl/dump-conntrack", USERSPACE_DATAPATH];
    for_each_line("ovs-appctl", &dump, take).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_programs_entries_are_read_unless_they_are_closed_or_not_tcp() {
        let kernel = "tcp      6 117 ESTABLISHED src=192.0.2.1 dst=198.51.100.1 sport=5000 dport=80 \
                      src=10.244.2.3 dst=100.64.0.2 sport=8080 dport=5000 [ASSURED] mark=2 zone=7 use=1";
        let userspace = "tcp,orig=(src=2001:db8::1,dst=2001:db8::9,sport=5000,dport=80),reply=(src=2001:db8::9,\
                         dst=2001:db8::1,sport=80,dport=5000),zone=2,protoinfo=(state=SYN_SENT)";
        for (line, expected) in [
            (kernel.to_owned(), Some("192.0.2.1:5000 198.51.100.1:80 dnat=true snat=true true")),
            (
                kernel.replace("ESTABLISHED", "CLOSE_WAIT"),
                Some("192.0.2.1:5000 198.51.100.1:80 dnat=true snat=true false"),
            ),
            (kernel.replace("ESTABLISHED", "TIME_WAIT"), None),
            (kernel.replace("ESTABLISHED", "CLOSE"), None),
            (kernel.replace("tcp", "sctp"), None),
            (
                userspace.to_owned(),
                Some("[2001:db8::1]:5000 [2001:db8::9]:80 dnat=false snat=false false"),
            ),
            (userspace.replace("SYN_SENT", "CLOSED"), None),
        ] {
            let found = TcpConnection::parse(&line).map(|found| {
                let Tuple { source, destination } = found.original;
                let (dnat, snat) = (found.has_dnat(), found.has_snat());
                format!("{source} {destination} dnat={dnat} snat={snat} {}", found.is_established)
            });
            assert_eq!(found.as_deref(), expected, "{line}");
        }
    }
}
