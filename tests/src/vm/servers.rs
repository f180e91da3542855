//! Shared jobs that sleep until they are called: `engine --serve`, and `tests/guest/caller.c`.

use std::ops::{Range, RangeInclusive};

use super::Vm;

const FIRST_PORT: usize = 7000;

impl Vm {
    /// Returns once each card's server listens. Without `--raw` they check their dies as they work.
    pub fn start_servers(&self, cards: Range<usize>, run_options: &str) {
        self.sh("ip link set lo up");
        for card in cards {
            let [first, second] = [0, 1].map(|side| self.dies()[2 * card + side].signature());
            let port = FIRST_PORT + card;
            self.sh(&format!(
                "barswap run --card {card} --share {run_options} -- sh -c 'set -- $BARSWAP_NODES
                 exec engine --serve {port} ${{1:+$1 {first} $2 {second}}}' >>/run/daemon/log 2>&1 &"
            ));
            self.wait_until(&format!("netstat -ltn | grep -F :{port}"));
        }
    }

    pub fn stop_servers(&self) {
        self.sh("kill $(pidof engine)");
        self.wait_until("barswap status --json | grep -F '\"leases\": []'");
    }

    /// The mean seconds of a call. `how` is `in-turn` or `overlap`, and the work in milliseconds.
    pub fn call_servers(
        &self,
        how: &str,
        seed: u32,
        calls: u32,
        work: RangeInclusive<u8>,
        cards: Range<usize>,
    ) -> f64 {
        let ports: String = cards.map(|card| format!(" {}", FIRST_PORT + card)).collect();
        let command = format!("caller {how} {seed} {calls} {} {}{ports}", work.start(), work.end());
        self.sh(&command).parse().expect("it prints a number")
    }

    pub fn server_port(card: usize) -> u16 {
        (FIRST_PORT + card).try_into().expect("there are few cards")
    }
}
