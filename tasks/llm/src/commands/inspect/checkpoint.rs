//! A checkpoint's family, sizes and tensors, and the pieces that it would be built as.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::{Result, bail};
use mlkiln_cache::Size;
use mlkiln_plan::commands::{Host, Project};
use mlkiln_plan::{Problem, Target};
use serde::Serialize;

use super::adapter::Adaptation;
use crate::commands::flags::{self, Keys};
use crate::converters::Converter;
use crate::location::Finder;
use crate::plan;
use crate::reader::{Opened, Read, Stored};
use crate::summary::Summary;

/// The most layers whose blocks are listed. It is far above the deepest real model.
const MAX_LAYERS: u64 = 4096;

/// How many tensors have one type, and their size together.
#[derive(Default, Serialize)]
struct Total {
    count: u64,
    bytes: u64,
}

fn tensors_by_type(stored: &Stored) -> BTreeMap<String, Total> {
    let mut totals = BTreeMap::<_, Total>::new();
    let mut add = |dtype: String, bytes: u64| {
        let total = totals.entry(dtype).or_default();
        total.count += 1;
        total.bytes += bytes;
    };
    match stored {
        Stored::Gguf(gguf) => (gguf.header.tensors.iter().zip(&gguf.tensors))
            .for_each(|(tensor, (source, _))| add(tensor.dtype.clone(), source.size())),
        Stored::Folder(checkpoint) => (checkpoint.tensors.values())
            .for_each(|tensor| add(tensor.dtype.to_string(), tensor.source.size())),
    }
    totals
}

fn row(host: &dyn Host, label: &str, value: impl Display) {
    host.answer(&format_args!("{label:14}{value}"));
}

/// Shows the model that is written as `model`, and then fails if no settings would build it.
pub fn show_model(host: &dyn Host, model: &str, json: bool) -> Result<()> {
    let mut keys = Keys::default();
    keys.set_default("model", model);
    keys.set_default("seq_length", 1);
    let project = keys.project(host, "model")?;
    let opened = Opened::new(flags::finder(&*project), false)?;
    let summary = opened.summary()?;
    show(host, &opened, &summary, None, json)?;
    keys.complete(&opened, &summary);
    keys.set_default("runtime", "own");
    // Whole rows fit any matrix that is still to be quantised.
    let has_blocks = matches!(&opened.stored, Stored::Gguf(gguf) if gguf.is_quantised());
    if summary.quantisation.is_none() && !has_blocks {
        keys.set_default("q_group_size", 0);
    }
    plan::check(flags::finder(&*keys.project(host, "model")?), &opened).map(drop)
}

/// Shows the model of the target at `index` with its adapter, and then fails if the target would not
/// be built.
pub fn show_target(host: &dyn Host, project: &dyn Project, index: usize, json: bool) -> Result<()> {
    let planner = project.planner();
    let Target { kind, settings, .. } = &planner.file().targets()[index];
    if kind.name != "llm" {
        let problem =
            Problem::new(format_args!("`{}` is a [{}] target", settings.name(), kind.name));
        bail!(problem.help("name an [llm] target, or a file"));
    }
    let finder = Finder { planner, settings };
    let opened = Opened::new(finder, false)?;
    let checked = plan::check(finder, &opened);
    let adapted = match &checked {
        Ok(Read::Native(checkpoint)) if opened.has_tensors => Some(&**checkpoint),
        _ => None,
    };
    let mut summary = opened.summary()?;
    if let Some(model) = adapted {
        // An adapter may add tokens.
        summary.vocab = Summary::of_config(&model.config)?.vocab;
    }
    // An adapter that cannot be found has failed the check.
    let adapter = finder.find("adapter").ok().flatten();
    show(host, &opened, &summary, adapter.map(|it| Adaptation::of(it, adapted)), json)?;
    checked.map(drop)
}

/// Shows a model. Of one on the hub, no weights have been downloaded.
fn show(
    host: &dyn Host,
    opened: &Opened,
    summary: &Summary,
    adapter: Option<Adaptation>,
    json: bool,
) -> Result<()> {
    let tensors = tensors_by_type(&opened.stored);
    let why_bridged = opened.obstacle();
    let converter = Converter::find(&summary.family);
    let frontend = converter.map(|_| if why_bridged.is_some() { "upstream" } else { "native" });
    let mode = summary.suggested_mode(matches!(opened.stored, Stored::Gguf(_)));
    let mut pieces = converter.map_or(Vec::new(), |converter| {
        [converter.towers, &["embedding", "embedding_cache", "lm_head"]].concat()
    });
    let layers =
        summary.layers.filter(|&layers| converter.is_some() && layers <= MAX_LAYERS).unwrap_or(0);
    if json {
        let blocks =
            (0..layers).flat_map(|at| [format!("block_{at}"), format!("block_cache_{at}")]);
        let mut all = serde_json::to_value(summary)?;
        all["frontend"] = frontend.into();
        all["converter"] = converter.map(|converter| converter.class).into();
        all["suggested_quantize"] = mode.into();
        all["adapter"] = serde_json::to_value(adapter)?;
        all["tensors"] = serde_json::to_value(tensors)?;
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
    adapter.iter().for_each(|adapter| row(host, "adapter", adapter));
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
    let Summary { hidden, vocab, context, .. } = *summary;
    for (label, size) in [
        ("layers", summary.layers),
        ("hidden size", hidden),
        ("vocabulary", vocab),
        ("context", context),
    ] {
        size.iter().for_each(|size| row(host, label, size));
    }
    for (index, (dtype, Total { count, bytes })) in tensors.iter().enumerate() {
        row(
            host,
            if index == 0 { "tensors" } else { "" },
            format_args!("{count} of {dtype}, {}", Size(*bytes)),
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
