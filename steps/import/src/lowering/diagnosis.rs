//! Running passes so that a failure names the ops that are left, and where they came from.

use std::sync::Arc;

use anyhow::{Error, Result, anyhow, bail};
use mlkiln_graph::{NodeRef, Run};

use super::backend::{Backend, Stage};
use super::census::{Census, MLIR_FILE, is_torch};
use super::form::{Form, ONNX_OP};
use super::opt::{TorchMlirOpt, first_error, was_rejected};

const TORCH_ADVICE: &str = "replace it in the model, or fix the model's `input_shapes`";

/// Runs the tool for one model.
#[derive(Clone)]
pub struct ModelRunner {
    pub opt: Arc<TorchMlirOpt>,
    /// The model as Build.toml names it. It is for messages only.
    pub model: String,
}

impl ModelRunner {
    /// Brings the module of `input` to the Torch backend contract, as the node's result.
    pub fn reach_torch_contract(
        &self,
        run: &mut Run<'_>,
        input: NodeRef,
        form: Form,
    ) -> Result<()> {
        let model = &self.model;
        let heading = format!("`{model}` does not meet the Torch backend contract");
        let folder = match self.opt.continue_from(run, input, form.pipeline()) {
            Ok(folder) => folder,
            Err(error) => {
                return Err(self.stopped_at(run, input, &heading, TORCH_ADVICE, error)?);
            }
        };
        let left = self.opt.keep_and_count(run, &folder)?.only(|name, _| name.starts_with(ONNX_OP));
        if let Some(refusal) = self.refused_nodes(&left) {
            return Err(refusal);
        }
        match left.table(model) {
            None => Ok(()),
            Some(table) => bail!(
                "{heading}: these ops are left{table}\n{}",
                TORCH_ADVICE.replace("it in", "them in")
            ),
        }
    }

    /// Fails if the module of `input` draws random numbers, which `backend` would freeze.
    pub fn refuse_random(
        &self,
        run: &mut Run<'_>,
        input: NodeRef,
        backend: &Backend,
    ) -> Result<()> {
        let random = self.opt.census_of(run, input)?.only(|name, _| name == "torch.aten.uniform");
        let Some(table) = random.table(&self.model) else { return Ok(()) };
        bail!(
            "`{}` draws random numbers, which would become constants in {}:{table}\n\
             pass them as an input, or lower to linalg",
            self.model,
            backend.name
        )
    }

    /// Turns the failure of a backend's stage into the list of ops that caused it.
    pub fn explain(
        &self,
        run: &mut Run<'_>,
        input: NodeRef,
        backend: &Backend,
        stage: Stage,
        error: Error,
    ) -> Result<Error> {
        let Backend { name, advice, .. } = backend;
        let heading = format!("`{}` does not meet the {name} backend contract", self.model);
        if stage == Stage::Convert || !was_rejected(&error) {
            return self.stopped_at(run, input, &heading, advice, error);
        }
        let left = self.opt.census_of(run, input)?.only(|name, _| is_torch(name));
        if let Some(refusal) = self.refused_nodes(&left) {
            return Ok(refusal);
        }
        let Some(table) = left.table(&self.model) else {
            return self.stopped_at(run, input, &heading, advice, error);
        };
        let advice = match left.has("torch_c.get_next_seed") {
            true => "only linalg can hold a random seed, which it keeps in an ml_program global",
            false => advice,
        };
        let before = Stage::ALL[stage as usize - 1];
        Ok(anyhow!(
            "{heading}: these ops are left{table}\n{advice}\n\
             a [lower] target with `until = \"{before}\"` gives this IR"
        ))
    }

    /// The refusal that names the ONNX nodes which the ops `left` come from, each with its cause.
    fn refused_nodes(&self, left: &Census) -> Option<Error> {
        let nodes = left.causes()?;
        Some(anyhow!(
            "`{}` has nodes that cannot be lowered:{nodes}\n\
             replace them in the model; [c] can also cut them off with `output_names`, or make an \
             input that they depend on a constant with `fixed_inputs`",
            self.model
        ))
    }

    /// For a pass that stops at the first op that it cannot convert: the ops of that origin.
    fn stopped_at(
        &self,
        run: &mut Run<'_>,
        input: NodeRef,
        heading: &str,
        advice: &str,
        error: Error,
    ) -> Result<Error> {
        let Some((place, words)) = first_error(run)?.filter(|_| was_rejected(&error)) else {
            return Ok(error.context(format!("torch-mlir failed on `{}`", self.model)));
        };
        let op = words
            .strip_prefix("failed to legalize operation '")
            .and_then(|rest| rest.split_once('\''));
        let at_fault = |name: &str, origin: Option<&str>| match op {
            Some(("torch.operator", _)) => {
                name.starts_with("torch.operator") && origin == Some(&place)
            }
            Some((op, _)) => name == op,
            None => false,
        };
        let census = self.opt.census_of(run, input)?;
        if let Some(refusal) = self.refused_nodes(&census.only(|_, origin| origin == Some(&place)))
        {
            return Ok(refusal);
        }
        let table = census.only(at_fault).table(&self.model);
        let place = place.replace(&format!("{MLIR_FILE}:"), &format!("{}:", self.model));
        Ok(match table {
            Some(table) => anyhow!(
                "{heading}: the conversion stopped at {place}, and these ops are left{table}\n{advice}"
            ),
            None => anyhow!("{heading}: at {place}: {:.300}\n{advice}", words),
        })
    }
}
