//! The built program.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use tempfile::TempDir;

use super::{Daemon, Kube, Ran, command, loopback, run, setting, until};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_ovn-nb-agent");

/// The program, shielded from the settings of whoever runs the tests. `PROGRAM` names another build.
pub fn program() -> Command {
    let mut command = Command::new(setting("PROGRAM", PROGRAM.to_owned()));
    command.env_clear();
    command
}

pub fn cli(arguments: &[&str], input: &str) -> Ran {
    run(program().args(arguments), input.as_bytes())
}

/// A running `ovn-nb-agent run`.
pub struct Agent {
    pub process: Daemon,
    address: SocketAddr,
    _folder: TempDir,
}

impl Agent {
    pub fn start(kube: &Kube, nb: &str, flags: &[&str]) -> Self {
        Self::with_kubeconfig(&kube.kubeconfig("admin"), nb, flags)
    }

    pub fn with_kubeconfig(kubeconfig: &str, nb: &str, flags: &[&str]) -> Self {
        let (folder, address) = (TempDir::new().unwrap(), SocketAddr::from((loopback(), 9480)));
        let mut command = program();
        command
            .args(["run", "--nb", nb, "--kubeconfig", kubeconfig, "--listen", &address.to_string()])
            .args(flags);
        // A probe would leave this machine's loopback; the sandbox tests probing.
        command.env("OVN_NB_AGENT_EGRESS_PROBE_TIMEOUT", "0");
        Self { process: Daemon::start(command, folder.path(), "agent"), address, _folder: folder }
    }

    #[track_caller]
    pub fn ready(self) -> Self {
        until("the agent to be ready", || self.is_ready());
        self
    }

    pub fn is_ready(&self) -> bool {
        self.get("/readyz").is_some()
    }

    /// The body of a successful answer.
    pub fn get(&self, path: &str) -> Option<String> {
        let (code, body) = self.send(&format!("GET {path}"), "")?;
        (code == 200).then_some(body)
    }

    /// The status and the body of the answer to a method and a path.
    pub fn send(&self, request: &str, headers: &str) -> Option<(u16, String)> {
        let (mut stream, mut reply) = (TcpStream::connect(self.address).ok()?, String::new());
        stream.write_all(format!("{request} HTTP/1.0\r\n{headers}\r\n").as_bytes()).ok()?;
        stream.read_to_string(&mut reply).ok()?;
        let (head, body) = reply.split_once("\r\n\r\n")?;
        Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned()))
    }

    /// The status and the body of the answer to a request over TLS, with this token.
    pub fn send_token(&self, method: &str, path: &str, token: &str) -> (u16, String) {
        let mut curl = command(&format!("curl -skg --noproxy * -X {method} -w %{{http_code}}"));
        curl.arg(format!("https://{}{path}", self.address));
        let mut body = run(curl.arg("-H").arg(format!("x-ovn-nb-agent-token: {token}")), b"").ok();
        (body.split_off(body.len() - 3).parse().unwrap(), body)
    }

    /// The sum of the samples that start with `name`, less the program's prefix.
    pub fn sample(&self, name: &str) -> Option<u64> {
        let (text, name) = (self.get("/metrics")?, format!("ovn_nb_agent_{name}"));
        let samples = text.lines().filter(|line| line.starts_with(&name));
        samples
            .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
            .reduce(|a: u64, b| a + b)
    }

    /// The same for a metric that must be there.
    #[track_caller]
    pub fn metric(&self, name: &str) -> u64 {
        self.sample(name).unwrap_or_else(|| panic!("the agent does not report {name}"))
    }

    /// Waits until nothing is left to look at.
    pub fn settle(&self) {
        until("the queue to empty", || self.is_ready() && self.metric("queue_depth") == 0);
    }

    /// How many lines of the log have these words.
    pub fn said(&self, words: &str) -> usize {
        self.process.log().lines().filter(|line| line.contains(words)).count()
    }

    #[track_caller]
    pub fn says(&self, words: &str) {
        until(words, || self.said(words) > 0);
    }
}
