//! Runs the programs through which the agent reads and changes its host.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
#[error("{0} did not end within {TIMEOUT:?}")]
pub struct TimedOut(String);

/// Runs a command line that is made of parsed addresses and numbers alone.
pub async fn run_line(line: &str, input: &str) -> anyhow::Result<String> {
    let words: Vec<_> = line.split(' ').collect();
    run(words[0], &words[1..], input).await
}

pub async fn run(program: &str, arguments: &[&str], input: &str) -> anyhow::Result<String> {
    let mut command = Command::new(program);
    command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    let mut child =
        command.spawn().with_context(|| format!("cannot run {program}; is it installed?"))?;
    let stdin = child.stdin.take();
    // A program that stops reading says why through its exit status.
    let feed = async move { stdin?.write_all(input.as_bytes()).await.ok() };
    let ended = async {
        let (_, output) = tokio::join!(feed, child.wait_with_output());
        output
    };
    let in_time = tokio::time::timeout(TIMEOUT, ended).await;
    let output = in_time.map_err(|_| TimedOut(program.into()))??;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
