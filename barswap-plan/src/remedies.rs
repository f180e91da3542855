//! Finds what to change in a request that cannot be met. Every change that is offered has been
//! planned.

use barswap_protocol::text::joined;

use crate::place::{Placement, last_true};
use crate::request::{DEFAULT_MARGIN, MAX_DIES, Request};
use crate::settings::{CacheType, SplitMode};

/// llama.cpp rounds each sequence's context up to a multiple of this.
const CONTEXT_STEP: u32 = 256;
const SMALL_BATCHES: [u32; 6] = [512, 256, 128, 64, 32, 16];
const SMALL_CACHES: [CacheType; 2] = [CacheType::Q8_0, CacheType::Q4_0];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outcome {
    Fails,
    /// It works, with layers in host RAM.
    Overflows,
    OnDies,
}

impl Outcome {
    /// Returns the outcome of the worst of these placements.
    pub fn of(placements: &[Placement]) -> Self {
        if placements
            .iter()
            .any(|placement| placement.obstacle.is_some())
        {
            Self::Fails
        } else if placements.iter().any(|placement| placement.fit.on_host > 0) {
            Self::Overflows
        } else {
            Self::OnDies
        }
    }
}

type Change<'a> = &'a dyn Fn(&mut Request);

/// Returns each change that works, as its options and a few words.
///
/// `context` is the one that failed, and `routable` is how many dies can be routed together.
pub(crate) fn find(
    request: &Request,
    context: u32,
    routable: usize,
    attempt: impl FnMut(&Request) -> Outcome,
) -> Vec<String> {
    let tried = vec![(request.clone(), Outcome::Fails)];
    let mut search = Search {
        request,
        context,
        routable,
        attempt,
        tried,
        found: Vec::new(),
    };
    search.contexts(request);
    search.single_changes();
    if search.found.is_empty() {
        search.several_changes();
    }
    search.found
}

struct Search<'a, Attempt> {
    request: &'a Request,
    context: u32,
    routable: usize,
    attempt: Attempt,
    tried: Vec<(Request, Outcome)>,
    found: Vec<String>,
}

impl<Attempt: FnMut(&Request) -> Outcome> Search<'_, Attempt> {
    fn outcome(&mut self, request: &Request) -> Outcome {
        if let Some((_, known)) = self.tried.iter().find(|(earlier, _)| earlier == request) {
            return *known;
        }
        let outcome = (self.attempt)(request);
        self.tried.push((request.clone(), outcome));
        outcome
    }

    /// Returns `base` with a change, if its outcome is at least `least`. The planner takes more
    /// dies before it takes host RAM, so the request may also have to be held to the dies that can
    /// be routed.
    fn working(&mut self, base: &Request, least: Outcome, change: Change) -> Option<Request> {
        let mut changed = base.clone();
        change(&mut changed);
        if self.outcome(&changed) >= least {
            return Some(changed);
        }
        if least == Outcome::OnDies || changed.max_dies.is_some_and(|most| most <= self.routable) {
            return None;
        }
        changed.max_dies = Some(self.routable);
        (self.outcome(&changed) >= least).then_some(changed)
    }

    fn offer(&mut self, changed: Option<Request>, words: &str) {
        let Some(changed) = changed else { return };
        let options = changed
            .changes_from(self.request)
            .into_iter()
            .map(|change| match change {
                (option, Some(value)) => format!("{option} {value}"),
                (option, None) => format!("no {option}"),
            });
        let options = joined(options, " ") + ", ";
        let ending = match self.outcome(&changed) {
            Outcome::Overflows => ", with layers in host RAM",
            _ => "",
        };
        if !self.found.iter().any(|found| found.starts_with(&options)) {
            self.found.push(format!("{options}{words}{ending}"));
        }
    }

    fn contexts(&mut self, base: &Request) {
        let step = CONTEXT_STEP * base.sequences;
        let most = self.context / step;
        let mut largest = |least| {
            let mut with = |steps: u32| {
                self.working(base, least, &|request| request.context = Some(steps * step))
            };
            with(1)?;
            let steps = last_true(1, most, |steps| with(steps).is_some());
            with(steps)
        };
        let at_all = largest(Outcome::Overflows);
        let on_dies = largest(Outcome::OnDies);
        // Where the context need not shrink, it is another change that helps.
        let is_smaller = |changed: &Request| {
            changed.context < Some(most * step) || changed.max_dies == base.max_dies
        };
        if at_all != on_dies {
            self.offer(at_all.filter(is_smaller), "the largest context");
        }
        self.offer(on_dies, "the largest context with every layer on a die");
    }

    fn single_changes(&mut self) {
        let request = self.request;
        // With no change at all, `working` still tries fewer dies.
        self.try_change("fewer dies", &|_| {});
        let words = "a smaller batch, and slower prefill";
        self.try_mildest(&SMALL_BATCHES, words, |changed, tokens| {
            changed.ubatch = Some(tokens)
        });
        self.try_change("a smaller compute buffer", &use_flash_attention);
        self.try_mildest(&SMALL_CACHES, "a quantised K cache", |changed, kind| {
            changed.key_type = kind
        });
        let words = "a quantised cache and flash attention";
        self.try_mildest(&SMALL_CACHES, words, quantise);
        let fewer: Vec<_> = (1..request.sequences).rev().collect();
        self.try_mildest(&fewer, "fewer sequences", |changed, count| {
            changed.sequences = count
        });
        self.try_change("the usual margin", &use_usual_margin);
        if request.split.is_some() {
            self.try_change("whole layers on each die", &|changed| {
                changed.split = Some(SplitMode::Layer)
            });
        }
        let counts = request.max_dies.unwrap_or(usize::MAX)..MAX_DIES;
        let more: Vec<_> = counts.map(|count| count + 1).collect();
        self.try_mildest(&more, "more dies", |changed, count| {
            changed.max_dies = Some(count)
        });
        self.try_change("leaving the choice of dies to the planner", &choose_freely);
        let mut with = |count| {
            self.working(request, Outcome::Overflows, &|request| {
                request.instances = count
            })
        };
        let count = last_true(0, request.instances - 1, |count| with(count).is_some());
        let fewer = if count > 0 { with(count) } else { None };
        self.offer(fewer, "fewer instances");
    }

    /// Offers a change if it works.
    fn try_change(&mut self, words: &str, change: Change) {
        let changed = self.working(self.request, Outcome::Overflows, change);
        self.offer(changed, words);
    }

    /// Offers the first of `values` that works. They go from the mildest to the most drastic.
    fn try_mildest<T: Copy>(
        &mut self,
        values: &[T],
        words: &str,
        change: impl Fn(&mut Request, T),
    ) {
        let request = self.request;
        let mut with = |value| self.working(request, Outcome::Overflows, &|own| change(own, value));
        // The last usually fails, which settles it. But a model may refuse just that value.
        let mut last_two = values.iter().rev().take(2);
        if last_two.all(|&value| with(value).is_none()) {
            return;
        }
        let changed = values.iter().find_map(|&value| with(value));
        self.offer(changed, words);
    }

    /// Makes every change at once, and takes back each that is not needed.
    fn several_changes(&mut self) {
        let changes: [Change; 8] = [
            &|request| quantise(request, CacheType::Q4_0),
            &|request| request.ubatch = SMALL_BATCHES.last().copied(),
            &use_flash_attention,
            &use_usual_margin,
            &|request| request.split = None,
            &|request| request.sequences = 1,
            &|request| request.instances = 1,
            &choose_freely,
        ];
        let request = self.request;
        let with = |changes: &[Change]| {
            let mut changed = request.clone();
            for change in changes {
                change(&mut changed);
            }
            changed
        };
        let mut works = |changes: &[Change]| {
            let least =
                |request: &mut Request| request.context = Some(CONTEXT_STEP * request.sequences);
            self.working(&with(changes), Outcome::Overflows, &least)
                .is_some()
        };
        // Some models take no quantised cache.
        let Some(all) = [&changes[..], &changes[1..]]
            .into_iter()
            .find(|all| works(all))
        else {
            return;
        };
        let mut needed = Vec::new();
        for (position, &change) in all.iter().enumerate() {
            if !works(&[&needed[..], &all[position + 1..]].concat()) {
                needed.push(change);
            }
        }
        let base = with(&needed);
        match self.working(&base, Outcome::Overflows, &|_| {}) {
            None => self.contexts(&base),
            changed => self.offer(changed, "all together"),
        }
    }
}

fn quantise(request: &mut Request, kind: CacheType) {
    request.key_type = kind;
    request.value_type = kind;
    // A quantised V cache turns flash attention on by itself, unless the request turned it off.
    request.flash_attention = request.flash_attention.map(|_| true);
}

fn use_flash_attention(request: &mut Request) {
    request.flash_attention = Some(true);
}

fn use_usual_margin(request: &mut Request) {
    request.margin = request.margin.min(DEFAULT_MARGIN);
}

fn choose_freely(request: &mut Request) {
    request.max_dies = None;
    request.cards = Vec::new();
    request.dies = Vec::new();
}
