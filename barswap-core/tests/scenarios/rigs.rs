//! Short ways to write the machines and requests of the example tests.

use barswap_core::config::Config;
use barswap_core::layout::Layout;
use barswap_core::machine::Machine;
use barswap_core::schedule::{Holder, Lease, Patience, Request};
use barswap_core::seating::need::{Access, Mode, Need, Want};
use barswap_core::sim::Rig;
use barswap_core::size::GIB;
use barswap_core::{CardIndex, ClientId, DieIndex};

/// The start of a rig file for the machines that barswap was made for.
pub const OLD_BOARD: &str = "address_bits = 36\nram = '8G'\n";
pub const K80: &str = "[[card]]\nid = '10de:102d'\n";
pub const M40: &str = "[[card]]\nid = '10de:17fd'\nbig_bar = '32G'\n";
pub const P100: &str = "[[card]]\nid = '10de:15f8'\n";

pub const DRIVER: &str = "driver = 'nvidia'\n";
pub const SHARED_DRIVER: &str = "driver = 'nvidia'\nallow_shared = true\n";

pub fn machine(rig: &str) -> Machine {
    Rig::machine(rig, &Config::default().board_table()).unwrap()
}

pub fn layout(rig: &str) -> Layout {
    Layout::new(machine(rig), &Config::default())
}

pub fn configured(rig: &str, config: &str) -> Layout {
    Layout::new(machine(rig), &Config::parse(config).unwrap())
}

/// Eight K80s under a CPU with 36 address bits.
pub fn k80x8_with(ram: &str, low_window: &str, config: &str) -> Layout {
    let rig =
        format!("address_bits = 36\nram = '{ram}'\nlow_window = '{low_window}'\n{K80}count = 8");
    configured(&rig, config)
}

pub fn k80x8() -> Layout {
    let config = Config::default();
    Layout::new(Rig::load("k80x8".as_ref(), &config.board_table()).unwrap(), &config)
}

pub fn card(index: usize) -> Want {
    Want::Card(CardIndex(index))
}

pub fn dies(indices: &[usize]) -> Want {
    Want::Dies(indices.iter().copied().map(DieIndex).collect())
}

pub fn shared(want: Want) -> Need {
    Need::new(want, Mode { access: Access::Driver, shared: true })
}

/// A request that does not wait, from "userN (job, pid N)".
pub fn request(client: u64, want: impl Into<Need>) -> Request {
    let (user, command) = (format!("user{client}"), "job".to_owned());
    let holder = Holder { uid: 1000, pid: client.try_into().unwrap(), user, command };
    Request::new(ClientId(client), holder, want)
}

pub fn waiting(client: u64, want: impl Into<Need>) -> Request {
    let mut request = request(client, want);
    request.patience = Patience::Forever;
    request
}

/// Each die of a lease, and where it is in GiB.
pub fn places(lease: &Lease) -> Vec<(usize, u64)> {
    lease.seats.iter().map(|seat| (seat.die.0, seat.slots.start() / GIB)).collect()
}
