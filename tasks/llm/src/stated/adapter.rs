//! The keys of adapter_config.json, as PEFT 0.21 and 0.22 write them.

use anyhow::{Result, anyhow};
use mlkiln_checkpoint::adapter::HOW_TO_MERGE;
use serde_json::{Map, Value};

use super::table::Table;
use super::table::Treatment::{CarriedOut, Harmless, Only, Refused};

const ADAPTER: Table = Table {
    rows: &[
        (
            CarriedOut,
            "r lora_alpha use_rslora rank_pattern alpha_pattern target_modules exclude_modules
             layers_to_transform layers_pattern modules_to_save bias use_dora ensure_weight_tying",
        ),
        // Where it comes from, and how it was trained. PEFT ignores `fan_in_fan_out` for these families.
        (
            Harmless,
            "base_model_name_or_path revision auto_mapping peft_version inference_mode lora_dropout
             fan_in_fan_out megatron_core runtime_config qalora_group_size loftq_config eva_config
             corda_config astra_config lora_ga_config",
        ),
        (Only(&["LORA"]), "peft_type"),
        (Only(&["CAUSAL_LM"]), "task_type"),
        // The other ways, such as PiSSA, OLoRA and LoftQ, change the model before the adapter is added.
        (Only(&["true", "false", "gaussian", "eva", "orthogonal"]), "init_lora_weights"),
        (
            Refused("only a LoRA that changes matrices is merged"),
            "lora_bias trainable_token_indices layer_replication target_parameters megatron_config
             use_qalora use_bdlora velora_config monteclora_config kasa_config",
        ),
        (
            Refused("it changes the model only for some tokens, which no weights can"),
            "alora_invocation_tokens arrow_config",
        ),
    ],
    is_unknown_refused: |_| true,
};

/// Checks adapter_config.json.
pub fn check(stated: &Map<String, Value>) -> Result<()> {
    ADAPTER.check(stated).map_err(|error| anyhow!("{error}\nif PEFT can, {HOW_TO_MERGE}"))
}
