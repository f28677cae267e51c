//! Waiting: before a retry, and for a deadline that may not be set.

use std::time::Duration;

use tokio::time::Instant;

/// Delays that double up to a cap, each cut by a random part so that peers do not retry in step.
#[derive(Debug, Clone)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, cap: Duration) -> Self {
        Self { first, cap, next: first }
    }

    pub fn next(&mut self) -> Duration {
        let delay = self.next.mul_f64(1.0 - fastrand::f64() / 2.0);
        self.next = self.cap.min(self.next * 2);
        delay
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

/// Sleeps until `deadline`, or for ever if there is none.
pub async fn sleep_until_some(deadline: Option<Instant>) {
    match deadline {
        Some(at) => tokio::time::sleep_until(at).await,
        None => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_cap_and_start_over() {
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(10));
        for longest in [2.0, 4.0, 8.0, 10.0, 10.0] {
            assert!((longest / 2.0..=longest).contains(&backoff.next().as_secs_f64()));
        }
        backoff.reset();
        assert!(backoff.next() <= Duration::from_secs(2));
    }
}
