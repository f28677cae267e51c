//! Hosts on one link, each a network namespace. The test's own namespace has their switch and
//! their gateway, so it must be one that `make` has made.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use super::{Daemon, command, run, until};

pub const GATEWAY: &str = "172.18.0.254";

/// Host `n` has the address 172.18.0.n on `eth0`.
pub struct Hosts {
    namespaces: Vec<Daemon>,
    _folder: TempDir,
}

pub fn shell_line(line: &str) -> String {
    run(Command::new("sh").args(["-ec", line]), b"").ok()
}

pub fn mac(n: usize) -> String {
    format!("02:00:00:00:00:{n:02x}")
}

impl Hosts {
    pub fn plug_in(count: usize) -> Self {
        assert_eq!(shell_line("ip route show default"), "", "run this through make");
        shell_line(&format!(
            "ip link set lo up; ip link delete lan 2>/dev/null || true
            ip link add lan address 02:00:00:00:00:fe up type bridge; ip address add {GATEWAY}/16 dev lan"
        ));
        let folder = TempDir::new().unwrap();
        Self {
            namespaces: (1..=count).map(|n| plug_in(n, count, &folder)).collect(),
            _folder: folder,
        }
    }

    /// The command line that runs `line` on a host.
    pub fn enter(&self, n: usize, line: &str) -> String {
        format!("nsenter -t {} -n {line}", self.namespaces[n - 1].pid())
    }

    pub fn on(&self, n: usize, line: &str) -> String {
        shell_line(&self.enter(n, line))
    }

    pub fn drop_incoming(&self, n: usize, matching: &str) {
        let chain =
            format!("{{ type filter hook ingress device eth0 priority 0; {matching} drop; }}");
        self.on(n, &format!("nft 'add table netdev test; add chain netdev test in {chain}'"));
    }
}

/// The kernel has one limit for the neighbours of all namespaces, which fixed entries escape.
fn plug_in(n: usize, count: usize, folder: &TempDir) -> Daemon {
    let holder = Daemon::start(command("unshare --net sleep infinity"), folder.path(), "namespace");
    let pid = holder.pid();
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
    until("a namespace", || namespace(&pid.to_string()) != namespace("self"));
    let fixed = (1..=count).filter(|_| count > 20);
    let neighbours = fixed
        .map(|number| format!("neighbour add 172.18.0.{number} lladdr {} dev eth0\n", mac(number)));
    shell_line(&format!(
        "ip link add port{pid} master lan up type veth peer name eth0 address {} netns {pid}
        printf 'link set lo up\naddress add 172.18.0.{n}/16 dev eth0\nlink set eth0 up\n{}' | nsenter -t {pid} -n ip -batch -",
        mac(n),
        neighbours.collect::<String>()
    ));
    holder
}
