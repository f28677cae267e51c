//! The command line: one file for each subcommand.

mod apply;
mod check;
mod cleanup;
mod connectivity;
mod crds;
mod daemon;
mod doctor;
mod drain;
mod explain;
mod flags;
mod hand_over;
mod kubernetes;
mod logging;
mod main;
mod node;
mod output;
mod plan;
mod remote;
mod run;
mod screen;
mod selection;
mod settings;
mod source;
mod support_bundle;
mod top;
mod uninstall;

pub use self::main::main;
