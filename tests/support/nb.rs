//! A real northbound database, and on request the rest of OVN's control plane.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;

use super::{Daemon, Ran, Rows, cli, command, loopback, manifests, run, subnet, until};

pub const NB_SCHEMA: &str = "/usr/share/ovn/ovn-nb.ovsschema";
pub const SB_SCHEMA: &str = "/usr/share/ovn/ovn-sb.ovsschema";

/// One database file and its server, on a unix socket and on TCP.
pub struct Database {
    pub server: Daemon,
    pub tcp: String,
    pub folder: TempDir,
}

impl Database {
    pub fn start(schema: &str) -> Self {
        let folder = TempDir::new().unwrap();
        run(
            &mut command(&format!("ovsdb-tool create {}/db {schema}", folder.path().display())),
            b"",
        )
        .ok();
        Self::serve(folder, "")
    }

    /// Serves the file `db` in `folder`.
    pub fn serve(folder: TempDir, flags: &str) -> Self {
        let (dir, host) = (folder.path().display(), loopback());
        let line = format!(
            "ovsdb-server {dir}/db --remote punix:{dir}/sock --remote ptcp:6641:{host} --unixctl {dir}/ctl {flags}"
        );
        let database = Self {
            server: Daemon::start(command(&line), folder.path(), "ovsdb-server"),
            tcp: format!("{host}:6641"),
            folder,
        };
        database.wait();
        database
    }

    pub fn remote(&self) -> String {
        format!("unix:{}/sock", self.folder.path().display())
    }

    pub fn file(&self) -> std::path::PathBuf {
        self.folder.path().join("db")
    }

    pub fn appctl(&self, line: &str) -> Ran {
        run(
            &mut command(&format!(
                "ovs-appctl --timeout 90 -t {}/ctl {line}",
                self.folder.path().display()
            )),
            b"",
        )
    }

    pub fn restart(&mut self) {
        self.server.restart();
        self.wait();
    }

    fn wait(&self) {
        until("ovsdb-server", || {
            std::os::unix::net::UnixStream::connect(self.folder.path().join("sock")).is_ok()
        });
    }
}

pub struct Nb {
    pub database: Database,
}

impl Nb {
    pub fn with_nodes(count: usize) -> Self {
        Self::on(Database::start(NB_SCHEMA), count)
    }

    pub fn with_schema(edit: impl FnOnce(&mut Value), nodes: usize) -> Self {
        let file = edited_schema(edit);
        Self::on(Database::start(file.path().to_str().unwrap()), nodes)
    }

    pub fn on(database: Database, nodes: usize) -> Self {
        let nb = Self { database };
        nb.ctl("lr-add ovn_cluster_router");
        nb.add_nodes(1..=nodes);
        nb
    }

    pub fn remote(&self) -> String {
        self.database.remote()
    }

    /// Runs `ovn-nbctl`. Words are separated by spaces, and `~` stands for a space within one.
    #[track_caller]
    pub fn ctl(&self, line: &str) -> String {
        nbctl(&self.remote(), line).ok().trim().to_owned()
    }

    pub fn add_nodes(&self, numbers: impl IntoIterator<Item = usize>) {
        let commands: String = numbers.into_iter().map(node_commands).collect();
        if !commands.is_empty() {
            self.ctl(&commands);
        }
    }

    /// What ovnkube makes on n1 for a network with this prefix.
    pub fn add_networks(&self, prefixes: &[String], topology: &str) {
        let commands = prefixes.iter().map(|p| {
            let switch = if topology == "layer2" { format!("{p}ovn_layer2_switch") } else { format!("{p}n1") };
            format!(
                " -- --id=@{p} create Load_Balancer_Group name={p}clusterLBGroup \
                 -- ls-add {switch} -- ls-add ext_{p}n1 -- lr-add GR_{p}n1 \
                 -- set Logical_Switch {switch} load_balancer_group=@{p} -- set Logical_Router GR_{p}n1 load_balancer_group=@{p} \
                 -- lsp-add {switch} k8s-{p}n1 -- lsp-add ext_{p}n1 etor-GR_{p}n1"
            )
        });
        self.ctl(&commands.collect::<String>());
    }

    pub fn remove_node(&self, n: usize) {
        self.ctl(&format!("ls-del n{n} -- ls-del ext_n{n} -- lr-del GR_n{n} -- lrp-del rtos-n{n}"));
    }

    pub fn rows(&self) -> Rows {
        Rows::read(&self.remote())
    }

    /// The file grows with every transaction that changes anything.
    pub fn size(&self) -> u64 {
        fs::metadata(self.database.file()).unwrap().len()
    }

    /// Runs a subcommand on manifests.
    pub fn cli(&self, words: &str, objects: &[Value]) -> Ran {
        let remote = self.remote();
        let words: Vec<_> = words.split_whitespace().chain(["--nb", &remote, "-f", "-"]).collect();
        cli(&words, &manifests(objects))
    }

    #[track_caller]
    pub fn apply(&self, objects: &[Value]) -> Rows {
        self.cli("apply --prune", objects).ok();
        self.rows()
    }

    /// Starts a southbound database and northd.
    pub fn northd(&self, schema: &str) -> (Database, Daemon) {
        let sb = Database::start(schema);
        let line = format!(
            "ovn-northd --ovnnb-db {} --ovnsb-db {} --unixctl {}/northd",
            self.remote(),
            sb.remote(),
            sb.folder.path().display()
        );
        let northd = Daemon::start(command(&line), sb.folder.path(), "northd");
        until("northd to start", || !self.ctl("--bare --columns=_uuid list NB_Global").is_empty());
        (sb, northd)
    }
}

pub fn nbctl(remote: &str, line: &str) -> Ran {
    let words = line.split_whitespace().map(|word| word.replace('~', " "));
    run(command("ovn-nbctl --timeout 600 --db").arg(remote).args(words), b"")
}

pub fn edited_schema(edit: impl FnOnce(&mut Value)) -> tempfile::NamedTempFile {
    let text = fs::read_to_string(Path::new(NB_SCHEMA))
        .expect("OVN's schemas are missing; run the tests through make");
    let (mut schema, file) =
        (serde_json::from_str(&text).unwrap(), tempfile::NamedTempFile::new().unwrap());
    edit(&mut schema);
    fs::write(file.path(), schema.to_string()).unwrap();
    file
}

/// The nodes that have recomputed, each with how often, from `inc-engine/show-stats`. A node that
/// stands for a table counts every run as a recompute, and is left out.
pub fn recomputes(statistics: &str) -> Vec<(String, u64)> {
    let node = |text: &str| {
        let name = text.lines().next()?;
        let count = text.split_once("recompute:")?.1.split_whitespace().next()?.parse().ok()?;
        let is_table = ["NB_", "SB_", "OVS_"].iter().any(|prefix| name.starts_with(prefix));
        (count > 0 && !is_table).then(|| (name.into(), count))
    };
    assert!(statistics.contains("recompute:"), "{statistics}");
    statistics.split("Node: ").filter_map(node).collect()
}

/// A node's switch with one pod, its gateway router and its external switch.
pub fn node_commands(n: usize) -> String {
    let (v4, v6) = subnet(n);
    format!(
        " -- ls-add n{n} -- ls-add ext_n{n} -- lr-add GR_n{n} -- set Logical_Router GR_n{n} options:chassis=chassis-{n} \
         -- lrp-add ovn_cluster_router rtos-n{n} 0a:00:00:00:00:01 {v4}1/24 {v6}1/64 \
         -- lsp-add n{n} stor-n{n} -- set Logical_Switch_Port stor-n{n} type=router addresses=router options:router-port=rtos-n{n} \
         -- lsp-add n{n} k8s-n{n} -- lsp-add ext_n{n} breth0_n{n} \
         -- lsp-add n{n} pod-n{n} -- lsp-set-addresses pod-n{n} 0a:00:00:00:00:03~{v4}3~{v6}3"
    )
}
