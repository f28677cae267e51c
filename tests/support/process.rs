//! Child processes, and waiting on conditions.

use std::fmt::Debug;
use std::fs::{self, File};
use std::io::Write;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

pub use nix::sys::signal::Signal;

use super::Process;

const ADVICE: &str = "run the tests through make, which installs what they need";

/// Polls until `probe` gives `wanted`, for up to `PATIENCE` seconds.
#[track_caller]
pub fn becomes<T: PartialEq + Debug>(wanted: T, mut probe: impl FnMut() -> T) {
    let start = Instant::now();
    loop {
        let seen = probe();
        if seen == wanted {
            return;
        }
        if start.elapsed().as_secs() >= setting("PATIENCE", 90) {
            let (wanted, seen) = (format!("{wanted:#?}"), format!("{seen:#?}"));
            let only = |one: &str, other: &str| {
                one.lines()
                    .filter(|line| !other.lines().any(|its| its == *line))
                    .collect::<Vec<_>>()
                    .join("\n")
            };
            let (wanted, seen) = if wanted.len() + seen.len() < 2000 {
                (wanted, seen)
            } else {
                (only(&wanted, &seen), only(&seen, &wanted))
            };
            panic!("waited in vain for {wanted}\nand last saw {seen}");
        }
        std::thread::sleep(
            (start.elapsed() / 20).clamp(Duration::from_millis(2), Duration::from_millis(200)),
        );
    }
}

#[track_caller]
pub fn until(what: &str, mut test: impl FnMut() -> bool) {
    becomes(what, || if test() { what } else { "otherwise" });
}

/// A loopback address of the caller's own, on which it can use fixed ports.
pub fn loopback() -> Ipv4Addr {
    Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255))
}

/// The seed of a randomised test: `SEED`, if that is set.
pub fn seed(default: u64) -> u64 {
    setting("SEED", default)
}

pub fn setting<T: std::str::FromStr<Err: Debug>>(variable: &str, default: T) -> T {
    std::env::var(variable).map_or(default, |text| text.parse().expect(variable))
}

/// What a command left behind.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.out
    }

    #[track_caller]
    pub fn fails(self, code: i32, saying: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        saying.iter().for_each(|words| {
            assert!(
                self.err.contains(words) || self.out.contains(words),
                "no {words:?} in {self:#?}"
            )
        });
        self
    }
}

pub fn run(command: &mut Command, input: &[u8]) -> Ran {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child =
        command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}; {ADVICE}"));
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    });
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ran { code: output.status.code(), out: text(&output.stdout), err: text(&output.stderr) }
}

/// A command from words that are separated by spaces.
pub fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// A server that is killed when dropped, and shows the end of its log if a test fails.
pub struct Daemon {
    command: Command,
    child: Child,
    log: PathBuf,
}

impl Daemon {
    pub fn start(mut command: Command, folder: &Path, name: &str) -> Self {
        let log = folder.join(format!("{name}.log"));
        let file = File::options().create(true).append(true).open(&log).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        command.env("OVS_RUNDIR", folder).env("OVN_RUNDIR", folder);
        command.env("OVN_NB_AGENT_STATE_DIR", log.with_extension("state"));
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {name}: {error}; {ADVICE}"));
        Self { command, child, log }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn process(&self) -> Process {
        Process(self.pid())
    }

    pub fn cpu_seconds(&self) -> f64 {
        self.process().cpu_seconds()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn signal(&self, signal: Signal) {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn exit_status(&mut self) -> ExitStatus {
        until("the process to end", || !self.is_running());
        self.child.wait().unwrap()
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub fn restart(&mut self) {
        self.kill();
        self.child = self.command.spawn().unwrap();
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> =
                log.lines().map(|line| &line[..line.floor_char_boundary(240)]).collect();
            let shown = if self.log.ends_with("agent.log") { 15 } else { 2 };
            eprintln!(
                "--- {}\n{}",
                self.log.display(),
                lines[lines.len().saturating_sub(shown)..].join("\n")
            );
        }
    }
}
