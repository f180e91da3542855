//! The raw leases that take every die through every slot that it can use.

use std::path::Path;
use std::time::{Duration, Instant};

use barswap_client::{Client, Error};
use barswap_protocol::{
    Access, Acquire, Backend, CardStatus, DieIndex, FaultKind, Grant, GrantedDie, LeaseId,
    SlotIndex, Status,
};

use super::report::CheckError;

/// How many bytes are looked at, at each end of a window.
pub const END_BYTES: usize = 64;
/// The failure of a read that nothing answered.
pub const ALL_ONES: &str = "both ends of the window read as all ones";

/// The bytes at the start and at the end of a window.
pub type Ends = [[u8; END_BYTES]; 2];

/// One lease of the tour.
#[derive(Clone)]
pub struct Stop {
    pub dies: Vec<DieIndex>,
    /// The slot, or `None` where the kernel chooses.
    pub slot: Option<SlotIndex>,
}

pub struct Tour<'a> {
    socket: &'a Path,
    pub status: &'a Status,
    last_lease: Option<LeaseId>,
    /// Whether others have had leases between ours, which shows in the numbering.
    pub had_company: bool,
}

/// A stop whose dies are routed. Its lease ends when it is dropped, with the connection.
pub struct Visit {
    pub client: Client,
    pub grant: Grant,
    is_rescan: bool,
    routing_took: Duration,
}

impl<'a> Tour<'a> {
    pub fn new(socket: &'a Path, status: &'a Status) -> Self {
        Self {
            socket,
            status,
            last_lease: None,
            had_company: false,
        }
    }

    /// Lists the stops slot by slot, so that each die follows another at the same addresses.
    pub fn stops(&self) -> Vec<Stop> {
        let mut stops = Vec::new();
        for CardStatus { dies, .. } in &self.status.cards {
            let usable = dies.iter().filter(|die| die.unavailable.is_none());
            if self.status.backend == Backend::Rescan {
                stops.push(Stop {
                    dies: usable.map(|die| die.index).collect(),
                    slot: None,
                });
                continue;
            }
            for die in usable {
                let stop = |&slot| Stop {
                    dies: vec![die.index],
                    slot: Some(slot),
                };
                stops.extend(die.slots.iter().map(stop));
            }
        }
        stops.retain(|stop| !stop.dies.is_empty());
        stops.sort_by_key(|stop| stop.slot);
        stops
    }

    pub fn visit(&mut self, stop: &Stop, wait_ms: i64) -> Result<Visit, CheckError> {
        let mut client = Client::connect(self.socket)?;
        let acquire = Acquire {
            dies: Some(stop.dies.clone()),
            slot: stop.slot,
            access: Some(Access::Raw),
            wait_ms: Some(wait_ms),
            ..Acquire::default()
        };
        let began = Instant::now();
        let grant = client.acquire(&acquire)?;
        let routing_took = began.elapsed();
        let previous = self.last_lease.replace(grant.lease);
        self.had_company |= previous.is_some_and(|lease| lease.0 + 1 != grant.lease.0);
        Ok(Visit {
            client,
            grant,
            is_rescan: self.status.backend == Backend::Rescan,
            routing_took,
        })
    }
}

impl Visit {
    pub fn read_ends(&mut self, window: &GrantedDie) -> Result<Ends, CheckError> {
        let mut ends = [[0; END_BYTES]; 2];
        for (end, offset) in ends.iter_mut().zip(offsets(window)) {
            match self
                .client
                .read(self.grant.lease, window.index, offset, end)
            {
                Err(Error::Refused(fault)) if self.is_rescan && fault.is(FaultKind::Failed) => {
                    let why = format!("raw reads may be impossible under lockdown: {fault}");
                    return Err(CheckError::NotTested(why));
                }
                read => read?,
            }
        }
        Ok(ends)
    }

    pub fn write_ends(&mut self, window: &GrantedDie, ends: &Ends) -> Result<(), CheckError> {
        for (end, offset) in ends.iter().zip(offsets(window)) {
            self.client
                .write(self.grant.lease, window.index, offset, end)?;
        }
        Ok(())
    }

    /// Parks the dies, and returns how long routing and parking took together.
    pub fn leave(mut self) -> Result<Duration, CheckError> {
        let began = Instant::now();
        self.client.release(self.grant.lease)?;
        Ok(self.routing_took + began.elapsed())
    }
}

/// Fails if both ends are all ones, which is what a read gives when nothing answers it.
pub fn answered(ends: Ends) -> Result<Ends, CheckError> {
    if ends.as_flattened().iter().all(|&byte| byte == u8::MAX) {
        return Err(CheckError::Failed(ALL_ONES.to_owned()));
    }
    Ok(ends)
}

fn offsets(window: &GrantedDie) -> [u64; 2] {
    [0, window.size.saturating_sub(END_BYTES as u64)]
}

impl From<Error> for CheckError {
    fn from(error: Error) -> Self {
        match error {
            _ if error.is(FaultKind::Busy) => Self::busy(),
            _ if error.is(FaultKind::NeverFits) || error.is(FaultKind::NotPermitted) => {
                Self::NotTested(error.to_string())
            }
            // These errors name the socket, whose path may name the user.
            Error::NotRunning(_) | Error::NoPermission(_) => {
                Self::Failed("barswapd can no longer be reached".to_owned())
            }
            other => Self::Failed(other.to_string()),
        }
    }
}
