//! Runs the programs through which the agent reads and changes its host.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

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
    let mut child = spawn(program, arguments)?;
    let stdin = child.stdin.take();
    // A program that stops reading says why through its exit status.
    let feed = async move { stdin?.write_all(input.as_bytes()).await.ok() };
    let (output, _) = finish(program, child, feed).await?;
    Ok(String::from_utf8_lossy(&output).into_owned())
}

/// Runs a program whose output may be too long to hold.
pub async fn for_each_line(
    program: &str,
    arguments: &[&str],
    mut take: impl FnMut(&str),
) -> anyhow::Result<()> {
    let mut child = spawn(program, arguments)?;
    let mut lines = BufReader::new(child.stdout.take().context("there is no pipe")?).lines();
    let read = async move {
        while let Some(line) = lines.next_line().await? {
            take(&line);
        }
        Ok(())
    };
    let (_, result) = finish(program, child, read).await?;
    result
}

fn spawn(program: &str, arguments: &[&str]) -> anyhow::Result<Child> {
    let mut command = Command::new(program);
    command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    command.spawn().with_context(|| format!("cannot run {program}; is it installed?"))
}

/// Does `meanwhile` until the program has succeeded. Returns the output that is left, and what `meanwhile` gave.
async fn finish<T>(
    program: &str,
    child: Child,
    meanwhile: impl Future<Output = T>,
) -> anyhow::Result<(Vec<u8>, T)> {
    let both = async { tokio::join!(meanwhile, child.wait_with_output()) };
    let in_time = tokio::time::timeout(TIMEOUT, both).await;
    let (result, output) = in_time.map_err(|_| TimedOut(program.into()))?;
    let output = output?;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok((output.stdout, result))
}
