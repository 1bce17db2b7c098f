//! `--dry_run`: prints what `llm_convert.py` prints, for the scripts that read it.

use std::path::Path;

use anyhow::Result;
use mlkiln_plan::commands::Host;
use mlkiln_plan::{Planner, Settings};

use crate::location::Finder;
use crate::options::Options;
use crate::plan;
use crate::reader::Opened;
use crate::route::converter_for;

pub fn print(
    host: &dyn Host,
    planner: &Planner,
    settings: &Settings,
    options: &Options,
    out_dir: &Path,
) -> Result<()> {
    let finder = Finder { planner, settings };
    let opened = Opened::new(finder, false)?;
    plan::check(finder, &opened)?;
    let family = opened.summary()?.family;
    let converter = converter_for(settings, &family, options.max_pixels)?;
    let [width, height] = options.max_pixels.unwrap_or(converter.max_pixels);
    let text = |key| settings.text(key).unwrap_or_default().to_owned();
    let number = |key| settings.integer(key).unwrap_or_default().to_string();
    let truth = |value: bool| if value { "True" } else { "False" }.to_owned();
    let prompt = if options.use_history_kv {
        options.chunk_length.to_string()
    } else {
        number("max_input_length")
    };
    host.answer(&"=== llm_convert dry-run ===");
    for (name, value) in [
        ("model_path", options.model.clone()),
        ("model_type", family),
        ("out_dir", out_dir.display().to_string()),
        ("chip", options.chip.to_string()),
        ("quantize", text("quantize")),
        ("seq_length", number("seq_length")),
        ("max_input_length", prompt),
        ("max_shape", format!("[{width}, {height}]")),
        ("max_pixels", (width * height).to_string()),
        ("num_device", number("num_device")),
        ("distribute_strategy", text("distribute_strategy")),
        ("num_core", number("num_core")),
        ("batch", number("batch")),
        ("dynamic", truth(options.dynamic || converter.always_dynamic)),
        ("embedding_disk", truth(options.embedding_disk)),
        ("do_sample", truth(options.do_sample)),
        ("use_history_kv", truth(options.use_history_kv)),
        ("lora_max_rank", number("lora_max_rank")),
        ("symmetric", truth(options.symmetric)),
    ] {
        host.answer(&format_args!("  {name:22} = {value}"));
    }
    host.answer(&format_args!("  converter             = llm.{0}.{0}", converter.class));
    Ok(())
}
