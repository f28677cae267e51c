//! Probes one endpoint, and says when its health changes.

use std::time::Duration;

use anyhow::{Context, ensure};
use futures::StreamExt;
use hyper::Request;
use hyper::client::conn::http1;
use hyper::header::{CONNECTION, HOST, USER_AGENT};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::services::api::HealthCheck;
use crate::services::health::Target;
use crate::util::AGENT;

const INTERVAL: Duration = Duration::from_millis(500);
/// The kubelet's default.
const TIMEOUT: Duration = Duration::from_secs(1);
/// A probe starts on time although the last ones still wait, so a silent endpoint fails within two seconds.
const MAX_AT_ONCE: usize = 3;

const FAILURES_TO_FAIL: usize = 2;
const SUCCESSES_TO_PASS: usize = 3;

/// Probes for ever, and calls `report` with each change of health. A failure comes with its cause.
pub async fn run(target: &Target, report: impl Fn(Result<(), String>)) {
    // Endpoints that are added together are not probed together.
    let mut ticks = interval_at(Instant::now() + INTERVAL.mul_f64(fastrand::f64()), INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let ticks = futures::stream::poll_fn(|context| ticks.poll_tick(context).map(Some));
    let mut outcomes = ticks.map(|_| probe(target)).buffered(MAX_AT_ONCE);
    let mut streak = Streak::default();
    while let Some(outcome) = outcomes.next().await {
        if streak.changes_health(outcome.is_ok()) {
            report(outcome.map_err(|error| format!("{error:#}")));
        }
    }
}

/// The latest outcomes that are all alike.
#[derive(Default)]
struct Streak {
    is_success: bool,
    length: usize,
    /// The health that was last reported. There is none at first, so a restart changes no verdict.
    is_healthy: Option<bool>,
}

impl Streak {
    fn changes_health(&mut self, is_success: bool) -> bool {
        self.length = if is_success == self.is_success { self.length + 1 } else { 1 };
        self.is_success = is_success;
        let needed = if is_success { SUCCESSES_TO_PASS } else { FAILURES_TO_FAIL };
        self.length >= needed && self.is_healthy.replace(is_success) != Some(is_success)
    }
}

async fn probe(target: &Target) -> anyhow::Result<()> {
    timeout(TIMEOUT, ask(target))
        .await
        .ok()
        .with_context(|| format!("no answer within {TIMEOUT:?}"))?
}

/// Tenants run the servers, and thousands of probes may be open at once.
const MAX_HEADER_BYTES: usize = 32 << 10;

async fn ask(target: &Target) -> anyhow::Result<()> {
    let stream = TcpStream::connect(target.socket).await?;
    let HealthCheck::Http { path } = &target.check else { return Ok(()) };
    // This client has one connection, and so cannot follow a redirect. The body is never read.
    let (mut sender, connection) = http1::Builder::new()
        .max_buf_size(MAX_HEADER_BYTES)
        .handshake(TokioIo::new(stream))
        .await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let request = Request::get(path.as_str())
        .header(HOST, target.socket.to_string())
        .header(USER_AGENT, AGENT)
        .header(CONNECTION, "close")
        .body(String::new())?;
    let status = sender.send_request(request).await?.status();
    // The kubelet takes the same statuses for a success.
    ensure!(status.is_success() || status.is_redirection(), "HTTP status {status}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    #[test]
    fn health_changes_only_after_a_streak() {
        // `+` is a success and `-` a failure. The outcomes that change the health are marked with `^`.
        for (outcomes, changes) in [
            ("++++", "  ^ "),
            ("---", " ^ "),
            ("+-+-++-+", "        "),
            ("+++-+++--", "  ^     ^"),
            ("--++--+++", " ^      ^"),
        ] {
            let mut streak = Streak::default();
            let found: String = outcomes
                .chars()
                .map(|outcome| if streak.changes_health(outcome == '+') { '^' } else { ' ' })
                .collect();
            assert_eq!(found, changes, "{outcomes}");
        }
    }

    #[tokio::test]
    async fn an_http_probe_is_judged_by_its_one_answer() {
        let elsewhere = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        elsewhere.set_nonblocking(true).unwrap();
        let redirect = format!(
            "HTTP/1.1 302 Found\r\nLocation: http://{}/\r\n\r\n",
            elsewhere.local_addr().unwrap()
        );
        for (reply, expected) in [
            ("HTTP/1.1 200 OK\r\nContent-Length: 999999999\r\n\r\n", ""),
            (&redirect, ""),
            ("HTTP/1.0 503 Busy\r\n\r\n", "HTTP status 503 Service Unavailable"),
            ("SSH-2.0-server\r\n", "invalid HTTP version parsed"),
            ("", "no answer within 1s"),
        ] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let check = HealthCheck::Http { path: "/healthz?x=1".into() };
            let target = Target { socket: listener.local_addr().unwrap(), check, node: None };
            let serve = async {
                let (mut stream, _) = listener.accept().await.unwrap();
                let mut start = [0; 17];
                stream.read_exact(&mut start).await.unwrap();
                assert_eq!(&start, b"GET /healthz?x=1 ");
                stream.write_all(reply.as_bytes()).await.unwrap();
                stream
            };
            let (outcome, _stream) = tokio::join!(probe(&target), serve);
            assert_eq!(outcome.err().map(|error| error.to_string()).unwrap_or_default(), expected);
        }
        assert!(elsewhere.accept().is_err(), "the redirect was followed");
    }
}
