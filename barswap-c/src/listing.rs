//! What the machine has, and who holds it.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr;

use crate::arguments::{fixed_string, give, required};
use crate::session::{barswap_session, session_of};
use crate::status::barswap_status::{BARSWAP_FAILED, BARSWAP_INVALID};
use crate::status::{barswap_status, report};

/// One board.
#[repr(C)]
pub struct barswap_card_info {
    /// The number of its first die. The others follow it.
    pub first_die: usize,
    /// How many dies it has.
    pub die_count: usize,
    /// How many of those cannot be used. barswap_status_json() says why.
    pub unavailable_count: usize,
    /// Its product name, such as "Tesla K80".
    pub name: [c_char; 64],
    /// Room for later fields. It is zero.
    pub reserved: [u64; 8],
}

/// Stores how many cards there are. They are numbered from 0.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_card_count(
    session: Option<&barswap_session>,
    count: Option<&mut MaybeUninit<usize>>,
) -> barswap_status {
    give("count", count, || Ok(session_of(session)?.cards()?.len()))
}

/// Describes the card that has this number.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_describe_card(
    session: Option<&barswap_session>,
    card: usize,
    info: Option<&mut MaybeUninit<barswap_card_info>>,
) -> barswap_status {
    give("info", info, || {
        let cards = session_of(session)?.cards()?;
        let card = cards.get(card).ok_or_else(|| {
            BARSWAP_INVALID.with_message(format!("`card` must be below {}", cards.len()))
        })?;
        let unavailable = card.dies.iter().filter(|die| die.unavailable.is_some());
        Ok(barswap_card_info {
            first_die: card.dies.first().map_or(0, |die| die.index.0),
            die_count: card.dies.len(),
            unavailable_count: unavailable.count(),
            name: fixed_string(&card.name),
            reserved: [0; 8],
        })
    })
}

/// Stores the JSON that `barswap status --json` prints, or NULL if it fails. Give it to
/// barswap_json_free() afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_status_json(
    session: Option<&barswap_session>,
    json: Option<&mut MaybeUninit<*mut c_char>>,
) -> barswap_status {
    report(|| {
        let place = required("json", json)?.write(ptr::null_mut());
        let text = serde_json::json!(session_of(session)?.status()?).to_string();
        let text =
            CString::new(text).map_err(|error| BARSWAP_FAILED.with_message(error.to_string()))?;
        *place = text.into_raw();
        Ok(())
    })
}

/// Frees what barswap_status_json() stored, which must be unchanged. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn barswap_json_free(json: *mut c_char) {
    if !json.is_null() {
        // SAFETY: the caller promises that `CString::into_raw` made it, and that its length is the
        // same.
        drop(unsafe { CString::from_raw(json) });
    }
}
