//! `serve` with the real llama-server, new and old.

use std::path::Path;
use std::process::Command;

use barswap_tests::host::installed;
use barswap_tests::sim::serving::{Serving, chat};
use nix::sys::signal::Signal;

use crate::supervising::sandbox;

/// Returns all that it printed.
fn answers(prefix: &Path, options: &str) -> String {
    let sandbox = sandbox();
    let _daemon = sandbox.start();
    let mut serve = sandbox.barswap(&format!("serve m.gguf --port 0 --ctx 2K -v {options}"));
    let mut serving = Serving::spawn(serve.env("PATH", prefix.join("bin")));
    let url = serving.announcement();
    assert!(url.starts_with("http://127.0.0.1:"), "{url}");
    assert!(chat(Command::new("curl"), &url).contains("Paris"));
    serving.stop(Signal::SIGINT);
    assert_eq!(sandbox.lease_numbers(), [0; 0]);
    serving.log()
}

#[test]
fn it_serves_with_the_real_llama_server() {
    let log = answers(&installed("llama"), "--instances 2");
    assert!(log.contains("It runs 2 times on 2 dies."), "{log}");
}

#[test]
#[ignore = "downloads two more builds: tests/run --full"]
fn it_serves_with_the_old_builds_that_k80s_need() {
    for build in ["llama-5649", "llama-6191"] {
        let prefix = barswap_tests::host::installed_in_full(build);
        for (flash, logged) in [("off", "= 0"), ("on", "= 1")] {
            let log = answers(&prefix, &format!("--flash-attn {flash}"));
            let line = log.lines().find(|line| line.contains(": flash_attn")).expect(&log);
            assert!(line.ends_with(logged), "{line}");
        }
    }
}
