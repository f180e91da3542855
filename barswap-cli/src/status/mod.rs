//! `status`, for a person: the slots, the cards, the leases and the queue, on one screen.

mod cards;
mod leases;
mod notes;
mod slots;
mod spans;

use barswap_protocol::Status;
use barswap_protocol::text::joined;
use console::{Term, measure_text_width};

pub use self::cards::cards;
pub use self::leases::{leases, queue};
pub use self::notes::{quarantines, totals, unavailable};
pub use self::slots::{COLUMNS, has_swaps, lease_on, slot_line, slot_map};
pub use self::spans::grouped;

/// A screen has 24 rows, of which the shell's prompt takes one.
const ROWS: usize = 23;

pub const SIMULATED: &str = "Simulated machine: no hardware is involved.";
pub const UNANSWERED: &str = "barswapd is not answering. See `journalctl -u barswapd` for why";

pub fn render(status: &Status) -> String {
    let size = Term::stdout().size_checked();
    let columns = size.map_or(COLUMNS, |(_, columns)| columns.into());
    let lay_out = |slots: String, gap: &str| {
        let simulated = status.simulated.then(|| SIMULATED.to_owned());
        let parts = [
            Some(joined(simulated.into_iter().chain([slots]), "\n")),
            Some(cards(status)),
            leases(status, columns),
            queue(status),
            Some(joined(notes::all(status), "\n")),
        ];
        joined(parts.into_iter().flatten(), gap)
    };
    let roomy = lay_out(slot_map(status, columns), "\n\n");
    if rows_of(&roomy, columns) <= ROWS {
        return roomy;
    }
    let heading = [Some(slots::headline(status)), slot_line(status)];
    lay_out(joined(heading.into_iter().flatten(), "\n"), "\n")
}

/// Returns the rows that a text takes once a terminal has wrapped its long lines.
fn rows_of(text: &str, columns: usize) -> usize {
    let rows = |line| measure_text_width(line).div_ceil(columns.max(1)).max(1);
    text.lines().map(rows).sum()
}
