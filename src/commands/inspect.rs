//! `mlkiln inspect`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use clap::Args;
use mlkiln_cache::Size;
use mlkiln_llm::{Converter, Gguf, Location, Summary, obstacle};
use mlkiln_tpu::Bmodel;
use mlkiln_tpu::bmodel::{Net, Port, Stage};
use serde_json::{Value, json};

use crate::cli::Global;
use crate::console::{answer, answer_json, count};
use crate::llm_flags::{self, Keys};

/// Far above the deepest model. A config.json that claims more gets no list of blocks.
const MAX_LAYERS: u64 = 4096;

#[derive(Args)]
pub struct Arguments {
    /// A model's folder, a .gguf file, hf:ORG/NAME, or a .bmodel file
    #[arg(value_name = "MODEL")]
    model: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let root = llm_flags::root(global)?;
    let path = root.join(&arguments.model);
    if path.extension().is_some_and(|end| end == "bmodel") && !path.is_dir() {
        show_bmodel(&path, arguments.json)
    } else {
        show_checkpoint(global, &root, &arguments.model, arguments.json)
    }
}

fn row(label: &str, value: impl std::fmt::Display) {
    answer(format_args!("{label:14}{value}"));
}

fn show_checkpoint(global: &Global, root: &Path, model: &str, json: bool) -> Result<()> {
    let mut keys = Keys::default();
    keys.or("model", model);
    keys.or("seq_length", 1);
    let project = keys.project(global, root, "model")?;
    let planner = &project.planner;
    let location = Location::find(planner, &planner.file().targets()[0].settings, model)?;
    let summary = Summary::read(planner, &location, model)?;

    // Of a model on the hub, no weights are downloaded.
    let (mut tensors, mut reason) = (BTreeMap::<String, [u64; 2]>::new(), summary.obstacle());
    let mut note = |dtype: String, bytes: u64| {
        let [count, size] = tensors.entry(dtype).or_default();
        (*count, *size) = (*count + 1, *size + bytes);
    };
    if let Location::Gguf(path) = &location {
        let gguf = Gguf::open(path, planner.files())?;
        gguf.tensors.into_iter().for_each(|tensor| note(tensor.dtype, tensor.source.size()));
        reason = obstacle(None);
    } else if let Location::Folder(_) = location
        && let Some(checkpoint) = location.open(planner, model)?
    {
        checkpoint.tensors.values().for_each(|t| note(t.dtype.to_string(), t.source.size()));
        reason = obstacle(Some(&checkpoint));
    }
    project.remember_digests();

    let converter = Converter::find(&summary.family);
    let frontend = converter.map(|_| if reason.is_some() { "upstream" } else { "native" });
    let mode = summary.suggested_mode(matches!(location, Location::Gguf(_)));
    let mut pieces = converter.map_or(Vec::new(), |converter| {
        [converter.towers, &["embedding", "embedding_cache", "lm_head"]].concat()
    });
    let layers =
        summary.layers.filter(|&layers| converter.is_some() && layers <= MAX_LAYERS).unwrap_or(0);
    if json {
        let blocks =
            (0..layers).flat_map(|at| [format!("block_{at}"), format!("block_cache_{at}")]);
        let types = tensors.iter().map(|(dtype, [count, bytes])| {
            (dtype.clone(), json!({"count": count, "bytes": bytes}))
        });
        let mut all = serde_json::to_value(&summary)?;
        all["frontend"] = frontend.into();
        all["converter"] = converter.map(|converter| converter.class).into();
        all["suggested_quantize"] = mode.into();
        all["tensors"] = Value::Object(types.collect());
        all["pieces"] = pieces.into_iter().map(str::to_owned).chain(blocks).collect();
        return answer_json(&all);
    }

    row("family", &summary.family);
    match (converter, reason) {
        (None, _) => row("front end", "none: tpu_mlir cannot convert this family"),
        (Some(_), None) => row("front end", "native"),
        (Some(converter), Some(reason)) => row(
            "front end",
            format_args!("bridged to upstream's {}, for {reason}", converter.class),
        ),
    }
    summary.dtype.iter().for_each(|dtype| row("dtype", dtype));
    let quantisation = summary.quantisation.as_ref().map(|stated| {
        let bits = stated.bits.map(|bits| format!(", {bits} bits"));
        let groups = stated.group_size.map(|size| format!(", groups of {size}"));
        format!("{}{}{}", stated.method, bits.unwrap_or_default(), groups.unwrap_or_default())
    });
    row(
        "quantisation",
        format_args!(
            "{}; build it with quantize = \"{mode}\"",
            quantisation.as_deref().unwrap_or("none")
        ),
    );
    let Summary { hidden, vocab, context, .. } = summary;
    for (label, size) in [
        ("layers", summary.layers),
        ("hidden size", hidden),
        ("vocabulary", vocab),
        ("context", context),
    ] {
        size.iter().for_each(|size| row(label, size));
    }
    for (index, (dtype, [number, bytes])) in tensors.iter().enumerate() {
        row(
            if index == 0 { "tensors" } else { "" },
            format_args!("{number} of {dtype}, {}", Size(*bytes)),
        );
    }
    let total = pieces.len() as u64 + 2 * layers;
    let blocks = layers
        .checked_sub(1)
        .map(|last| format!("block_0 to block_{last}, block_cache_0 to block_cache_{last}"));
    pieces.extend(blocks.as_deref());
    if total > 0 {
        row("pieces", format_args!("{total}: {}", pieces.join(", ")));
    }
    Ok(())
}

fn show_bmodel(path: &Path, json: bool) -> Result<()> {
    let bmodel = Bmodel::open(path)?;
    let (nets, size) = (bmodel.nets(), fs_err::metadata(path)?.len());
    if json {
        let nets: Vec<_> = nets.iter().map(net_json).collect();
        return answer_json(
            &json!({"chip": bmodel.chip(), "version": bmodel.version(), "bytes": size, "nets": nets}),
        );
    }
    answer(format_args!(
        "{}, {}, {}, format {}",
        bmodel.chip(),
        count(nets.len(), "net"),
        Size(size),
        bmodel.version()
    ));
    for net in &nets {
        for (index, stage) in net.stages.iter().enumerate() {
            let mut notes = vec![if stage.dynamic { "dynamic" } else { "static" }.to_owned()];
            notes.extend((net.stages.len() > 1).then(|| format!("stage {index}")));
            notes.extend(
                net.part_of.as_ref().map(|(whole, device)| format!("{whole} on device {device}")),
            );
            answer(format_args!(
                "\n{} ({}, {} of weights)",
                net.name,
                notes.join(", "),
                Size(stage.weight_bytes)
            ));
            for (side, ports) in [("in", &stage.inputs), ("out", &stage.outputs)] {
                for Port { name, data_type, shape } in ports {
                    answer(format_args!("  {side:4}{name:24} {data_type:9}{shape:?}"));
                }
            }
        }
    }
    Ok(())
}

fn net_json(net: &Net) -> Value {
    let port =
        |port: &Port| json!({"name": port.name, "dtype": port.data_type, "shape": port.shape});
    let stage = |stage: &Stage| {
        let [inputs, outputs] =
            [&stage.inputs, &stage.outputs].map(|ports| ports.iter().map(port).collect::<Value>());
        json!({"dynamic": stage.dynamic, "weight_bytes": stage.weight_bytes, "inputs": inputs, "outputs": outputs})
    };
    let part_of = net.part_of.as_ref().map(|(net, device)| json!({"net": net, "device": device}));
    json!({"name": net.name, "part_of": part_of, "stages": net.stages.iter().map(stage).collect::<Value>()})
}
