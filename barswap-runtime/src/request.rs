//! The dies that a container asks for, by its annotations or its variables.

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use barswap_client::{Client, Error};
use barswap_protocol::{Acquire, CardIndex, Grant};
use serde_json::Value;

use crate::spec::strings;

const ANNOTATION: &str = "io.barswap.";
const VARIABLE: &str = "BARSWAP_";
const WHICH: [&str; 3] = ["card", "die", "count"];
const KEYS: [&str; 5] = ["card", "die", "count", "share", "wait"];
/// The default wait for dies. An engine gives up on a runtime after a few minutes.
const USUAL_WAIT: Duration = Duration::from_secs(60);
const RECONNECT_POLL: Duration = Duration::from_millis(100);

/// For each key, its name as the user wrote it, and its value.
type Keys<'a> = BTreeMap<&'static str, (&'a str, &'a str)>;

/// What a container's spec says to barswap.
pub struct Settings<'a> {
    annotations: Keys<'a>,
    variables: Keys<'a>,
}

impl<'a> Settings<'a> {
    pub fn read(spec: &'a Value) -> Result<Self> {
        let mut annotations = Keys::new();
        for (name, value) in spec["annotations"].as_object().into_iter().flatten() {
            let lower = name.to_lowercase();
            let Some(key) = lower.strip_prefix(ANNOTATION) else {
                continue;
            };
            let Some(key) = KEYS.into_iter().find(|known| *known == key) else {
                let known = KEYS.join(", ");
                bail!("there is no annotation {name}; after {ANNOTATION} come {known}");
            };
            annotations.insert(key, (name.as_str(), value.as_str().unwrap_or_default()));
        }
        let all = strings(&spec["process"]["env"]);
        let all = BTreeMap::from_iter(all.filter_map(|variable| variable.split_once('=')));
        let variable = |key: &'static str| {
            let (&name, &value) =
                all.get_key_value(&*format!("{VARIABLE}{}", key.to_uppercase()))?;
            // An empty variable takes back what an image has set.
            (!value.trim().is_empty()).then_some((key, (name, value)))
        };
        Ok(Self {
            annotations,
            variables: KEYS.into_iter().filter_map(variable).collect(),
        })
    }

    pub fn asks_for_dies(&self) -> bool {
        !selectors(&self.annotations).is_empty() || !selectors(&self.variables).is_empty()
    }
}

/// Returns the names of the settings that say which dies.
fn selectors<'a>(settings: &Keys<'a>) -> Vec<&'a str> {
    WHICH
        .iter()
        .filter_map(|key| settings.get(key))
        .map(|(name, _)| *name)
        .collect()
}

/// The dies that a container asks for, and how long it waits for them.
#[derive(Debug)]
pub struct Request {
    acquire: Acquire,
    cards: Vec<CardIndex>,
}

impl Request {
    /// Parses the settings of a container that asks for dies.
    pub fn of(settings: Settings, allows_variables: bool) -> Result<Self> {
        let Settings {
            annotations,
            variables,
        } = settings;
        let is_by_annotation = !selectors(&annotations).is_empty();
        ensure!(
            is_by_annotation || allows_variables,
            "the container's variables ask for dies, and the config allows that only to \
             annotations such as io.barswap.card=0. Give one, or for no die empty {}",
            selectors(&variables).join(" and ")
        );
        let mut settings = variables;
        settings.retain(|key, _| allows_variables && !(is_by_annotation && WHICH.contains(key)));
        settings.extend(annotations);
        let asked = selectors(&settings);
        ensure!(
            asked.len() == 1,
            "the container has {}; give only one",
            asked.join(" and ")
        );

        let mut acquire = Acquire::default();
        let mut cards = Vec::new();
        let mut wait = USUAL_WAIT;
        for (key, (name, value)) in settings {
            let value = value.trim().trim_matches(['"', '\'']).to_lowercase();
            let wrong = |like: &str| format!("{name} is {value:?}, but must be {like}");
            let not_numbers = || wrong("a number or a list such as 0,1");
            match (key, value.as_str()) {
                ("card", _) => cards = numbers(&value).with_context(not_numbers)?,
                ("die", _) => acquire.dies = Some(numbers(&value).with_context(not_numbers)?),
                ("count", _) => {
                    acquire.count = Some(value.parse().ok().with_context(|| wrong("a number"))?)
                }
                ("share", "1" | "true" | "yes") => acquire.share = Some(true),
                ("share", "0" | "false" | "no") => {}
                ("share", _) => bail!(wrong("1 or 0")),
                _ => {
                    let time = value
                        .parse()
                        .map(Duration::from_secs)
                        .or_else(|_| humantime::parse_duration(&value));
                    wait = time.ok().with_context(|| wrong("a time such as 90s"))?;
                }
            }
        }
        acquire.wait_ms = Some(wait.as_millis().try_into().unwrap_or(i64::MAX));
        Ok(Self { acquire, cards })
    }

    /// Takes the lease. The wait covers a daemon that has yet to start or is restarting, because at
    /// boot Docker tries each container only once.
    pub fn take(mut self, socket: &Path) -> Result<(Client, Grant), Error> {
        let began = Instant::now();
        let wait_ms = self.acquire.wait_ms.unwrap_or_default();
        loop {
            let spent_ms = began.elapsed().as_millis().try_into().unwrap_or(i64::MAX);
            let left_ms = wait_ms.saturating_sub(spent_ms).max(0);
            self.acquire.wait_ms = Some(left_ms);
            match self.attempt(socket) {
                Err(Error::NotRunning(_) | Error::Disconnected) if left_ms > 0 => {
                    std::thread::sleep(RECONNECT_POLL);
                }
                outcome => return outcome,
            }
        }
    }

    fn attempt(&mut self, socket: &Path) -> Result<(Client, Grant), Error> {
        let mut client = Client::connect(socket)?;
        match self.cards[..] {
            [] | [_] => self.acquire.card = self.cards.first().copied(),
            _ => self.acquire.dies = Some(client.dies_of(&self.cards)?),
        }
        let grant = client.acquire(&self.acquire)?;
        Ok((client, grant))
    }
}

fn numbers<T: FromStr>(list: &str) -> Option<Vec<T>> {
    list.split(',')
        .map(|number| number.trim().parse().ok())
        .collect()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::os::unix::net::UnixListener;

    use barswap_protocol::DieIndex;
    use serde_json::json;

    use super::*;

    fn request(annotations: Value, variables: &str) -> Result<Option<Request>> {
        request_where(true, annotations, variables)
    }

    fn request_where(
        allowed: bool,
        annotations: Value,
        variables: &str,
    ) -> Result<Option<Request>> {
        let variables = Vec::from_iter(variables.split(';'));
        let spec = json!({ "annotations": annotations, "process": { "env": variables } });
        let settings = Settings::read(&spec)?;
        settings
            .asks_for_dies()
            .then(|| Request::of(settings, allowed))
            .transpose()
    }

    #[test]
    fn no_variable_counts_where_the_config_allows_none() {
        for variables in [
            "BARSWAP_SHARE=1;BARSWAP_WAIT=9h;BARSWAP_CARD=1",
            "BARSWAP_WAIT=long",
        ] {
            let request = request_where(false, json!({ "io.barswap.die": "6" }), variables);
            let Request { acquire, cards } = request.unwrap().unwrap();
            let expected = Acquire {
                dies: Some(vec![DieIndex(6)]),
                wait_ms: Some(60_000),
                ..Acquire::default()
            };
            assert_eq!(json!(acquire), json!(expected));
            assert!(cards.is_empty());
        }
        let refusal = request_where(false, json!({}), "BARSWAP_COUNT=2")
            .unwrap_err()
            .to_string();
        assert!(refusal.contains("only to annotations") && refusal.ends_with("BARSWAP_COUNT"));
    }

    #[test]
    fn an_annotation_overrules_the_variables_and_an_empty_one_asks_for_nothing() {
        let both = request(
            json!({ "io.barswap.die": "6, 7" }),
            "BARSWAP_CARD=1;BARSWAP_SHARE=True\r;BARSWAP_WAIT=5",
        )
        .unwrap()
        .unwrap();
        let expected = Acquire {
            dies: Some(vec![DieIndex(6), DieIndex(7)]),
            share: Some(true),
            wait_ms: Some(5000),
            ..Acquire::default()
        };
        assert_eq!(json!(both.acquire), json!(expected));
        assert!(both.cards.is_empty());
        assert_eq!(
            request(json!(null), "BARSWAP_CARD=3")
                .unwrap()
                .unwrap()
                .cards,
            [CardIndex(3)]
        );
        for variables in [
            "PATH=/bin",
            "BARSWAP_CARD=3;BARSWAP_CARD=",
            "BARSWAP_SHARE=1;BARSWAP_LEASE=1",
        ] {
            assert!(
                request(json!({ "io.other": "x" }), variables)
                    .unwrap()
                    .is_none(),
                "{variables}"
            );
        }
    }

    #[test]
    fn a_container_waits_for_a_daemon_that_starts_late_but_no_longer_than_it_asks() {
        let socket = std::env::temp_dir().join(format!("barswap-late-{}", std::process::id()));
        let take = |wait: &str| {
            let request = request(json!({}), &format!("BARSWAP_CARD=0;BARSWAP_WAIT={wait}"));
            request
                .unwrap()
                .unwrap()
                .take(&socket)
                .map(drop)
                .unwrap_err()
        };
        assert!(matches!(take("10ms"), Error::NotRunning(_)));

        let path = socket.clone();
        std::thread::spawn(move || {
            std::thread::sleep(RECONNECT_POLL);
            let (mut stream, _) = UnixListener::bind(&path).unwrap().accept().unwrap();
            std::fs::remove_file(path).unwrap();
            BufReader::new(&stream).skip_until(0).unwrap();
            let refusal = json!({
                "error": "io.barswap.Manager.Busy",
                "parameters": { "message": "it has started" },
            });
            write!(stream, "{refusal}\0").unwrap();
        });
        assert!(take("20s").to_string().contains("it has started"));
    }

    #[test]
    fn each_mistake_is_named() {
        for (annotations, variables, words) in [
            (
                json!({ "io.barswap.cards": "1" }),
                "",
                "no annotation io.barswap.cards",
            ),
            (
                json!({ "io.barswap.card": "" }),
                "",
                "io.barswap.card is \"\", but must be a number",
            ),
            (json!({}), "BARSWAP_DIE=-1", "BARSWAP_DIE is \"-1\""),
            (
                json!({}),
                "BARSWAP_CARD=1;BARSWAP_COUNT=2",
                "BARSWAP_CARD and BARSWAP_COUNT",
            ),
            (json!({}), "BARSWAP_CARD=1;BARSWAP_SHARE=maybe", "1 or 0"),
            (json!({}), "BARSWAP_CARD=1;BARSWAP_WAIT=long", "such as 90s"),
        ] {
            let message = request(annotations, variables).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}
