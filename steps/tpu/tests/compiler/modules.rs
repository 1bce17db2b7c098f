//! Small modules with the operations that a block has.

use mlkiln_tpu::{Chip, DType, Deploy, Quantize, Weight};

/// The width of every tensor in [`layer`].
pub const WIDTH: usize = 256;

#[derive(Clone)]
pub struct Module {
    pub name: String,
    pub text: String,
    pub weights: Vec<Weight>,
    pub deploy: Deploy,
}

/// What a weight of [`layer`] is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Table,
    Gain,
    Matrix,
    Bias,
}

pub fn deploy(chip: Chip, quantize: Quantize) -> Deploy {
    Deploy { quant_input: true, quant_output: true, ..Deploy::new(chip, quantize) }
}

/// Values between -1 and 1.
pub fn noise(seed: u64) -> impl FnMut(Role, usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    move |_, count| (0..count).map(|_| random.f32() * 2.0 - 1.0).collect()
}

/// Looks up `length` tokens, and twice applies a norm and a linear. `values` gives each weight's.
pub fn layer(
    number: usize,
    length: usize,
    deploy: Deploy,
    mut values: impl FnMut(Role, usize) -> Vec<f32>,
) -> Module {
    let mut body = String::new();
    let mut weights = Vec::new();
    let state = format!("tensor<1x{length}x{WIDTH}xf32>");
    let mut declare = |body: &mut String, value: &str, role| {
        let (shape, count) = match role {
            Role::Table | Role::Matrix => (format!("{WIDTH}x{WIDTH}"), WIDTH * WIDTH),
            Role::Gain | Role::Bias => (format!("1x1x{WIDTH}"), WIDTH),
        };
        let name = format!("model.layers.{number}.{value}");
        let bytes: Vec<u8> = values(role, count).into_iter().flat_map(f32::to_le_bytes).collect();
        let weight = Weight::bytes(&name, DType::F32, bytes);
        weights.push(if role == Role::Matrix { weight.transposed() } else { weight });
        let kind = format!("tensor<{shape}xf32>");
        *body += &format!("%{value} = \"top.Weight\"() : () -> {kind} loc(\"{name}\")\n");
        kind
    };
    let ids = format!("tensor<1x{length}xsi32>");
    let input = format!("tensor<1x{length}xf32>");
    body += &format!("%ids = \"top.Input\"(%arg0) : ({ids}) -> {input} loc(\"ids\")\n");
    let table = declare(&mut body, "table", Role::Table);
    body += &format!(
        "%x0 = \"top.Gather\"(%table, %ids) {{axis = 0 : si32, keepdims = true}} : ({table}, {input}) -> {state} loc(\"x0\")\n"
    );
    for (step, next) in [(0, 1), (1, 2)] {
        let gain = declare(&mut body, &format!("gain{step}"), Role::Gain);
        let matrix = declare(&mut body, &format!("matrix{step}"), Role::Matrix);
        let bias = declare(&mut body, &format!("bias{step}"), Role::Bias);
        body += &format!(
            "%n{step} = \"top.RMSNorm\"(%x{step}, %gain{step}) {{eps = 1.0e-6 : f64}} : ({state}, {gain}) -> {state} \
             loc(\"model.layers.{number}.norm{step}\")\n\
             %x{next} = \"top.MatMul\"(%n{step}, %matrix{step}, %bias{step}) : ({state}, {matrix}, {bias}) -> {state} loc(\"x{next}\")\n"
        );
    }
    let name = format!("block_{number}");
    let text = module(
        &name,
        &format!("(%arg0: {ids} loc(unknown)) -> {state}"),
        &format!("{body}return %x2 : {state}"),
    );
    Module { name, text, weights, deploy }
}

/// Attention alone, for which the compiler builds a kernel. It has no weights.
pub fn attention(name: &str) -> Module {
    attention_of(name, 16, 2, 64)
}

/// An attention module for `length` tokens and `count` heads of this `width`.
pub fn attention_of(name: &str, length: usize, count: usize, width: usize) -> Module {
    let heads = &format!("tensor<1x{length}x{count}x{width}xf32>");
    let mask = &format!("tensor<1x1x{length}x{length}xf32>");
    let output = format!("tensor<1x{length}x{}xf32>", count * width);
    let inputs = [("q", heads), ("k", heads), ("v", heads), ("mask", mask)];
    let arguments =
        inputs.map(|(input, kind)| format!("%arg_{input}: {kind} loc(unknown)")).join(", ");
    let mut body = String::from("%none = \"top.None\"() : () -> none loc(unknown)\n");
    for (input, kind) in inputs {
        body += &format!(
            "%{input} = \"top.Input\"(%arg_{input}) : ({kind}) -> {kind} loc(\"{input}\")\n"
        );
    }
    body += &format!(
        "%out = \"top.FAttention\"(%q, %k, %v, %mask, %none) {{batch = 1 : i64, dim = {width} : i64, kv_head = {count} : i64, \
         mk = {length} : i64, mq = {length} : i64, q_head = {count} : i64, scale = 0.125 : f64}} \
         : ({heads}, {heads}, {heads}, {mask}, none) -> {output} loc(\"out\")\nreturn %out : {output}"
    );
    let text = module(name, &format!("({arguments}) -> {output}"), &body);
    Module {
        name: name.into(),
        text,
        weights: Vec::new(),
        deploy: deploy(Chip::Bm1684x, Quantize::Bf16),
    }
}

pub fn module(name: &str, signature: &str, body: &str) -> String {
    format!(
        "module @{name} attributes {{module.chip = \"ALL\", module.platform = \"LLM\", module.state = \"TOP_F32\", \
         module.top_run_mode = \"STATIC\", module.weight_file = \"../{name}.npz\"}} {{\n\
         func.func @main{signature} {{\n{body} loc(unknown)\n}} loc(unknown)\n}} loc(unknown)\n"
    )
}
