//! The dies that a container asks for, by its annotations or its variables.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use barswap_client::Client;
use barswap_core::CardIndex;
use barswap_core::protocol::Acquire;
use barswap_core::text::printable;
use serde_json::Value;

const ANNOTATION: &str = "io.barswap.";
const VARIABLE: &str = "BARSWAP_";
const WHICH: [&str; 3] = ["card", "die", "count"];
const KEYS: [&str; 5] = ["card", "die", "count", "share", "wait"];
/// An engine gives up on a runtime after a few minutes.
const USUAL_WAIT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Wish {
    acquire: Acquire,
    cards: Vec<CardIndex>,
    pub is_by_variable: bool,
}

impl Wish {
    /// `None` if it asks for no die.
    pub fn of(spec: &Value) -> Result<Option<Self>> {
        // Each key's value, and its name as the user wrote it.
        let mut given = BTreeMap::new();
        for (name, value) in spec["annotations"].as_object().into_iter().flatten() {
            let lower = name.to_lowercase();
            let Some(key) = lower.strip_prefix(ANNOTATION) else { continue };
            let key = KEYS.into_iter().find(|known| *known == key).with_context(|| {
                format!(
                    "there is no annotation {}; after {ANNOTATION} come {}",
                    printable(name),
                    KEYS.join(", ")
                )
            })?;
            given.insert(key, (name.as_str(), value.as_str().unwrap_or_default()));
        }
        let is_by_variable = !WHICH.iter().any(|key| given.contains_key(key));
        let variables =
            spec["process"]["env"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let variables = BTreeMap::from_iter(variables.filter_map(|it| it.split_once('=')));
        for key in KEYS.into_iter().filter(|key| is_by_variable || !WHICH.contains(key)) {
            let found = variables.get_key_value(&*format!("{VARIABLE}{}", key.to_uppercase()));
            // An empty one takes back what an image has set.
            if let Some((&name, &value)) = found.filter(|(_, value)| !value.trim().is_empty()) {
                given.entry(key).or_insert((name, value));
            }
        }

        let asked: Vec<_> =
            WHICH.iter().filter_map(|key| given.get(key)).map(|(name, _)| *name).collect();
        ensure!(asked.len() <= 1, "the container has {}; give only one", asked.join(" and "));
        if asked.is_empty() {
            return Ok(None);
        }
        let (mut acquire, mut cards, mut wait) = (Acquire::default(), Vec::new(), USUAL_WAIT);
        for (key, (name, value)) in given {
            let value = value.trim().trim_matches(['"', '\'']).to_lowercase();
            let wrong =
                |like: &str| format!("{name} is {:?}, but must be {like}", printable(&value));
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
        Ok(Some(Self { acquire, cards, is_by_variable }))
    }

    pub fn request(mut self, client: &mut Client) -> Result<Acquire> {
        match self.cards[..] {
            [] | [_] => self.acquire.card = self.cards.first().copied(),
            _ => self.acquire.dies = Some(client.dies_of(&self.cards)?),
        }
        Ok(self.acquire)
    }
}

fn numbers<T: FromStr>(list: &str) -> Option<Vec<T>> {
    list.split(',').map(|number| number.trim().parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn wish(annotations: Value, variables: &str) -> Result<Option<Wish>> {
        Wish::of(
            &json!({ "annotations": annotations, "process": { "env": Vec::from_iter(variables.split(';')) } }),
        )
    }

    #[test]
    fn an_annotation_overrules_the_variables_and_an_empty_one_asks_for_nothing() {
        let both = wish(
            json!({ "io.barswap.die": "6, 7" }),
            "BARSWAP_CARD=1;BARSWAP_SHARE=True\r;BARSWAP_WAIT=5",
        )
        .unwrap()
        .unwrap();
        assert_eq!(json!(both.acquire), json!({ "dies": [6, 7], "share": true, "wait_ms": 5000 }));
        assert!(both.cards.is_empty() && !both.is_by_variable);
        assert!(wish(json!(null), "BARSWAP_CARD=3").unwrap().unwrap().is_by_variable);
        for variables in
            ["PATH=/bin", "BARSWAP_CARD=3;BARSWAP_CARD=", "BARSWAP_SHARE=1;BARSWAP_LEASE=1"]
        {
            assert!(wish(json!({ "io.other": "x" }), variables).unwrap().is_none(), "{variables}");
        }
    }

    #[test]
    fn each_mistake_is_named() {
        for (annotations, variables, words) in [
            (json!({ "io.barswap.cards": "1" }), "", "no annotation io.barswap.cards"),
            (json!({ "io.barswap.card": "" }), "", "io.barswap.card is \"\", but must be a number"),
            (json!({}), "BARSWAP_DIE=-1", "BARSWAP_DIE is \"-1\""),
            (json!({}), "BARSWAP_CARD=1;BARSWAP_COUNT=2", "BARSWAP_CARD and BARSWAP_COUNT"),
            (json!({}), "BARSWAP_CARD=1;BARSWAP_SHARE=maybe", "1 or 0"),
            (json!({}), "BARSWAP_CARD=1;BARSWAP_WAIT=long", "such as 90s"),
        ] {
            let message = wish(annotations, variables).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}
