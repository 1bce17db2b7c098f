//! The device memory that a built bmodel takes, and the key `max_device_memory`.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use anyhow::{Result, bail};
use mlkiln_cache::{Size, TreePath};
use mlkiln_graph::{Graph, Input, Node, NodeRef};
use mlkiln_plan::figures::ESTIMATE;
use mlkiln_plan::{PROVENANCE, Setting, Settings, Type};
use serde::Serialize;
use serde_json::json;

use crate::bmodel::{self, Bmodel, Span, Table};
use crate::paths::BMODEL;

/// The key that [`MemoryLimit::read`] reads.
pub const MAX_DEVICE_MEMORY: Setting = Setting::new(
    "max_device_memory",
    Type::Size,
    "Refuse a model that takes more of one device's memory than this.",
);

/// The value of `max_device_memory`, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct MemoryLimit(pub u64);

impl MemoryLimit {
    /// A target's limit, if it has one.
    pub fn read(settings: &Settings) -> Result<Option<Self>> {
        /// No model is this small, so a lower limit lacks its unit.
        const LEAST: u64 = 1000;
        let key = MAX_DEVICE_MEMORY.name;
        match settings.integer(key) {
            Some(bytes @ ..LEAST) => {
                let problem = settings.problem(key, format_args!("`{key}` is only {bytes} bytes"));
                bail!(problem.help("write it with a unit, as in \"6GB\" or \"6840MiB\""))
            }
            bytes => Ok(bytes.map(Self)),
        }
    }

    /// Says how a model that takes `device_bytes` misses this limit, if it does.
    pub fn miss(self, device_bytes: u64) -> Option<String> {
        let excess = device_bytes.checked_sub(self.0).filter(|&excess| excess > 0)?;
        Some(format!(
            "it needs {} of device memory, {} above `max_device_memory` = {self}",
            Size(device_bytes),
            Size(excess)
        ))
    }

    /// Adds the node `id`, whose output [`BMODEL`] is that of `built`. It fails with `advice` if
    /// that bmodel misses this limit.
    pub fn hold(
        self,
        graph: &Graph,
        id: String,
        built: NodeRef,
        advice: &'static str,
    ) -> Result<NodeRef> {
        let node = Node::new(id, "device memory", crate::logic::ALL)
            .setting(MAX_DEVICE_MEMORY.name, self.0)
            .input("the bmodel", &Input::Output(built, TreePath::new(BMODEL)?));
        Ok(graph.add(node, move |run| {
            let content = run.finished().content(built, BMODEL)?;
            if let Some(miss) = self.miss(Memory::of(&bmodel::load(run.store(), content)?).total())
            {
                bail!("{miss}; {advice}");
            }
            run.output(BMODEL, content.clone())
        }))
    }
}

impl fmt::Display for MemoryLimit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        Size(self.0).fmt(f)
    }
}

/// Adds the node `id`, whose facts have the `figures` of `estimate` for the output `file` of `built`,
/// also as provenance. Of a file other than [`BMODEL`], only the size is known.
pub fn footprint(graph: &Graph, id: String, built: NodeRef, file: &str) -> Result<NodeRef> {
    let file = TreePath::new(file)?;
    let node = Node::new(id, "footprint", crate::logic::ALL);
    Ok(graph.add(node.input(file.to_string(), &Input::Output(built, file.clone())), move |run| {
        let content = run.finished().content(built, file.as_str())?;
        let mut figures = json!({ "bmodel_bytes": content.size() });
        if file.as_str() == BMODEL {
            figures["device_bytes"] =
                Memory::of(&bmodel::load(run.store(), content)?).total().into();
        }
        run.set_facts(&json!({ "figures": figures, PROVENANCE: { ESTIMATE: figures } }))
    }))
}

/// What Sophgo's runtime allocates on one device when it loads a bmodel, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Memory {
    /// The weights. Sections with the same check code are loaded once.
    pub weights: u64,
    /// The nets' commands, and the programs of dynamic nets.
    pub commands: u64,
    /// The one area in which all nets take turns to hold their intermediate values.
    pub working: u64,
    /// The inputs and outputs that nets keep for themselves, such as a KV cache.
    pub io: u64,
}

impl Memory {
    /// Reads it from the tables of `bmodel`. Of several devices, it is the fullest one's.
    pub fn of(bmodel: &Bmodel) -> Self {
        let mut devices = BTreeMap::<u64, Device>::new();
        for net in bmodel.root().tables("net") {
            let id = net.tables("cascade").first().map_or(0, |part| part.number("device_id"));
            devices.entry(id).or_default().load(net);
        }
        devices
            .into_values()
            .map(|device| device.memory)
            .max_by_key(Self::total)
            .unwrap_or_default()
    }

    /// All of it.
    pub fn total(&self) -> u64 {
        [self.weights, self.commands, self.working, self.io]
            .into_iter()
            .fold(0, u64::saturating_add)
    }
}

/// A device on which nets are being loaded.
#[derive(Default)]
struct Device<'a> {
    memory: Memory,
    check_codes: HashSet<&'a [u8]>,
    /// Arithmetic commands hold no address of the device's memory, so equal nets share them.
    /// Commands that move data are loaded for each net.
    arithmetic: HashSet<Vec<Span>>,
}

impl<'a> Device<'a> {
    fn load(&mut self, net: &'a Table<Span>) {
        let stages = net.tables("parameter");
        let io = stages.iter().map(|stage| stage.number("io_size")).max();
        self.memory.io = self.memory.io.saturating_add(io.unwrap_or(0));
        for stage in stages {
            self.memory.working = self.memory.working.max(stage.number("ctx_size"));
            for weights in stage.tables("coeff_mem") {
                if self.check_codes.insert(weights.bytes("check_code")) {
                    self.memory.weights += size(weights, "binary_coeff");
                }
            }
            self.memory.commands += size(stage, "binary_ir");
            for groups in commands_by_core(stage) {
                let sum = |field| groups.iter().map(|group| size(group, field)).sum::<u64>();
                let spans = groups.iter().filter_map(|group| group.binary("binary_bdc"));
                if self.arithmetic.insert(spans.copied().collect()) {
                    self.memory.commands += sum("binary_bdc");
                }
                self.memory.commands += sum("binary_gdma");
            }
        }
    }
}

/// The groups of commands that each core runs in a stage.
fn commands_by_core(stage: &Table<Span>) -> Vec<Vec<&Table<Span>>> {
    let mut cores = BTreeMap::<usize, Vec<_>>::new();
    for subnet in stage.tables("sub_net") {
        for (core, commands) in subnet.tables("core_commands").iter().enumerate() {
            cores.entry(core).or_default().extend(commands.tables("gdma_tiu_commands"));
        }
    }
    match cores.is_empty() {
        true => vec![stage.tables("cmd_group").iter().collect()],
        false => cores.into_values().collect(),
    }
}

fn size(table: &Table<Span>, field: &str) -> u64 {
    table.binary(field).map_or(0, |span| span.size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_holds_up_to_its_last_byte() {
        let limit = MemoryLimit(6_000_000_000);
        assert_eq!(limit.miss(6_000_000_000), None);
        assert_eq!(
            limit.miss(6_000_004_000).unwrap(),
            "it needs 6.0 GB of device memory, 4.0 kB above `max_device_memory` = 6.0 GB"
        );
    }
}
