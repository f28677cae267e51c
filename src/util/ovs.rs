//! How to reach a node's Open vSwitch.

use std::path::{Path, PathBuf};

use super::command::run;

/// Where Open vSwitch has its sockets, unless `--ovs-db` or `OVS_RUNDIR` names another folder.
const DEFAULT_FOLDER: &str = "/var/run/openvswitch";
const VSCTL_TIMEOUT: &str = "--timeout=5";

#[derive(Debug, Clone)]
pub struct OpenVswitch {
    /// The remote of its database, if that is not where `ovs-vsctl` looks by itself.
    pub database: Option<String>,
    pub integration_bridge: String,
}

impl OpenVswitch {
    /// The folder of its sockets and pidfiles.
    pub fn folder(&self) -> PathBuf {
        let socket = self.database.as_deref().and_then(|remote| remote.strip_prefix("unix:"));
        if let Some(folder) = socket.and_then(|socket| Path::new(socket).parent()) {
            return folder.into();
        }
        std::env::var_os("OVS_RUNDIR").unwrap_or(DEFAULT_FOLDER.into()).into()
    }

    /// The socket on which the integration bridge speaks OpenFlow.
    pub fn openflow_socket(&self) -> PathBuf {
        self.folder().join(format!("{}.mgmt", self.integration_bridge))
    }

    pub async fn vsctl(&self, arguments: &[&str]) -> anyhow::Result<String> {
        let database = self.database.as_ref().map(|remote| format!("--db={remote}"));
        let mut words = Vec::from_iter(database.as_deref());
        words.push(VSCTL_TIMEOUT);
        words.extend(arguments);
        run("ovs-vsctl", &words, "").await
    }
}
