//! A plan's figures against llama.cpp's RPC backend, in the build that `tests/run --full` makes.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use barswap_plan::model::{Model, known_architectures};
use barswap_protocol::size::MIB;
use barswap_protocol::text::joined;

use crate::trial::Trial;
use crate::{recorded, shapes};

/// What a die may take of the margin of 512 MiB, as docs/development/estimates.md says.
const ALLOWANCE_MIB: i64 = 300;

/// An RPC server that offers the CPU twice, as a card's server offers its dies.
struct Server(Child, SocketAddr);

impl Server {
    fn start(programs: &Path) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr());
        let address = address.expect("a port is free");
        let mut command = Command::new(programs.join("ggml-rpc-server"));
        command.args(["-d", "CPU,CPU", "-p", &address.port().to_string()]);
        let child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let mut server = Self(child.expect("it was built"), address);
        while TcpStream::connect(address).is_err() {
            assert!(
                matches!(server.0.try_wait(), Ok(None)),
                "the RPC server has ended"
            );
            std::thread::sleep(Duration::from_millis(20));
        }
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0
            .kill()
            .and_then(|()| self.0.wait())
            .expect("it is our child");
    }
}

#[test]
#[ignore = "needs a build of llama.cpp: tests/run --full"]
fn dies_behind_rpc_servers_hold_what_the_plan_says() {
    let mut build = Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../tests/llama/build-rpc"
    ));
    let prefix = build.stderr(Stdio::inherit()).output().unwrap().stdout;
    let programs = PathBuf::from(String::from_utf8(prefix).unwrap().trim()).join("bin");
    let servers = [(); 4].map(|()| Server::start(&programs));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let (mut excesses, mut misses) = (Vec::new(), Vec::new());
    // The manual says to keep these on one die.
    let names = known_architectures().filter(|name| !["gemma3n", "gemma4"].contains(name));
    for (name, seed) in names.flat_map(|name| (100..106).map(move |n| (name, n))) {
        shapes::random(name, seed).write(&path);
        let model = Model::read(&path).unwrap();
        let trial = Trial::random(&model, seed);
        let output = Command::new(programs.join("llama-fit-params"))
            .args(["--rpc", &joined(servers.iter().map(|server| server.1), ",")])
            .args([
                "-dev",
                &joined((0..trial.dies.len()).map(|die| format!("RPC{die}")), ","),
            ])
            .args(format!("--fit off -fitp on {} -m", trial.flags()).split(' '))
            .arg(&path)
            .output()
            .unwrap();
        if !output.status.success() {
            let log = String::from_utf8_lossy(&output.stderr);
            assert!(
                log.contains("does not support different K"),
                "{name} {seed}: {log}"
            );
            continue;
        }
        let footprint = model.footprint(&trial.settings).unwrap();
        let is_pipeline = trial.units_on_host == 0 && trial.dies.len() > 1;
        let copies = |die: &str| match die {
            _ if !is_pipeline => 0,
            "0" => footprint.pipeline_copies() + footprint.first_die_copies(),
            _ => footprint.pipeline_copies(),
        };
        let text = String::from_utf8(output.stdout).unwrap();
        let rows = text
            .lines()
            .filter_map(|line| line.strip_prefix("RPC")?.split_once(' '));
        for ((die, row), ours) in rows.zip(trial.predict(&model)) {
            let real = recorded::figures(row);
            let planned =
                [ours.weights, ours.kv, ours.compute + copies(die)].map(|bytes| bytes / MIB);
            let over = [0, 1, 2].map(|at| real[at].cast_signed() - planned[at].cast_signed());
            excesses.push(over.iter().sum::<i64>());
            if over[0] > 2 || over[1] + over[2] > ALLOWANCE_MIB {
                misses.push(format!(
                    "{name} {seed} {} die {die}: {planned:?}, not {real:?}",
                    trial.flags()
                ));
            }
        }
    }
    excesses.sort_unstable();
    let over = [50, 95, 100].map(|percent| excesses[(excesses.len() - 1) * percent / 100]);
    println!(
        "{} dies; MiB over the plan at the median, at p95 and at most: {over:?}",
        excesses.len()
    );
    assert!(misses.is_empty(), "{misses:#?}");
}
