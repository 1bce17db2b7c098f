//! A template: what the compiler makes of one shape of piece, without the weights.

use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use mlkiln_cache::Digest;
use mlkiln_exec::Workspace;
use mlkiln_graph::{Node, Run};
use serde::{Deserialize, Serialize};

use super::proof::{Coefficients, discover, reproduces};
use super::{Probe, is_probed};
use crate::bmodel::{self, Bmodel, Section, Span};
use crate::compile::{Unit, estimate};
use crate::compiler::{BMODEL, Compiler, IO_CONFIG};
use crate::deploy::file;
use crate::module::{Module, Renumbering};
use crate::tensor::Tensor;

/// A template's outputs besides its bmodel.
pub(crate) const LAYOUT: &str = "layout.json";
pub(crate) const CONSTANTS: &str = "constants";

/// The facts of a `:template` node.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    /// The packer has reproduced the compiler's section. This stands for all that packing reads
    /// besides the values of the weights.
    Proven(Digest),
    /// Why pieces of this shape are compiled.
    Declined(String),
}

/// A piece without its layer number, and without the values of all weights that can be probed.
pub(crate) struct Shape(Unit);

impl Shape {
    /// The shape of `unit`, or why no other piece or checkpoint could share its template.
    pub fn of(unit: &Unit) -> Result<Result<Self, String>> {
        let (module, renumbering) = unit.module.for_first_layer()?;
        if unit.deploy.num_device > 1 {
            return Ok(Err("its weights are split over devices".into()));
        }
        if !module.weights.iter().any(is_probed) {
            return Ok(Err("it has no weights to link".into()));
        }
        let of_a_layer = |name: &str| Renumbering::within(name).is_some();
        if let Some(own) =
            module.weights.iter().find(|weight| !is_probed(weight) && of_a_layer(&weight.name))
        {
            let user = own.uses.first().map_or("", |(operation, _)| operation);
            return Ok(Err(format!(
                "it has a weight of {user}, whose values may decide what the compiler does"
            )));
        }
        // Renumbering keeps the order of names, so the weights of both modules pair up.
        let pair = |(declared, real): (&crate::module::Declared, &Tensor)| Tensor {
            declared: declared.clone(),
            weight: real.weight.clone(),
        };
        let tensors = module.weights.iter().zip(&unit.tensors).map(pair).collect();
        let io_config = unit.io_config.as_ref().map(|config| match &renumbering {
            Some(names) => config.replace(&names.real, &names.first),
            None => config.clone(),
        });
        let shape = Self(Unit { module, tensors, deploy: unit.deploy.clone(), io_config });
        Ok(Ok(Self(shape.with_probes(0))))
    }

    pub fn digest(&self) -> Digest {
        let Unit { module, deploy, io_config, .. } = &self.0;
        let fixed: Vec<_> = self.fixed().map(|tensor| tensor.weight.digest()).collect();
        Digest::of_value("shape", &(&module.text, deploy, io_config, fixed))
    }

    /// Keys a template's node on the shape.
    pub fn declare(&self, node: Node) -> Node {
        let Unit { module, tensors, io_config, .. } = &self.0;
        let mut node = node.digest("MLIR", Digest::of(&module.text));
        if let Some(config) = io_config {
            node = node.digest("addresses of inputs and outputs", Digest::of(config));
        }
        for tensor in self.fixed() {
            node = node.digest(format!("tensor {}", tensor.declared.name), tensor.weight.digest());
        }
        node.estimate(estimate(tensors.iter().map(|tensor| tensor.declared.count() as u64).sum()))
    }

    /// Compiles the shape with probe weights, and keeps the result only if it can be proven.
    pub fn compile(&self, compiler: &Compiler, run: &mut Run) -> Result<()> {
        run.set_method("compiled");
        let verdict = self.prove(compiler, run)?;
        run.set_facts(&verdict)
    }

    fn prove(&self, compiler: &Compiler, run: &mut Run) -> Result<Verdict> {
        let declined = |reason: &str| Ok(Verdict::Declined(reason.into()));
        let (unit, store) = (&self.0, run.store().clone());
        let workspace = compiler.run(run, unit)?;
        let Some((bmodel, span, section)) = open(&workspace, &unit.module)? else {
            return declined("its bmodel is not one net with one section of weights");
        };
        if names_the_layer(&bmodel, span, &section, &unit.module)? {
            return declined("its commands hold the number of the layer");
        }
        let found = match discover(&store, &unit.tensors, &unit.deploy, &section)? {
            Ok(found) => found,
            Err(reason) => return declined(&reason),
        };
        if !reproduces(&store, &unit.tensors, &found, &section)? {
            return declined("the packer does not reproduce this compiler's weights bit for bit");
        }
        if found.has_strangers {
            let other = self.with_probes(1);
            let workspace = compiler.run(run, &other)?;
            let (_, _, section) = open(&workspace, &other.module)?
                .context("two probes gave bmodels of other forms")?;
            if !reproduces(&store, &other.tensors, &found, &section)? {
                return declined(
                    "the compiler derives a tensor from the weights that the packer does not know",
                );
            }
        }

        let mut root =
            bmodel::import_sections(&store, &bmodel, &workspace.path(file::BMODEL), Some(span))?;
        root.set_coefficients(Section::default(), &[]);
        run.output(BMODEL, bmodel::save(&store, root)?)?;
        run.output_bytes(LAYOUT, serde_json::to_vec(&found.layout)?)?;
        run.output_bytes(CONSTANTS, &found.constants)?;
        if unit.deploy.save_io_alone_config {
            run.keep(&workspace, IO_CONFIG)?;
        }
        let declared = unit
            .module
            .weights
            .iter()
            .map(|weight| (weight.matrix(), weight.dtype, is_probed(weight)));
        let packing = (&found.layout, Digest::of(&found.constants), declared.collect::<Vec<_>>());
        Ok(Verdict::Proven(Digest::of_value("layout", &packing)))
    }

    /// The weights that a template is compiled with as they are.
    fn fixed(&self) -> impl Iterator<Item = &Tensor> {
        self.0.tensors.iter().filter(|tensor| !is_probed(&tensor.declared))
    }

    fn with_probes(&self, round: u32) -> Unit {
        let Unit { module, tensors, deploy, io_config } = &self.0;
        let mut tensors = tensors.clone();
        for (tensor, index) in
            tensors.iter_mut().zip(1..).filter(|(tensor, _)| is_probed(&tensor.declared))
        {
            tensor.weight = Probe::weight(&tensor.declared, round << 24 | index);
        }
        Unit {
            module: module.clone(),
            tensors,
            deploy: deploy.clone(),
            io_config: io_config.clone(),
        }
    }
}

/// The compiled bmodel and its weights, if it has the form that linking can fill in.
fn open(workspace: &Workspace, module: &Module) -> Result<Option<(Bmodel, Span, Coefficients)>> {
    let path = workspace.path(file::BMODEL);
    let bmodel = Bmodel::open(&path)?;
    let [net] = bmodel.root().tables("net") else { return Ok(None) };
    let [stage] = net.tables("parameter") else { return Ok(None) };
    let [weights] = stage.tables("coeff_mem") else { return Ok(None) };
    let Some(&span) = weights.binary("binary_coeff") else { return Ok(None) };
    if net.text("name") != module.name
        || !net.tables("cascade").is_empty()
        || weights.number("encrypt_mode") != 0
    {
        return Ok(None);
    }
    let mut places: Vec<_> = weights
        .tables("location")
        .iter()
        .map(|at| (at.number("offset"), at.number("size")))
        .collect();
    places.sort_unstable();
    places.dedup();
    let section = Coefficients {
        file: fs_err::File::open(path)?,
        start: bmodel.offset(span),
        size: span.size,
        places,
    };
    Ok(Some((bmodel, span, section)))
}

/// Whether a binary section besides the weights holds a name that differs between layers. Linking
/// renames what is in the tables only.
fn names_the_layer(
    bmodel: &Bmodel,
    weights: Span,
    section: &Coefficients,
    module: &Module,
) -> Result<bool> {
    let prefix = module.for_first_layer()?.1.map(|names| names.first);
    let names: Vec<_> =
        prefix.iter().chain(Some(&module.name).filter(|name| name.ends_with('0'))).collect();
    let mut found = false;
    bmodel.root().tables("net")[0].map(&mut |&span| {
        if span != weights {
            let mut bytes = vec![0; span.size as usize];
            section.file.file().read_exact_at(&mut bytes, bmodel.offset(span))?;
            found |= names
                .iter()
                .any(|name| bytes.windows(name.len()).any(|part| part == name.as_bytes()));
        }
        Ok(())
    })?;
    Ok(found)
}
