//! Each paste in `pastes` gets the answer in its first line, however it is wrapped.

#![allow(clippy::unwrap_used)]

use std::fs;

use barswap_core::config::Config;
use barswap_doctor::diagnosis::diagnose;
use barswap_doctor::parse;
use serde_json::{Value, json};

/// Each one's name, answer and text.
fn pastes() -> Vec<(String, String, String)> {
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/pastes")).unwrap();
    let paths =
        files.map(|file| file.unwrap().path()).filter(|it| it.extension().unwrap() == "txt");
    let read = |path: std::path::PathBuf| {
        let text = fs::read_to_string(&path).unwrap();
        let (answer, paste) = text.split_once('\n').unwrap();
        (path.display().to_string(), answer.to_owned(), paste.to_owned())
    };
    let pastes: Vec<_> = paths.map(read).collect();
    assert!(!pastes.is_empty());
    pastes
}

fn diagnosis(paste: &str) -> Value {
    json!(diagnose(&parse::report(&[paste.to_owned()]).unwrap(), &Config::default()).unwrap())
}

fn answer(diagnosis: &Value) -> String {
    let list = |key: &str, word: fn(&Value) -> &Value| {
        let items = diagnosis[key].as_array().unwrap().iter();
        items.map(|item| word(item).as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    let outcome = diagnosis["outcome"].as_str().unwrap();
    format!("{outcome}; {}; {}", list("causes", |it| it), list("remedies", |it| &it["kind"]))
}

#[test]
fn each_paste_gets_its_answer() {
    for (name, expected, paste) in pastes() {
        let (expected, words) = expected.rsplit_once("; ").unwrap();
        let found = diagnosis(&paste);
        assert_eq!(answer(&found), expected, "{name}");
        assert!(found.to_string().replace("\\\"", "\"").contains(words), "{name}: {found:#}");
        assert_eq!(found["lacking"] != 0, found["outcome"] == "failing", "{name}");
        assert_eq!(found["settling_command"].is_null(), found["causes"] != json!([]), "{name}");
    }
}

/// Breaks a line where `cut` says, and ends each part but the last with `mark`.
fn wrapped(paste: &str, width: usize, mark: &str, cut: fn(&str, usize) -> usize) -> String {
    let mut text = String::new();
    for mut line in paste.lines() {
        while line.len() > width {
            let (start, rest) = line.split_at(cut(line, width));
            (text, line) = (format!("{text}{start}{mark}\n"), rest);
        }
        text += &format!("{line}\n");
    }
    text
}

#[test]
fn wrapping_changes_no_bar_and_no_outcome() {
    let at_a_space =
        |line: &str, width: usize| line[..=width].rfind(' ').filter(|&at| at > 0).unwrap_or(width);
    for (name, _, paste) in
        pastes().into_iter().filter(|it| !it.0.contains("wrapped") && !it.0.contains("quoted"))
    {
        let whole = diagnosis(&paste);
        let mut forms = vec![wrapped(&paste.replace('=', "=3D"), 75, "=", |_, width| width)];
        for width in 66..=100 {
            forms.extend([
                wrapped(&paste, width, "", at_a_space),
                wrapped(&paste, width, "", |_, it| it),
            ]);
        }
        let quoted: Vec<_> = forms
            .iter()
            .map(|it| it.lines().map(|line| format!("> {line}\r\n")).collect())
            .collect();
        for form in forms.iter().chain(&quoted) {
            let found = diagnosis(form);
            let bars = |it: &Value| {
                Vec::from_iter(it["gpus"].as_array().unwrap().iter().map(|gpu| gpu["bars"].clone()))
            };
            let facts = |it: &Value| (it["outcome"].clone(), it["causes"].clone(), bars(it));
            assert_eq!(facts(&found), facts(&whole), "{name}:\n{form}");
        }
    }
}
