//! The command line: one file for each subcommand.

mod apply;
mod check;
mod cleanup;
mod crds;
mod daemon;
mod explain;
mod flags;
mod logging;
mod main;
mod node;
mod output;
mod plan;
mod run;
mod source;
mod values;

pub use self::main::main;
