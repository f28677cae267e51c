//! The command line: one file for each subcommand.

mod apply;
mod check;
mod cleanup;
mod crds;
mod daemon;
mod doctor;
mod explain;
mod flags;
mod hand_over;
mod logging;
mod main;
mod node;
mod output;
mod plan;
mod remote;
mod run;
mod source;
mod uninstall;
mod values;

pub use self::main::main;
