//! The flags after `--`, and llama.cpp's variables: those that move memory would falsify a plan.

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

const EFFECTS: [(&str, Effect); 13] = [
    ("-m --model -mu --model-url -hf -hfr --hf-repo -hff --hf-file", Effect::Planned("MODEL")),
    ("-c --ctx-size", Effect::Planned("--ctx")),
    ("-ub --ubatch-size", Effect::Planned("--ubatch")),
    ("-np --parallel", Effect::Planned("--parallel")),
    ("-fa --flash-attn", Effect::Planned("--flash-attn")),
    ("-ctk --cache-type-k", Effect::Planned("--cache-type-k")),
    ("-ctv --cache-type-v", Effect::Planned("--cache-type-v")),
    ("-sm --split-mode", Effect::Planned("--split")),
    (
        "-ngl --gpu-layers --n-gpu-layers -ts --tensor-split -dev --device -mg --main-gpu",
        Effect::Planned("--card, --die or --max-dies"),
    ),
    ("--rpc", Effect::Planned("`serve --remote`")),
    (
        "-ot --override-tensor -cmoe --cpu-moe -ncmoe --n-cpu-moe -ncffn --n-cpu-ffn -nkvo \
         --no-kv-offload -fit --fit -fitt --fit-target -fitc --fit-ctx --moe-cache-mib \
         -dr --docker-repo --models-dir --models-preset",
        Effect::Moves,
    ),
    (
        "-mm --mmproj -mmu --mmproj-url --lora --lora-scaled --control-vector \
         --control-vector-scaled -mv --model-vocoder",
        Effect::Adds,
    ),
    (
        "--swa-full -kvu --kv-unified --override-kv -md --model-draft --spec-draft-model -hfd \
         -hfrd --hf-repo-draft --spec-draft-hf --spec-type",
        Effect::Adds,
    ),
];

#[derive(Debug, thiserror::Error)]
pub(crate) enum FlagError {
    #[error("{0} would undo the plan; give the planner {1} instead")]
    Planned(String, &'static str),
    #[error(
        "{0} would move memory from where the plan has it; leave it out. --max-dies puts layers in \
         host RAM"
    )]
    Moves(String),
    #[error(
        "{0} takes memory that the plan does not count; leave it out, or keep room for it on each \
         die with a wider --margin, such as 3GiB"
    )]
    Adds(String),
}

pub(super) fn check(args: &[String], has_wide_margin: bool) -> Result<(), FlagError> {
    let nexts = args.iter().skip(1).map(String::as_str).chain([""]);
    for (arg, next) in args.iter().zip(nexts) {
        let (flag, value) = arg.split_once('=').unwrap_or((arg, next));
        match effect(flag, value) {
            Some(Effect::Planned(option)) => return Err(FlagError::Planned(flag.into(), option)),
            Some(Effect::Moves) => return Err(FlagError::Moves(flag.into())),
            Some(Effect::Adds) if !has_wide_margin => return Err(FlagError::Adds(flag.into())),
            Some(Effect::Adds) | None => {}
        }
    }
    Ok(())
}

/// The first of an environment's variables that llama-server would take for a flag that moves or
/// adds memory.
pub fn variable_that_moves_memory(
    environment: impl IntoIterator<Item = (String, String)>,
) -> Option<String> {
    let moves = |(name, value): &(String, String)| {
        let flag = name.strip_prefix("LLAMA_ARG_").map(|rest| format!("--{}", rest.to_lowercase()));
        // The flags that the planner sets override their variables.
        matches!(flag.and_then(|flag| effect(&flag, value)), Some(Effect::Moves | Effect::Adds))
    };
    environment.into_iter().find(moves).map(|(name, _)| name)
}

fn effect(flag: &str, value: &str) -> Option<Effect> {
    // llama.cpp reads an underscore as a hyphen.
    let flag = flag.replace('_', "-");
    match (flag.as_str(), value) {
        ("-fit" | "--fit", "off") => None,
        // Those that guess from n-grams need no second model.
        ("--spec-type", _)
            if value.split(',').all(|it| it == "none" || it.starts_with("ngram")) =>
        {
            None
        }
        // Each such preset names a model and its settings.
        _ if flag.starts_with("--fim-") || flag.ends_with("b-default") => Some(Effect::Moves),
        _ => EFFECTS.iter().find(|(names, _)| names.split(' ').any(|it| it == flag)).map(|it| it.1),
    }
}
