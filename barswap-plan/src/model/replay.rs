//! Walks the graph as ggml's scheduler and allocator do, to find one device's compute buffer.

use std::ops::Range;

use itertools::Itertools;

use super::arena::Arena;
use super::graph::{Affinity, Graph, Kind, Tensor};

/// The scheduler starts a new stretch of work rather than copy more tensors in at once.
const MAX_COPIES_AT_ONCE: usize = 30;

/// The device to replay, and where the host's layers end.
#[derive(Clone, Debug)]
pub struct Device {
    /// The units of a die, or `None` for the host.
    pub units: Option<Range<usize>>,
    pub units_on_host: usize,
    pins_norms: bool,
}

impl Device {
    pub fn host(units_on_host: usize) -> Self {
        Self {
            units: None,
            units_on_host,
            pins_norms: false,
        }
    }

    pub fn die(units: Range<usize>, units_on_host: usize) -> Self {
        Self {
            units: Some(units),
            units_on_host,
            pins_norms: units_on_host == 0,
        }
    }
}

/// The units of the nearest pinned operations at or before an operation, and at or after it. `None`
/// stands for the host.
#[derive(Clone, Copy, Debug, Default)]
struct Neighbours {
    before: Option<usize>,
    after: Option<usize>,
}

#[derive(Debug)]
pub struct Replay {
    graph: Graph,
    /// Each tensor's neighbours, first with the norms free and then with them pinned.
    neighbours: [Vec<Neighbours>; 2],
    /// For each unit, the steps of the graph's order that its device may run.
    spans: Vec<Range<usize>>,
}

/// What a replay knows about a tensor, or about the device's copy of it.
#[derive(Clone, Debug, Default)]
pub struct Buffer {
    place: Option<Range<u64>>,
    reads_left: u32,
    copied: bool,
}

/// The memory for a replay's buffers, which the next replay uses again.
pub type Scratch = Vec<Buffer>;

impl Replay {
    pub fn new(graph: Graph, units: usize) -> Self {
        let neighbours = [false, true].map(|pins_norms| neighbours(&graph, pins_norms));
        let mut spans = vec![graph.order.len()..0; units];
        for (step, tensor) in graph.order.iter().enumerate() {
            let near = neighbours.iter().map(|all| all[tensor.0]);
            for unit in near.flat_map(|near| [near.before, near.after]).flatten() {
                spans[unit] = spans[unit].start.min(step)..step + 1;
            }
        }
        Self {
            graph,
            neighbours,
            spans,
        }
    }

    /// Returns the size of the device's compute buffer.
    pub fn peak(&self, device: &Device, scratch: &mut Scratch) -> u64 {
        let peak = self.walk(device, scratch);
        if !device.pins_norms || device.units == Some(0..self.spans.len()) {
            return peak;
        }
        // llama.cpp's own estimate leaves the norms free, and either figure may be the larger.
        let unpinned = Device {
            pins_norms: false,
            ..device.clone()
        };
        peak.max(self.walk(&unpinned, scratch))
    }

    fn walk(&self, device: &Device, scratch: &mut Scratch) -> u64 {
        scratch.resize(self.graph.nodes.len(), Buffer::default());
        let mut run = Run {
            replay: self,
            device,
            buffers: scratch,
            arena: Arena::default(),
        };
        run.all(self.steps(device));
        run.arena.peak
    }

    /// Returns the bytes that a die copies from other devices for each batch.
    pub fn copied_in(&self, device: &Device) -> u64 {
        let local = self
            .steps(device)
            .iter()
            .filter(|&&step| self.is_on(device, step));
        let operands = local.flat_map(|&step| &self.graph.node(step).operands);
        let foreign = operands.filter(|&&operand| !self.is_on(device, operand));
        let each_once = foreign.sorted_by_key(|tensor| tensor.0).dedup();
        each_once.map(|&tensor| self.graph.node(tensor).bytes).sum()
    }

    fn steps(&self, device: &Device) -> &[Tensor] {
        let Some(units) = device.units.clone() else {
            return &self.graph.order;
        };
        let spans = &self.spans[units];
        let start = spans.iter().map(|span| span.start).min().unwrap_or(0);
        let end = spans.iter().map(|span| span.end).max().unwrap_or(0);
        self.graph.order.get(start..end).unwrap_or_default()
    }

    fn is_on(&self, device: &Device, tensor: Tensor) -> bool {
        let tensor = self.graph.owner(tensor);
        let on_die = |unit: Option<usize>| unit.filter(|&unit| unit >= device.units_on_host);
        let unit = match self.graph.node(tensor).kind {
            Kind::Input => None,
            Kind::Cache(unit) => on_die(Some(unit)),
            // A free operation follows the die before it, or else the die after it.
            _ => {
                let near = self.neighbours[usize::from(device.pins_norms)][tensor.0];
                on_die(near.before).or(on_die(near.after))
            }
        };
        match (&device.units, unit) {
            (Some(units), Some(unit)) => units.contains(&unit),
            (units, unit) => units.is_none() && unit.is_none(),
        }
    }
}

fn neighbours(graph: &Graph, pins_norms: bool) -> Vec<Neighbours> {
    let unit_of = |tensor: &Tensor, nearest| match graph.node(*tensor).affinity {
        Affinity::Unit(unit) => Some(unit),
        Affinity::Norm(unit) if pins_norms => Some(unit),
        Affinity::Host => None,
        Affinity::Free | Affinity::Norm(_) => nearest,
    };
    let mut all = vec![Neighbours::default(); graph.nodes.len()];
    let mut before = None;
    let mut after = None;
    for (forward, backward) in graph.order.iter().zip(graph.order.iter().rev()) {
        before = unit_of(forward, before);
        after = unit_of(backward, after);
        all[forward.0].before = before;
        all[backward.0].after = after;
    }
    all
}

struct Run<'a> {
    replay: &'a Replay,
    device: &'a Device,
    buffers: &'a mut [Buffer],
    arena: Arena,
}

impl Run<'_> {
    fn all(&mut self, steps: &[Tensor]) {
        let graph = &self.replay.graph;
        let (copies, stretches) = self.plan_copies(steps);
        if self.device.units.is_none() {
            for &input in &graph.inputs {
                self.allocate(input, graph.node(input).readers);
            }
        }
        let mut due = copies.iter().zip(stretches).peekable();
        for (index, &step) in steps.iter().enumerate() {
            while let Some((&copy, _)) = due.next_if(|&(_, start)| start == index) {
                self.allocate(copy, self.buffers[copy.0].reads_left);
            }
            if self.is_local(step) {
                self.compute(step);
            } else {
                for &operand in &graph.node(step).operands {
                    if self.is_local(operand) {
                        self.release(graph.owner(operand));
                    }
                }
            }
        }
        for tensor in steps.iter().chain(&copies).chain(&graph.inputs) {
            self.buffers[tensor.0] = Buffer::default();
        }
    }

    /// Returns what the device copies in, and before which step: each stretch of its work starts by
    /// copying all that it will read.
    fn plan_copies(&mut self, steps: &[Tensor]) -> (Vec<Tensor>, Vec<usize>) {
        let mut copies = Vec::new();
        let mut starts = Vec::new();
        let mut start = 0;
        let mut at_once = 0;
        for (index, &step) in steps.iter().enumerate() {
            if !self.is_local(step) {
                start = index + 1;
                at_once = 0;
                continue;
            }
            for &operand in &self.replay.graph.node(step).operands {
                if self.is_local(operand) {
                    continue;
                }
                let buffer = &mut self.buffers[operand.0];
                buffer.reads_left += 1;
                if !std::mem::replace(&mut buffer.copied, true) {
                    if at_once == MAX_COPIES_AT_ONCE {
                        start = index;
                        at_once = 0;
                    }
                    at_once += 1;
                    copies.push(operand);
                    starts.push(start);
                }
            }
        }
        (copies, starts)
    }

    fn compute(&mut self, step: Tensor) {
        let graph = &self.replay.graph;
        let node = graph.node(step);
        let spent = node.operands.iter().find(|operand| {
            let buffer = &self.buffers[operand.0];
            let fits = node.kind == Kind::InPlace && graph.node(**operand).bytes == node.bytes;
            fits && buffer.reads_left == 1 && buffer.place.is_some()
        });
        match spent {
            Some(spent) => {
                let place = self.buffers[spent.0].place.take();
                self.buffers[step.0] = Buffer {
                    place,
                    reads_left: node.readers,
                    copied: false,
                };
            }
            // A write to a cache has no result.
            None if node.bytes == 0 => {}
            None => self.allocate(step, node.readers),
        }
        for &operand in &node.operands {
            if self.buffers[operand.0].copied {
                self.release(operand);
            } else {
                self.release(graph.owner(operand));
            }
        }
    }

    fn allocate(&mut self, tensor: Tensor, readers: u32) {
        let buffer = &mut self.buffers[tensor.0];
        buffer.place = Some(self.arena.take(self.replay.graph.node(tensor).bytes));
        buffer.reads_left = readers;
    }

    fn release(&mut self, tensor: Tensor) {
        let buffer = &mut self.buffers[tensor.0];
        buffer.reads_left = buffer.reads_left.saturating_sub(1);
        if buffer.reads_left == 0
            && let Some(place) = buffer.place.take()
        {
            self.arena.give_back(place);
        }
    }

    fn is_local(&self, tensor: Tensor) -> bool {
        self.replay.is_on(self.device, tensor)
    }
}
