//! The first release's client with today's daemon, and its daemon with today's client.

use std::collections::BTreeMap;
use std::io::{IoSliceMut, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use barswap_core::protocol::status::Status;
use barswap_core::protocol::{Description, Fault, Grant, MAX_GRANT_WINDOWS, OpenedWindow, Route};
use barswap_tests::sim::daemon::{PATIENCE, eventually};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use serde_json::Value;

use super::{json_lines, lost_field, unpaged_sandbox, without_additions};

/// A released client knows only certain words in these fields.
const WORDS: [&str; 6] = [
    "/error",
    "/parameters/access",
    "/parameters/backend",
    "/parameters/kind",
    "/parameters/leases/0/access",
    "/parameters/leases/0/stage",
];

/// A reply, and how many descriptors came with it.
fn receive(stream: &UnixStream) -> (Value, usize) {
    let (mut message, mut descriptors) = (Vec::new(), Vec::new());
    while message.pop_if(|last| *last == 0).is_none() {
        let (mut bytes, mut space) = ([0; 4096], nix::cmsg_space!([RawFd; MAX_GRANT_WINDOWS]));
        let (mut parts, flags) = ([IoSliceMut::new(&mut bytes)], MsgFlags::MSG_CMSG_CLOEXEC);
        let got = recvmsg::<()>(stream.as_raw_fd(), &mut parts, Some(&mut space), flags).unwrap();
        for control in got.cmsgs().unwrap() {
            if let ControlMessageOwned::ScmRights(rights) = control {
                descriptors.extend(rights);
            }
        }
        let length = got.bytes;
        assert!(length > 0, "the daemon hung up");
        message.extend(&bytes[..length]);
    }
    descriptors.iter().for_each(|&descriptor| nix::unistd::close(descriptor).unwrap());
    (serde_json::from_slice(&message).unwrap(), descriptors.len())
}

#[test]
fn each_released_call_is_answered_with_every_field_that_it_had() {
    let sandbox = unpaged_sandbox();
    let _daemon = sandbox.start();
    let mut connections = BTreeMap::new();
    for exchange in json_lines("socket.jsonl") {
        let stream = (connections.entry(exchange["connection"].as_u64()))
            .or_insert_with(|| UnixStream::connect(sandbox.socket()).unwrap());
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let call = &exchange["call"];
        stream.write_all(format!("{call}\0").as_bytes()).unwrap();
        let Some(old) = exchange.get("reply") else {
            eventually("the call waits in the queue", || sandbox.status().queue.pop());
            continue;
        };
        let (new, descriptors) = receive(stream);
        for word in WORDS {
            assert_eq!(new.pointer(word), old.pointer(word), "{call}: {new}");
        }
        assert_eq!(lost_field(old, &new), None, "{call}");
        assert_eq!(descriptors as u64, exchange["descriptors"].as_u64().unwrap_or(0), "{call}");
        // A released client refuses any other key here.
        let config = "/parameters/config";
        let unpaged =
            old.pointer(config).map(|it| it.to_string().replace("shared\":true", "shared\":false"));
        assert_eq!(new.pointer(config).map(ToString::to_string), unpaged, "{call}");
    }
}

#[test]
fn each_released_reply_is_understood_whole() {
    macro_rules! reread {
        ($kind:ty, $reply:expr) => {
            serde_json::to_value(serde_json::from_value::<$kind>($reply.clone()).unwrap()).unwrap()
        };
    }
    for exchange in json_lines("socket.jsonl") {
        let (method, reply) = (exchange["call"]["method"].as_str().unwrap(), &exchange["reply"]);
        let old = if reply["error"].is_null() { &reply["parameters"] } else { reply };
        let new = match method.rsplit('.').next().unwrap() {
            _ if reply.is_null() => continue,
            _ if !reply["error"].is_null() => reread!(Fault, old),
            "Acquire" => reread!(Grant, old),
            "Describe" => reread!(Description, old),
            "OpenWindow" => reread!(OpenedWindow, old),
            "Route" => reread!(Route, old),
            "Status" => reread!(Status, old),
            // No public type holds these replies.
            "OpenBuffer" | "Prefetch" | "Read" | "Release" | "Write" => continue,
            other => panic!("no type for the reply to {other}"),
        };
        assert_eq!(&without_additions(old, &new), old, "{method}");
    }
}
