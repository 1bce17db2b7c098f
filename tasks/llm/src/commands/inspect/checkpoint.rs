//! A checkpoint's family, sizes and tensors, and the pieces that it would be built as.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::Result;
use mlkiln_cache::Size;
use mlkiln_plan::commands::Host;
use serde_json::{Value, json};

use crate::commands::flags::Keys;
use crate::converters::Converter;
use crate::gguf::Gguf;
use crate::location::Location;
use crate::route::obstacle;
use crate::summary::Summary;

/// The most layers whose blocks are listed. It is far above the deepest real model.
const MAX_LAYERS: u64 = 4096;

fn row(host: &dyn Host, label: &str, value: impl Display) {
    host.answer(&format_args!("{label:14}{value}"));
}

pub fn show(host: &dyn Host, model: &str, json: bool) -> Result<()> {
    let mut keys = Keys::default();
    keys.set_default("model", model);
    keys.set_default("seq_length", 1);
    let project = keys.project(host, "model")?;
    let planner = project.planner();
    let location = Location::find(planner, &planner.file().targets()[0].settings, model)?;
    let summary = Summary::read(planner, &location, model)?;

    // Of a model on the hub, no weights are downloaded.
    let mut tensors = BTreeMap::<String, [u64; 2]>::new();
    let mut why_bridged = summary.obstacle();
    let mut note = |dtype: String, bytes: u64| {
        let [count, size] = tensors.entry(dtype).or_default();
        (*count, *size) = (*count + 1, *size + bytes);
    };
    if let Location::Gguf(path) = &location {
        let gguf = Gguf::open(path, planner.files())?;
        gguf.tensors.into_iter().for_each(|tensor| note(tensor.dtype, tensor.source.size()));
        why_bridged = obstacle(None);
    } else if let Location::Folder(_) = location
        && let Some(checkpoint) = location.open(planner, model)?
    {
        checkpoint.tensors.values().for_each(|t| note(t.dtype.to_string(), t.source.size()));
        why_bridged = obstacle(Some(&checkpoint));
    }

    let converter = Converter::find(&summary.family);
    let frontend = converter.map(|_| if why_bridged.is_some() { "upstream" } else { "native" });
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
        return host.answer_json(&all);
    }

    row(host, "family", &summary.family);
    match (converter, why_bridged) {
        (None, _) => row(host, "front end", "none: tpu_mlir cannot convert this family"),
        (Some(_), None) => row(host, "front end", "native"),
        (Some(converter), Some(why_bridged)) => row(
            host,
            "front end",
            format_args!("bridged to upstream's {}, for {why_bridged}", converter.class),
        ),
    }
    summary.dtype.iter().for_each(|dtype| row(host, "dtype", dtype));
    let quantisation = summary.quantisation.as_ref().map(|stated| {
        let bits = stated.bits.map(|bits| format!(", {bits} bits"));
        let groups = stated.group_size.map(|size| format!(", groups of {size}"));
        format!("{}{}{}", stated.method, bits.unwrap_or_default(), groups.unwrap_or_default())
    });
    row(
        host,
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
        size.iter().for_each(|size| row(host, label, size));
    }
    for (index, (dtype, [number, bytes])) in tensors.iter().enumerate() {
        row(
            host,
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
        row(host, "pieces", format_args!("{total}: {}", pieces.join(", ")));
    }
    Ok(())
}
