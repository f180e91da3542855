//! Finds whether a model fits on some dies, and with which batch and split.

use std::collections::HashMap;
use std::ops::Range;

use barswap_protocol::DieIndex;

use super::split;
use crate::features;
use crate::model::{Footprint, Memory, Model};
use crate::request::{DEFAULT_CONTEXT, Request, RequestError, Setting};
use crate::rig::Rig;
use crate::settings::{Settings, SplitMode};

/// The batches that the planner tries. A smaller one saves memory, but prefill suffers too much
/// for it to be chosen unasked.
const BATCHES: [u32; 3] = [512, 256, 128];

/// One way to hold a model.
#[derive(Clone, Debug)]
pub struct Fit {
    pub settings: Settings,
    pub split: SplitMode,
    /// The first units, which stay in host RAM.
    pub on_host: usize,
    /// The run of units on each die. Under a tensor split, each has a part of them all.
    pub runs: Vec<Range<usize>>,
}

/// The memory of each die, the use of flash attention, the split, and the host RAM for overflow.
type FitKey = (Vec<u64>, bool, SplitMode, Option<u64>);

impl Fit {
    /// Returns whether the output layer is in host RAM too.
    pub fn leaves_output(&self, units: usize) -> bool {
        self.runs.last().is_some_and(|run| run.end < units)
    }
}

pub struct Fitter<'a> {
    pub rig: &'a Rig,
    pub model: &'a Model,
    pub request: &'a Request,
    /// Whether llama.cpp gives a die the output layer only once the dies have every block.
    offloads_output_last: bool,
    /// Which build a tensor split needs, if llama-server is known to be older.
    tensor_lack: Option<&'static str>,
    /// Which build a tensor split needs, if llama-server may be older.
    pub tensor_doubt: Option<&'static str>,
    /// The settings of every fit, apart from its batch and flash attention.
    pub settings: Settings,
    /// The footprint of each batch and kind of attention that is tried, the largest batch first.
    footprints: Vec<Footprint>,
    known_fits: HashMap<FitKey, Option<Fit>>,
}

impl<'a> Fitter<'a> {
    /// Prepares the footprint of each setting that the request leaves open. `help` and `outside`
    /// are llama-server's `--help`, and what it reads besides its flags.
    ///
    /// # Errors
    /// Fails if llama.cpp would refuse the settings.
    pub fn new(
        rig: &'a Rig,
        model: &'a Model,
        request: &'a Request,
        help: Option<&str>,
        outside: &[Setting],
    ) -> Result<Self, RequestError> {
        let each = model.trained_context.min(DEFAULT_CONTEXT);
        let mut settings = Settings::new(request.context.unwrap_or(each * request.sequences));
        settings.sequences = request.sequences;
        settings.key_type = request.key_type;
        settings.value_type = request.value_type;
        let blocks = request.experts_on_host(outside)?;
        if model.has_experts_in(blocks) {
            settings.n_cpu_moe = blocks.min(model.blocks());
        }
        if settings.n_cpu_moe > 0 && features::CPU_MOE.is_in(help) == Some(false) {
            let need = features::CPU_MOE.need;
            return Err(RequestError::Unsupported(format!(
                "{need}; update it, or leave out --cpu-moe and --n-cpu-moe"
            )));
        }
        let is_quantised = request.key_type.is_quantised() || request.value_type.is_quantised();
        // The newest feature that is needed implies the older ones.
        let tensor = if model.has_late_tensor_split() {
            features::LATE_TENSOR_SPLIT
        } else if is_quantised {
            features::QUANTISED_TENSOR_SPLIT
        } else {
            features::TENSOR_SPLIT
        };
        let batches = request
            .ubatch
            .as_ref()
            .map_or(&BATCHES[..], std::slice::from_ref);
        let attentions = forced_attention(request).map_or(vec![false, true], |on| vec![on]);
        let mut footprints = Vec::new();
        for &ubatch in batches {
            for &flash_attention in &attentions {
                footprints.push(model.footprint(&Settings {
                    ubatch,
                    flash_attention,
                    ..settings
                })?);
            }
        }
        let fitter = Self {
            rig,
            model,
            request,
            offloads_output_last: features::offloads_output_last(help),
            tensor_lack: (tensor.is_in(help) == Some(false)).then_some(tensor.need),
            tensor_doubt: tensor.is_in(help).is_none().then_some(tensor.need),
            settings,
            footprints,
            known_fits: HashMap::new(),
        };
        match fitter.tensor_obstacle(1) {
            Some(obstacle) if request.split == Some(SplitMode::Tensor) => Err(
                RequestError::Unsupported(format!("{obstacle}; give --split layer")),
            ),
            _ => Ok(fitter),
        }
    }

    pub fn footprint(&self, settings: &Settings) -> &Footprint {
        let found = self
            .footprints
            .iter()
            .find(|own| own.settings() == *settings);
        found.expect("a fit's settings are the fitter's")
    }

    fn footprints_with(&self, flash_attention: bool) -> impl Iterator<Item = &Footprint> {
        self.footprints
            .iter()
            .filter(move |own| own.settings().flash_attention == flash_attention)
    }

    pub fn units(&self) -> usize {
        self.model.blocks() + 1
    }

    /// Returns what host RAM holds.
    pub fn host(&self, fit: &Fit) -> Memory {
        self.host_with(self.footprint(&fit.settings), fit.on_host)
    }

    /// Returns the least bytes that host RAM holds, as it does with every layer on a die.
    pub fn least_on_host(&self) -> u64 {
        self.footprints
            .iter()
            .map(|own| own.host(0).total())
            .min()
            .unwrap_or(0)
    }

    fn host_with(&self, footprint: &Footprint, on_host: usize) -> Memory {
        let mut memory = footprint.host(on_host);
        let output = footprint.layers(self.end(on_host)..self.units());
        memory.weights += output.weights;
        memory.compute += output.compute;
        memory
    }

    /// Returns the end of the last die's run of units.
    fn end(&self, on_host: usize) -> usize {
        self.units() - usize::from(on_host > 0 && self.offloads_output_last)
    }

    /// Returns the least bytes that a die needs for the largest block alone.
    pub fn least_for_a_block(&self, dies: &[DieIndex]) -> u64 {
        let tried = self.footprints_with(self.uses_flash_attention(dies));
        let largest = |footprint: &Footprint| {
            (0..self.model.blocks())
                .map(|block| footprint.layers(block..block + 1).total())
                .max()
        };
        tried.filter_map(largest).min().unwrap_or(0)
    }

    /// Returns whether flash attention is asked for, or else helps on every one of the dies.
    fn uses_flash_attention(&self, dies: &[DieIndex]) -> bool {
        let helps = |&die| self.rig.die(die).gpu.flash_attention;
        forced_attention(self.request).unwrap_or_else(|| dies.iter().all(helps))
    }

    /// Returns why there is no tensor split over this many dies.
    pub fn tensor_obstacle(&self, dies: usize) -> Option<String> {
        if self.request.flash_attention == Some(false) {
            Some("a tensor split needs flash attention".to_owned())
        } else if self.settings.n_cpu_moe > 0 {
            Some("a tensor split is not planned with experts in host RAM".to_owned())
        } else {
            let lack = self.tensor_lack;
            let lack = lack.map(|need| format!("{need}, and this llama-server is older"));
            self.model.tensor_split_obstacle(dies).or(lack)
        }
    }

    /// Returns the fit with the least in host RAM, and then the largest batch. Nothing goes to host
    /// RAM unless `overflow` gives the bytes that it may take.
    pub fn fit(
        &mut self,
        dies: &[DieIndex],
        mode: SplitMode,
        overflow: Option<u64>,
    ) -> Option<Fit> {
        let mode = if dies.len() == 1 {
            SplitMode::Layer
        } else {
            mode
        };
        let attention = mode == SplitMode::Tensor || self.uses_flash_attention(dies);
        let memory = dies.iter().map(|&die| self.rig.die(die).gpu.memory);
        let key = (memory.collect(), attention, mode, overflow);
        if !self.known_fits.contains_key(&key) {
            let tried = self.footprints_with(attention);
            let fits = tried.filter_map(|footprint| match mode {
                SplitMode::Layer => self.by_layers(&key.0, footprint, overflow),
                SplitMode::Tensor => self.by_tensors(&key.0, footprint),
            });
            let best = fits.min_by_key(|fit| fit.on_host);
            self.known_fits.insert(key.clone(), best);
        }
        self.known_fits[&key].clone()
    }

    /// Returns the bytes that the die whose run begins at `start` keeps free, in a layer split over
    /// `dies`.
    pub fn margin(&self, footprint: &Footprint, dies: usize, on_host: usize, start: usize) -> u64 {
        let overlaps_batches = dies > 1 && on_host == 0 && self.settings.n_cpu_moe == 0;
        let copies = match (overlaps_batches, start == on_host) {
            (true, true) => footprint.pipeline_copies() + footprint.first_die_copies(),
            (true, false) => footprint.pipeline_copies(),
            (false, true) => footprint.offload_copies(on_host),
            (false, false) => 0,
        };
        self.request.margin.saturating_add(copies)
    }

    fn by_layers(&self, memory: &[u64], footprint: &Footprint, ram: Option<u64>) -> Option<Fit> {
        let units = self.units();
        let dies = memory.len();
        let bytes_with = |on_host: usize| {
            let [first, later] =
                [on_host, units].map(|at| self.margin(footprint, dies, on_host, at));
            move |run: Range<usize>| {
                let (memory, margin) = if run.start == on_host {
                    (footprint.layers_after_host(run), first)
                } else {
                    (footprint.layers(run), later)
                };
                memory.total().saturating_add(margin)
            }
        };
        let most_on_host = ram.map_or(0, |_| self.end(1).saturating_sub(dies));
        let on_host = (0..=most_on_host).find(|&first| {
            split::filled(first..self.end(first), memory, 0, bytes_with(first)).is_some()
        })?;
        if ram.is_some_and(|ram| self.host_with(footprint, on_host).total() > ram) {
            return None;
        }
        let runs = split::balanced(on_host..self.end(on_host), memory, bytes_with(on_host))?;
        Some(Fit {
            settings: footprint.settings(),
            split: SplitMode::Layer,
            on_host,
            runs,
        })
    }

    fn by_tensors(&self, memory: &[u64], footprint: &Footprint) -> Option<Fit> {
        let dies = memory.len();
        if self.tensor_obstacle(dies).is_some() {
            return None;
        }
        let share = footprint.tensor_share(dies).total();
        let fits = share.saturating_add(self.request.margin) <= *memory.iter().min()?;
        let runs = vec![0..self.units(); dies];
        let settings = footprint.settings();
        fits.then_some(Fit {
            settings,
            split: SplitMode::Tensor,
            on_host: 0,
            runs,
        })
    }
}

/// Returns whether flash attention must be on or off, if the request decides that. llama.cpp has no
/// quantised V cache without it.
fn forced_attention(request: &Request) -> Option<bool> {
    request
        .flash_attention
        .or(request.value_type.is_quantised().then_some(true))
}
