//! The interfaces through which the host passes outside traffic to its gateway routers, one for
//! each network.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use nix::net::if_::{InterfaceFlags, if_nametoindex};

use crate::base::Text;
use crate::base::command::{run, run_line};

const NAME: &str = "ovn-nb-door";
const TIMEOUT: Duration = Duration::from_secs(5);

/// A user-defined network's number, or nothing for the default network.
pub type NetworkId = Option<u16>;

pub fn name(network: NetworkId) -> String {
    network.map_or(NAME.into(), |id| format!("{NAME}{id}"))
}

pub struct SteeringPorts {
    integration_bridge: String,
    ovs_db: Option<String>,
    /// Each with its port in NB, and its interface's index.
    open: BTreeMap<NetworkId, (Text, u32)>,
    /// Those that could not be bound, each with the cause, and its index if it is up from before.
    failed: BTreeMap<NetworkId, (String, Option<u32>)>,
}

impl SteeringPorts {
    pub fn new(integration_bridge: String, ovs_db: Option<String>) -> Self {
        Self { integration_bridge, ovs_db, open: BTreeMap::new(), failed: BTreeMap::new() }
    }

    /// Each with its index, by which the rules name it. Open vSwitch may make one anew when it restarts.
    pub fn indexes(&self) -> BTreeMap<NetworkId, u32> {
        let open = self.open.iter().map(|(&network, &(_, index))| (network, index));
        open.chain(self.failed.iter().filter_map(|(&network, it)| Some((network, it.1?)))).collect()
    }

    /// Takes each network's port in NB. To `repair`, it also looks at the interfaces, and tries
    /// the failed ones again. One that cannot be opened stops no other, unless Open vSwitch hangs.
    pub async fn reconcile(
        &mut self,
        wanted: &BTreeMap<NetworkId, Text>,
        bridge: &str,
        repair: bool,
    ) -> anyhow::Result<()> {
        self.open.retain(|network, (port, _)| wanted.get(network) == Some(port));
        self.failed.retain(|network, _| !repair && wanted.contains_key(network));
        let mut outcome = Ok(());
        if repair {
            let present = interfaces()?;
            self.open.retain(|network, (_, index)| present.get(network) == Some(&Some(*index)));
            for &network in present.keys().filter(|it| it.is_some() && !wanted.contains_key(it)) {
                outcome = outcome.and(self.remove(network).await);
            }
        }
        let mut hang = None;
        for (&network, port) in wanted {
            if self.open.contains_key(&network) || self.failed.contains_key(&network) {
                continue;
            }
            let start = Instant::now();
            let bound = match hang.clone() {
                Some(cause) => Err(cause),
                None => {
                    self.bind(&name(network), port, bridge).await.map_err(|it| format!("{it:#}"))
                }
            };
            match bound {
                Ok(index) => drop(self.open.insert(network, (port.clone(), index))),
                Err(cause) => {
                    hang = hang.or((start.elapsed() >= TIMEOUT).then(|| cause.clone()));
                    self.failed.insert(network, (cause, interfaces()?.remove(&network).flatten()));
                }
            }
        }
        self.failed.values().next().map_or(outcome, |(cause, _)| Err(anyhow!("{cause}")))
    }

    /// Fails unless ovn-controller has installed each open port's flows.
    pub async fn require_installed(&self) -> anyhow::Result<()> {
        if self.open.is_empty() {
            return Ok(());
        }
        let find = "--bare --columns=name find Interface external_ids:ovn-installed=true";
        let installed = self.vsctl(&find.split(' ').collect::<Vec<_>>()).await?;
        for name in self.open.keys().map(|&network| name(network)) {
            ensure!(installed.lines().any(|it| it == name), "ovn-controller has not bound {name}");
        }
        Ok(())
    }

    pub async fn remove_all(&self) -> anyhow::Result<()> {
        for network in interfaces()?.into_keys() {
            self.remove(network).await?;
        }
        Ok(())
    }

    /// Binds an interface to the agent's port on an external switch.
    async fn bind(&self, name: &str, port: &str, bridge: &str) -> anyhow::Result<u32> {
        let mtu = std::fs::read_to_string(format!("/sys/class/net/{bridge}/mtu"));
        let mtu = mtu.with_context(|| format!("there is no interface {bridge}"))?;
        let mtu = format!("mtu_request={}", mtu.trim().parse::<u32>()?);
        let id = format!("external_ids:iface-id={port:?}");
        let add = ["--may-exist", "add-port", &self.integration_bridge, name];
        let set = ["--", "set", "Interface", name, "type=internal", &id, &mtu];
        self.vsctl(&[&add[..], &set].concat()).await?;
        // This fails, harmlessly, on a host without IPv6.
        run_line(&format!("ip link set {name} addrgenmode none"), "").await.ok();
        run_line(&format!("ip link set {name} arp off up"), "").await?;
        Ok(if_nametoindex(name)?)
    }

    async fn remove(&self, network: NetworkId) -> anyhow::Result<()> {
        self.vsctl(&["--if-exists", "del-port", &name(network)]).await.map(drop)
    }

    async fn vsctl(&self, arguments: &[&str]) -> anyhow::Result<String> {
        let database = self.ovs_db.as_ref().map(|remote| format!("--db={remote}"));
        let timeout = format!("--timeout={}", TIMEOUT.as_secs());
        let flags: Vec<_> = database.as_deref().into_iter().chain([&*timeout]).collect();
        run("ovs-vsctl", &[&flags, arguments].concat(), "").await
    }
}

/// The host's steering ports, each with its index if it is up.
fn interfaces() -> nix::Result<BTreeMap<NetworkId, Option<u32>>> {
    let ports = nix::ifaddrs::getifaddrs()?.filter_map(|link| {
        let network = link.interface_name.strip_prefix(NAME)?.parse().ok();
        let index = link.address?.as_link_addr()?.ifindex() as u32;
        (name(network) == link.interface_name)
            .then_some((network, link.flags.contains(InterfaceFlags::IFF_UP).then_some(index)))
    });
    Ok(ports.collect())
}
