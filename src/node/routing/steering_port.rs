//! The interfaces through which the host passes outside traffic to its gateway routers, one for
//! each network.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use nix::net::if_::{InterfaceFlags, if_nametoindex};
use rtnetlink::LinkUnspec;
use rtnetlink::packet_route::link::{AfSpecInet6, AfSpecUnspec, In6AddrGenMode, LinkAttribute};

use crate::node::plan::NetworkId;
use crate::node::status::Pass;
use crate::util::Text;
use crate::util::links::mtu_of;
use crate::util::ovs::OpenVswitch;
use crate::util::rtnetlink::Connection;

const NAME: &str = "ovn-nb-door";
const TIMEOUT: Duration = Duration::from_secs(5);

pub fn name(network: NetworkId) -> String {
    match network {
        None => NAME.into(),
        Some(id) => format!("{NAME}{id}"),
    }
}

pub struct SteeringPorts {
    ovs: OpenVswitch,
    open: BTreeMap<NetworkId, OpenPort>,
    failed: BTreeMap<NetworkId, FailedPort>,
}

struct OpenPort {
    /// The logical switch port in NB to which the interface is bound.
    logical_port: Text,
    index: u32,
}

/// A port that could not be bound.
struct FailedPort {
    cause: String,
    /// The interface's index, if it is up from before and so may still work.
    index: Option<u32>,
}

impl SteeringPorts {
    pub fn new(ovs: OpenVswitch) -> Self {
        Self { ovs, open: BTreeMap::new(), failed: BTreeMap::new() }
    }

    /// The interfaces' indexes, by which the kernel's rules name them. Open vSwitch may make an interface anew
    /// when it restarts, and the rules must then be written again.
    pub fn indexes(&self) -> BTreeMap<NetworkId, u32> {
        let open = self.open.iter().map(|(&network, port)| (network, port.index));
        let failed = self.failed.iter().filter_map(|(&network, port)| Some((network, port.index?)));
        open.chain(failed).collect()
    }

    /// Binds an interface to each network's port in NB. A [`Pass::Repair`] also looks at the interfaces, and tries
    /// the failed ones again. A port that cannot be opened stops no other, unless Open vSwitch hangs.
    pub async fn reconcile(
        &mut self,
        desired: &BTreeMap<NetworkId, Text>,
        bridge: &str,
        pass: Pass,
    ) -> anyhow::Result<()> {
        self.open.retain(|network, port| desired.get(network) == Some(&port.logical_port));
        self.failed.retain(|network, _| pass == Pass::Update && desired.contains_key(network));
        let mut removals = Ok(());
        if pass == Pass::Repair {
            let present = interfaces()?;
            self.open.retain(|network, port| present.get(network) == Some(&Some(port.index)));
            for &network in present.keys() {
                if network.is_some() && !desired.contains_key(&network) {
                    removals = removals.and(self.remove(network).await);
                }
            }
        }
        self.open_missing(desired, bridge).await?;
        if let Some(port) = self.failed.values().next() {
            bail!("{}", port.cause);
        }
        removals
    }

    async fn open_missing(
        &mut self,
        desired: &BTreeMap<NetworkId, Text>,
        bridge: &str,
    ) -> anyhow::Result<()> {
        // After one timeout, the other ports fail for the same cause without waiting too.
        let mut timeout: Option<String> = None;
        for (&network, logical_port) in desired {
            if self.open.contains_key(&network) || self.failed.contains_key(&network) {
                continue;
            }
            let start = Instant::now();
            let cause = match &timeout {
                Some(cause) => cause.clone(),
                None => match self.bind(&name(network), logical_port, bridge).await {
                    Ok(index) => {
                        let port = OpenPort { logical_port: logical_port.clone(), index };
                        self.open.insert(network, port);
                        continue;
                    }
                    Err(error) => format!("{error:#}"),
                },
            };
            if start.elapsed() >= TIMEOUT {
                timeout = Some(cause.clone());
            }
            let index = interfaces()?.remove(&network).flatten();
            self.failed.insert(network, FailedPort { cause, index });
        }
        Ok(())
    }

    /// Fails unless ovn-controller has installed each open port's flows.
    pub async fn require_installed(&self) -> anyhow::Result<()> {
        if self.open.is_empty() {
            return Ok(());
        }
        let find = "--bare --columns=name find Interface external_ids:ovn-installed=true";
        let installed = self.ovs.vsctl(&find.split(' ').collect::<Vec<_>>()).await?;
        for name in self.open.keys().map(|&network| name(network)) {
            ensure!(
                installed.lines().any(|line| line == name),
                "ovn-controller has not bound {name}"
            );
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
        let mtu = mtu_of(bridge).with_context(|| format!("there is no interface {bridge}"))?;
        let mtu = format!("mtu_request={mtu}");
        let id = format!("external_ids:iface-id={port:?}");
        let add = ["--may-exist", "add-port", &self.ovs.integration_bridge, name];
        let set = ["--", "set", "Interface", name, "type=internal", &id, &mtu];
        self.ovs.vsctl(&[&add[..], &set].concat()).await?;
        bring_up(name).await.with_context(|| format!("cannot bring {name} up"))
    }

    async fn remove(&self, network: NetworkId) -> anyhow::Result<()> {
        self.ovs.vsctl(&["--if-exists", "del-port", &name(network)]).await.map(drop)
    }
}

/// Returns the interface's index. The interface gets no address and sends no ARP, so the host sends nothing of
/// its own there.
async fn bring_up(name: &str) -> anyhow::Result<u32> {
    let index = if_nametoindex(name)?;
    let kernel = Connection::open()?;
    let no_link_local = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
    let no_link_local = LinkUnspec::new_with_index(index)
        .append_extra_attribute(LinkAttribute::AfSpecUnspec(vec![no_link_local]));
    // This fails, harmlessly, on a host without IPv6.
    kernel.handle.link().set(no_link_local.build()).execute().await.ok();
    let up = LinkUnspec::new_with_index(index).arp(false).up();
    kernel.handle.link().set(up.build()).execute().await?;
    Ok(index)
}

/// The host's steering ports, each with its index if it is up.
fn interfaces() -> nix::Result<BTreeMap<NetworkId, Option<u32>>> {
    let ports = nix::ifaddrs::getifaddrs()?.filter_map(|link| {
        let network = link.interface_name.strip_prefix(NAME)?.parse().ok();
        if name(network) != link.interface_name {
            return None;
        }
        let index = link.address?.as_link_addr()?.ifindex() as u32;
        let is_up = link.flags.contains(InterfaceFlags::IFF_UP);
        Some((network, is_up.then_some(index)))
    });
    Ok(ports.collect())
}
