//! Tells an engine that hangs from one that is busy.
//!
//! An engine hangs if it neither answers /health nor runs at all for `hang_limit`. It also hangs if
//! one of these lasts for the much longer `stall_limit`:
//!
//! - It does not answer /health.
//! - It has work, and the counters of /metrics stand still, as when a GPU is stuck.
//! - It is loading, and its main thread does not run.

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use barswap_plan::Instance;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::{Request, StatusCode};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use procfs::process::Process;
use tokio::task::{self, JoinHandle};
use tokio::time::{sleep, timeout};

use super::background::Background;
use super::endpoint::Endpoint;
use super::front::{self, Upstream};
use super::net;

const DEFAULT_HANG_LIMIT: Duration = Duration::from_secs(30);
/// `stall_limit` is at least this many times `hang_limit`.
const STALL_FACTOR: u32 = 20;
/// `stall_limit` also allows this many times what the plan expects one batch to take.
const SLOWNESS: f64 = 10.0;
/// The same factor on the simulator, where the CPU does that work.
const SIMULATED_SLOWNESS: f64 = 1000.0;
/// How many probes are sent within `hang_limit`.
const CHECKS: u32 = 3;
const LOADING_INTERVAL: Duration = Duration::from_millis(200);
/// While the engine loads, a probe is given up after this long and sent again.
const LOADING_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = 64 << 10;

/// How one instance's engine is watched.
#[derive(Clone)]
pub struct WatchConfig {
    hang_limit: Duration,
    stall_limit: Duration,
    prefix: String,
    authorization: Option<HeaderValue>,
    /// The time between checks. A check counts as just this long, however late it comes, since
    /// `serve` may have been suspended along with its engine.
    interval: Duration,
}

/// A watcher of one engine, which runs until it is dropped.
pub struct Watchdog {
    findings: Arc<Findings>,
    _work: Background,
}

#[derive(Default)]
struct Findings {
    has_loaded: AtomicBool,
    hang: OnceLock<String>,
}

impl Watchdog {
    pub fn has_loaded(&self) -> bool {
        self.findings.has_loaded.load(SeqCst)
    }

    /// Returns what shows that the engine hangs, if it does.
    pub fn hang(&self) -> Option<&str> {
        self.findings.hang.get().map(String::as_str)
    }
}

/// How long some sign of life has stayed the same.
#[derive(Default)]
struct Stall<T> {
    last: Option<T>,
    time: Duration,
}

impl<T: PartialEq> Stall<T> {
    /// Notes the sign's value, `passed` after the last one, and returns how long it has not
    /// changed.
    fn note(&mut self, value: T, passed: Duration) -> Duration {
        if self.last.as_ref() == Some(&value) {
            self.time += passed;
        } else {
            self.last = Some(value);
            self.time = Duration::ZERO;
        }
        self.time
    }
}

struct Answer {
    status: StatusCode,
    body: String,
    process: Pid,
}

/// A request to the engine. It stays open until it is answered, since each takes one of the
/// engine's threads.
type Probe = JoinHandle<Result<Answer>>;

impl WatchConfig {
    pub fn new(
        hang_limit: Option<Duration>,
        endpoint: &Endpoint,
        instance: &Instance,
        is_simulated: bool,
    ) -> Self {
        let hang_limit = hang_limit.unwrap_or(DEFAULT_HANG_LIMIT);
        let slowness = if is_simulated {
            SIMULATED_SLOWNESS
        } else {
            SLOWNESS
        };
        // An engine that has slept loads its model again before the batch.
        let slowest_s = instance.estimate().map_or(0.0, |estimate| {
            estimate.load_s + slowness * f64::from(endpoint.batch) / estimate.prefill_tokens_per_s
        });
        let slowest = Duration::try_from_secs_f64(slowest_s).unwrap_or_default();
        Self {
            hang_limit,
            stall_limit: slowest.max(hang_limit * STALL_FACTOR),
            prefix: endpoint.access.prefix.clone(),
            authorization: endpoint.access.engine_key.clone(),
            interval: hang_limit / CHECKS,
        }
    }

    pub fn start(&self, socket: &Path, upstream: &Upstream) -> Result<Watchdog> {
        let watch = self.clone();
        let socket = socket.to_owned();
        let upstream = upstream.clone();
        let findings = Arc::<Findings>::default();
        let found = Arc::clone(&findings);
        let work = Background::start(async move {
            let hang = match watch.load(&socket).await {
                Ok(process) => {
                    found.has_loaded.store(true, SeqCst);
                    watch.serve(&socket, process, &upstream).await
                }
                Err(hang) => hang,
            };
            found.hang.get_or_init(|| hang);
        })?;
        Ok(Watchdog {
            findings,
            _work: work,
        })
    }

    /// Returns the engine's process once it has loaded. Until it first answers, it may be waiting
    /// for its lease.
    async fn load(&self, socket: &Path) -> Result<Pid, String> {
        let mut last_check = Instant::now();
        let mut stall = Stall::default();
        let mut process = None;
        loop {
            // A listener that `serve` made for the engine is `serve`'s until the engine listens
            // too.
            if let Ok(Ok(answer)) = timeout(LOADING_TIMEOUT, self.ask(socket, "/health")).await
                && answer.process != Pid::this()
            {
                if answer.status == StatusCode::OK {
                    return Ok(answer.process);
                }
                process = Some(answer.process);
            }
            if last_check.elapsed() >= self.interval
                && let Some(activity) = process.and_then(main_thread_activity)
            {
                last_check = Instant::now();
                if stall.note(activity, self.interval) >= self.stall_limit {
                    return Err(lasted("its loading has stood still", self.stall_limit));
                }
            }
            sleep(LOADING_INTERVAL).await;
        }
    }

    /// Watches a loaded engine. Once it hangs, this returns what shows that.
    async fn serve(&self, socket: &Path, process: Pid, upstream: &Upstream) -> String {
        let mut life = Stall::default();
        let mut silence = Stall::default();
        let mut work = Stall::default();
        let mut health = None;
        let mut answers = 0_u64;
        // The counters are `None` while the engine has no work.
        let mut metrics = None;
        let mut counters = None;
        loop {
            health.get_or_insert_with(|| task::spawn(self.ask(socket, "/health")));
            if metrics.is_none() && (upstream.had_work() || counters.is_some()) {
                metrics = Some(task::spawn(self.ask(socket, "/metrics")));
                counters.get_or_insert_default();
            }
            sleep(self.interval).await;
            answers += u64::from(take_answer(&mut health).await.is_some());
            if let Some(answer) = take_answer(&mut metrics).await {
                counters = counters_at_work(&answer.body);
            }

            let time = self.interval;
            let ran = clock_getcpuclockid(process)
                .and_then(|clock| clock.now())
                .ok();
            if life.note((answers, ran), time) >= self.hang_limit {
                return lasted("it has neither answered nor run", self.hang_limit);
            }
            if silence.note(answers, time) >= self.stall_limit {
                return lasted("it has not answered", self.stall_limit);
            }
            if work.note(counters.clone(), time) >= self.stall_limit && counters.is_some() {
                return lasted("its work has stood still", self.stall_limit);
            }
        }
    }

    fn ask(&self, socket: &Path, path: &str) -> impl Future<Output = Result<Answer>> + use<> {
        let mut request = Request::get(format!("{}{path}", self.prefix));
        if let Some(key) = &self.authorization {
            request = request.header(AUTHORIZATION, key);
        }
        let request = request.body(Empty::<Bytes>::new());
        let socket = socket.to_owned();
        async move {
            let engine = net::reach_unix(&socket).await?;
            let process = Pid::from_raw(engine.peer_cred()?.pid().context("it has no process")?);
            let (head, body) = front::send(engine, request?).await?.into_parts();
            let body = Limited::new(body, MAX_REPLY_BYTES).collect().await;
            let body = body.map(|body| body.to_bytes()).unwrap_or_default();
            Ok(Answer {
                status: head.status,
                body: String::from_utf8_lossy(&body).into(),
                process,
            })
        }
    }
}

async fn take_answer(probe: &mut Option<Probe>) -> Option<Answer> {
    probe.take_if(|probe| probe.is_finished())?.await.ok()?.ok()
}

fn lasted(what: &str, time: Duration) -> String {
    format!("{what} for {:.0} s", time.as_secs_f64().ceil())
}

/// Returns the lines of /metrics that change with each batch, unless the engine is idle.
fn counters_at_work(metrics: &str) -> Option<String> {
    let working = metrics
        .lines()
        .find_map(|line| line.strip_prefix("llamacpp:requests_processing "))?;
    let is_counter = |line: &&str| !line.starts_with('#') && line.contains("_total");
    (working.trim().parse::<f64>().ok()? > 0.0)
        .then(|| metrics.lines().filter(is_counter).collect())
}

/// Returns the page faults and CPU time of the main thread. The other threads do not count, since
/// they run whenever they are probed.
fn main_thread_activity(process: Pid) -> Option<[u64; 4]> {
    let process = Process::new(process.as_raw()).ok()?;
    let stat = process.task_main_thread().ok()?.stat().ok()?;
    let faults = stat.minflt + stat.majflt;
    Some([faults, stat.cminflt + stat.cmajflt, stat.utime, stat.stime])
}
