//! Runs a small part of PTX: integer arithmetic, branches, stores and `nanosleep`.

use std::collections::HashMap;

const NANOS_AN_INSTRUCTION: u64 = 4;

#[derive(Debug, Clone, Default)]
pub struct Module {
    /// Of its global arrays.
    pub bytes: u64,
    pub kernels: HashMap<String, Kernel>,
}

#[derive(Debug, Clone, Default)]
pub struct Kernel {
    /// In bytes.
    pub parameter_sizes: Vec<usize>,
    /// Registers, parameters and labels alike. The special registers come first, then the parameters.
    names: Vec<String>,
    instructions: Vec<Instruction>,
    labels: HashMap<usize, usize>,
}

#[derive(Debug, Clone)]
struct Instruction {
    guard: Option<usize>,
    operation: Operation,
    mask: u64,
    operands: Vec<Operand>,
}

#[derive(Debug, Clone, Copy)]
enum Operation {
    Compute(fn(u64, u64, u64) -> u64),
    Store,
    Branch,
    Sleep,
    Return,
}

#[derive(Debug, Clone, Copy)]
enum Operand {
    Name(usize),
    Number(u64),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Outcome {
    /// Of the slowest thread.
    pub nanos: u64,
    pub stores: Vec<(u64, u32)>,
}

const SPECIAL: [&str; 3] = ["%ctaid.x", "%ntid.x", "%tid.x"];

/// Nothing for a text that it does not understand.
pub fn compile(text: &str) -> Option<Module> {
    let text = String::from_iter(
        text.lines().flat_map(|line| [line.split("//").next().unwrap_or(""), "\n"]),
    );
    let mut parts = text.split(".entry");
    let arrays = parts.next()?.split('[').skip(1);
    let bytes =
        arrays.map(|rest| rest.split(']').next()?.parse::<u64>().ok()).sum::<Option<_>>()?;
    Some(Module { bytes, kernels: parts.map(kernel).collect::<Option<_>>()? })
}

fn kernel(text: &str) -> Option<(String, Kernel)> {
    let (name, rest) = text.split_once('(')?;
    let ((parameters, _), (_, body)) = (rest.split_once(')')?, rest.split_once('{')?);
    let mut kernel = Kernel { names: SPECIAL.map(Into::into).into(), ..Kernel::default() };
    for parameter in parameters.split(',').filter(|parameter| !parameter.trim().is_empty()) {
        kernel.parameter_sizes.push(if parameter.contains("64 ") { 8 } else { 4 });
        kernel.names.push(parameter.split_whitespace().last()?.into());
    }
    for mut statement in body.split_once('}')?.0.split(';') {
        if let Some((label, rest)) = statement.split_once(':') {
            let label = kernel.name(label.trim());
            kernel.labels.insert(label, kernel.instructions.len());
            statement = rest;
        }
        let words =
            statement.split([',', '[', ']', ' ', '\t', '\n']).filter(|word| !word.is_empty());
        let mut words = words.peekable();
        let guard = words.next_if(|word| word.starts_with('@')).map(|word| kernel.name(&word[1..]));
        let Some(opcode) = words.next().filter(|opcode| *opcode != ".reg") else { continue };
        let operands = words.map(|word| {
            word.parse().map_or_else(|_| Operand::Name(kernel.name(word)), Operand::Number)
        });
        let is_wide = opcode.ends_with("64") || opcode.contains(".wide.");
        let mask = if is_wide { u64::MAX } else { u32::MAX.into() };
        let instruction = Instruction {
            guard,
            operation: operation(opcode)?,
            mask,
            operands: operands.collect(),
        };
        kernel.instructions.push(instruction);
    }
    Some((name.trim().into(), kernel))
}

fn operation(opcode: &str) -> Option<Operation> {
    Some(match opcode.rsplit_once('.').map_or(opcode, |(stem, _)| stem) {
        "mov" | "ld.param" | "cvta.to.global" => Operation::Compute(|a, _, _| a),
        "add" => Operation::Compute(|a, b, _| a.wrapping_add(b)),
        "sub" => Operation::Compute(|a, b, _| a.wrapping_sub(b)),
        "mul.lo" | "mul.wide" | "mad.lo" => {
            Operation::Compute(|a, b, c| a.wrapping_mul(b).wrapping_add(c))
        }
        "setp.ne" => Operation::Compute(|a, b, _| (a != b).into()),
        "st.global" => Operation::Store,
        "bra" => Operation::Branch,
        "nanosleep" => Operation::Sleep,
        "ret" => Operation::Return,
        _ => return None,
    })
}

impl Kernel {
    fn name(&mut self, name: &str) -> usize {
        self.names.iter().position(|known| known == name).unwrap_or_else(|| {
            self.names.push(name.into());
            self.names.len() - 1
        })
    }

    pub fn run(&self, blocks: u32, threads: u32, parameters: &[u64]) -> Outcome {
        let mut outcome = Outcome::default();
        for (block, thread) in
            (0..blocks).flat_map(|block| (0..threads).map(move |thread| (block, thread)))
        {
            let mut values = [&[block, threads, thread].map(u64::from), parameters].concat();
            values.resize(self.names.len(), 0);
            outcome.nanos = outcome.nanos.max(self.run_thread(&mut values, &mut outcome.stores));
        }
        outcome
    }

    fn run_thread(&self, values: &mut [u64], stores: &mut Vec<(u64, u32)>) -> u64 {
        let (mut next, mut nanos) = (0, 0);
        while let Some(Instruction { guard, operation, mask, operands }) =
            self.instructions.get(next)
        {
            (next, nanos) = (next + 1, nanos + NANOS_AN_INSTRUCTION);
            let value = |at: usize| match operands.get(at) {
                Some(&Operand::Name(name)) => values[name],
                Some(&Operand::Number(number)) => number,
                None => 0,
            };
            match (operation, operands.first()) {
                _ if guard.is_some_and(|guard| values[guard] == 0) => {}
                (Operation::Compute(compute), Some(&Operand::Name(target))) => {
                    values[target] = compute(value(1), value(2), value(3)) & mask;
                }
                (Operation::Branch, Some(Operand::Name(label))) => {
                    next = self.labels.get(label).copied().unwrap_or(usize::MAX)
                }
                (Operation::Store, _) => stores.push((value(0), value(1) as u32)),
                (Operation::Sleep, _) => nanos += value(0),
                _ => break,
            }
        }
        nanos
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_a_loop_in_each_thread() {
        let text = ".global .b8 table[64];\n.visible .entry double(.param .u32 times) { // 1 << times\n\
            .reg .b32 n, x; ld.param.u32 n, [times]; mov.u32 x, 1;\n\
            again: add.u32 x, x, x; sub.u32 n, n, 1; setp.ne.u32 p, n, 0; @p bra again;\n\
            st.global.u32 [%tid.x], x; ret; }";
        let module = compile(text).unwrap();
        let outcome = module.kernels["double"].run(1, 2, &[3]);
        assert_eq!(
            (module.bytes, outcome),
            (64, Outcome { nanos: 4 * 16, stores: vec![(0, 8), (1, 8)] })
        );
        assert!(compile(&text.replace("add.", "tex.")).is_none());
    }
}
