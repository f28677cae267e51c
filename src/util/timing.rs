//! Waiting: before a retry, after costly work, and for a deadline that may not be set.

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

/// Keeps some work to a part of the time, after a burst.
#[derive(Debug, Clone)]
pub struct TimeBudget {
    /// The work may take one in so many parts of the time.
    parts: u32,
    burst: Duration,
    /// When the work so far will have been paid for.
    paid_at: Instant,
}

impl TimeBudget {
    pub fn new(parts: u32, burst: Duration) -> Self {
        Self { parts, burst, paid_at: Instant::now() }
    }

    pub fn spend(&mut self, cost: Duration) {
        self.paid_at = self.paid_at.max(Instant::now()) + cost * self.parts;
    }

    /// How long the next work must wait.
    pub fn delay(&self) -> Duration {
        self.paid_at
            .saturating_duration_since(Instant::now())
            .saturating_sub(self.burst * self.parts)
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

    #[tokio::test(start_paused = true)]
    async fn work_waits_once_it_has_used_its_burst_and_rest_earns_no_more_than_that() {
        let second = Duration::from_secs(1);
        let mut budget = TimeBudget::new(10, second);
        tokio::time::advance(100 * second).await;
        for delay in [0, 10, 20] {
            budget.spend(second);
            assert_eq!(budget.delay(), delay * second);
        }
        tokio::time::advance(20 * second).await;
        assert_eq!(budget.delay(), Duration::ZERO);
    }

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
