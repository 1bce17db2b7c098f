//! The net `vit`, which turns the patches of an image into tokens, and Qwen3-VL's net `add`.
//!
//! A tower stays in 16 bits in every mode. The runtime gives it the positions, the masks and the order
//! of the patches, so the size of a window is no part of the net.

use anyhow::Result;

use super::builder::{Builder, FLOATS, Model, Net};
use crate::native::activation::GELU;
use crate::native::family::Design;
use crate::native::mlir::{self, NONE, Value};
use crate::native::rotary::Rotary;
use crate::native::tower::Tower;
use crate::native::values::Values;

/// The epsilon of every norm of a tower. transformers takes it from no setting.
const NORM_EPS: f64 = 1e-6;
/// A patch's learnt position is a blend of the table's rows at the four corners around it.
pub const CORNERS: u64 = 4;

impl Model<'_> {
    /// The tower, for an image of `max_pixels`.
    pub fn vit(self, tower: &Tower) -> Result<Net> {
        let patches = tower.patches(self.options)?;
        let mut net = Builder::new(self, "vit");
        net.shaped_by("max_pixels", patches * tower.patch[3].pow(2));
        net.net.own_rotary = Some(Rotary::of_tower(tower.head_dim(), patches)?);
        let pixels = net.input("input_states", &[patches, tower.patch_width()]);
        let positions = net.index_input("position_ids", &[patches, 2]);
        let mut vit = Vit { net, tower, patches };
        let results = match tower.design {
            Design::Qwen2_5 => vec![vit.qwen2_5(&pixels, &positions)?],
            Design::Qwen3 => vit.qwen3(&pixels, &positions)?,
        };
        Ok(vit.net.finish(&results.iter().collect::<Vec<_>>(), 0))
    }

    /// Adds the tower's further results to the hidden states of a prompt.
    pub fn add(self) -> Net {
        let tokens = self.options.max_input_length;
        let mut net = Builder::new(self, "add");
        net.shaped_by("max_input_length", tokens);
        let [a, b] =
            ["input0", "input1"].map(|name| net.input(name, &[tokens * self.config.hidden]));
        let sum = net.module.map("Add", "add", &[&a, &b], "");
        net.finish(&[&sum], 0)
    }
}

struct Vit<'a> {
    net: Builder<'a>,
    tower: &'a Tower,
    patches: u64,
}

impl Vit<'_> {
    fn path(&self, module: &str) -> String {
        format!("{}.{module}", self.tower.path)
    }

    fn mask(&mut self, name: &str) -> Value {
        self.net.input(name, &[1, 1, self.patches, self.patches])
    }

    /// The patches come window by window, and the tokens are put back in order at the end.
    fn qwen2_5(&mut self, pixels: &Value, positions: &Value) -> Result<Value> {
        let [full, window] = ["full_attn_mask", "window_attn_mask"].map(|name| self.mask(name));
        let tokens = self.patches / self.tower.patches_per_token;
        let order = self.net.index_input("reverse_index", &[tokens]);
        let mut states = self.embed(pixels)?;
        let angles = self.angles(positions);
        for layer in 0..self.tower.depth {
            let mask = if self.tower.full_attention.contains(&layer) { &full } else { &window };
            states = self.layer(layer, &states, &angles, mask)?;
        }
        let [norm, first, second] =
            ["merger.ln_q", "merger.mlp.0", "merger.mlp.2"].map(|it| self.path(it));
        let normed = self.norm(&states, &norm)?;
        let joined = self.by_token(&normed, &format!("{norm}.reshape"));
        let merged = self.project(&joined, [&first, &second])?;
        Ok(self.net.module.gather(&format!("{second}.reverse"), &merged, &order))
    }

    /// The tokens, and then those of each layer of the deepstack.
    fn qwen3(&mut self, pixels: &Value, positions: &Value) -> Result<Vec<Value>> {
        let corners = self.net.index_input("pos_idx", &[self.patches, CORNERS]);
        let shares = self.net.input("pos_weight", &[self.patches, CORNERS, 1]);
        let is_dynamic = self.net.model.options.dynamic;
        let mask = if is_dynamic { NONE.clone() } else { self.mask("attention_mask") };
        let states = self.embed(pixels)?;
        let mut states = self.add_learnt_positions(&states, &corners, &shares)?;
        let angles = self.angles(positions);
        let mut tapped = Vec::new();
        for layer in 0..self.tower.depth {
            states = self.layer(layer, &states, &angles, &mask)?;
            if let Some(merger) = self.tower.deepstack.iter().position(|tap| *tap == layer) {
                tapped
                    .push((self.path(&format!("deepstack_merger_list.{merger}")), states.clone()));
            }
        }
        let mut results = Vec::new();
        for (merger, states) in [(self.path("merger"), states)].into_iter().chain(tapped) {
            let [norm, first, second] =
                ["norm", "linear_fc1", "linear_fc2"].map(|it| format!("{merger}.{it}"));
            let name = format!("{first}.preshape");
            // The main merger norms each patch, and the deepstack's each token.
            let joined = if results.is_empty() {
                let normed = self.norm(&states, &norm)?;
                self.by_token(&normed, &name)
            } else {
                let joined = self.by_token(&states, &name);
                self.norm(&joined, &norm)?
            };
            results.push(self.project(&joined, [&first, &second])?);
        }
        Ok(results)
    }

    /// A convolution whose kernel is as large as a patch is a product with a matrix.
    fn embed(&mut self, pixels: &Value) -> Result<Value> {
        let Tower { hidden, patch, design, .. } = *self.tower;
        let (path, shape) = (self.path("patch_embed.proj"), pixels.with_width(hidden));
        let name = format!("{path}.weight");
        let kernel = self.net.tensor(&name, &[&[hidden], &patch[..]].concat(), FLOATS)?;
        let matrix =
            self.net.weight(&name, &[pixels.width(), hidden], Values::Transposed(kernel), "");
        let bias = match design {
            Design::Qwen2_5 => NONE.clone(),
            Design::Qwen3 => self.net.vector(&format!("{path}.bias"), &shape)?,
        };
        Ok(self.net.module.op("MatMul", &path, &[pixels, &matrix, &bias], "", &shape))
    }

    fn add_learnt_positions(
        &mut self,
        states: &Value,
        corners: &Value,
        shares: &Value,
    ) -> Result<Value> {
        let path = self.path("pos_embed");
        let table =
            self.net.matrix(&path, [self.tower.learnt_positions, self.tower.hidden], false)?;
        let rows = self.net.module.gather(&path, &table, corners);
        let module = &mut self.net.module;
        let weighted = module.map("Mul", &format!("{path}.mul"), &[&rows, shares], "");
        let sum = "axes = [1], keepdims = false, mode = \"ReduceSum\"";
        let blend = module.op("Reduce", &format!("{path}.sum"), &[&weighted], sum, &states.shape);
        Ok(module.map("Add", &format!("{path}.add"), &[states, &blend], ""))
    }

    /// The cosines and the sines of each patch: of its row, of its column, and of both again.
    fn angles(&mut self, positions: &Value) -> [Value; 2] {
        let quarter = self.tower.head_dim() / 4;
        [("rotary.cos", Values::Cosines), ("rotary.sin", Values::Sines)].map(|(name, values)| {
            let name = self.path(name);
            let table =
                self.net.weight(&format!("{name}.weight"), &[self.patches, quarter], values, "");
            let found = self.net.module.gather(&name, &table, positions);
            let half = self.reshape(
                &found,
                &format!("{name}.reshape"),
                &[1, self.patches, 1, 2 * quarter],
            );
            self.net.module.twice(&format!("{name}.tile"), &half)
        })
    }

    fn layer(
        &mut self,
        layer: u64,
        states: &Value,
        angles: &[Value; 2],
        mask: &Value,
    ) -> Result<Value> {
        let Tower { ffn, activation, design, .. } = *self.tower;
        let prefix = self.path(&format!("blocks.{layer}"));
        let at = |module: &str| format!("{prefix}.{module}");
        let normed = self.norm(states, &at("norm1"))?;
        let mixed = self.attend(&prefix, &normed, angles, mask)?;
        let states = self.add_linear(states, &mixed, &at("attn.proj"))?;

        let normed = self.norm(&states, &at("norm2"))?;
        let [first, last] = match design {
            Design::Qwen2_5 => ["mlp.gate_proj", "mlp.down_proj"].map(at),
            Design::Qwen3 => ["mlp.linear_fc1", "mlp.linear_fc2"].map(at),
        };
        let inner = self.linear(&normed, &first, ffn)?;
        let mut inner = self.net.activate(&inner, &first, activation);
        if design == Design::Qwen2_5 {
            let up = self.linear(&normed, &at("mlp.up_proj"), ffn)?;
            inner = self.net.module.map("Mul", &at("mlp.up_proj.mul"), &[&inner, &up], "");
        }
        self.add_linear(&states, &inner, &last)
    }

    /// Attention among the patches that `mask` lets see each other.
    fn attend(
        &mut self,
        layer: &str,
        x: &Value,
        angles: &[Value; 2],
        mask: &Value,
    ) -> Result<Value> {
        let Tower { hidden, heads, .. } = *self.tower;
        let width = self.tower.head_dim();
        let patches = self.patches;
        let matrices =
            self.net.tensor(&format!("{layer}.attn.qkv.weight"), &[3 * hidden, hidden], FLOATS)?;
        let biases = self.net.tensor(&format!("{layer}.attn.qkv.bias"), &[3 * hidden], FLOATS)?;
        let paths = ["q", "k", "v"].map(|letter| format!("{layer}.attn.{letter}"));
        let flat = [0, 1, 2].map(|third| {
            let path = &paths[third];
            let [bias, matrix] = [("bias", 1, &biases), ("weight", hidden, &matrices)].map(
                |(part, rows, tensor)| {
                    let values = Values::Third(tensor.clone(), third);
                    self.net.weight(&format!("{path}.{part}"), &[rows, hidden], values, "")
                },
            );
            self.net.module.map("MatMul", path, &[x, &matrix, &bias], "")
        });
        let [query, key, value] = [0, 1, 2].map(|third| {
            self.reshape(
                &flat[third],
                &format!("{}.reshape", paths[third]),
                &[1, patches, heads, width],
            )
        });
        let query = self.rotate(&query, &format!("{}.rotary", paths[0]), angles);
        let key = self.rotate(&key, &format!("{}.rotary", paths[1]), angles);
        let attributes = format!(
            "batch = 1 : i64, dim = {width} : i64, keep_dims = true, kv_head = {heads} : i64, \
             mk = {patches} : i64, mq = {patches} : i64, q_head = {heads} : i64, scale = {}",
            mlir::float((width as f64).powf(-0.5)),
        );
        let name = format!("{layer}.fattention");
        let mixed = self.net.module.map(
            "FAttention",
            &name,
            &[&query, &key, &value, mask, NONE],
            &attributes,
        );
        Ok(self.reshape(&mixed, &format!("{name}.reshape"), &x.shape))
    }

    /// Turns the two halves of each head: in one operation, or step by step as upstream has it for Qwen2.5.
    fn rotate(&mut self, heads: &Value, name: &str, [cos, sin]: &[Value; 2]) -> Value {
        let module = &mut self.net.module;
        if self.tower.design == Design::Qwen3 {
            let attributes = "force_f32 = true, rope_mode = \"contiguous_halves\"";
            return module.map("Rope", name, &[heads, sin, cos], attributes);
        }
        let step = |step: &str| format!("{name}.rotary_pos.{step}");
        let width = heads.width();
        let up_to = |end| [1, self.patches, self.tower.heads, end];
        let straight = module.map("Mul", &step("mul0"), &[heads, cos], "");
        let first = module.slice(&step("slice1"), heads, [0; 4], up_to(width / 2));
        let second = module.slice(&step("slice2"), heads, [0, 0, 0, width / 2], up_to(width));
        let negated = module.map("MulConst", &step("neg3"), &[&second], "const_val = -1.0 : f64");
        let crossed = module.join(&step("concat4"), &[&negated, &first]);
        let crossed = module.map("Mul", &step("mul5"), &[&crossed, sin], "");
        module.map("Add", name, &[&straight, &crossed], "")
    }

    /// A merger's two linears, from the joined patches of a token to the language model's hidden state.
    fn project(&mut self, joined: &Value, [first, second]: [&str; 2]) -> Result<Value> {
        let inner = self.linear(joined, first, joined.width())?;
        let inner = self.net.activate(&inner, first, &GELU);
        self.linear(&inner, second, self.net.model.config.hidden)
    }

    /// A row for each token, in which its patches follow each other.
    fn by_token(&mut self, states: &Value, name: &str) -> Value {
        let count = self.tower.patches_per_token;
        self.reshape(states, name, &[self.patches / count, states.width() * count])
    }

    /// `x` in a `shape` whose last axis but one, or second of four, counts patches or tokens. A dynamic
    /// net finds that length as it runs.
    fn reshape(&mut self, x: &Value, name: &str, shape: &[u64]) -> Value {
        let mut sizes: Vec<_> = shape.iter().map(|&size| size as i64).collect();
        sizes[usize::from(shape.len() == 4)] = -1;
        self.net.module.op("Reshape", name, &[x], &format!("shape = {sizes:?}"), shape)
    }

    fn norm(&mut self, x: &Value, path: &str) -> Result<Value> {
        let gain = self.net.vector(&format!("{path}.weight"), &x.shape)?;
        let eps = format!("eps = {}", mlir::float(NORM_EPS));
        if self.tower.design == Design::Qwen2_5 {
            return Ok(self.net.module.map("RMSNorm", path, &[x, &gain], &eps));
        }
        let bias = self.net.vector(&format!("{path}.bias"), &x.shape)?;
        let attributes = format!("axis = 1 : si32, {eps}, normalized_shape = [{}]", x.width());
        Ok(self.net.module.map("LayerNorm", path, &[x, &gain, &bias], &attributes))
    }

    fn linear(&mut self, x: &Value, path: &str, outputs: u64) -> Result<Value> {
        let shape = x.with_width(outputs);
        let bias = self.net.vector(&format!("{path}.bias"), &shape)?;
        let matrix = self.net.matrix(path, [outputs, x.width()], true)?;
        Ok(self.net.module.op("MatMul", path, &[x, &matrix, &bias], "", &shape))
    }

    /// `states`, plus the linear at `path` of `x`.
    fn add_linear(&mut self, states: &Value, x: &Value, path: &str) -> Result<Value> {
        let change = self.linear(x, path, states.width())?;
        Ok(self.net.module.map("Add", &format!("{path}.add"), &[states, &change], ""))
    }
}
