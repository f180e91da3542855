//! `barswap topo`, which shows the tree of cards and the paths between dies.

use std::path::Path;

use anyhow::Result;
use barswap_doctor::topo::{self, Topology};

use crate::args::Topo;
use crate::output::{Output, write_file};
use crate::source;

pub fn run(socket: &Path, args: &Topo, output: Output) -> Result<()> {
    let (report, config) = match &args.rig {
        Some(rig) => source::load_rig(rig, &args.source)?,
        None => source::load_simulator_first(socket, &args.source)?,
    };
    if let Some(path) = &args.svg {
        write_file(path, topo::svg(&report, &config))?;
    }
    let topology = Topology::of(&report, &config);
    output.print(&topology, || topology.to_string())
}
