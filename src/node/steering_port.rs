//! The interface through which the host passes outside traffic to its gateway router.

use anyhow::Context;
use nix::net::if_::{InterfaceFlags, if_nametoindex};

use super::command::{run, run_line};
use super::plan::NodePlan;
use crate::topology::stored::steering_port;

pub const NAME: &str = "ovn-nb-door";

/// The interface's index, if it is up. Open vSwitch may make it anew when it restarts.
pub fn index() -> Option<u32> {
    let mut links = nix::ifaddrs::getifaddrs().ok()?;
    links
        .find(|link| link.interface_name == NAME && link.flags.contains(InterfaceFlags::IFF_UP))?;
    if_nametoindex(NAME).ok()
}

/// Binds the interface to the agent's port on the node's external switch.
pub async fn open(
    plan: &NodePlan,
    integration_bridge: &str,
    ovs_db: Option<&str>,
) -> anyhow::Result<()> {
    let bridge = plan.node.gateway_bridge();
    let mtu = std::fs::read_to_string(format!("/sys/class/net/{bridge}/mtu"));
    let mtu = mtu.with_context(|| format!("there is no interface {bridge}"))?;
    let mtu = format!("mtu_request={}", mtu.trim().parse::<u32>()?);
    let id = format!("external_ids:iface-id={:?}", steering_port(&plan.name));
    let add = ["--may-exist", "add-port", integration_bridge, NAME];
    let set = ["--", "set", "Interface", NAME, "type=internal", &id, &mtu];
    vsctl(ovs_db, &[&add[..], &set].concat()).await?;
    // This fails, harmlessly, on a host without IPv6.
    run_line(&format!("ip link set {NAME} addrgenmode none"), "").await.ok();
    run_line(&format!("ip link set {NAME} arp off up"), "").await.map(drop)
}

pub async fn remove(ovs_db: Option<&str>) -> anyhow::Result<()> {
    match if_nametoindex(NAME) {
        Ok(_) => vsctl(ovs_db, &["--if-exists", "del-port", NAME]).await,
        Err(_) => Ok(()),
    }
}

async fn vsctl(ovs_db: Option<&str>, arguments: &[&str]) -> anyhow::Result<()> {
    let database = ovs_db.map(|remote| format!("--db={remote}"));
    let flags: Vec<_> = database.as_deref().into_iter().chain(["--timeout=5"]).collect();
    run("ovs-vsctl", &[&flags, arguments].concat(), "").await.map(drop)
}
