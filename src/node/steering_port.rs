//! The interface through which the host passes outside traffic to its gateway router.

use anyhow::Context;
use nix::net::if_::{InterfaceFlags, if_nametoindex};

use super::command::{run, run_line};
use super::host::HostOptions;
use super::plan::NodePlan;
use crate::topology::door_port;

pub const NAME: &str = "ovn-nb-door";

/// The interface's index, if it is up. Open vSwitch may make it anew when it restarts.
pub fn index() -> Option<u32> {
    let mut links = nix::ifaddrs::getifaddrs().ok()?;
    links
        .find(|link| link.interface_name == NAME && link.flags.contains(InterfaceFlags::IFF_UP))?;
    if_nametoindex(NAME).ok()
}

/// Binds the interface to the agent's port on the node's external switch.
pub async fn open(options: &HostOptions, plan: &NodePlan) -> anyhow::Result<()> {
    let mtu = std::fs::read_to_string(format!("/sys/class/net/{}/mtu", plan.bridge()));
    let mtu = mtu.with_context(|| format!("there is no interface {}", plan.bridge()))?;
    let mtu = format!("mtu_request={}", mtu.trim().parse::<u32>()?);
    let id = format!("external_ids:iface-id={:?}", door_port(&plan.name));
    let add = ["--may-exist", "add-port", &options.integration_bridge, NAME];
    let set = ["--", "set", "Interface", NAME, "type=internal", &id, &mtu];
    vsctl(options, &[&add[..], &set].concat()).await?;
    // This fails, harmlessly, on a host without IPv6.
    run_line(&format!("ip link set {NAME} addrgenmode none"), "").await.ok();
    run_line(&format!("ip link set {NAME} arp off up"), "").await.map(drop)
}

pub async fn remove(options: &HostOptions) -> anyhow::Result<()> {
    match if_nametoindex(NAME) {
        Ok(_) => vsctl(options, &["--if-exists", "del-port", NAME]).await,
        Err(_) => Ok(()),
    }
}

async fn vsctl(options: &HostOptions, arguments: &[&str]) -> anyhow::Result<()> {
    let database = options.ovs_db.as_ref().map(|remote| format!("--db={remote}"));
    let flags: Vec<_> = database.as_deref().into_iter().chain(["--timeout=5"]).collect();
    run("ovs-vsctl", &[&flags, arguments].concat(), "").await.map(drop)
}
