//! The Rust front end's nodes: one module per piece, keyed on the tensors of that piece alone.

use std::borrow::Cow;
use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use mlkiln_cache::{Digest, TreePath};
use mlkiln_checkpoint::shards;
use mlkiln_graph::{Estimate, Graph, Input, Node, NodeRef};
use mlkiln_plan::{Planner, Settings};
use mlkiln_tpu::Quantize;

use crate::assemble::{MLIR, Member, layer_of};
use crate::checkpoint::{Checkpoint, Dtype, Tensor};
use crate::contract::{Contract, Sizes};
use crate::native::calibration::Calibration;
use crate::native::config::Config;
use crate::native::family::{Design, Family};
use crate::native::language::language_settings;
use crate::native::nets::{CORNERS, Model, Net};
use crate::native::pieces::Piece;
use crate::native::values::{Tables, Values};
use crate::native::{biases, blocks, names};
use crate::options::Options;
use crate::unread::is_copy;

/// A model as the Rust front end has planned it.
pub struct Converted {
    pub members: Vec<Member>,
    /// The mode of the blocks that `quantize_pieces` does not name.
    pub quantize: Quantize,
    pub contract: Contract,
    /// What `config/embedding.bin` is made of, and its type.
    pub embedding: Option<(Tensor, Dtype)>,
}

/// Why the Rust front end cannot convert a checkpoint, if upstream's converters might.
pub fn obstacle(checkpoint: &Checkpoint) -> Option<String> {
    let language = language_settings(&checkpoint.config);
    let method =
        language.get("quantization_config").and_then(|config| config["quant_method"].as_str());
    let files = &checkpoint.file_names;
    let has_shards = files.iter().any(|file| file == shards::SINGLE || shards::is_numbered(file));
    let pickled =
        checkpoint.tensors.is_empty() && !has_shards && !shards::pickles(files).is_empty();
    let is_packed_tower = |name: &String| {
        names::is_of_tower(name) && (name.ends_with(".qweight") || name.ends_with(".weight_packed"))
    };
    match checkpoint.model_type() {
        Some(family) if Family::find(family).is_none() => Some(format!("model_type {family:?}")),
        _ if method == Some("fp8") => Some("fp8 weights".to_owned()),
        _ if checkpoint.tensors.keys().any(is_packed_tower) => {
            Some("a quantised vision tower".to_owned())
        }
        _ if pickled => Some("weights in .bin files".to_owned()),
        _ => None,
    }
}

/// Checks the whole checkpoint, and adds `TARGET/PIECE:mlir` for each piece.
pub fn convert(
    planner: &Planner,
    settings: &Settings,
    options: &Options,
    checkpoint: &Checkpoint,
) -> Result<Converted> {
    let (mut config, quantize) = read_config(settings, options, checkpoint)?;
    let checkpoint = &*prepared(checkpoint, &mut config, options, quantize)?;
    let model = Model { checkpoint, config: &config, options };
    let pieces = model.pieces(quantize)?;
    for block in pieces.iter().filter(|piece| layer_of(&piece.name).is_some()) {
        check_split(settings, &config, options, block.deploy.quantize)?;
    }
    let half = if quantize.half() == Some(Quantize::Bf16) { Dtype::BF16 } else { Dtype::F16 };
    let embedding = options.embedding_disk.then(|| model.embedding_table()).transpose()?;
    check_all_read(model, &pieces)?;
    if let Some(note) = blocks::describe_quantised_again(&pieces) {
        mlkiln_exec::warn(format_args!("{}: {note}", settings.name()));
    }
    if pieces
        .iter()
        .flat_map(|piece| &piece.net.weights)
        .any(|weight| matches!(weight.values, Values::Order(_)))
    {
        mlkiln_exec::warn(format_args!(
            "{}: the checkpoint is act-order, so its blocks sort their inputs as they run; one quantised with \
             desc_act = false needs no such step",
            settings.name()
        ));
    }

    let calibration = Calibration::add(planner, settings, model, &pieces)?;
    let tables = Tables::new(config.rotary.clone());
    let member = |Piece { name, mut net, deploy, shares_weights, stage_of }| {
        let tables = net.own_rotary.take().map_or_else(|| tables.clone(), Tables::new);
        let mlir = add_mlir(
            planner.graph(),
            format!("{}/{name}:mlir", settings.name()),
            &mut net,
            tables.digest,
        );
        // `add` and the heads that pick a token have no weights to link.
        let link = options.link && !net.weights.is_empty() && deploy.quantize != Quantize::F32;
        let weights = net
            .weights
            .into_iter()
            .map(|weight| weight.values.into_weight(&weight.name, &weight.shape, &tables));
        let mlir = Input::Output(mlir, TreePath::new(MLIR)?);
        let piece = mlkiln_tpu::Piece {
            name,
            mlir,
            weights: weights.collect(),
            deploy,
            io_config: None,
            link,
        };
        Ok(Member { calibrated: calibration.of(&piece.name), piece, shares_weights, stage_of })
    };
    Ok(Converted {
        members: pieces.into_iter().map(member).collect::<Result<_>>()?,
        quantize,
        contract: contract(&config, options)?,
        embedding: embedding.map(|tensor| (tensor, half)),
    })
}

/// The nets that the runtime programs expect of such a model.
fn contract(config: &Config, options: &Options) -> Result<Contract> {
    let Config { layers, hidden, vocab, kv_heads, head_dim, .. } = *config;
    let sizes = Sizes { layers, hidden, vocab, attention: Some([kv_heads, head_dim]) };
    let mut contract = Contract::new(options, sizes);
    let Some(tower) = &config.tower else { return Ok(contract) };
    contract.set_position_axes(config.position_axes());
    let patches = tower.patches(options)?;
    let (tokens, mask) = (patches / tower.patches_per_token, vec![1, 1, patches, patches]);
    let mut inputs = vec![vec![patches, tower.patch_width()], vec![patches, 2]];
    match tower.design {
        Design::Qwen2_5 => inputs.extend([mask.clone(), mask, vec![tokens]]),
        Design::Qwen3 => {
            inputs.extend([vec![patches, CORNERS], vec![patches, CORNERS, 1]]);
            inputs.extend((!options.dynamic).then_some(mask));
            let states = vec![options.max_input_length * hidden];
            contract.require("add", vec![states.clone(); 2], vec![states]);
        }
    }
    contract.require("vit", inputs, vec![vec![tokens, hidden]; 1 + tower.tapped_layers().count()]);
    Ok(contract)
}

/// Fails if [`convert`] would.
pub fn check(
    planner: &Planner,
    settings: &Settings,
    options: &Options,
    checkpoint: &Checkpoint,
) -> Result<()> {
    convert(planner, settings, options, checkpoint).map(drop)
}

/// Fails if [`convert`] would before it looks at a tensor.
pub fn check_settings(
    settings: &Settings,
    options: &Options,
    checkpoint: &Checkpoint,
) -> Result<()> {
    read_config(settings, options, checkpoint).map(drop)
}

/// The model's architecture, and the mode of its blocks.
fn read_config(
    settings: &Settings,
    options: &Options,
    checkpoint: &Checkpoint,
) -> Result<(Config, Quantize)> {
    let config = Config::read(&checkpoint.config, options.seq_length);
    let config = config.with_context(|| format!("cannot use {}", checkpoint.config_name()))?;
    let model = Model { checkpoint, config: &config, options };
    let quantize = model.quantize().map_err(|error| settings.problem("quantize", error))?;
    options.check_mode(settings, &quantize.to_string())?;
    if let Some(tower) = &config.tower {
        tower.patches(options).map_err(|error| settings.problem("max_pixels", error))?;
        if options.devices_per_net() > 1 && !options.only_mlir {
            let message = "the compiler crashes when it puts a vision tower on several devices";
            let help = "use distribute_strategy = \"pp\" with at least 3 devices, or one device";
            bail!(settings.problem("num_device", message).help(help));
        }
    }
    Ok((config, quantize))
}

/// The checkpoint with just the tensors that the nets are to find, under the names that they ask for.
fn prepared<'a>(
    stored: &'a Checkpoint,
    config: &mut Config,
    options: &Options,
    mode: Quantize,
) -> Result<Cow<'a, Checkpoint>> {
    let mut checkpoint = names::standardised(stored, config.family);
    let stray = biases::stray_biases(&checkpoint, config.family);
    options.allow_unread.check(&stored.name, stray.iter().map(String::as_str))?;
    for bias in stray {
        checkpoint.to_mut().tensors.remove(&bias);
    }
    if stored.is_gguf {
        config.moved =
            blocks::move_matrices(checkpoint.to_mut(), config.family, mode, options.chip);
    }
    Ok(checkpoint)
}

/// Each device gets whole bytes of the keys' and values' matrices, and a byte has two 4-bit codes.
fn check_split(
    settings: &Settings,
    config: &Config,
    options: &Options,
    quantize: Quantize,
) -> Result<()> {
    let (width, devices) = (config.kv_heads * config.head_dim, options.devices_per_net());
    if quantize.weight_bits() == Some(4) && !width.is_multiple_of(2 * u64::from(devices)) {
        let message = format_args!(
            "{quantize} cannot split the {width} values of a token's keys over {devices} devices"
        );
        bail!(
            settings
                .problem("num_device", message)
                .help(format_args!("use a divisor of {}", width / 2))
        );
    }
    Ok(())
}

fn check_all_read(model: Model, pieces: &[Piece]) -> Result<()> {
    let Model { checkpoint, config, options } = model;
    let [embedding, lm_head] =
        [config.family.embedding, config.family.lm_head].map(|path| format!("{path}.weight"));
    let mut read: BTreeSet<_> = pieces.iter().flat_map(|piece| piece.net.tensors.keys()).collect();
    read.insert(&embedding);
    read.extend(is_copy(checkpoint, &lm_head, &embedding).then_some(&lm_head));
    let unread = checkpoint.tensors.iter().filter(|(name, _)| !read.contains(name));
    // A vision model's tensors have two spellings, and a user knows the one in the files.
    let names =
        unread.map(|(name, tensor)| if config.tower.is_some() { &*tensor.name } else { name });
    options.allow_unread.check(&checkpoint.name, names)
}

/// The module is keyed on its own text. The settings and tensors are there to explain a rebuild.
fn add_mlir(graph: &Graph, id: String, net: &mut Net, rotary: Digest) -> NodeRef {
    let text = std::mem::take(&mut net.text);
    let mut node = Node::new(id, "llm mlir", crate::logic::NATIVE)
        .digest("the structure of the net", Digest::of(&text));
    for (name, value) in &net.settings {
        node = node.setting(*name, value);
    }
    if net.weights.iter().any(|weight| matches!(weight.values, Values::Cosines)) {
        node = node.digest("the rotary table", rotary);
    }
    for (name, tensor) in &net.tensors {
        node = match tensor.recipe {
            Some(_) => node.digest(format!("tensor {name}"), tensor.digest()),
            None => node.source(format!("tensor {name}"), &tensor.source),
        };
    }
    for name in &net.absent {
        node = node.absent(format!("tensor {name}"));
    }
    let node = node.estimate(Estimate { seconds: 0.001, ..Estimate::default() });
    graph.add(node, move |run| run.output_bytes(MLIR, &text))
}
