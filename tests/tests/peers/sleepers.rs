//! Real servers, parked in their sleep beside a busy job, are woken by a request.
//!
//! A wake-up that is missed shows as a look: the turn that a job is given in the end, just in case.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;

use barswap_core::lease::Activity;
use barswap_tests::host::{installed, tool};
use barswap_tests::sim::background::Background;
use barswap_tests::sim::daemon::eventually;
use barswap_tests::sim::sandbox::Sandbox;
use nix::sys::signal::Signal;

/// It sleeps between a request and its answer, and stops cleanly at SIGTERM.
const ASYNCIO_SERVER: &str = "
import asyncio, signal
async def answer(reader, writer):
    line = await reader.readline()
    await asyncio.sleep(0.1)
    writer.write(line.upper())
    writer.close()
async def main():
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with await asyncio.start_unix_server(answer, 'server.sock'):
        await stop.wait()
asyncio.run(main())
";

/// `is_answered` makes one request.
fn assert_is_woken(
    server: impl FnOnce(&mut Command) -> &mut Command,
    is_answered: impl Fn(&Sandbox) -> bool,
) {
    let sandbox = Sandbox::k80x8().configured("allow_shared = true");
    let _daemon = sandbox.start();
    let mut server = Background::spawn(server(&mut sandbox.barswap("run --card 0 --share --")));
    eventually("it answers", || is_answered(&sandbox).then_some(()));
    let mut rival = Background::spawn(&mut sandbox.run("--card 1 --share", "while :; do :; done"));
    let parked = || {
        eventually("it is parked in its sleep", || {
            let lease = sandbox.status().leases.swap_remove(0);
            lease.turns.filter(|turns| lease.parked && turns.state == Activity::Asleep)
        })
    };
    for _ in 0..3 {
        let before = parked().count;
        assert!(is_answered(&sandbox));
        let after = parked();
        assert!(after.count > before && after.looks == 0, "{after:?}");
    }
    server.signal(Signal::SIGTERM);
    assert!(server.wait().success());
    rival.signal(Signal::SIGTERM);
    rival.wait();
}

#[test]
fn an_asyncio_server_is_woken_by_requests_timers_and_signals_and_really_closes_its_sockets() {
    assert_is_woken(
        |run| run.arg(tool("python3")).args(["-c", ASYNCIO_SERVER]),
        |sandbox| {
            let Ok(mut server) = UnixStream::connect(sandbox.path("server.sock")) else {
                return false;
            };
            let mut answer = String::new();
            server.write_all(b"hello\n").unwrap();
            server.read_to_string(&mut answer).unwrap();
            answer == "HELLO\n"
        },
    );
}

#[test]
fn llama_server_is_woken_by_a_request() {
    assert_is_woken(
        |run| {
            run.arg(installed("llama/bin/llama-server")).arg("-m").arg(installed("smollm.gguf"));
            run.args("-c 256 -t 1 --log-disable --host server.sock".split(' '))
        },
        |sandbox| {
            let question =
                r#"{"prompt": "The capital of France is", "n_predict": 3, "temperature": 0}"#;
            let mut curl = Command::new("curl");
            curl.args(["-sf", "--json", question, "--unix-socket"])
                .arg(sandbox.path("server.sock"));
            let answer = curl.arg("http://localhost/completion").output().unwrap().stdout;
            String::from_utf8_lossy(&answer).contains("Paris")
        },
    );
}
