//! Clients that lose the daemon, their output or the CPU at a bad moment.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::PathBuf;

use barswap_client::{Error, Request, Session};
use barswap_protocol::{Acquire, FaultKind, LeaseId};
use barswap_tests::sim::background::Background;
use barswap_tests::sim::daemon::eventually;
use barswap_tests::sim::sandbox::{Sandbox, card, die};
use nix::sys::signal::Signal;

fn queued(sandbox: &Sandbox, args: &str) -> Background {
    let before = sandbox.status().queue.len();
    let waiter = Background::spawn(&mut sandbox.barswap(args));
    eventually("it waits", || {
        (sandbox.status().queue.len() > before).then_some(())
    });
    waiter
}

/// A socket that passes calls on, but hangs up in place of a reply once a lease is reserved, as a
/// daemon does that dies just then. It serves this many connections.
fn lose_the_reply(sandbox: &Sandbox, connections: usize) -> PathBuf {
    let path = sandbox.path(&format!("relay-{connections}"));
    let daemon = sandbox.socket();
    let listener = UnixListener::bind(&path).unwrap();
    std::thread::spawn(move || {
        for client in listener.incoming().take(connections) {
            let mut ends =
                [client.unwrap(), UnixStream::connect(&daemon).unwrap()].map(BufReader::new);
            let mut message = Vec::new();
            while ends[0].read_until(0, &mut message).unwrap() > 0 {
                let reserves = [".Reserve", "\"reserve\":true"]
                    .iter()
                    .any(|words| String::from_utf8_lossy(&message).contains(words));
                ends[1]
                    .get_mut()
                    .write_all(&std::mem::take(&mut message))
                    .unwrap();
                ends[1].read_until(0, &mut message).unwrap();
                if reserves {
                    break;
                }
                ends[0]
                    .get_mut()
                    .write_all(&std::mem::take(&mut message))
                    .unwrap();
            }
        }
    });
    path
}

#[test]
fn a_reservation_whose_reply_is_lost_is_ended_or_else_named() {
    let sandbox = Sandbox::k80x8();
    let _daemon = sandbox.start();
    let reserve = |connections| {
        format!(
            "--socket {} reserve --card 1",
            lose_the_reply(&sandbox, connections).display()
        )
    };
    sandbox.assert_fails(&reserve(usize::MAX), 1, "closed the connection");
    assert!(sandbox.lease_numbers().is_empty());
    sandbox.assert_fails(&reserve(1), 1, "end it with `barswap release 2`");
    assert_eq!(sandbox.lease_numbers(), [2]);
}

#[test]
fn a_reservation_that_cannot_be_printed_is_ended() {
    let sandbox = Sandbox::k80x8();
    let _daemon = sandbox.start();
    let full = File::create("/dev/full").unwrap();
    let output = sandbox
        .barswap("reserve --card 1")
        .stdout(full)
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    let status = sandbox.status();
    assert_eq!((status.counters.grants, status.leases.len()), (1, 0));
}

#[test]
fn a_suspended_waiter_loses_its_grant_and_queues_again_when_it_goes_on() {
    let sandbox = Sandbox::k80x8();
    let _daemon = sandbox.start();
    sandbox.text("reserve --card 1");
    sandbox.text("reserve --die 0");
    let mut suspended = queued(&sandbox, "run --card 2 -- /bin/true");
    suspended.signal(Signal::SIGSTOP);
    sandbox.text("release 1");
    // The control: a client that has read its grant may then be silent for as long as it likes.
    sandbox.text("release 2");
    let session = Session::connect(&sandbox.socket()).unwrap();
    let silent = session
        .lease(&Request::die(0).raw().wait(std::time::Duration::MAX))
        .unwrap();

    let next = sandbox.json("reserve --card 3 --wait=60s")["lease"].clone();
    suspended.signal(Signal::SIGCONT);
    eventually("it waits again", || {
        (sandbox.status().queue.len() == 1).then_some(())
    });
    sandbox.text(&format!("release {next}"));
    assert_eq!(suspended.wait().code(), Some(0));
    silent.check().unwrap();
}

#[test]
fn every_command_that_waits_goes_on_waiting_through_a_restart() {
    let sandbox = Sandbox::k80x8();
    let daemon = sandbox.start();
    sandbox.text("reserve --die 0,2,3");
    let commands = [
        "run --card 2 -- /bin/true",
        "reserve --card 3 --for 2s --wait",
        "copy 8 9 --length 16 --wait",
    ];
    let waiters = commands.map(|args| queued(&sandbox, args));
    daemon.stop();
    let _daemon = sandbox.start();
    eventually("all wait again", || {
        (sandbox.status().queue.len() == 3).then_some(())
    });
    sandbox.text("release 1");
    assert_eq!(waiters.map(|mut waiter| waiter.wait().code()), [Some(0); 3]);
}

#[test]
fn a_reservation_ends_if_its_client_goes_without_reading_the_grant() {
    let sandbox = Sandbox::k80x8();
    let _daemon = sandbox.start();
    let reserve = |die: usize| {
        let mut client = UnixStream::connect(sandbox.socket()).unwrap();
        let parameters = format!(r#"{{"dies":[{die}],"reserve":true}}"#);
        let call =
            format!(r#"{{"method":"io.barswap.Manager.Acquire","parameters":{parameters}}}"#);
        client.write_all(&[call.as_bytes(), &[0]].concat()).unwrap();
        client
    };
    BufReader::new(reserve(0))
        .read_until(0, &mut Vec::new())
        .unwrap();
    let unread = reserve(2);
    eventually("it is granted", || {
        (sandbox.lease_numbers() == [1, 2]).then_some(())
    });
    drop(unread);
    eventually("it ends", || (sandbox.lease_numbers() == [1]).then_some(()));
}

#[test]
fn a_refused_acquire_keeps_the_lease_that_it_was_to_release_or_says_that_it_has_not() {
    let sandbox = Sandbox::k80x8();
    let _daemon = sandbox.start();
    sandbox.text("reserve --card 2");
    sandbox.text("reserve --die 0");
    let refusal = |mut request: Acquire, wait_ms| {
        request.release = Some(LeaseId(2));
        request.wait_ms = wait_ms;
        let Err(Error::Refused(fault)) = sandbox.client().acquire(&request) else {
            panic!()
        };
        assert!(fault.is(FaultKind::Busy), "{fault}");
        fault.parameters.other.get("released").cloned()
    };
    // The first is held, and the second has no room.
    assert_eq!(
        [refusal(die(4), None), refusal(card(3), None)],
        [None, None]
    );
    assert_eq!(sandbox.lease_numbers(), [1, 2]);
    assert_eq!(refusal(card(3), Some(1)), Some(2.into()));
    assert_eq!(sandbox.lease_numbers(), [1]);
}

#[test]
fn a_reader_never_finds_only_part_of_a_result() {
    let sandbox = Sandbox::k80x8();
    let mut topo = sandbox.barswap("topo --rig k80x8");
    let whole = String::from_utf8(topo.output().unwrap().stdout).unwrap();
    assert!(whole.lines().count() > 1, "{whole}");

    // Each write arrives as a datagram of its own.
    let (reader, writer) = UnixDatagram::pair().unwrap();
    topo.stdout(OwnedFd::from(writer));
    assert!(topo.status().unwrap().success());
    let mut first = vec![0; whole.len()];
    assert_eq!(reader.recv(&mut first).unwrap(), whole.len());
}
