//! The waiting requests, with tallies that spare most calls a walk through them all.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::Request;

#[derive(Clone, Debug)]
pub(super) struct Waiter {
    pub request: Request,
    /// How many dies it asks for.
    pub size: usize,
    pub gives_up: Option<Duration>,
    /// When a later request first went ahead because its dies were routed already.
    pub first_passed: Option<Duration>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Queue {
    waiters: VecDeque<Waiter>,
    sizes: Tally<usize>,
    give_ups: Tally<Duration>,
    users: Tally<u32>,
}

impl Queue {
    /// First in line first.
    pub fn waiters(&self) -> &VecDeque<Waiter> {
        &self.waiters
    }

    pub fn push(&mut self, waiter: Waiter) {
        self.count(&waiter, 1);
        self.waiters.push_back(waiter);
    }

    pub fn remove(&mut self, position: usize) -> Option<Waiter> {
        self.waiters.remove(position).inspect(|waiter| self.count(waiter, -1))
    }

    pub fn note_passed(&mut self, position: usize, now: Duration) {
        for waiter in self.waiters.range_mut(..position) {
            waiter.first_passed.get_or_insert(now);
        }
    }

    pub fn smallest(&self) -> Option<usize> {
        self.sizes.0.keys().next().copied()
    }

    pub fn first_give_up(&self) -> Option<Duration> {
        self.give_ups.0.keys().next().copied()
    }

    pub fn of_user(&self, uid: u32) -> usize {
        self.users.0.get(&uid).copied().unwrap_or(0)
    }

    fn count(&mut self, waiter: &Waiter, change: isize) {
        self.sizes.add(waiter.size, change);
        self.users.add(waiter.request.holder.uid, change);
        waiter.gives_up.into_iter().for_each(|time| self.give_ups.add(time, change));
    }
}

/// How often each value occurs.
#[derive(Clone, Debug, Default)]
struct Tally<T>(BTreeMap<T, usize>);

impl<T: Ord + Copy> Tally<T> {
    fn add(&mut self, value: T, change: isize) {
        let count = self.0.entry(value).or_default();
        *count = count.strict_add_signed(change);
        if *count == 0 {
            self.0.remove(&value);
        }
    }
}
