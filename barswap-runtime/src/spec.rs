//! Changing a container's config.json, and leaving alone all that barswap does not know.

use std::path::{Path, PathBuf};

use barswap_protocol::Grant;
use barswap_protocol::text::joined;
use serde_json::{Value, json};

/// Devices of many kinds share this major.
const MISC: u64 = 10;

pub type Variables = Vec<(String, String)>;

pub struct Node {
    pub path: PathBuf,
    pub major: u64,
    pub minor: u64,
}

pub fn command(spec: &Value) -> String {
    joined(strings(&spec["process"]["args"]), " ")
}

/// Returns the strings of a list. Anything that is no list has none.
pub fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
}

/// Gives a container its dies and its cgroup. Returns `None` if the spec has something else where a
/// table or a list belongs.
pub fn give(spec: &mut Value, grant: &Grant, nodes: &[Node], cgroup: &Path) -> Option<()> {
    *place(spec, &["linux", "cgroupsPath"])? = json!(cgroup);

    let devices = list(spec, &["linux", "devices"])?;
    // A privileged container comes with every node of the host, so those like ours are taken out.
    let is_alike = |device: &Value, node: &Node| {
        device["path"] == json!(node.path)
            || device["type"] == "c" && device["major"] == node.major && node.major != MISC
    };
    devices.retain(|device| !nodes.iter().any(|node| is_alike(device, node)));
    for Node { path, major, minor } in nodes {
        devices.push(json!({
            "path": path, "type": "c", "major": major, "minor": minor,
            "fileMode": 0o666, "uid": 0, "gid": 0
        }));
    }
    let rules = list(spec, &["linux", "resources", "devices"])?;
    for Node { major, minor, .. } in nodes {
        rules.push(json!({
            "allow": true, "type": "c", "major": major, "minor": minor, "access": "rwm"
        }));
    }

    set_variables(place(spec, &["process"])?, &variables(grant))
}

pub fn variables(grant: &Grant) -> Variables {
    // NVIDIA's runtime adds the driver's libraries for the GPUs that this variable names. In the
    // job it can open no other GPU.
    let uuids: Option<Vec<_>> = grant.dies.iter().map(|die| die.uuid.as_deref()).collect();
    let visible = if grant.dies.iter().all(|die| die.nodes.is_empty()) {
        "void".to_owned()
    } else {
        uuids.map_or("all".to_owned(), |uuids| uuids.join(","))
    };
    let all = grant
        .environment()
        .into_iter()
        .chain([("NVIDIA_VISIBLE_DEVICES", visible)]);
    all.map(|(name, value)| (name.to_owned(), value)).collect()
}

/// Sets variables in the container's first process, or in one that `exec` adds.
pub fn set_variables(process: &mut Value, variables: &Variables) -> Option<()> {
    let environment = list(process, &["env"])?;
    for (name, value) in variables {
        let start = format!("{name}=");
        environment.retain(|old| !old.as_str().is_some_and(|old| old.starts_with(&start)));
        environment.push(json!(start + value));
    }
    Some(())
}

fn place<'a>(spec: &'a mut Value, keys: &[&str]) -> Option<&'a mut Value> {
    keys.iter().try_fold(spec, |table, key| {
        (table.is_object() || table.is_null()).then(|| &mut table[*key])
    })
}

fn list<'a>(spec: &'a mut Value, keys: &[&str]) -> Option<&'a mut Vec<Value>> {
    let list = place(spec, keys)?;
    if list.is_null() {
        *list = json!([]);
    }
    list.as_array_mut()
}
