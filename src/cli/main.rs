//! Parses the arguments, and runs a subcommand.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};

use super::logging::{Lifetime, Logging};
use super::output::Exit;
use super::settings::Fallback;
use super::{
    apply, check, cleanup, connectivity, crds, doctor, drain, explain, hand_over, node, output,
    plan, run, support_bundle, top, uninstall,
};
use crate::config::{DAEMON_HEADINGS, NODE_HEADING};
use crate::handover::api::Direction;

/// The exit status when a command ran and found something amiss.
const AMISS: u8 = 1;
/// The exit status when a command could not do its work.
const FAILED: u8 = 2;

/// Programs Kubernetes Services into OVN's northbound database.
#[derive(Parser)]
#[command(name = crate::util::AGENT, version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: Logging,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Run),
    Apply(apply::Apply),
    Plan(plan::Plan),
    Check(check::Check),
    Explain(explain::Explain),
    Doctor(doctor::Doctor),
    Top(top::Top),
    ConnectivityTest(connectivity::ConnectivityTest),
    SupportBundle(support_bundle::SupportBundle),
    /// Has the agent serve Services in place of ovnkube, after saying what that changes
    HandOver(hand_over::HandOver),
    /// Gives Services back to ovnkube, after saying what that changes
    HandBack(hand_over::HandOver),
    Drain(drain::Drain),
    Uninstall(uninstall::Uninstall),
    Cleanup(cleanup::Cleanup),
    Node(node::Node),
    Crds(crds::Crds),
    /// Prints a shell's completion script
    #[command(after_help = "Example:\n  source <(ovn-nb-agent completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

/// Runs the program with the process's arguments.
pub fn main() -> ExitCode {
    let matches = command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let flags = matches.subcommand().map_or(&matches, |(_, flags)| flags);
    let lifetime = match cli.command {
        Command::Run(_) | Command::Node(_) => Lifetime::Daemon,
        _ => Lifetime::OneShot,
    };
    cli.logging.start(lifetime);
    match execute_on_runtime(cli.command, flags) {
        Ok(Exit::Fine) => ExitCode::SUCCESS,
        Ok(Exit::Amiss) => ExitCode::from(AMISS),
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::from(FAILED)
        }
    }
}

fn execute_on_runtime(command: Command, flags: &ArgMatches) -> anyhow::Result<Exit> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(command.execute(flags))
}

/// The parser, in which every flag also reads from `OVN_NB_AGENT_<FLAG>`.
fn command() -> clap::Command {
    let from_environment = |flag: clap::Arg| match flag.get_long() {
        Some(long) => {
            let variable = format!("OVN_NB_AGENT_{}", long.to_uppercase().replace('-', "_"));
            flag.env(variable).hide_env_values(true)
        }
        None => flag,
    };
    let program = std::env::args_os().next().map(PathBuf::from).unwrap_or_default();
    let is_plugin = program.file_stem().is_some_and(|name| name == "kubectl-ovn_nb");
    let command =
        if is_plugin { Cli::command().bin_name("kubectl ovn-nb") } else { Cli::command() };
    with_ignored_flags(command)
        .mut_subcommands(hide_unused_settings)
        .mut_args(from_environment)
        .mut_subcommands(|command| command.mut_args(from_environment))
}

/// The chart's `extraArgs` go to `run`, `node` and `uninstall` alike. So the last takes every flag
/// that the other two share, and ignores those that it has no use for.
fn with_ignored_flags(command: clap::Command) -> clap::Command {
    let flags = |name| {
        command.find_subcommand(name).into_iter().flat_map(|subcommand| subcommand.get_arguments())
    };
    let takes =
        |name, flag: &clap::Arg| flags(name).any(|other| other.get_long() == flag.get_long());
    let ignored = flags("run").filter(|flag| takes("node", flag) && !takes("uninstall", flag));
    let ignored: Vec<_> = ignored.map(|flag| flag.clone().hide(true)).collect();
    // `mut_subcommands` keeps the order in which the help lists the subcommands.
    command.mut_subcommands(|subcommand| {
        if subcommand.get_name() == "uninstall" { subcommand.args(&ignored) } else { subcommand }
    })
}

/// Every command takes every setting, but its help shows only those that it may have a use for.
fn hide_unused_settings(command: clap::Command) -> clap::Command {
    let name = command.get_name().to_owned();
    command.mut_args(|flag| {
        let heading = flag.get_help_heading().unwrap_or_default();
        let is_used = match name.as_str() {
            "node" => true,
            "run" | "uninstall" => heading != NODE_HEADING,
            "cleanup" => !DAEMON_HEADINGS.contains(&heading),
            _ => heading != NODE_HEADING && !DAEMON_HEADINGS.contains(&heading),
        };
        if is_used { flag } else { flag.hide(true) }
    })
}

impl Command {
    async fn load_settings(&mut self, flags: &ArgMatches) -> anyhow::Result<()> {
        let (settings, fallback) = match self {
            Self::Run(run) => (&mut run.programming.settings, Fallback::AwaitFile),
            Self::Node(node) => (&mut node.programming.settings, Fallback::None),
            Self::Apply(apply) => (&mut apply.programming.settings, Fallback::None),
            Self::Plan(plan) => plan.source.setting_sources(),
            Self::Check(check) => check.bundle.setting_sources(&mut check.source),
            Self::Explain(explain) => explain.bundle.setting_sources(&mut explain.source),
            Self::Doctor(doctor) => doctor.cluster.setting_sources(),
            Self::HandOver(command) | Self::HandBack(command) => command.cluster.setting_sources(),
            Self::Top(top) => top.cluster.setting_sources(),
            Self::ConnectivityTest(test) => test.cluster.setting_sources(),
            Self::SupportBundle(bundle) => bundle.cluster.setting_sources(),
            Self::Drain(drain) => drain.cluster.setting_sources(),
            Self::Uninstall(uninstall) => uninstall.setting_sources(),
            Self::Cleanup(cleanup) => cleanup.setting_sources(),
            Self::Crds(_) | Self::Completions { .. } => return Ok(()),
        };
        settings.load(flags, fallback).await
    }

    async fn execute(mut self, flags: &ArgMatches) -> anyhow::Result<Exit> {
        self.load_settings(flags).await?;
        match self {
            Self::Run(run) => run.execute().await.map(|()| Exit::Fine),
            Self::Apply(apply) => apply.execute().await,
            Self::Plan(plan) => plan.execute().await,
            Self::Check(check) => check.execute().await,
            Self::Explain(explain) => explain.execute().await.map(|()| Exit::Fine),
            Self::Doctor(doctor) => doctor.execute().await,
            Self::HandOver(hand_over) => hand_over.execute(Direction::Over).await,
            Self::HandBack(hand_back) => hand_back.execute(Direction::Back).await,
            Self::Top(top) => top.execute().await,
            Self::ConnectivityTest(test) => test.execute().await,
            Self::SupportBundle(bundle) => bundle.execute().await,
            Self::Drain(drain) => drain.execute().await,
            Self::Uninstall(uninstall) => uninstall.execute().await.map(|()| Exit::Fine),
            Self::Cleanup(cleanup) => cleanup.execute().await.map(|()| Exit::Fine),
            Self::Node(node) => node.execute().await.map(|()| Exit::Fine),
            Self::Crds(crds) => crds.execute().map(|()| Exit::Fine),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut command(), crate::util::AGENT, &mut script);
                output::print(String::from_utf8_lossy(&script)).map(|()| Exit::Fine)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_flags_are_consistent() {
        super::command().debug_assert();
    }

    #[test]
    fn uninstall_takes_the_flags_that_both_daemons_do() {
        let parses = |line: &str| super::command().try_get_matches_from(line.split(' ')).is_ok();
        assert!(parses("agent uninstall --liveness-port=1 --egress-probe-port=2 --adopt --egress"));
        assert!(!parses("agent uninstall --role=nb"));
    }
}
