//! Registering barswap-runtime with the container engines that are installed.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::files::HEADING;
use super::tools;

/// The user's own file, of which setup has one entry.
pub const DOCKER: &str = "/etc/docker/daemon.json";
const PODMAN: &str = "/etc/containers/containers.conf.d/barswap.conf";
const RUNTIME: &str = "/usr/bin/barswap-runtime";

/// As [`super::files::wanted`].
pub fn wanted(is_wanted: bool) -> Result<[(&'static str, Option<String>); 2]> {
    let is_for = |engine| is_wanted && tools::exists(engine) && tools::exists(RUNTIME);
    let docker = is_for("dockerd")
        .then(|| with_runtime(tools::read(DOCKER)?.as_deref().unwrap_or_default()));
    let podman = is_for("podman")
        .then(|| format!("{HEADING}[engine.runtimes]\nbarswap = [\"{RUNTIME}\"]\n"));
    Ok([(DOCKER, docker.transpose()?), (PODMAN, podman)])
}

fn with_runtime(text: &str) -> Result<String> {
    edited(text, |runtimes| _ = runtimes.entry("barswap").or_insert(json!({ "path": RUNTIME })))
}

pub fn without_runtime(text: &str) -> Result<String> {
    edited(text, |runtimes| _ = runtimes.remove("barswap"))
}

/// The same text, if `edit` changes nothing.
fn edited(text: &str, edit: impl FnOnce(&mut Map<String, Value>)) -> Result<String> {
    let wrong = || format!("{DOCKER} is not what Docker reads; mend it, or give --no-runtime");
    let json = Some(text.trim_start_matches('\u{feff}').trim()).filter(|it| !it.is_empty());
    let before: Map<_, _> = serde_json::from_str(json.unwrap_or("{}")).with_context(wrong)?;
    let mut after = before.clone();
    edit(after.entry("runtimes").or_insert(json!({})).as_object_mut().with_context(wrong)?);
    after.retain(|key, value| key != "runtimes" || *value != json!({}));
    Ok(if after == before { text.to_owned() } else { serde_json::to_string_pretty(&after)? + "\n" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dockers_other_settings_and_runtimes_stay() {
        let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
        for own in [r#"{"debug": true}"#, "{\r\n\"runtimes\": {\"nvidia\": {\"path\": \"x\"}}}"] {
            let added = with_runtime(own).unwrap();
            assert_eq!(parse(&added)["runtimes"]["barswap"]["path"], RUNTIME);
            assert_eq!(with_runtime(&added).unwrap(), added);
            assert_eq!(parse(&without_runtime(&added).unwrap()), parse(own));
        }
        assert!(with_runtime("{,}").unwrap_err().to_string().contains("--no-runtime"));
    }
}
