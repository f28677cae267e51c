//! Follows a first packet through what `nft list table` prints.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use k8s_openapi::jiff::SignedDuration;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Client {
    Pod,
    Node,
    Outside,
}

/// With no backend, the client is refused or dropped.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Outcome {
    pub backends: BTreeSet<SocketAddr>,
    pub keeps_source: bool,
    /// The timeout of affinity, in seconds.
    pub affinity: Option<i64>,
}

/// Chains and sets are known by their table's family and their name.
#[derive(Default)]
pub struct Table {
    rules: HashMap<(String, String), Vec<String>>,
    elements: HashMap<(String, String, String), String>,
    /// The sets' timeouts in seconds, by their names.
    timeouts: HashMap<String, i64>,
}

/// Whether a rule or a match lists a subnet or an address that has this client.
pub fn lists(text: &str, client: IpAddr) -> bool {
    let subnet =
        |word: &str| word.parse().or_else(|_| word.parse::<IpAddr>().map(IpNet::from)).ok();
    text.split([' ', ',', '{', '}'])
        .filter_map(subnet)
        .any(|subnet: IpNet| subnet.contains(&client))
}

fn key(target: SocketAddr, protocol: &str) -> String {
    format!("{} . {protocol} . {}", target.ip(), target.port())
}

impl Table {
    pub fn parse(listing: &str) -> Self {
        let (mut table, mut family, mut block) = (Self::default(), "", ("", ""));
        let mut is_in_elements = false;
        for line in listing.lines().map(str::trim) {
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["table", its_family, _, "{"] => (family, block) = (its_family, ("", "")),
                [kind @ ("chain" | "map" | "set"), name, "{"] => block = (kind, name),
                ["}"] | [""] => {}
                ["timeout", time] => {
                    _ = table
                        .timeouts
                        .insert(block.1.into(), time.parse::<SignedDuration>().unwrap().as_secs())
                }
                _ if block.0 == "chain" => table
                    .rules
                    .entry((family.into(), block.1.into()))
                    .or_default()
                    .push(line.into()),
                _ if is_in_elements || line.starts_with("elements = {") => {
                    is_in_elements = !line.ends_with('}');
                    for element in line
                        .trim_start_matches("elements = {")
                        .trim_end_matches([',', '}'])
                        .split(", ")
                    {
                        let (key, value) = element.split_once(" : ").unwrap_or((element, ""));
                        let key = key.split(" comment ").next().unwrap().trim();
                        table.elements.insert(
                            (family.into(), block.1.into(), key.into()),
                            value.trim().into(),
                        );
                    }
                }
                _ => {}
            }
        }
        table
    }

    fn element(&self, family: &str, set: &str, key: &str) -> Option<&str> {
        self.elements.get(&(family.into(), set.into(), key.into())).map(String::as_str)
    }

    /// Nothing, if kube-proxy leaves the packet alone.
    pub fn in_kube_proxy(
        &self,
        client: Client,
        target: SocketAddr,
        protocol: &str,
        is_node_port: bool,
    ) -> Option<Outcome> {
        let family = if target.is_ipv6() { "ip6" } else { "ip" };
        let (key, served, unserved) = match is_node_port {
            true => (
                format!("{protocol} . {}", target.port()),
                "service-nodeports",
                "no-endpoint-nodeports",
            ),
            false => (key(target, protocol), "service-ips", "no-endpoint-services"),
        };
        let mut outcome = Outcome { keeps_source: true, ..Outcome::default() };
        match self.element(family, served, &key) {
            Some(verdict) => {
                self.follow(family, verdict.strip_prefix("goto ").unwrap(), client, &mut outcome)
            }
            None => _ = self.element(family, unserved, &key)?,
        }
        Some(outcome)
    }

    fn follow(&self, family: &str, chain: &str, client: Client, outcome: &mut Outcome) {
        for rule in self.rules.get(&(family.into(), chain.into())).into_iter().flatten() {
            let rule = rule.split(" comment ").next().unwrap();
            let (applies, action) = match rule.split(' ').collect::<Vec<_>>()[..] {
                ["update", set, ..] => {
                    outcome.affinity = Some(self.timeouts[&set[1..]]);
                    continue;
                }
                // These only repeat an earlier choice, or are for hairpins and cluster IPs.
                [_, "saddr", set, ..] if set.starts_with('@') => continue,
                [_, "daddr", ..] | [_, "saddr", _, "jump", _] => continue,
                [_, "saddr", "10.244.0.0/16" | "fd00::/16", ref action @ ..] => {
                    (client == Client::Pod, action.to_vec())
                }
                ["fib", "saddr", "type", "local", ref action @ ..] => {
                    (client == Client::Node, action.to_vec())
                }
                ref action => (true, action.to_vec()),
            };
            match action[..] {
                _ if !applies => {}
                ["jump", "mark-for-masquerade"] => outcome.keeps_source = false,
                ["goto", next] => return self.follow(family, next, client, outcome),
                ["numgen", "random", ..] => {
                    let targets = action.windows(2).filter(|words| words[0] == "goto");
                    targets.for_each(|target| {
                        self.follow(family, target[1].trim_end_matches(','), client, outcome)
                    });
                }
                [.., "dnat", "to", backend] => {
                    outcome.backends.insert(backend.parse().unwrap());
                }
                _ => panic!("kube-proxy has a rule of an unknown form: {rule}"),
            }
        }
    }

    pub fn kube_proxy_admits(&self, client: IpAddr, target: SocketAddr, protocol: &str) -> bool {
        let family = if target.is_ipv6() { "ip6" } else { "ip" };
        let Some(verdict) = self.element(family, "firewall-ips", &key(target, protocol)) else {
            return true;
        };
        let [rule] = &self.rules[&(family.into(), verdict.trim_start_matches("goto ").into())][..]
        else {
            panic!("{verdict}")
        };
        assert!(rule.contains("saddr != ") && rule.ends_with(" drop"), "{rule}");
        lists(rule, client)
    }

    pub fn node_agent_admits(&self, client: IpAddr, target: SocketAddr, protocol: &str) -> bool {
        let Some(verdict) = self.set_element("restricted", target, protocol) else {
            return true;
        };
        let rules = &self.rules[&("inet".into(), verdict.trim_start_matches("jump ").into())];
        let first = rules.iter().find(|rule| *rule == "drop" || lists(rule, client));
        first.is_none_or(|rule| rule.ends_with(" return"))
    }

    /// Whether one of the node agent's sets has a frontend.
    pub fn has(&self, set: &str, target: SocketAddr, protocol: &str) -> bool {
        self.set_element(set, target, protocol).is_some()
    }

    fn set_element(&self, set: &str, target: SocketAddr, protocol: &str) -> Option<&str> {
        self.element(
            "inet",
            &format!("{set}{}", if target.is_ipv6() { 6 } else { 4 }),
            &key(target, protocol),
        )
    }

    /// Nothing, if the node agent does not translate the packet.
    pub fn in_node_agent(
        &self,
        origin: &str,
        target: SocketAddr,
        protocol: &str,
    ) -> Option<Outcome> {
        if self.has(&format!("refused_{origin}"), target, protocol) {
            return Some(Outcome::default());
        }
        let chain =
            self.set_element(&format!("from_{origin}"), target, protocol)?.strip_prefix("goto ")?;
        let affinity =
            chain.split('_').find_map(|word| word.strip_prefix("affinity")?.parse().ok());
        let look_up = |map: &str, index: &str| {
            self.element("inet", map, &format!("{} . {index}", key(target, protocol))).unwrap()
        };
        let backend = |at: usize| {
            let mut value = look_up(chain, &at.to_string());
            if affinity.is_some() {
                value = look_up(&format!("by_id_{}", chain.split('_').next().unwrap()), value);
            }
            let (address, port) = value.split_once(" . ").unwrap();
            SocketAddr::new(address.parse().unwrap(), port.parse().unwrap())
        };
        let count = chain.rsplit('_').next()?.parse().unwrap();
        Some(Outcome {
            backends: (0..count).map(backend).collect(),
            keeps_source: chain.contains("_keep_"),
            affinity,
        })
    }
}
