//! Logs, which go to stderr.

use std::io::IsTerminal;

use clap::Args;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::prelude::*;

use super::output::Format;
use crate::util::text::Escaped;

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

#[derive(Clone, Copy, PartialEq)]
pub enum Lifetime {
    /// The command runs until it is stopped.
    Daemon,
    OneShot,
}

impl Logging {
    /// Starts logging. Libraries log only at the level `trace`, because the agent reports their errors itself.
    pub fn start(&self, lifetime: Lifetime) {
        let is_daemon = lifetime == Lifetime::Daemon;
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
        // A message names its own subject, so only a daemon's log also gets the fields to search by.
        let fields = debug_fn(move |out, field, value| match field.name() {
            "message" => write!(out, "{}", Escaped(format_args!("{value:?}"))),
            name if is_daemon => write!(out, " {name}={}", Escaped(format_args!("{value:?}"))),
            _ => Ok(()),
        });
        let layer = match self.log_format {
            Format::Json => layer.json().flatten_event(true).boxed(),
            Format::Text if is_daemon => layer.fmt_fields(fields).boxed(),
            Format::Text => layer.fmt_fields(fields).without_time().boxed(),
        };
        tracing_subscriber::registry().with(layer).with(filter).try_init().ok();
    }
}
