//! A model with the command line that converts it, and what every run of the converter is keyed on.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use mlkiln_cache::{Digest, Store};
use mlkiln_graph::{Node, Run};

use super::model::Model;
use super::server::{Reply, Request, Server};
use crate::options::{Options, Strategy};

/// Starts the label of a tensor among a node's inputs.
const TENSOR: &str = "tensor ";

/// One use of `llm_convert.py`.
pub struct Conversion {
    pub model: Arc<Model>,
    server: Arc<Server>,
    store: Store,
    /// The long flags without their dashes. A switch has no value.
    flags: Vec<(&'static str, Option<String>)>,
    trust_remote_code: bool,
}

impl Conversion {
    pub fn new(server: Arc<Server>, store: Store, model: Model, options: &Options) -> Self {
        Self {
            model: Arc::new(model),
            server,
            store,
            flags: flags(options),
            trust_remote_code: options.trust_remote_code,
        }
    }

    /// A node that runs the converter. It is keyed on all that the converter is given, but for the
    /// values of the tensors: its work reports those that were read with [`note_reads`].
    pub fn node(&self, id: String, kind: &'static str) -> Node {
        let model = self.model.clone();
        let mut node = Node::new(id, kind, crate::logic::BRIDGE)
            .setting("trust_remote_code", self.trust_remote_code)
            .digest("mlkiln's Python", Server::scripts())
            .digest("the names and shapes of the tensors", model.shapes);
        if let Some(stated) = &model.quantization {
            node = node.digest("the quantiser's settings", Digest::of(stated.to_string()));
        }
        for (name, value) in &self.flags {
            node = node.setting(*name, value.as_deref().unwrap_or("true"));
        }
        for tool in self.server.tools() {
            node = node.tool(tool);
        }
        for (label, file) in &model.common_inputs {
            node = node.source(label.as_str(), file);
        }
        node.discovers(move |label| {
            Ok(label.strip_prefix(TENSOR).and_then(|name| model.tensors.get(name).cloned()))
        })
    }

    /// Runs the generator of `group`, or the survey if there is none.
    pub fn ask(&self, group: Option<&str>, deadline: Option<Instant>) -> Result<Reply> {
        let mut arguments = self.model.arguments(&self.store)?;
        arguments.extend(self.flags.iter().map(|(name, value)| match value {
            Some(value) => format!("--{name}={value}"),
            None => format!("--{name}"),
        }));
        let trust_remote_code = self.trust_remote_code;
        self.server.ask(&Request { arguments: &arguments, trust_remote_code, group, deadline })
    }
}

/// Keys the result of a [`Conversion::node`] on the values of these tensors.
pub fn note_reads(run: &mut Run, tensors: &[String]) -> Result<()> {
    tensors.iter().try_for_each(|name| run.depend_on(&format!("{TENSOR}{name}")).map(drop))
}

/// The flags of `llm_convert.py` for `options`, without the model and the output folder.
fn flags(options: &Options) -> Vec<(&'static str, Option<String>)> {
    let pipeline = options.distribute_strategy == Strategy::Pipeline;
    // With a history, upstream derives the length of a prompt and refuses to be told it.
    let prompt = if options.use_history_kv { 0 } else { options.max_input_length };
    let mut values = vec![
        ("seq_length", options.seq_length.to_string()),
        ("q_group_size", options.q_group_size.to_string()),
        ("chip", options.chip.to_string()),
        ("num_core", options.num_core.to_string()),
        ("num_device", options.num_device.to_string()),
        ("distribute_strategy", if pipeline { "pp" } else { "tp" }.to_owned()),
        ("max_input_length", prompt.to_string()),
        ("chunk_length", options.chunk_length.to_string()),
        ("lora_max_rank", options.lora_max_rank.to_string()),
        ("audio_length", options.audio_length.to_string()),
    ];
    values.extend(options.quantize.map(|mode| ("quantize", mode.to_string())));
    values.extend(
        options.max_pixels.map(|[width, height]| ("max_pixels", format!("{width},{height}"))),
    );
    let switches = [
        ("symmetric", options.symmetric),
        ("dynamic", options.dynamic),
        ("use_history_kv", options.use_history_kv),
        ("do_sample", options.do_sample),
        ("embedding_disk", options.embedding_disk),
    ];
    let switches = switches.into_iter().filter(|(_, is_on)| *is_on).map(|(name, _)| (name, None));
    values.into_iter().map(|(name, value)| (name, Some(value))).chain(switches).collect()
}
