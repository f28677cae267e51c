//! What a process has used, as `/proc` tells it.

use std::fs::{read_dir, read_to_string};

const TICKS_IN_A_SECOND: f64 = 100.0;

pub struct Process(pub u32);

impl Process {
    pub fn is_alive(&self) -> bool {
        std::fs::exists(format!("/proc/{}/fd/0", self.0)).unwrap_or(false)
    }

    /// With that of the children that it has waited for.
    pub fn cpu_seconds(&self) -> f64 {
        let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(self.0 as i32));
        let own = std::time::Duration::from(clock.unwrap().now().unwrap());
        let stat = self.read("stat");
        let children = stat.rsplit(')').next().unwrap().split_whitespace().skip(13).take(2);
        own.as_secs_f64()
            + children.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS_IN_A_SECOND
    }

    /// Whether a program that it started is at work.
    pub fn has_children(&self) -> bool {
        let is_busy_child = |stat: String| {
            let fields: Vec<_> =
                stat.rsplit(')').next().unwrap().split_whitespace().take(2).collect();
            fields[0] != "S" && fields[1] == self.0.to_string()
        };
        let entries = read_dir("/proc").unwrap().flatten();
        entries
            .filter_map(|entry| read_to_string(entry.path().join("stat")).ok())
            .filter(|stat| stat.contains(')'))
            .any(is_busy_child)
    }

    /// `field` is `VmHWM` for the peak, or `VmRSS`.
    pub fn megabytes(&self, field: &str) -> f64 {
        let status = self.read("status");
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
    }

    fn read(&self, file: &str) -> String {
        read_to_string(format!("/proc/{}/{file}", self.0)).unwrap()
    }
}
