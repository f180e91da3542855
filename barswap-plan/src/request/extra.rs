//! Refuses those of llama.cpp's flags and other settings that would move memory, and so falsify a
//! plan. Those that keep experts in host RAM are counted instead.

use super::{ALL_EXPERTS, DEFAULT_MARGIN, Request, RequestError, Setting};

/// What a flag does to a plan.
#[derive(Clone, Copy)]
enum Effect {
    /// The planner sets it, from this option of its own.
    Planned(&'static str),
    /// It puts memory where the plan does not.
    Moves,
    /// It takes memory on top, which a wider margin can hold.
    Adds,
}

/// The command turns all of these off with `--fit off`.
const FITTING: &str = "-fit --fit -fitt --fit-target -fitc --fit-ctx";

/// The flags that affect a plan. In a `Planned` row, the flag that the planner gives overrules the
/// others.
const EFFECTS: [(&str, Effect); 17] = [
    ("-m --model", Effect::Planned("MODEL")),
    (
        "-mu --model-url -hf -hfr --hf-repo -hff --hf-file",
        Effect::Planned("MODEL"),
    ),
    ("-c --ctx-size", Effect::Planned("--ctx")),
    ("-ub --ubatch-size", Effect::Planned("--ubatch")),
    ("-np --parallel", Effect::Planned("--parallel")),
    ("-fa --flash-attn", Effect::Planned("--flash-attn")),
    ("-ctk --cache-type-k", Effect::Planned("--cache-type-k")),
    ("-ctv --cache-type-v", Effect::Planned("--cache-type-v")),
    ("-sm --split-mode", Effect::Planned("--split")),
    (
        "-ngl --gpu-layers --n-gpu-layers",
        Effect::Planned("--max-dies"),
    ),
    (
        "-ts --tensor-split -mg --main-gpu",
        Effect::Planned("--card, --die or --max-dies"),
    ),
    (
        "-dev --device",
        Effect::Planned("--card, --die or --device-prefix"),
    ),
    (FITTING, Effect::Moves),
    ("--rpc", Effect::Planned("`serve --remote`")),
    (
        "-ot --override-tensor -ncffn --n-cpu-ffn -nkvo --no-kv-offload --moe-cache-mib \
         --kv-unified-per-slot -dr --docker-repo --models-dir --models-preset",
        Effect::Moves,
    ),
    (
        "-mm --mmproj -mmu --mmproj-url --lora --lora-scaled --control-vector \
         --control-vector-scaled -mv --model-vocoder -hfv -hfrv --hf-repo-v --ple --shard",
        Effect::Adds,
    ),
    (
        "--swa-full -kvu --kv-unified --override-kv -md --model-draft --spec-draft-model -hfd \
         -hfrd --hf-repo-draft --spec-draft-hf --spec-type",
        Effect::Adds,
    ),
];

/// Returns each flag, with the word that would be its value.
fn flags(args: &[String]) -> impl Iterator<Item = Setting> {
    let nexts = args.iter().skip(1).map(String::as_str).chain([""]);
    args.iter().zip(nexts).filter_map(|(arg, next)| {
        let (flag, value) = arg.split_once('=').unwrap_or((arg, next));
        flag.starts_with('-').then(|| Setting {
            // llama.cpp reads an underscore as a hyphen.
            name: flag.trim_start_matches('-').replace('_', "-"),
            value: value.to_owned(),
            source: flag.to_owned(),
        })
    })
}

impl Request {
    /// Fails if one of its flags for llama-server would falsify the plan.
    pub(super) fn check_flags(&self) -> Result<(), RequestError> {
        for flag in flags(&self.extra_args) {
            if let Some((_, effect)) = effect(&flag) {
                self.check_effect(effect, &flag.source)?;
            }
        }
        Ok(())
    }

    /// Returns how many blocks keep their experts in host RAM. llama.cpp obeys every flag and
    /// setting that asks for this, so the largest number wins.
    pub(crate) fn experts_on_host(&self, settings: &[Setting]) -> Result<usize, RequestError> {
        let settings = settings.iter().filter(|setting| !setting.is_off());
        let mut most = self.n_cpu_moe;
        for setting in flags(&self.extra_args).chain(settings.cloned()) {
            if setting.is_among("-cmoe --cpu-moe") {
                most = most.max(ALL_EXPERTS);
            } else if setting.is_among("-ncmoe --n-cpu-moe") {
                let count = setting.value.parse();
                most = most.max(count.map_err(|_| RequestError::NoCount(setting.source))?);
            }
        }
        Ok(most)
    }

    /// Fails if llama-server, given `args`, would still take a setting that falsifies the plan.
    pub(crate) fn check_outside(
        &self,
        settings: &[Setting],
        args: &[String],
    ) -> Result<(), RequestError> {
        for (position, setting) in settings.iter().enumerate() {
            if settings[position + 1..]
                .iter()
                .any(|later| later.name == setting.name)
            {
                continue;
            }
            let found = if setting.is_among("-kvo --kv-offload") {
                setting.is_off().then_some(("", Effect::Moves))
            } else if setting.name == "ggml-cuda-devices" {
                // It changes which dies CUDA0 and CUDA1 are.
                Some(("", Effect::Moves))
            } else if setting.is_off() {
                None
            } else {
                effect(setting)
            };
            let Some((flags, effect)) = found else {
                continue;
            };
            let is_given = flags
                .split_whitespace()
                .any(|flag| args.iter().any(|arg| arg == flag));
            // A second list of RPC servers adds to the first.
            let is_planned = matches!(effect, Effect::Planned(_)) && setting.name != "rpc";
            if !(is_given && (is_planned || flags == FITTING)) {
                self.check_effect(effect, &setting.source)?;
            }
        }
        Ok(())
    }

    fn check_effect(&self, effect: Effect, culprit: &str) -> Result<(), RequestError> {
        match effect {
            Effect::Planned(option) => Err(RequestError::Planned(culprit.into(), option)),
            Effect::Moves => Err(RequestError::Moves(culprit.into())),
            Effect::Adds if self.margin > DEFAULT_MARGIN => Ok(()),
            Effect::Adds => Err(RequestError::Adds(culprit.into())),
        }
    }
}

/// Returns the row of [`EFFECTS`] for a flag or another setting.
fn effect(setting: &Setting) -> Option<(&'static str, Effect)> {
    let Setting { name, value, .. } = setting;
    // The kinds of speculation that guess from n-grams need no second model.
    let needs_no_model = |kind: &str| kind == "none" || kind.starts_with("ngram");
    if name == "fit" && value == "off"
        || name == "spec-type" && value.split(',').all(needs_no_model)
    {
        return None;
    }
    // Each such preset names a model and its settings.
    if name.starts_with("fim-") || name.ends_with("-default") && name != "spec-default" {
        return Some(("", Effect::Moves));
    }
    EFFECTS
        .into_iter()
        .find(|(flags, _)| setting.is_among(flags))
}
