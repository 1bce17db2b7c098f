//! The nets before and after the blocks: embeddings, lm_head, and the heads that pick a token.

use anyhow::Result;

use super::builder::{Builder, FLOATS, Model, Net};
use crate::checkpoint::Tensor;
use crate::contract::CANDIDATES;
use crate::native::mlir::{Element, NONE};
use crate::native::values::Values;

/// The candidates that `sample_head` keeps whatever `top_p` says.
const ALWAYS_KEPT: u64 = 5;

impl Model<'_> {
    /// Token ids to hidden states.
    pub fn embedding(self, name: &str, tokens: u64) -> Result<Net> {
        let config = self.config;
        let mut net = Builder::new(self, name);
        net.shaped_by("max_input_length", tokens);
        let ids = net.index_input("input_ids", &[1, tokens]);
        let table = net.matrix(config.family.embedding, [config.vocab, config.hidden], false)?;
        let states = net.module.gather(name, &table, &ids);
        Ok(net.finish(&[&states], 0))
    }

    /// The embedding's table, for a runtime that looks tokens up by itself.
    pub fn embedding_table(self) -> Result<Tensor> {
        let name = format!("{}.weight", self.config.family.embedding);
        Builder::new(self, "").tensor(&name, &[self.config.vocab, self.config.hidden], FLOATS)
    }

    /// Adds the embedding's LoRA to its result.
    pub fn embedding_lora(self, name: &str, tokens: u64) -> Net {
        let (config, rank) = (self.config, self.options.lora_max_rank);
        let path = config.family.embedding;
        let mut net = Builder::new(self, name);
        let ids = net.index_input("input_ids", &[1, tokens]);
        let states = net.input("input_states", &[1, tokens, config.hidden]);
        let table = net.lora_weight(&format!("{path}.lora_A.weight"), [config.vocab, rank], 1, 0.0);
        let narrow = net.module.gather(&format!("{name}.lora_A"), &table, &ids);
        let sum = net.lora_up(&narrow, &states, path, name);
        net.finish(&[&sum], 0)
    }

    /// A hidden state to logits, or straight to the likeliest token.
    ///
    /// In 16 bits the matrix lies as the embedding's does, so that a tied model holds it once. The
    /// compiler quantises only the right side of a product, so a `quantized` matrix goes there.
    pub fn lm_head(self, quantized: bool) -> Result<Net> {
        let (config, family) = (self.config, self.config.family);
        let mut net = Builder::new(self, "lm_head");
        let mut state = net.input("hidden_states", &[1, config.hidden]);
        if self.options.devices_per_net() > 1 {
            state = net.norm(&state, family.final_norm, family.final_norm)?;
        }
        let shape = [config.vocab, config.hidden];
        let stored = if config.tied { family.embedding } else { family.lm_head };
        let tensor = net.tensor(&format!("{stored}.weight"), &shape, FLOATS)?;
        let name = format!("{}.weight", family.lm_head);
        let mut result = if quantized {
            let values = Values::Transposed(tensor);
            let matrix = net.weight(&name, &[config.hidden, config.vocab], values, "");
            net.module.op(
                "MatMul",
                family.lm_head,
                &[&state, &matrix, NONE],
                "",
                &[1, config.vocab],
            )
        } else {
            let matrix = net.weight(&name, &shape, Values::Tensor(tensor), "");
            let column = net.module.op(
                "MatMul",
                family.lm_head,
                &[&matrix, &state, NONE],
                "right_transpose = true",
                &[config.vocab, 1],
            );
            let name = format!("{}.reshape", family.lm_head);
            net.module.op("Reshape", &name, &[&column], "", &[1, config.vocab])
        };
        if !self.options.gives_logits() {
            [_, result] = net.module.top_k(["token_value", "token_id"], &[&result], 1);
        }
        Ok(net.finish(&[&result], 0))
    }

    /// Adds lm_head's LoRA to the logits.
    pub fn lm_head_lora(self) -> Net {
        let (config, name) = (self.config, "lm_head_lora");
        let mut net = Builder::new(self, name);
        let state = net.input("input_states", &[1, config.hidden]);
        let logits = net.input("input_logits", &[1, config.vocab]);
        // All zeros could equal the embedding's LoRA, and the two would then share their memory.
        let narrow = net.lora_down(&state, config.family.lm_head, name, 1.0);
        let sum = net.lora_up(&narrow, &logits, config.family.lm_head, name);
        net.finish(&[&sum], 0)
    }

    /// Logits to the likeliest token.
    pub fn greedy_head(self) -> Net {
        let mut net = Builder::new(self, "greedy_head");
        let logits = net.input("m_logits", &[1, self.config.vocab]);
        let [_, token] = net.module.top_k(["token_value", "token_id"], &[&logits], 1);
        net.finish(&[&token], 0)
    }

    /// Logits to candidates and their chances, after repetition penalty, top-k, temperature and top-p.
    pub fn sample_head(self) -> Net {
        let mut net = Builder::new(self, "sample_head");
        let logits = net.input("m_logits", &[1, self.config.vocab]);
        let seen = net.index_input("input_ids", &[1, self.options.seq_length]);
        let penalty = net.input("penalty", &[1]);
        let temperature = net.input("temperature", &[1]);
        let top_k = net.module.input(
            "top_k",
            &[1],
            Element::I32,
            &format!("shape_tensor = [{CANDIDATES}]"),
        );
        let top_p = net.input("top_p", &[1]);

        let (module, along_row) = (&mut net.module, "axis = 1 : i64");
        let repeated = module.op(
            "GatherElements",
            "GatherElements",
            &[&logits, &seen],
            along_row,
            &seen.shape,
        );
        let below_zero = "const_val = 0.0 : f64, inversed = false, mode = \"Less\"";
        let negative = module.map("CompareConst", "CompareConst", &[&repeated], below_zero);
        let lowered = module.map("Mul", "Mul", &[&repeated, &penalty], "");
        let shrunk = module.map("Div", "Div0", &[&repeated, &penalty], "");
        let penalised = module.map("Where", "Where0", &[&negative, &lowered, &shrunk], "");
        let logits = module.map(
            "ScatterElements",
            "ScatterElements",
            &[&logits, &seen, &penalised],
            along_row,
        );
        let [best, tokens] =
            module.top_k(["token_value", "token_idx"], &[&logits, &top_k], CANDIDATES);
        let best = module.map("Div", "Div1", &[&best, &temperature], "");
        let chances = module.map("Softmax", "Softmax0", &[&best], "axis = 1 : si32");

        let axis = net.weight("Constant0", &[1], Values::Filled(1.0), "");
        let running = net.module.map("CumSum", "CumSum", &[&chances, &axis], along_row);
        let within = net.module.map("Compare", "Compare", &[&running, &top_p], "mode = \"Less\"");
        let first = (0..ALWAYS_KEPT).flat_map(|i| [0.0, i as f32]).collect();
        let first = net.weight("Constant1", &[1, ALWAYS_KEPT, 2], Values::Listed(first), "");
        let yes = net.weight("Constant2", &[1, ALWAYS_KEPT], Values::Filled(1.0), "");
        let kept = net.module.map(
            "ScatterND",
            "ScatterND",
            &[&within, &first, &yes],
            "reduction = 0 : i32",
        );
        let otherwise = "y_const_val = -1000.0 : f64, y_is_const = true";
        let best = net.module.map("Where", "Where1", &[&kept, &best, NONE], otherwise);
        let chances = net.module.map("Softmax", "Softmax1", &[&best], "axis = 1 : si32");
        net.finish(&[&chances, &tokens], 0)
    }
}
