//! Writing a [`Program`] as a C source file, its header and its weights.

mod arena;
mod element;
mod entry;
mod index;
mod kernel;
mod loops;
mod memory;
mod moves;
mod product;
mod quantise;
mod reduce;
mod scaling;
mod schedule;
mod weights;

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;

use anyhow::{Result, ensure};

use crate::interface::{Generated, Interface};
use crate::options::{Options, Profile, Weights};
use crate::program::{Program, ValueId};
use crate::runtime;
use arena::Arena;
use entry::EntryPoint;
use kernel::Text;
use memory::Home;
use schedule::{Schedule, Step};

/// With more bytes of constants than this, they all go to the blob.
const MOST_INLINE: usize = 16 << 10;
/// Room for the code of a few layers that [quantise on the vector unit](quantise), which adds about
/// 1 KB.
const CODE_WITH_ESTIMATES: usize = 6 << 10;

/// The files of `program`, and how to call it.
pub fn emit(program: &Program, options: &Options) -> Result<Generated> {
    let profile = options.profile;
    let name = options.symbol();
    let stem = options.weights_stem();
    let mut schedule = Schedule::new(program, profile, true)?;
    if schedule.memory.constant_bytes() + CODE_WITH_ESTIMATES > options.code_memory {
        schedule = Schedule::new(program, profile, false)?;
    }
    let memory = &schedule.memory;
    let lifetimes = schedule.lifetimes();
    let arena = Arena::plan(memory, &lifetimes, profile);

    let mut addresses = HashMap::new();
    let mut held = Vec::new();
    let mut tensors = Vec::new();
    for &id in lifetimes.keys() {
        let address = match &memory[id].home {
            Home::Input(number) => format!("input_{number}"),
            Home::Output(number) => format!("output_{number}"),
            Home::Constant(tensor) => {
                held.push(id);
                tensors.push(tensor.convert(profile.held_as(tensor.ty().element)));
                continue;
            }
            Home::Arena | Home::Same(_) => {
                let member = if profile == Profile::Coral { "." } else { "->" };
                let element = profile.storage(memory[id].element);
                format!("arena{member}as.{element} + {}", arena.offsets[&id] / element.bytes())
            }
        };
        addresses.insert(id, address);
    }
    let constant_bytes: usize = tensors.iter().map(|tensor| tensor.bytes().len()).sum();
    let linked = match options.weights {
        Weights::Auto => constant_bytes > MOST_INLINE,
        Weights::Blob => constant_bytes > 0,
        Weights::Inline => false,
    };
    let constants = match linked {
        true => weights::linked(&tensors, profile, &name, &stem),
        false => weights::inline(&tensors, profile),
    };
    addresses.extend(held.into_iter().zip(constants.addresses));

    let mut body = String::new();
    for Step { depth, text, buffers } in &schedule.steps {
        let address = |&buffer| &addresses[&memory.resolve(buffer)];
        let line =
            buffers.iter().map(address).fold(text.clone(), |line, at| line.replacen('@', at, 1));
        writeln!(body, "{}{line}", "  ".repeat(*depth))?;
    }
    let types = |ids: &[ValueId]| ids.iter().map(|&id| program[id].ty.clone()).collect();
    let interface = Interface {
        name: options.name.clone(),
        symbol: name.clone(),
        profile,
        inputs: types(&program.main.arguments),
        outputs: types(&program.main.results),
        names: options.names.clone(),
        checks: program.checks.clone(),
        arena_bytes: arena.bytes,
        constant_bytes,
    };
    let entry = EntryPoint { interface: &interface, name: &name };
    let code =
        [constants.declarations, functions(&schedule, profile)?, entry.function(&body)?].concat();
    let (support, code) = runtime::link(&code, profile)?;
    let source = format!("{}#include \"{}.h\"\n\n{support}{code}", entry.banner(), options.name);
    let header = entry.header(&arena)?;
    let uses_double = [&support, &code]
        .into_iter()
        .flat_map(|text| runtime::words(text))
        .any(|word| word == "double");
    ensure!(
        profile != Profile::Coral || !uses_double,
        "the model computes in f64, which the Coral NPU lacks; export it in f32"
    );

    let mut files = BTreeMap::new();
    files.insert(format!("{}.c", options.name), source.into_bytes());
    files.insert(format!("{}.h", options.name), header.into_bytes());
    if let Some(blob) = constants.blob {
        files.insert(format!("{stem}.S"), weights::assembly(&name, &stem).into_bytes());
        files.insert(format!("{stem}.bin"), blob);
    }
    Ok(Generated { interface, files })
}

/// The C of the kernels, in the order of their numbers.
fn functions(schedule: &Schedule, profile: Profile) -> Result<String> {
    let mut functions: Vec<_> = schedule.functions.iter().collect();
    functions.sort_by_key(|(_, (number, _))| number);
    let mut text = String::new();
    for (function, (number, origins)) in functions {
        let origins: Vec<_> =
            origins.iter().map(|origin| origin.trim_start_matches("stablehlo.")).collect();
        let does = if origins.is_empty() { "copy".into() } else { origins.join(", ") };
        let Text { parameters, names, body, is_long } = function;
        let name = format!("kernel_{number}");
        writeln!(text, "\n/* {does} */")?;
        if profile == Profile::Host && *is_long {
            writeln!(text, "MK_INLINE void {name}_body({parameters}) {{\n{body}}}")?;
            writeln!(text, "MK_VERSIONS({name}, ({parameters}), ({names}))")?;
        } else {
            writeln!(text, "MK_KERNEL void {name}({parameters}) {{\n{body}}}")?;
        }
    }
    Ok(text)
}
