//! Data goes to stdout, and progress to stderr.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::time::Duration;

use clap::{Args, ValueEnum};
use indicatif::{ProgressBar, ProgressFinish};
use serde::Serialize;

const SPINNER_TICK: Duration = Duration::from_millis(120);

/// How a command that could do its work has ended. This decides the exit status.
#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    Fine,
    /// The command found or left something amiss.
    Amiss,
}

impl Exit {
    pub fn fine_if(is_fine: bool) -> Self {
        if is_fine { Self::Fine } else { Self::Amiss }
    }
}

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
    pub fn is_text(&self) -> bool {
        self.output == Format::Text
    }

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
    let written = out.write_all(text.to_string().as_bytes()).and_then(|()| out.flush());
    match written {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Shows on a terminal that something is going on, until it is dropped.
pub fn spinner(message: &'static str) -> ProgressBar {
    let spinner =
        ProgressBar::new_spinner().with_message(message).with_finish(ProgressFinish::AndClear);
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(SPINNER_TICK);
    }
    spinner
}
