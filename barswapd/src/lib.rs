//! barswapd: the one owner of the hardware. Each folder uses only those before it:
//!
//! ```text
//! linux -> options -> journal -> backend -> executor -> server -> hooks
//! ```

mod backend;
mod executor;
mod hooks;
mod journal;
mod linux;
mod options;
mod server;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use anyhow::Result;
use barswap_core::config::Config;
use barswap_core::sim::Fabric;
use clap::Parser;
use log::LevelFilter;
use systemd_journal_logger::{JournalLog, connected_to_journal};

use crate::backend::StartAgain;
use crate::hooks::{dry_run, hold, manuals, mute, sleep};
use crate::linux::helper;
use crate::options::Options;

/// EX_TEMPFAIL, after which the unit restarts the daemon. After 1 it does not.
const START_AGAIN: u8 = 75;

/// Runs the whole program.
pub fn main() -> ExitCode {
    let options = Options::parse();
    if options.check_resident {
        let has_them =
            Config::load(options.config.as_deref()).is_ok_and(|config| config.has_residents());
        return if has_them {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        };
    }
    match run(&options) {
        Ok(()) => ExitCode::SUCCESS,
        // A dry run may be piped into `head`, which is no cause for a message.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe) => {
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("barswapd: {}", barswap_protocol::text::presentable(&error));
            if error.is::<StartAgain>() {
                START_AGAIN.into()
            } else {
                ExitCode::FAILURE
            }
        }
    }
}

fn run(options: &Options) -> Result<()> {
    if options.helper {
        return helper::run();
    }
    if let Some(dir) = &options.write_manuals {
        return manuals::write(dir);
    }
    if options.check_sleep {
        return sleep::check(&options.state_dir);
    }
    if let Some(action) = &options.mute_driver {
        return mute::answer(action, &options.state_dir);
    }
    start_logging(if options.verbose {
        LevelFilter::Debug
    } else {
        LevelFilter::Info
    })?;
    let config = Config::load(options.config.as_deref());
    if let Some(device) = options.hold_drivers {
        // A typo in the config must not let the drivers in until the next boot.
        hold::hold_drivers(config.as_ref().unwrap_or(&Config::default()), device)?;
        return Ok(config.map(drop)?);
    }
    if options.give_back && options.sim.is_none() {
        // The journal has all that this needs, so a broken config is no obstacle.
        return server::serve(options, None, &Config::default());
    }
    let mut config = config?;
    let rig = options
        .sim
        .as_ref()
        .map(|rig| Fabric::load(rig, &mut config))
        .transpose()?;
    if options.dry_run {
        dry_run::print(rig, &config)
    } else {
        server::serve(options, rig, &config)
    }
}

fn start_logging(level: LevelFilter) -> Result<()> {
    if connected_to_journal() {
        JournalLog::new()?.install()?;
        log::set_max_level(level);
    } else {
        env_logger::Builder::new()
            .filter_level(level)
            .format_target(false)
            .try_init()?;
    }
    Ok(())
}
