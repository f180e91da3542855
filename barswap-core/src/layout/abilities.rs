//! What each backend lets leases do. Other code asks this, and never which backend it has.

use barswap_protocol::Backend;

/// The ways in which backends differ for a lease.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// Whether a die goes to the slots that barswap has chosen, and not where the kernel likes.
    pub chooses_slots: bool,
    /// Whether a die can stay routed with no lease.
    pub(crate) keeps_idle_dies: bool,
    /// Whether several leases can have swapped dies at once.
    pub(crate) routes_many_leases: bool,
}

impl Abilities {
    pub(super) fn of(backend: Backend) -> Self {
        // In a rescan the kernel places a card whole, and takes it away whole.
        let writes_registers = backend != Backend::Rescan;
        Self {
            chooses_slots: writes_registers,
            keeps_idle_dies: writes_registers,
            routes_many_leases: writes_registers,
        }
    }
}
