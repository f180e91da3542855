//! The tensors that llama.cpp makes to run one batch: their sizes, their order, and who reads
//! them. What they compute is left out.

mod alternating;
mod attention;
mod blocks;
mod builder;
mod feed_forward;
mod recurrent;

pub use blocks::build;

/// What decides the device on which an operation runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Affinity {
    /// It follows its neighbours.
    Free,
    /// It reads this unit's weights or writes its cache.
    Unit(usize),
    /// It is this block's norm, which llama.cpp pins only if no layer is on the host.
    Norm(usize),
    /// It reads a table in host RAM.
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The host fills it before the batch runs.
    Input,
    /// It is a unit's cache, which is not in any compute buffer.
    Cache(usize),
    /// It is part of another tensor. Another device that reads it copies that part.
    View(Tensor),
    /// It is a result that needs room of its own.
    Fresh,
    /// It is a result that may overwrite an operand of its size which nothing else will read.
    InPlace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor(pub usize);

#[derive(Debug)]
pub struct Node {
    pub kind: Kind,
    pub affinity: Affinity,
    pub bytes: u64,
    pub operands: Vec<Tensor>,
    /// How many operations read it or a view of it. An output has one more, so that it stays.
    pub readers: u32,
    scheduled: bool,
}

#[derive(Debug, Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    /// The operations in the order in which they run.
    pub order: Vec<Tensor>,
    /// The inputs in the order in which they are first read.
    pub inputs: Vec<Tensor>,
}

impl Graph {
    pub fn node(&self, tensor: Tensor) -> &Node {
        &self.nodes[tensor.0]
    }

    /// Returns the tensor that owns the bytes.
    pub fn owner(&self, tensor: Tensor) -> Tensor {
        match self.node(tensor).kind {
            Kind::View(owner) => owner,
            _ => tensor,
        }
    }

    fn add(&mut self, kind: Kind, affinity: Affinity, bytes: u64, operands: &[Tensor]) -> Tensor {
        let operands = operands.to_vec();
        self.nodes.push(Node {
            kind,
            affinity,
            bytes,
            operands,
            readers: 0,
            scheduled: false,
        });
        Tensor(self.nodes.len() - 1)
    }

    fn input(&mut self, bytes: u64) -> Tensor {
        self.add(Kind::Input, Affinity::Host, bytes, &[])
    }

    fn fresh(&mut self, bytes: u64, operands: &[Tensor]) -> Tensor {
        self.add(Kind::Fresh, Affinity::Free, bytes, operands)
    }

    /// Returns a fresh result as large as its first operand.
    fn like(&mut self, operands: &[Tensor]) -> Tensor {
        self.fresh(self.node(operands[0]).bytes, operands)
    }

    /// Adds an element-wise operation, whose result is as large as its first operand.
    fn update(&mut self, operands: &[Tensor]) -> Tensor {
        self.add(
            Kind::InPlace,
            Affinity::Free,
            self.node(operands[0]).bytes,
            operands,
        )
    }

    fn part(&mut self, tensor: Tensor, bytes: u64) -> Tensor {
        self.add(Kind::View(self.owner(tensor)), Affinity::Free, bytes, &[])
    }

    /// Returns the same bytes in another shape. Unlike the tensor itself, it is never overwritten.
    fn view(&mut self, tensor: Tensor) -> Tensor {
        self.part(tensor, self.node(tensor).bytes)
    }

    /// Marks a tensor that is read after the batch.
    fn mark_output(&mut self, tensor: Tensor) {
        self.nodes[tensor.0].readers += 1;
    }

    /// Schedules whatever `tensor` still needs, depth first, and then `tensor` itself.
    fn schedule(&mut self, tensor: Tensor) {
        let mut pending = vec![(self.owner(tensor), 0)];
        while let Some((tensor, done)) = pending.pop() {
            let node = &mut self.nodes[tensor.0];
            if node.scheduled {
                continue;
            }
            if let Some(&operand) = node.operands.get(done) {
                let operand = self.owner(operand);
                self.nodes[operand.0].readers += 1;
                pending.extend([(tensor, done + 1), (operand, 0)]);
                continue;
            }
            node.scheduled = true;
            match node.kind {
                Kind::Input => self.inputs.push(tensor),
                Kind::Fresh | Kind::InPlace => self.order.push(tensor),
                Kind::Cache(_) | Kind::View(_) => {}
            }
        }
    }
}
