//! Reads the NAT rules that ovnkube-node has on this host.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use crate::util::command::run_line;
use crate::util::net::{Destination, Protocol};

/// Where ovnkube-node keeps its DNAT rules: iptables' tables up to v1.3, and later its own.
const OVNKUBE_TABLES: [&str; 3] = ["ip nat", "ip6 nat", "inet ovn-kubernetes"];
/// On a host with legacy iptables, the kernel's list of tables and the program that shows them.
const LEGACY_TABLES: [(&str, &str); 2] = [
    ("/proc/net/ip_tables_names", "iptables-legacy-save -t nat"),
    ("/proc/net/ip6_tables_names", "ip6tables-legacy-save -t nat"),
];

/// The addresses that ovnkube-node's NAT rules mention, and the destinations that they match.
#[derive(Default, PartialEq)]
pub struct OvnkubeRules {
    addresses: HashSet<IpAddr>,
    matched: HashSet<Destination>,
}

impl OvnkubeRules {
    pub async fn read() -> anyhow::Result<Self> {
        let mut commands = OVNKUBE_TABLES.map(|table| format!("nft list table {table}")).to_vec();
        for (tables, command) in LEGACY_TABLES {
            // The program would make the kernel load a table that is not there.
            if std::fs::read_to_string(tables).is_ok_and(|names| names.contains("nat")) {
                commands.push(command.into());
            }
        }
        let mut all = Self::default();
        for command in commands {
            match run_line(&command, "").await {
                Ok(rules) => {
                    all.addresses.extend(addresses_in(&rules));
                    all.matched.extend(rules.split(['\n', ',']).filter_map(matched_by));
                }
                // No version of ovn-kubernetes has all of the tables.
                Err(error) if error.to_string().contains("No such file or directory") => {}
                Err(error) => return Err(error.context("cannot read ovnkube's rules")),
            }
        }
        Ok(all)
    }

    pub fn matches(&self, destination: Destination) -> bool {
        self.matched.contains(&destination)
    }

    pub fn lead_to(&self, cluster_ips: &[IpAddr]) -> bool {
        cluster_ips.iter().any(|address| self.addresses.contains(address))
    }
}

fn addresses_in(rules: &str) -> impl Iterator<Item = IpAddr> {
    rules.split_whitespace().filter_map(address_in)
}

/// Reads a word that is an address, with or without a port.
fn address_in(word: &str) -> Option<IpAddr> {
    if let Ok(address) = word.parse::<IpAddr>() {
        return Some(address);
    }
    let socket: SocketAddr = word.parse().ok()?;
    Some(socket.ip())
}

/// The destination that a rule or a map's element matches: its first address, and the first number after that.
fn matched_by(rule: &str) -> Option<Destination> {
    let is_named =
        |protocol: &Protocol| rule.split_whitespace().any(|word| word == protocol.keyword());
    let protocol = Protocol::ALL.into_iter().find(is_named)?;
    // iptables writes an address with its prefix length.
    let mut words = rule.split_whitespace().filter_map(|word| word.split('/').next());
    let address: IpAddr = words.find_map(|word| word.parse().ok())?;
    let port = words.find_map(|word| word.parse().ok())?;
    Some(Destination { socket: SocketAddr::new(address, port), protocol })
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    impl OvnkubeRules {
        pub fn leading_to(addresses: impl Iterator<Item = IpAddr>) -> Self {
            Self { addresses: addresses.collect(), ..Self::default() }
        }
    }

    #[test]
    fn a_destination_is_found_in_each_form_of_rule() {
        for (rule, destination) in [
            (
                "ip daddr 192.0.2.1 tcp dport 80 counter packets 0 dnat to 10.96.0.1:81",
                "tcp 192.0.2.1:80",
            ),
            ("elements = { 2001:db8::1 . udp . 53 : fd96::1 . 54", "udp [2001:db8::1]:53"),
            (
                "-A OVN-KUBE-EXTERNALIP -d 192.0.2.1/32 -p tcp -m tcp --dport 80 -j DNAT",
                "tcp 192.0.2.1:80",
            ),
            ("tcp dport 30080 counter packets 0 dnat to 10.96.0.1:80", "none"),
        ] {
            let found = matched_by(rule)
                .map(|found| format!("{} {}", found.protocol.keyword(), found.socket));
            assert_eq!(found.as_deref().unwrap_or("none"), destination, "{rule}");
        }
    }

    #[test]
    fn targets_are_found_in_rules_and_in_maps() {
        let rules = "tcp dport 30080 counter packets 0 dnat to 10.96.0.1:80
            dnat to [fd96::1]:80 elements = { tcp . 30081 : 10.96.0.2 . 80, 10.96.0.0/16 }
            -A OVN-KUBE-NODEPORT -p tcp -j DNAT --to-destination 10.96.0.3:80";
        assert_eq!(addresses_in(rules).join(" "), "10.96.0.1 fd96::1 10.96.0.2 10.96.0.3");
    }
}
