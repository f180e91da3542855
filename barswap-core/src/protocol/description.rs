//! The reply to `Describe`.
//!
//! Clients of the first release refuse a `config` that has a key they do not know. So on the socket
//! `config` keeps to that release's keys, and all others travel in `later_config`.

mod lenient;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::{Map, Value};

use crate::config::Config;
use crate::machine::Machine;
use crate::machine::report::Report;
use crate::machine::snapshot::{self, SnapshotError};
use lenient::Lenient;

/// Never add to these two.
const FIRST_KEYS: [&str; 12] = [
    "backend",
    "allow_undeclared_space",
    "allow_shared",
    "slice_ms",
    "recall_ms",
    "group_ms",
    "max_connections_per_user",
    "max_leases_per_user",
    "max_waiting_per_user",
    "max_dies_per_user",
    "driver",
    BOARDS,
];
const FIRST_BOARD_KEYS: [&str; 5] = ["id", "dies", "name", "big_bar", "driver"];
const BOARDS: &str = "board";

/// What the daemon's layout was made from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// The machine as it was found, as the text of a snapshot.
    pub snapshot: String,
    /// Without the keys that only a newer daemon knows.
    pub config: Config,
}

impl Description {
    /// # Errors
    /// If the machine does not fit in a snapshot.
    pub fn of(machine: &Machine, config: &Config) -> Result<Self, SnapshotError> {
        let report = Report { machine: machine.clone(), ..Report::default() };
        Ok(Self { snapshot: snapshot::to_json(&report)?, config: config.clone() })
    }
}

type Table = Map<String, Value>;

#[derive(Serialize, Deserialize)]
struct Reply {
    snapshot: String,
    config: Table,
    /// Its `board`, if it has one, runs parallel to that of `config`.
    #[serde(skip_serializing_if = "Option::is_none")]
    later_config: Option<Table>,
}

impl Reply {
    fn new(snapshot: String, config: &impl Serialize) -> serde_json::Result<Self> {
        let mut config = serde_json::from_value(serde_json::to_value(config)?)?;
        let mut later = take_all_but(&FIRST_KEYS, &mut config);
        let of_boards: Vec<_> =
            boards(&mut config).map(|board| take_all_but(&FIRST_BOARD_KEYS, board)).collect();
        if of_boards.iter().any(|keys| !keys.is_empty()) {
            later.insert(BOARDS.to_owned(), of_boards.into());
        }
        Ok(Self { snapshot, config, later_config: (!later.is_empty()).then_some(later) })
    }

    fn open<C: de::DeserializeOwned>(self) -> serde_json::Result<(String, C)> {
        let (mut config, mut later) = (self.config, self.later_config.unwrap_or_default());
        for (board, keys) in boards(&mut config).zip(boards(&mut later)) {
            board.append(keys);
        }
        later.remove(BOARDS);
        config.append(&mut later);
        Ok((self.snapshot, C::deserialize(Lenient(config.into()))?))
    }
}

fn boards(config: &mut Table) -> impl Iterator<Item = &mut Table> {
    let boards = config.get_mut(BOARDS).and_then(Value::as_array_mut);
    boards.into_iter().flatten().filter_map(Value::as_object_mut)
}

fn take_all_but(keys: &[&str], table: &mut Table) -> Table {
    let taken;
    (*table, taken) =
        std::mem::take(table).into_iter().partition(|(key, _)| keys.contains(&&**key));
    taken
}

impl Serialize for Description {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let reply = Reply::new(self.snapshot.clone(), &self.config);
        reply.map_err(ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Description {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let opened = Reply::deserialize(deserializer)?.open();
        let (snapshot, config) = opened.map_err(de::Error::custom)?;
        Ok(Self { snapshot, config })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn first_config() -> Value {
        json!({ "slice_ms": 9, "board": [{ "id": "1af4:1110", "dies": 2 }, { "id": "10de:102d" }] })
    }

    fn future_config() -> Value {
        let mut config = first_config();
        config["turns"] = json!({ "on_demand": true });
        config["board"][1]["watts"] = json!(300);
        config
    }

    fn sent(config: &Value) -> Value {
        serde_json::to_value(Reply::new(String::new(), config).unwrap()).unwrap()
    }

    #[test]
    fn later_keys_stay_out_of_config() {
        assert_eq!(sent(&first_config()), json!({ "snapshot": "", "config": first_config() }));
        let reply = sent(&future_config());
        assert_eq!(reply["config"], first_config());
        let later = json!({ "turns": { "on_demand": true }, "board": [{}, { "watts": 300 }] });
        assert_eq!(reply["later_config"], later);
    }

    #[test]
    fn a_client_that_knows_the_later_keys_gets_them_back() {
        let reply = Reply::deserialize(sent(&future_config())).unwrap();
        assert_eq!(reply.open::<Value>().unwrap().1, future_config());
    }

    #[test]
    fn a_client_passes_over_keys_that_it_does_not_know_but_not_over_bad_values() {
        assert!(Config::deserialize(future_config()).is_err());
        let description = Description::deserialize(sent(&future_config())).unwrap();
        assert_eq!(description.config, Config::deserialize(first_config()).unwrap());
        assert!(Description::deserialize(sent(&json!({ "slice_ms": "long" }))).is_err());
    }
}
