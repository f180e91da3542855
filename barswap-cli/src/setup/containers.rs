//! Registering barswap-runtime with the container engines that are installed.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::disk::HEADING;
use super::{disk, tools};

/// The user's own file, of which setup has one entry.
pub const DOCKER: &str = "/etc/docker/daemon.json";
const PODMAN: &str = "/etc/containers/containers.conf.d/barswap.conf";
pub const RUNTIME: &str = "/usr/bin/barswap-runtime";
/// A daemon.json with no settings.
pub const EMPTY: &str = "{\n}\n";

/// Returns what each engine's file should hold, or `None` to leave it as setup first found it.
pub fn wanted(is_wanted: bool) -> Result<[(&'static str, Option<String>); 2]> {
    let is_for = |engine| is_wanted && tools::exists(engine) && tools::exists(RUNTIME);
    let docker =
        is_for("dockerd").then(|| with_runtime(disk::read(DOCKER)?.as_deref().unwrap_or_default()));
    let podman = is_for("podman")
        .then(|| format!("{HEADING}[engine.runtimes]\nbarswap = [\"{RUNTIME}\"]\n"));
    Ok([(DOCKER, docker.transpose()?), (PODMAN, podman)])
}

/// Adds barswap's runtime to Docker's settings, unless it is there. This only inserts text, so the
/// file can be restored exactly without keeping a copy, which might hold passwords.
pub fn with_runtime(text: &str) -> Result<String> {
    let text = if json_in(text).is_empty() {
        EMPTY
    } else {
        text
    };
    let [in_runtimes, at_top] = insertions();
    let (object, insertion) = match members(json_in(text))?.get("runtimes") {
        Some(runtimes) if members(runtimes.get())?.contains_key("barswap") => {
            return Ok(text.into());
        }
        Some(runtimes) => (runtimes.get(), in_runtimes),
        None => (json_in(text), at_top),
    };
    let comma = if members(object)?.is_empty() { "" } else { "," };
    let (head, tail) = text.split_at(object.as_ptr().addr() - text.as_ptr().addr() + 1);
    Ok(format!("{head}{insertion}{comma}{tail}"))
}

pub fn without_runtime(text: &str) -> Result<String> {
    let insertions = insertions()
        .into_iter()
        .flat_map(|entry| [format!("{entry},"), entry]);
    let mut shorter = insertions
        .filter(|entry| text.contains(entry))
        .map(|entry| text.replacen(&entry, "", 1));
    if let Some(original) =
        shorter.find(|shorter| with_runtime(shorter).is_ok_and(|again| again == text))
    {
        return Ok(original);
    }
    // The entry has been moved or laid out anew, so the file is parsed and written again.
    if json_in(text).is_empty() {
        return Ok(text.to_owned());
    }
    let mut settings: Map<_, _> = serde_json::from_str(json_in(text)).with_context(not_dockers)?;
    let runtimes = settings.get_mut("runtimes").and_then(Value::as_object_mut);
    if runtimes
        .and_then(|runtimes| runtimes.remove("barswap"))
        .is_none()
    {
        return Ok(text.to_owned());
    }
    settings.retain(|key, value| key != "runtimes" || *value != json!({}));
    Ok(serde_json::to_string_pretty(&settings)? + "\n")
}

/// Returns what goes first in the file's `runtimes`, and what goes first in a file that has none.
fn insertions() -> [String; 2] {
    let entry = format!(r#""barswap": {{ "path": "{RUNTIME}" }}"#);
    [
        format!("\n    {entry}"),
        format!("\n  \"runtimes\": {{ {entry} }}"),
    ]
}

fn json_in(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim()
}

fn members(object: &str) -> Result<BTreeMap<String, &RawValue>> {
    serde_json::from_str(object).with_context(not_dockers)
}

fn not_dockers() -> String {
    format!("{DOCKER} is not what Docker reads; mend it, or give --no-runtime")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Value {
        serde_json::from_str(json_in(text)).unwrap()
    }

    #[test]
    fn dockers_file_comes_back_byte_for_byte() {
        for own in [
            "{}",
            r#"{"z": "é", "debug": true}"#,
            "\u{feff} {\r\n\t\"runtimes\" : {\"nvidia\": {\"path\": \"x\"}}}\r\n",
            r#"{"labels": ["runtimes"], "runtimes": { }}"#,
        ] {
            let added = with_runtime(own).unwrap();
            let mut expected = parse(own);
            expected["runtimes"]["barswap"] = json!({ "path": RUNTIME });
            assert_eq!(parse(&added), expected);
            assert_eq!(with_runtime(&added).unwrap(), added);
            assert_eq!(without_runtime(&added).unwrap(), own);
            assert_eq!(without_runtime(own).unwrap(), own);
        }
        for wrong in ["{,}", "[]", r#"{"runtimes": 1}"#] {
            assert!(
                with_runtime(wrong)
                    .unwrap_err()
                    .to_string()
                    .contains("--no-runtime")
            );
        }
    }

    #[test]
    fn the_entry_is_found_after_another_tool_has_rewritten_the_file() {
        let mut settings = parse(&with_runtime(r#"{"debug": true}"#).unwrap());
        settings["runtimes"]["nvidia"] = json!({ "path": "x" });
        let left = parse(&without_runtime(&settings.to_string()).unwrap());
        assert_eq!(
            left,
            json!({ "debug": true, "runtimes": { "nvidia": { "path": "x" } } })
        );
    }
}
