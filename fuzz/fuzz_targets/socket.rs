//! What a client sends, in pieces of any size, against the same bytes split at each NUL.

#![no_main]
#![allow(dead_code, reason = "the daemon uses the rest of its modules")]

#[path = "../../barswapd/src/server/call.rs"]
mod call;
#[path = "../../barswapd/src/server/wire.rs"]
mod wire;

use std::io::Write;
use std::os::unix::net::UnixStream;

use barswap_protocol::{
    Acquire, DiePair, Join, LeasedDie, MAX_CALL_BYTES, Prefetch, Release, Reserve, Transfer,
};
use wire::{Incoming, Wire};

/// Each of these stands for a run of spaces, so that a short input can pass the limit.
const FILLER: u8 = 0xff;
const RUN: usize = MAX_CALL_BYTES as usize / 2 - 8;
const MOST_RUNS: usize = 5;

/// Reads a call as if it were for each method, since no parameters may make that panic.
fn read_every_way(call: &call::Call) {
    _ = call.name();
    _ = call.introspect();
    _ = call.parameters::<Acquire>();
    _ = call.parameters::<DiePair>();
    _ = call.parameters::<Join>();
    _ = call.parameters::<LeasedDie>();
    _ = call.parameters::<Prefetch>();
    _ = call.parameters::<Release>();
    _ = call.parameters::<Reserve>();
    _ = call.parameters::<Transfer>();
}

/// Adds the next message, or `None` for one that is too long or cut short.
fn receive(wire: &mut Wire, messages: &mut Vec<Option<Vec<u8>>>) {
    match wire.receive().expect("the socket is ours") {
        Some(Incoming::Message(message)) => {
            if let Ok(call) = call::Call::parse(&message) {
                read_every_way(&call);
            }
            messages.push(Some(message));
        }
        Some(Incoming::Oversized | Incoming::CutShort) => messages.push(None),
        None => {}
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&piece, input)) = input.split_first() else {
        return;
    };
    let parts: Vec<_> = input
        .splitn(MOST_RUNS + 1, |&byte| byte == FILLER)
        .collect();
    let sent = parts.join(&[b' '; RUN][..]);

    let (mut client, socket) = UnixStream::pair().expect("descriptors are left");
    socket.set_nonblocking(true).expect("it is a socket");
    let (mut wire, mut messages) = (Wire::new(socket), Vec::new());
    // No larger than one read, and no more pieces than the socket holds.
    for piece in sent.chunks((usize::from(piece) + 1).max(sent.len() / 400).min(512)) {
        client.write_all(piece).expect("the socket has room");
        receive(&mut wire, &mut messages);
        while wire.has_message() {
            receive(&mut wire, &mut messages);
        }
    }
    drop(client);
    while !wire.is_drained() {
        receive(&mut wire, &mut messages);
    }

    let mut expected: Vec<_> = sent.split(|&byte| byte == 0).collect();
    let rest = expected.pop().filter(|rest| !rest.is_empty()).map(|_| None);
    let whole = expected
        .iter()
        .map(|each| ((each.len() as u64) < MAX_CALL_BYTES).then(|| each.to_vec()));
    assert_eq!(messages, Vec::from_iter(whole.chain(rest)));
});
