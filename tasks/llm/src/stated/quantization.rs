//! The keys of `quantization_config`, as transformers 5.6, GPTQModel 7.7, AutoRound 0.16 and
//! compressed-tensors 0.21 write them.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::table::Table;
use super::table::Treatment::{CarriedOut, Harmless, Only, Refused};

const QUANTIZATION: Table = Table {
    rows: &[
        (
            CarriedOut,
            "quant_method method bits group_size sym zero_point desc_act format checkpoint_format
             version packing_format backend meta dynamic extra_config config_groups sparsity_config
             fmt weight_block_size",
        ),
        // How the values were found.
        (
            Harmless,
            "damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse
             dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs
             module_name_preceding_first_block model_name_or_path model_file_base_name provider
             autoround_version amp iters lr minmax_lr nsamples seqlen train_bs scale_dtype
             enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input low_gpu_mem_usage
             gradient_accumulate_steps quantization_status global_compression_ratio",
        ),
        // Which matrices were left in floats. Their tensors show that.
        (
            Harmless,
            "block_name_to_quantize modules_in_block_to_quantize modules_to_not_convert ignore
             ignored_layers quant_block_list to_quant_block_names supported_types",
        ),
        // Which kernels a GPU runs.
        (
            Harmless,
            "use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length do_fuse
             fuse_max_seq_len modules_to_fuse dequantize",
        ),
        // How activations are rounded for speed. The chips keep them in 16 bits.
        (
            Harmless,
            "activation_scheme kv_cache_scheme act_bits act_data_type act_group_size act_sym
             act_dynamic static_kv_dtype static_kv_granularity static_attention_dtype
             static_attention_granularity",
        ),
        (Only(&["int32"]), "pack_dtype"),
        (Only(&["int"]), "data_type"),
        (
            Refused(
                "the matrices expect their inputs to be transformed first, which the blocks do not \
                 do; use a checkpoint that was quantised without it",
            ),
            "rotation rotation_config rotation_configs transform_config",
        ),
        (Refused(QUANTISED_LM_HEAD), "lm_head"),
        (Refused("the adapter is not merged; use a checkpoint without one"), "adapter"),
        (
            Refused(
                "the weights are in a layout that the chips cannot take; use another checkpoint",
            ),
            "is_marlin_format weight_per_tensor act_per_tensor moe_sparsity_config super_bits
             super_group_size",
        ),
    ],
    is_unknown_refused: |_| true,
};

/// The keys of `weights` in one of compressed-tensors' `config_groups`.
const GROUP_WEIGHTS: Table = Table {
    rows: &[
        (CarriedOut, "num_bits type symmetric group_size actorder"),
        (Harmless, "observer observer_kwargs scale_dtype zp_dtype"),
        (Only(&["group", "channel"]), "strategy"),
        (
            Refused("only stored scales for groups of inputs are; use another checkpoint"),
            "dynamic block_structure sub_block_structure",
        ),
    ],
    is_unknown_refused: |_| true,
};

/// Why a checkpoint whose lm_head is packed cannot be built.
pub const QUANTISED_LM_HEAD: &str =
    "lm_head is quantised, and its piece takes only floats; use a checkpoint that leaves it so";

/// The keys that say how one matrix is packed.
const LAYOUT: &[&str] = &["bits", "group_size", "pack_dtype", "format", "checkpoint_format"];

/// Checks a `quantization_config`.
pub fn check(stated: &Map<String, Value>) -> Result<()> {
    QUANTIZATION.check(stated)?;
    let entries = |key| stated.get(key).and_then(Value::as_object).into_iter().flatten();
    for (name, group) in entries("config_groups") {
        if let Some(weights) = group["weights"].as_object() {
            GROUP_WEIGHTS.check(weights).with_context(|| format!("in the weights of `{name}`"))?;
        }
    }
    for (_, format) in entries("sparsity_config").filter(|entry| entry.0 == "format") {
        ensure!(format == "dense", "`sparsity_config` has the format {format}, not \"dense\"");
    }
    for key in ["dynamic", "extra_config"] {
        for (matrices, own) in entries(key) {
            check_override(stated, own).with_context(|| format!("in `{key}`, for {matrices}"))?;
        }
    }
    Ok(())
}

/// Some matrices may have `own` settings, as long as they are packed like the rest or not at all.
fn check_override(stated: &Map<String, Value>, own: &Value) -> Result<()> {
    let Some(own) = own.as_object() else { return Ok(()) };
    if own.get("bits").and_then(Value::as_f64) >= Some(16.0) {
        return Ok(());
    }
    for (key, value) in own.iter().filter(|(key, _)| LAYOUT.contains(&key.as_str())) {
        ensure!(
            value.is_null() || stated.get(key).is_none_or(|common| common == value),
            "`{key}` is {value}, unlike that of the other matrices; use a checkpoint that packs \
             them all alike"
        );
    }
    QUANTIZATION.check(own)
}
