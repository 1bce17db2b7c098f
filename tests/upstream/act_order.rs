//! Upstream builds act-order GPTQ wrongly, so the reference is the same model in floats, and the two
//! are run on the chip's emulator.

use half::f16;
use mlkiln_testkit::checkpoint::{Checkpoint, Fill, Format, Model};
use mlkiln_testkit::judge::manual;
use mlkiln_testkit::{Project, tokenizer, upstream};
use serde_json::json;

const GROUP: usize = 64;

/// Prints the lowest cosine between the outputs of two bmodels' blocks.
const COMPARE: &str = "
import ctypes, os, sys, numpy, pyruntime_bm
ctypes.CDLL('libcmodel.so')
def run(model, name):
    net, random = model.Net(name), numpy.random.default_rng(0)
    for port in net.inputs:
        quiet = port.name in ('position_ids', 'attention_mask')
        port.data[:] = 0 if quiet else random.normal(0, 0.05, port.data.shape)
    net.forward_dynamic([port.data.shape for port in net.inputs])
    outputs = [port.data.astype(float).ravel() for port in net.outputs]
    return [values / numpy.linalg.norm(values) for values in outputs]
def results(path):
    model = pyruntime_bm.Model(path, 0, '')
    return run(model, 'block_0') + run(model, 'block_cache_0')
first, second = map(results, sys.argv[1:])
print('cosine', numpy.min([a @ b for a, b in zip(first, second)]), flush=True)
os._exit(0)";

/// Gives each matrix a shuffled `g_idx`, which is the same for those that take the same input.
fn shuffle(checkpoint: &mut Checkpoint) {
    checkpoint.config["quantization_config"]["desc_act"] = json!(true);
    for (name, tensor) in checkpoint.tensors.iter_mut().filter(|(name, _)| name.ends_with("g_idx"))
    {
        let seed =
            ["o_proj", "down_proj", "mlp", "attn"].iter().position(|part| name.contains(part));
        let mut groups: Vec<_> = (0..tensor.shape[0]).map(|input| (input / GROUP) as i32).collect();
        fastrand::Rng::with_seed(seed.unwrap() as u64).shuffle(&mut groups);
        tensor.fill = Fill::Bytes(groups.into_iter().flat_map(i32::to_le_bytes).collect());
    }
}

/// The matrices that GPTQ's tensors stand for.
fn in_floats(packed: &Checkpoint) -> Checkpoint {
    let mut floats = packed.clone();
    floats.config.as_object_mut().unwrap().remove("quantization_config");
    floats.tensors.retain(|name, _| name.ends_with(".weight"));
    for path in packed.tensors.keys().filter_map(|name| name.strip_suffix(".g_idx")) {
        let [values, zeros, scales, groups] = ["qweight", "qzeros", "scales", "g_idx"]
            .map(|part| packed.bytes(&format!("{path}.{part}")));
        let (inputs, outputs) =
            (groups.len() / 4, packed.tensors[&format!("{path}.scales")].shape[1]);
        let nibble = |bytes: &[u8], at: usize| f32::from(bytes[at / 2] >> (at % 2 * 4) & 15);
        let weight = |i: usize| {
            let (output, input) = (i / inputs, i % inputs);
            let at = usize::from(groups[4 * input]) * outputs + output;
            let value = nibble(&values, (input / 8 * outputs + output) * 8 + input % 8);
            let scale = f16::from_le_bytes([scales[2 * at], scales[2 * at + 1]]).to_f32();
            f16::from_f32((value - nibble(&zeros, at) - 1.0) * scale).to_le_bytes()
        };
        let matrix = Fill::Bytes((0..outputs * inputs).flat_map(weight).collect());
        floats.add(&format!("{path}.weight"), "F16", &[outputs, inputs], matrix);
    }
    floats
}

#[test]
fn act_order_gptq_computes_what_its_weights_mean() {
    let project = Project::new(
        "[llm.m]\nmodel = 'floats'\nseq_length = 16\nquantize = 'f16'\ndynamic = true\n\
         [llm.m.variant.packed]\nmodel = 'packed'\nquantize = 'auto'\n",
    );
    let model = Model {
        format: Format::Gptq { bits: 4 },
        dtype: "float16",
        layers: 1,
        ..Model::tiny("llama")
    };
    let mut packed = model.checkpoint();
    shuffle(&mut packed);
    packed.write(project.path("packed"));
    in_floats(&packed).write(project.path("floats"));
    project.build(&[]).says("act-order");

    tokenizer::write(project.path("packed"));
    project.write("text.txt", manual());
    let measure = ["eval", "m.packed", "--text", "text.txt", "--set", "reference=floats", "--json"];
    let figures = project.run(&measure).ok().json();
    assert!(figures["targets"]["m.packed"]["kl"].as_f64().unwrap() < 1e-5, "{figures}");

    // Importing the package sets the variables that a new process needs to load the emulator.
    let launch =
        "import os, sys, tpu_mlir; os.execv(sys.executable, [sys.executable, '-c'] + sys.argv[1:])";
    let mut compare = upstream::command("python");
    compare.args(["-c", launch, COMPARE]).current_dir(&project.root);
    let printed =
        upstream::succeed(compare.args(["out/m/m.bmodel", "out/m.packed/m.packed.bmodel"]));
    let cosine: f64 =
        printed.lines().find_map(|line| line.strip_prefix("cosine ")).unwrap().parse().unwrap();

    assert!(cosine > 0.9999, "{cosine}");
}
