//! The times of shared mode. They follow from what a change of turn costs on this machine.

use std::time::Duration;

/// Busy rivals spend a third of the time on changes. A longer slice would save some of that, but
/// a GPU whose job is parked runs out of work.
const SLICE_IN_CHANGES: u32 = 2;
/// Enough for a program to queue some work, however fast a change is.
const SHORTEST_SLICE: Duration = Duration::from_millis(2);
/// Looks at jobs whose waits are not all watched take up to a twentieth of the time.
const LOOK_IN_CHANGES: u32 = 20;
const SHORTEST_LOOK: Duration = Duration::from_millis(20);
/// For a job that is watched, in case something has been missed.
const RARE_LOOK: Duration = Duration::from_secs(30);
const SHORTEST_CHECK: Duration = Duration::from_micros(250);
const SHORTEST_FREEZE_POLL: Duration = Duration::from_micros(50);

#[derive(Clone, Copy, Debug)]
pub(super) struct Pace {
    /// The config's `slice_ms`.
    fixed_slice: Option<Duration>,
    /// From the last check of one job to the thaw of the next, as a moving mean.
    change: Duration,
}

impl Pace {
    pub fn new(fixed_slice: Option<Duration>) -> Self {
        Self { fixed_slice, change: SHORTEST_SLICE / SLICE_IN_CHANGES }
    }

    /// One that is held up counts for little.
    pub fn note_change(&mut self, time: Duration) {
        self.change = (self.change * 3 + time.min(self.change * 3)) / 4;
    }

    /// How long a job runs while a rival waits. A fixed slice has its change included.
    pub fn slice(self) -> Duration {
        match self.fixed_slice {
            Some(slice) => slice.saturating_sub(self.change).max(slice / 3),
            None => SHORTEST_SLICE.max(self.change * SLICE_IN_CHANGES),
        }
    }

    /// How often such a job is checked for having fallen asleep.
    pub fn between_checks(self) -> Duration {
        SHORTEST_CHECK.max(self.change / 4).max(self.slice() / 32).min(self.slice())
    }

    pub fn between_looks(self, is_watched: bool, jobs: usize) -> Duration {
        let changes = u32::try_from(jobs).unwrap_or(u32::MAX).saturating_mul(2 * LOOK_IN_CHANGES);
        if is_watched {
            RARE_LOOK
        } else {
            self.change.saturating_mul(changes).clamp(SHORTEST_LOOK, RARE_LOOK)
        }
    }

    /// The kernel reports a freeze at most every 10 ms, which is too late.
    pub fn freeze_poll(waited: Duration) -> Duration {
        SHORTEST_FREEZE_POLL.max(waited / 4)
    }
}
