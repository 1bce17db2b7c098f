//! Which settings would bring a model within `max_device_memory`.

use anyhow::Result;
use mlkiln_cache::Size;
use mlkiln_plan::Settings;
use mlkiln_tpu::Quantize;
use mlkiln_tpu::device::MemoryLimit;

use super::footprint::Footprint;
use super::model::Model;
use crate::native::Config;
use crate::options::Options;

/// A suggested length is a multiple of this.
const LENGTH_STEP: u64 = 32;

/// Says what to change, for a target that misses `limit`.
pub fn what_fits(
    settings: &Settings,
    config: &Config,
    options: &Options,
    limit: MemoryLimit,
) -> Result<String> {
    let search = Search { settings, config, limit };
    let mut ways = Vec::from_iter(search.shorter(options)?);
    let mut smallest = options.clone();
    for mode in smaller_modes(config, options) {
        smallest.quantize = Some(mode);
        if search.fits(&smallest)? {
            ways.push(format!("quantize = \"{mode}\""));
            break;
        }
    }
    if ways.is_empty() {
        let both = smallest.quantize.zip(search.shorter(&smallest)?);
        ways.extend(both.map(|(mode, lengths)| format!("quantize = \"{mode}\" and {lengths}")));
    }
    if ways.is_empty() {
        let shortest = search.with_length(&smallest, LENGTH_STEP.min(options.seq_length));
        let least = Size(search.device_bytes(&shortest)?);
        return Ok(format!(
            "no `seq_length` or `quantize` fits, as it takes at least {least}; \
             try `embedding_disk` or `quantize_pieces` for lm_head, a smaller model, or \
             distribute_strategy = \"pp\""
        ));
    }
    Ok(format!("it would fit with {}", ways.join(", or with ")))
}

/// The modes with fewer bits than the target's, the largest first. A quantised checkpoint has none.
fn smaller_modes(config: &Config, options: &Options) -> Vec<Quantize> {
    let Some(own) = options.quantize.filter(|_| config.packing.is_none()) else { return vec![] };
    let bits = |mode: &Quantize| mode.weight_bits().unwrap_or(16);
    let modes = Quantize::ALL.iter().copied();
    modes.filter(|mode| mode.half() == own.half() && bits(mode) < bits(&own)).collect()
}

struct Search<'a> {
    settings: &'a Settings,
    config: &'a Config,
    limit: MemoryLimit,
}

impl Search<'_> {
    fn device_bytes(&self, options: &Options) -> Result<u64> {
        Ok(Footprint::of(&Model::new(self.config, options)?).memory.total())
    }

    /// The compiled model may take a little more than its estimate, and is held to the limit too.
    /// So a suggestion leaves a hundredth to spare.
    fn fits(&self, options: &Options) -> Result<bool> {
        Ok(self.device_bytes(options)? <= self.limit.0 - self.limit.0 / 100)
    }

    /// The keys to write for the longest `seq_length` that fits, if any does.
    fn shorter(&self, options: &Options) -> Result<Option<String>> {
        let (mut fitting, mut too_long) = (0, options.seq_length.div_ceil(LENGTH_STEP));
        while too_long - fitting > 1 {
            let steps = fitting.midpoint(too_long);
            match self.fits(&self.with_length(options, steps * LENGTH_STEP))? {
                true => fitting = steps,
                false => too_long = steps,
            }
        }
        let found = self.with_length(options, fitting * LENGTH_STEP);
        let mut keys = vec![format!("seq_length = {}", found.seq_length)];
        for (key, value) in
            [("max_input_length", found.max_input_length), ("chunk_length", found.chunk_length)]
        {
            if self.settings.integer(key) > Some(value) {
                keys.push(format!("{key} = {value}"));
            }
        }
        Ok((fitting > 0).then(|| keys.join(" and ")))
    }

    /// `options` with another `seq_length`, and the lengths that depend on it.
    fn with_length(&self, options: &Options, seq_length: u64) -> Options {
        let is_derived = options.use_history_kv && self.settings.integer("chunk_length") <= Some(0);
        let longest_chunk = seq_length / if is_derived { 4 } else { 2 };
        let chunk_length = options.chunk_length.min(longest_chunk);
        let longest_prompt = if options.use_history_kv { chunk_length } else { seq_length };
        let max_input_length = options.max_input_length.min(longest_prompt).max(1);
        Options { seq_length, chunk_length, max_input_length, ..options.clone() }
    }
}
