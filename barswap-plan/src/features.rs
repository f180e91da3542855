//! Tells what a build of llama.cpp can do from its `--help`, since packaged builds misstate their
//! number.

/// Something that only some builds can do.
#[derive(Clone, Copy)]
pub struct Feature {
    /// A clause that says which build it takes.
    pub need: &'static str,
    /// A flag, and a word on its line, that no build without the feature lists.
    sign: (&'static str, &'static str),
    /// Whether b9222 has it, which is the build that a plan assumes.
    is_assumed: bool,
}

pub const CPU_MOE: Feature = Feature {
    need: "keeping experts in host RAM needs a newer build of llama.cpp",
    sign: ("-ncmoe", ""),
    is_assumed: true,
};
pub const TENSOR_SPLIT: Feature = Feature {
    need: "a tensor split needs a newer build of llama.cpp",
    sign: ("-sm", "tensor"),
    is_assumed: true,
};
/// This feature has no flag of its own, so its sign is a flag that came a day after it.
pub const QUANTISED_TENSOR_SPLIT: Feature = Feature {
    need: "a tensor split with a quantised cache needs a newer build of llama.cpp, such as b9478",
    sign: ("--sse-ping-interval", ""),
    is_assumed: false,
};
/// The first build with this feature is unknown, so its sign is a late flag of f5e6915.
pub const LATE_TENSOR_SPLIT: Feature = Feature {
    need: "a tensor split of this architecture needs a newer build of llama.cpp than b9222",
    sign: ("--moe-cache-mib", ""),
    is_assumed: false,
};

impl Feature {
    /// Returns whether the build that printed `help` has it, if that is known or can be assumed.
    pub fn is_in(self, help: Option<&str>) -> Option<bool> {
        let (flag, word) = self.sign;
        help.map(|help| entry(help, flag).is_some_and(|line| line.contains(word)))
            .or(self.is_assumed.then_some(true))
    }
}

/// Returns whether the output layer goes to a die only after every block has. Builds from before
/// `--fit` count `-ngl` in that order, and later ones count the output layer first.
pub fn offloads_output_last(help: Option<&str>) -> bool {
    help.is_some_and(|help| entry(help, "--fit").is_none())
}

/// Returns the line that introduces a flag.
pub fn entry<'a>(help: &'a str, flag: &str) -> Option<&'a str> {
    help.lines().find(|line| {
        let words = line.split([' ', '\t', ',']).filter(|word| !word.is_empty());
        words
            .take_while(|word| word.starts_with('-'))
            .any(|word| word == flag)
    })
}
