//! How to reach a node's Open vSwitch.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::OnceCell;

use super::command::run;

/// Where Open vSwitch has its sockets, unless `--ovs-db` or `OVS_RUNDIR` names another folder.
const DEFAULT_FOLDER: &str = "/var/run/openvswitch";
const VSCTL_TIMEOUT: &str = "--timeout=5";
const COMMANDS_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone)]
pub struct OpenVswitch {
    /// The remote of its database, if that is not where `ovs-vsctl` looks by itself.
    pub database: Option<String>,
    pub integration_bridge: String,
    is_userspace: Arc<OnceCell<bool>>,
}

impl OpenVswitch {
    pub fn new(database: Option<String>, integration_bridge: String) -> Self {
        Self { database, integration_bridge, is_userspace: Arc::default() }
    }

    /// A node keeps its kind of datapath, so the database is asked only until it has answered.
    pub async fn has_userspace_datapath(&self) -> anyhow::Result<bool> {
        let ask = async || {
            let kind =
                self.vsctl(&["get", "Bridge", &self.integration_bridge, "datapath_type"]).await?;
            Ok(kind.trim() == "netdev")
        };
        self.is_userspace.get_or_try_init(ask).await.copied()
    }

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

    /// The socket on which ovs-vswitchd takes commands. `ovs-appctl` cannot find it from another PID namespace.
    pub fn control_socket(&self) -> anyhow::Result<PathBuf> {
        let pidfile = self.folder().join("ovs-vswitchd.pid");
        let pid = std::fs::read_to_string(&pidfile)
            .with_context(|| format!("cannot read {}", pidfile.display()))?;
        Ok(self.folder().join(format!("ovs-vswitchd.{}.ctl", pid.trim())))
    }

    /// Has ovs-vswitchd run a command once for each list of arguments, and ignores its replies. `ovs-appctl` would
    /// take a process for each.
    pub async fn send_commands(
        &self,
        command: &str,
        arguments: Vec<Vec<String>>,
    ) -> anyhow::Result<()> {
        let request =
            |(id, params)| json!({"method": command, "params": params, "id": id}).to_string();
        let requests: String = arguments.into_iter().enumerate().map(request).collect();
        let (mut replies, mut socket) =
            UnixStream::connect(self.control_socket()?).await?.into_split();
        let send = async {
            socket.write_all(requests.as_bytes()).await?;
            socket.shutdown().await
        };
        let receive = async { tokio::io::copy(&mut replies, &mut tokio::io::sink()).await };
        let both = tokio::time::timeout(COMMANDS_TIMEOUT, futures::future::try_join(send, receive));
        both.await.context("ovs-vswitchd does not answer")??;
        Ok(())
    }

    pub async fn vsctl(&self, arguments: &[&str]) -> anyhow::Result<String> {
        let database = self.database.as_ref().map(|remote| format!("--db={remote}"));
        let mut words = Vec::from_iter(database.as_deref());
        words.push(VSCTL_TIMEOUT);
        words.extend(arguments);
        run("ovs-vsctl", &words, "").await
    }
}
