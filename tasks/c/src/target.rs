//! The settings of a `[c.NAME]`, read and checked.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use mlkiln_codegen::{Options, Profile, Weights};
use mlkiln_exec::find_program;
use mlkiln_import::{Model, checked_input, cut};
use mlkiln_plan::{Planner, Settings};

use crate::check::{Array, Check, Expected};
use crate::compiler::{default_compiler, read_flags};
use crate::coral::Memories;
use crate::{npy, symbols};

/// What one target asks for.
pub struct Target {
    pub model: Model,
    pub options: Options,
    pub product: Product,
    /// The variant of the Coral NPU. Other profiles do not look at it.
    pub memories: Memories,
    /// The compiler's name or path, as it is written.
    compiler: String,
    /// The user's flags for the compiler.
    pub flags: Vec<String>,
    pub check: Option<Check>,
}

/// What is delivered besides the source: the key `build`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Product {
    SourceOnly,
    Object,
    Library,
    Shared,
    Elf,
}

impl Target {
    pub fn read(planner: &Planner, settings: &Settings) -> Result<Self> {
        let profile = settings.text("profile").and_then(Profile::named).unwrap_or(Profile::Host);
        let product = match settings.text("build") {
            Some("object") => Product::Object,
            Some("library") => Product::Library,
            Some("shared") => Product::Shared,
            Some("elf") => Product::Elf,
            None if profile == Profile::Coral => Product::Elf,
            _ => Product::SourceOnly,
        };
        for (key, needs_coral) in
            [("memory", settings.has("memory")), ("build", product == Product::Elf)]
        {
            if needs_coral && profile != Profile::Coral {
                let value = settings.text(key).unwrap_or_default();
                let message = format!("`{key} = \"{value}\"` is for the Coral NPU");
                bail!(
                    settings.problem(key, message).help("set `profile = \"coral\"`, or remove it")
                );
            }
        }
        if product == Product::Shared && profile == Profile::Coral {
            let problem = settings.problem("build", "the Coral NPU loads no shared library");
            bail!(problem.help("set `build = \"elf\"`, or choose another `profile`"));
        }
        let weights = match settings.text("weights") {
            Some("inline") => Weights::Inline,
            Some("blob") => Weights::Blob,
            _ => Weights::Auto,
        };
        let entry = settings.text("entry").map(Into::into);
        let symbol_prefix = symbols::read_prefix(planner, settings)?;
        let model = cut(planner, settings, Model::find(planner, settings)?)?;
        Ok(Self {
            options: Options {
                entry,
                weights,
                symbol_prefix,
                ..Options::new(settings.name(), profile)
            },
            product,
            memories: Memories::named(settings.text("memory")),
            compiler: settings.text("compiler").unwrap_or(default_compiler(profile)).to_owned(),
            flags: read_flags(planner, settings)?,
            check: read_check(planner, settings, &model)?,
            model,
        })
    }

    /// The path of the compiler, which only a target that compiles needs to have.
    pub fn find_compiler(&self, planner: &Planner, settings: &Settings) -> Result<PathBuf> {
        let name = &self.compiler;
        let path = match name.contains('/') {
            true => Some(planner.path(settings, "compiler", name)?).filter(|path| path.is_file()),
            false => find_program(name),
        };
        if let Some(path) = &path {
            planner.ensure_ordinary(settings, "compiler", name, path)?;
        }
        let is_coral = self.options.profile == Profile::Coral;
        let package = if is_coral { "gcc-riscv64-unknown-elf" } else { "gcc" };
        path.with_context(|| {
            format!(
                "the C compiler `{name}` was not found\non Debian and Ubuntu, run `apt install \
                 {package}`; or name one with `compiler`; `build = \"source\"` without a check \
                 needs none"
            )
        })
    }
}

fn read_check(planner: &Planner, settings: &Settings, model: &Model) -> Result<Option<Check>> {
    let has_reference = model.reference_name().is_some();
    let Some(table) = settings.table("check") else {
        let expected = match has_reference {
            true => Expected::Reference { seed: 0 },
            false => Expected::Files(Vec::new()),
        };
        let is_default = !settings.has("check");
        let is_wanted = if is_default { has_reference } else { settings.flag("check") };
        let check = Check { inputs: Vec::new(), expected, tolerance: None, is_default };
        return Ok(is_wanted.then_some(check));
    };
    let tolerance = table.float("tolerance").filter(|_| table.has("tolerance"));
    if tolerance.is_some_and(|tolerance| !(0.0..f64::INFINITY).contains(&tolerance)) {
        bail!(table.problem("tolerance", "`tolerance` must be finite and not negative"));
    }
    let inputs = read_arrays(planner, &table, "inputs")?;
    let files = read_arrays(planner, &table, "expected")?;
    let seed = table.integer("seed");
    let uses_reference = has_reference && files.is_empty();
    if seed.is_some() && !(uses_reference && inputs.is_empty()) {
        let message =
            "`seed` is for an ONNX model or a .pt2 whose check has no `inputs` or `expected`";
        bail!(table.problem("seed", message).help("remove it"));
    }
    if !uses_reference {
        return Ok(Some(Check {
            inputs,
            expected: Expected::Files(files),
            tolerance,
            is_default: false,
        }));
    }
    if let Some(summary) = model.onnx().and_then(|onnx| onnx.summary())
        && ![0, summary.inputs.len()].contains(&inputs.len())
    {
        let wanted = summary.inputs.len();
        let message = format!("`check` has {} inputs, and the model {wanted}", inputs.len());
        bail!(settings.problem("check", message));
    }
    let expected = Expected::Reference { seed: seed.unwrap_or(0) };
    Ok(Some(Check { inputs, expected, tolerance, is_default: false }))
}

fn read_arrays(planner: &Planner, table: &Settings, key: &str) -> Result<Vec<Array>> {
    let array = |written: &str| {
        let file = checked_input(planner, table, key, written, |ends| {
            if ends.is_large()
                && let Err(error) = npy::read_type(&ends.start, ends.size)
            {
                let message = format!("cannot read {written}: {error:#}");
                bail!(table.item_problem(key, written, message));
            }
            Ok(())
        })?;
        Ok(Array { name: written.to_owned(), file })
    };
    table.texts(key).into_iter().map(array).collect()
}
