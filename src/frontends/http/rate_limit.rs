//! Limits how many requests are admitted each second.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::util::lock;

/// A token bucket that holds two seconds' worth.
pub struct RateLimiter {
    pub per_second: u32,
    /// The tokens that were left at the last request, and the time of that request.
    left: Mutex<(f64, Instant)>,
}

impl RateLimiter {
    pub fn new(per_second: u32) -> Self {
        Self { per_second, left: (f64::MAX, Instant::now()).into() }
    }

    pub fn try_acquire(&self, now: Instant) -> bool {
        let rate = f64::from(self.per_second);
        let (left, since) = &mut *lock(&self.left);
        *left = (*left + rate * (now - *since).as_secs_f64()).min(2.0 * rate);
        *since = now;
        let has_room = *left >= 1.0;
        *left -= f64::from(has_room);
        has_room
    }

    pub fn idle_for(&self) -> Duration {
        lock(&self.left).1.elapsed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_two_seconds_worth_and_a_refusal_costs_nothing() {
        let rate_limiter = RateLimiter::new(10);
        let start = Instant::now();
        let admitted =
            |ms| (0..100).filter(|_| rate_limiter.try_acquire(start + Duration::from_millis(ms))).count();
        assert_eq!([0, 0, 500, 60_000].map(admitted), [20, 0, 5, 20]);
    }
}
