//! Data goes to stdout; logs and progress go to stderr.

use std::fmt::Display;
use std::io::{ErrorKind, IsTerminal, Write};
use std::time::Duration;

use clap::{Args, ValueEnum};
use indicatif::{ProgressBar, ProgressFinish};
use serde::Serialize;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Args)]
pub struct Output {
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", value_enum, default_value_t)]
    output: Format,
}

impl Output {
    pub fn show(&self, report: &(impl Display + Serialize)) -> anyhow::Result<()> {
        match self.output {
            Format::Text => print(report),
            Format::Json => print(serde_json::to_string_pretty(report)? + "\n"),
        }
    }
}

/// Writes to stdout, in colour only on a terminal. A reader that has gone is no error.
pub fn print(text: impl Display) -> anyhow::Result<()> {
    let mut out = anstream::stdout().lock();
    match out.write_all(text.to_string().as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Shows on a terminal that something is going on, until it is dropped.
pub fn spinner(message: &'static str) -> ProgressBar {
    let spinner =
        ProgressBar::new_spinner().with_message(message).with_finish(ProgressFinish::AndClear);
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(Duration::from_millis(120));
    }
    spinner
}

#[derive(Args)]
#[command(next_help_heading = "Logs")]
pub struct Logging {
    /// error, warn, info, debug or trace
    #[arg(long, global = true, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
    /// The form of the logs
    #[arg(long, global = true, value_name = "FORMAT", value_enum, default_value_t)]
    log_format: Format,
}

impl Logging {
    /// Libraries are heard only when tracing, because the agent reports their errors itself.
    pub fn start(&self, long_running: bool) {
        let libraries = if self.log_level == LevelFilter::TRACE {
            LevelFilter::DEBUG
        } else {
            LevelFilter::OFF
        };
        let filter = Targets::new()
            .with_default(libraries)
            .with_target(env!("CARGO_CRATE_NAME"), self.log_level);
        let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
        let layer = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_target(false)
            .with_ansi(colour)
            .log_internal_errors(false);
        let layer = match self.log_format {
            Format::Json => layer.json().flatten_event(true).boxed(),
            Format::Text if long_running => layer.boxed(),
            Format::Text => layer.without_time().boxed(),
        };
        tracing_subscriber::registry().with(layer).with(filter).try_init().ok();
    }
}
