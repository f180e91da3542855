//! What to change in a request that cannot be met.

use crate::place::last_true;
use crate::request::Request;
use crate::settings::{CacheType, SplitMode};

/// llama.cpp rounds each sequence's context up to a multiple of this.
const CONTEXT_STEP: u32 = 256;
const SMALL_BATCHES: [u32; 6] = [512, 256, 128, 64, 32, 16];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outcome {
    Fails,
    /// It works, with layers in host RAM.
    Overflows,
    OnDies,
}

/// Each single change that works, as its flag and a few words.
///
/// `context` is the one that failed, and `routable` how many dies can be routed together.
pub(crate) fn find(
    request: &Request,
    context: u32,
    routable: usize,
    mut attempt: impl FnMut(&Request) -> Outcome,
) -> Vec<String> {
    let mut tried = vec![(request.clone(), Outcome::Fails)];
    let mut outcome_with = |change: &dyn Fn(&mut Request)| {
        let mut changed = request.clone();
        change(&mut changed);
        let known =
            tried.iter().find(|(earlier, _)| *earlier == changed).map(|&(_, outcome)| outcome);
        known.unwrap_or_else(|| tried.push_mut((changed.clone(), attempt(&changed))).1)
    };
    let mut remedies = Vec::new();

    let step = CONTEXT_STEP * request.sequences;
    let tokens = |steps: u64| u32::try_from(steps).map_or(context, |steps| steps * step);
    let [at_all, on_dies] = [Outcome::Overflows, Outcome::OnDies].map(|least| {
        let mut works = |steps| outcome_with(&|r| r.context = Some(tokens(steps))) >= least;
        if works(1) { tokens(last_true(0, (context / step).into(), works)) } else { 0 }
    });
    if at_all > on_dies {
        remedies.push(format!("--ctx {at_all}, the largest context, with layers in host RAM"));
    }
    if on_dies > 0 {
        remedies.push(format!("--ctx {on_dies}, the largest context with every layer on a die"));
    }

    let mut works_with = |change: &dyn Fn(&mut Request)| outcome_with(change) > Outcome::Fails;
    let ubatch = mildest(&SMALL_BATCHES, |n| works_with(&|r| r.ubatch = Some(n)));
    remedies.extend(ubatch.map(|n| format!("--ubatch {n}, a smaller batch, with slower prefill")));

    let kinds = [CacheType::Q8_0, CacheType::Q4_0];
    let kind = mildest(&kinds, |kind| works_with(&|request| request.key_type = kind));
    remedies.extend(kind.map(|kind| format!("--cache-type-k {kind}, a quantised K cache")));

    let fewer = last_true(0, request.instances as u64 - 1, |count| {
        works_with(&|request| request.instances = usize::try_from(count).unwrap_or(usize::MAX))
    });
    if fewer > 0 {
        remedies.push(format!("--instances {fewer}"));
    }

    if request.split.is_some() && works_with(&|request| request.split = Some(SplitMode::Layer)) {
        remedies.push("--split layer".to_owned());
    }
    if works_with(&|request| request.max_dies = Some(routable)) {
        remedies.push(format!("--max-dies {routable}, with the first layers in host RAM, slowly"));
    }
    if works_with(&|r| (r.max_dies, r.cards, r.dies) = (None, Vec::new(), Vec::new())) {
        remedies.push("leaving the choice of dies to the planner".to_owned());
    }
    remedies
}

/// The first that works of ever more drastic changes. Often none does, which the last one shows.
fn mildest<T: Copy>(changes: &[T], mut works: impl FnMut(T) -> bool) -> Option<T> {
    if works(*changes.last()?) {
        changes.iter().copied().find(|&change| works(change))
    } else {
        None
    }
}
