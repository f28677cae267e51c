//! Puts a node's duties into its kernel and its Open vSwitch, and takes them out again.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::process::Stdio;

use anyhow::{Context, ensure};
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::duties::Duties;
use super::ruleset::{self, TABLES};
use crate::topology::door_port;

const DOOR: &str = "ovn-nb-door";
const RULE_PRIORITY: &str = "5000";
/// The routing protocol number that marks an `ip rule` as the helper's.
const RULE_PROTOCOL: &str = "177";

pub struct HostOptions {
    pub management_interface: String,
    pub integration_bridge: String,
    pub ovs_db: Option<String>,
}

pub struct Host {
    options: HostOptions,
    /// The script last applied, and how the kernel listed its result.
    applied: Option<(String, String)>,
    tables: Option<BTreeSet<(IpAddr, u32)>>,
    udp_translations: BTreeSet<(SocketAddr, SocketAddr)>,
}

#[derive(Deserialize)]
struct Rule {
    src: String,
    table: Option<String>,
    protocol: Option<String>,
}

impl Host {
    pub fn new(options: HostOptions) -> Self {
        Self { options, applied: None, tables: None, udp_translations: BTreeSet::new() }
    }

    /// Applies what has changed and, to `repair`, also what someone else has undone. A door that
    /// cannot be opened does not keep the other rules from being applied.
    pub(super) async fn keep(&mut self, duties: &Duties, repair: bool) -> anyhow::Result<()> {
        let door = match duties.has_door {
            true => {
                self.open_door(duties).await.context("cannot open the way into the gateway router")
            }
            false => Ok(()),
        };
        let script = ruleset::script(
            duties,
            &self.options.management_interface,
            (duties.has_door && door.is_ok()).then_some(DOOR),
        );
        let intact = match &self.applied {
            Some((applied, listed)) if *applied == script => {
                !repair || listing().await.is_ok_and(|now| now == *listed)
            }
            _ => false,
        };
        if !intact {
            self.applied = None;
            run("nft", &["-f", "-"], &script).await?;
            self.applied = Some((script, listing().await?));
            let before = std::mem::replace(&mut self.udp_translations, duties.udp_translations());
            for &(entrance, target) in before.difference(&self.udp_translations) {
                forget_udp_flows(entrance, target).await;
            }
        }
        let tables = duties.egress.as_ref().map(|egress| egress.tables.clone()).unwrap_or_default();
        if self.tables.as_ref() != Some(&tables) || (repair && !tables.is_empty()) {
            self.tables = None;
            keep_rules(&tables).await?;
            self.tables = Some(tables);
        }
        door
    }

    /// Removes all that the helper has made.
    pub async fn clear(&self) -> anyhow::Result<()> {
        run("nft", &["-f", "-"], &ruleset::removal()).await?;
        keep_rules(&BTreeSet::new()).await?;
        if nix::net::if_::if_nametoindex(DOOR).is_ok() {
            self.vsctl(&["--if-exists", "del-port", DOOR]).await?;
        }
        Ok(())
    }

    /// Binds an interface to the agent's port on the node's external switch.
    async fn open_door(&mut self, duties: &Duties) -> anyhow::Result<()> {
        let is_up = |link: nix::ifaddrs::InterfaceAddress| {
            link.interface_name == DOOR
                && link.flags.contains(nix::net::if_::InterfaceFlags::IFF_UP)
        };
        if self.applied.is_some() && nix::ifaddrs::getifaddrs()?.any(is_up) {
            return Ok(());
        }
        let mtu = std::fs::read_to_string(format!("/sys/class/net/{}/mtu", duties.bridge));
        let mtu: u32 = mtu
            .with_context(|| format!("there is no interface {}", duties.bridge))?
            .trim()
            .parse()?;
        let (id, mtu) = (
            format!("external_ids:iface-id={:?}", door_port(&duties.node)),
            format!("mtu_request={mtu}"),
        );
        let add = [
            "--may-exist",
            "add-port",
            &self.options.integration_bridge,
            DOOR,
            "--",
            "set",
            "Interface",
            DOOR,
            "type=internal",
            &id,
            &mtu,
        ];
        self.vsctl(&add).await?;
        // This fails, harmlessly, on a host without IPv6.
        run("ip", &["link", "set", DOOR, "addrgenmode", "none"], "").await.ok();
        run("ip", &["link", "set", DOOR, "arp", "off", "up"], "").await.map(drop)
    }

    async fn vsctl(&self, arguments: &[&str]) -> anyhow::Result<String> {
        let database = self.options.ovs_db.as_ref().map(|remote| format!("--db={remote}"));
        let flags: Vec<_> = database.as_deref().into_iter().chain(["--timeout=5"]).collect();
        run("ovs-vsctl", &[&flags, arguments].concat(), "").await
    }
}

/// One table at a time, because some releases of `nft` find only the last of several.
async fn listing() -> anyhow::Result<String> {
    let mut listing = String::new();
    for table in TABLES {
        listing += &run("nft", &[&format!("list table {table}")], "").await?;
    }
    Ok(listing)
}

/// A UDP client that keeps its port would otherwise stay with a target that is gone.
async fn forget_udp_flows(entrance: SocketAddr, target: SocketAddr) {
    let line = format!(
        "-D -p udp --orig-dst {} --orig-port-dst {} --reply-src {} --reply-port-src {}",
        entrance.ip(),
        entrance.port(),
        target.ip(),
        target.port(),
    );
    // It also fails when there was no such flow.
    if let Err(error) = run("conntrack", &words(&line), "").await
        && !error.to_string().contains(" 0 flow entries")
    {
        tracing::warn!("cannot move the UDP clients of {entrance} off {target}: {error:#}");
    }
}

async fn keep_rules(wanted: &BTreeSet<(IpAddr, u32)>) -> anyhow::Result<()> {
    let version = |address: &IpAddr| if address.is_ipv4() { "-4" } else { "-6" };
    let mut present = BTreeSet::new();
    for family in ["-4", "-6"] {
        // A kernel without policy routing for a family has no rule of ours either.
        let line = format!("{family} -N -d -j rule show priority {RULE_PRIORITY}");
        let listed = run("ip", &words(&line), "").await.unwrap_or_default();
        let rules: Vec<Rule> = serde_json::from_str(&listed).unwrap_or_default();
        let ours = rules.into_iter().filter(|rule| rule.protocol.as_deref() == Some(RULE_PROTOCOL));
        present.extend(
            ours.filter_map(|rule| Some((rule.src.parse().ok()?, rule.table?.parse().ok()?))),
        );
    }
    let changes = wanted
        .difference(&present)
        .map(|rule| ("add", rule))
        .chain(present.difference(wanted).map(|rule| ("del", rule)));
    for (verb, (pod, table)) in changes {
        let rule = format!("priority {RULE_PRIORITY} from {pod} table {table}");
        let line = format!("{} rule {verb} {rule} protocol {RULE_PROTOCOL}", version(pod));
        run("ip", &words(&line), "").await?;
    }
    Ok(())
}

/// Splits a command line that is made of parsed addresses and numbers alone.
fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

async fn run(program: &str, arguments: &[&str], input: &str) -> anyhow::Result<String> {
    let mut command = Command::new(program);
    command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    let mut child =
        command.spawn().with_context(|| format!("cannot run {program}; is it installed?"))?;
    let stdin = child.stdin.take();
    // A program that stops reading says why through its exit status.
    let feed = async move { stdin?.write_all(input.as_bytes()).await.ok() };
    let output = tokio::join!(feed, child.wait_with_output()).1?;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
