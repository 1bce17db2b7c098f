//! The ops of a module, counted, with where each came from.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

/// Makes torch-mlir-opt print what [`Census::read`] reads: an op a line, and no weights.
pub const PRINT_FLAGS: &[&str] = &[
    "--mlir-print-op-generic",
    "--mlir-print-debuginfo",
    "--mlir-print-local-scope",
    "--mlir-elide-elementsattrs-if-larger=1",
    "--mlir-elide-resource-strings-if-larger=1",
];

/// What a module is called in a job, and so in the locations of a user's MLIR file.
pub const MLIR_FILE: &str = "model.mlir";

/// In an op's origin, what stands between an ONNX node and the reason why no rule rewrote it.
const BEFORE_CAUSE: &str = ", as ";

const MAX_ROWS: usize = 16;
const MAX_ORIGINS: usize = 3;

/// Ops that are left only because they feed or follow one that is really at fault.
const BYSTANDERS: &[&str] = &["torch_c.", "torch.constant.", "torch.prim.List", "torch.vtensor."];

/// For each op's name, the origin of each use. A `torch.operator` is named with what it stands for.
#[derive(Debug, Default)]
pub struct Census {
    ops: BTreeMap<String, Vec<Option<String>>>,
    /// Whether a tensor can be changed in place, as TorchScript's can.
    pub has_mutable_tensors: bool,
}

impl Census {
    pub fn read(text: &str) -> Self {
        let has_mutable_tensors = text.contains("!torch.tensor");
        let mut census = Self { has_mutable_tensors, ..Self::default() };
        let mut open = Vec::new();
        for line in text.lines().map(str::trim) {
            // An op with regions has its location on the line that closes them.
            let name = if line.starts_with("})") { open.pop() } else { op_name(line) };
            match name {
                Some(name) if line.ends_with("({") => open.push(name),
                Some(name) => census.ops.entry(name).or_default().push(origin(line)),
                None => {}
            }
        }
        census
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.ops.keys().map(String::as_str)
    }

    pub fn has(&self, prefix: &str) -> bool {
        self.names().any(|name| name.starts_with(prefix))
    }

    /// Only the uses that `keep` accepts, given the op's name and its origin.
    pub fn only(&self, keep: impl Fn(&str, Option<&str>) -> bool) -> Self {
        let mut ops = self.ops.clone();
        ops.retain(|name, origins| {
            origins.retain(|origin| keep(name, origin.as_deref()));
            !origins.is_empty()
        });
        Self { ops, ..*self }
    }

    /// A line for each ONNX node that these ops come from, if the import has said why it left it.
    pub fn causes(&self) -> Option<String> {
        let origins = self.ops.values().flatten().flatten();
        let causes: BTreeSet<_> = origins.filter_map(|at| at.rsplit_once(BEFORE_CAUSE)).collect();
        let lines = causes.iter().take(MAX_ROWS).map(|(node, why)| format!("\n    {node}: {why}"));
        (!causes.is_empty()).then(|| lines.collect())
    }

    /// A table for people, unless there are no ops. `model` is the user's name for the file.
    pub fn table(&self, model: &str) -> Option<String> {
        let is_bystander = |name: &str| BYSTANDERS.iter().any(|start| name.starts_with(start));
        let mut rows: Vec<_> = self.ops.iter().collect();
        rows.sort_by_key(|(name, uses)| (is_bystander(name), usize::MAX - uses.len()));
        let width = rows.iter().take(MAX_ROWS).map(|(name, _)| name.len()).max()?;
        let mut table = String::new();
        for (name, uses) in rows.iter().take(MAX_ROWS) {
            let mut origins: Vec<_> = uses.iter().flatten().map(String::as_str).collect();
            origins.dedup();
            let mut from = origins[..origins.len().min(MAX_ORIGINS)].join(", ");
            if origins.len() > MAX_ORIGINS {
                let _ = write!(from, " and {} more", origins.len() - MAX_ORIGINS);
            }
            let from = from.replace(&format!("{MLIR_FILE}:"), &format!("{model}:"));
            let word = if from.is_empty() { "" } else { "from " };
            let row = format!("\n{:>5} x {name:width$}  {word}{from}", uses.len());
            table += row.trim_end();
        }
        if rows.len() > MAX_ROWS {
            let _ = write!(table, "\n        and {} other kinds", rows.len() - MAX_ROWS);
        }
        Some(table)
    }
}

/// Whether the op belongs to the `torch` or the `torch_c` dialect.
pub fn is_torch(name: &str) -> bool {
    name.starts_with("torch.") || name.starts_with("torch_c.")
}

fn op_name(line: &str) -> Option<String> {
    let line = if line.starts_with('%') { line.split_once(" = ")?.1 } else { line };
    let (name, rest) = line.strip_prefix('"')?.split_once('"')?;
    if name != "torch.operator" {
        return Some(name.to_owned());
    }
    Some(format!("{name} \"{}\"", rest.split_once("name = \"")?.1.split_once('"')?.0))
}

/// The first name or place in the line's location, which may be fused or a call site.
fn origin(line: &str) -> Option<String> {
    let location = line.split_once(" loc(")?.1;
    let (name, rest) = location.split_once('"')?.1.split_once('"')?;
    let place = rest.split(|c: char| c != ':' && !c.is_ascii_digit()).next().unwrap_or_default();
    (!name.is_empty()).then(|| format!("{name}{place}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ops_are_counted_with_their_origins_and_the_culprits_come_first() {
        let census = Census::read(
            r#""builtin.module"() ({
              ^bb0(%arg0: i64 loc("x")):
                %0 = "torch_c.from_i64"(%arg0) : (i64) -> !torch.int loc(unknown)
                %1:2 = "torch.operator"(%0) <{name = "onnx.If"}> ({
                  %2 = "torch.aten.neg"(%0) : () -> () loc("model.mlir":3:5)
                  %3 = "torch.aten.neg"(%0) : () -> () loc(fused["Neg node a", "b"])
                }) : () -> () loc("If node #0")
            }) : () -> () loc(unknown)"#,
        );
        let table = census.only(|name, _| is_torch(name)).table("net.mlir");
        let expected = "
    2 x torch.aten.neg            from net.mlir:3:5, Neg node a
    1 x torch.operator \"onnx.If\"  from If node #0
    1 x torch_c.from_i64";
        assert_eq!(table.as_deref(), Some(expected));
    }
}
