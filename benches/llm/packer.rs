//! The packer's throughput on one thread, beside a plain copy of the same bytes.

use std::hint::black_box;
use std::time::Instant;

use mlkiln_testkit::checkpoint::Model;
use mlkiln_tpu::DType;
use mlkiln_tpu::pack::{Scheme, Spread, quantize};

/// Far more than any processor's cache holds.
const TOTAL: usize = 512 << 20;

pub fn run() {
    println!("{:<32} {:>9} {:>9}", "packer, one thread", "GB/s in", "of memcpy");
    let mut copy_speed = None;
    for (dtype, name) in [(DType::Bf16, "bfloat16"), (DType::F16, "float16")] {
        let model = Model { dtype: name, hidden: 1024, ffn: 2048, ..Model::tiny("llama") };
        let matrix = model.checkpoint().bytes("model.layers.0.mlp.up_proj.weight");
        let matrices = matrix.repeat(TOTAL / matrix.len());
        let copy_speed = *copy_speed.get_or_insert_with(|| {
            let mut copy = vec![1; matrices.len()];
            let speed = best_speed(|| black_box(&mut copy).copy_from_slice(&matrices));
            println!("{:<32} {speed:>9.1}", "memcpy");
            speed
        });
        for (bits, group, spread) in [(4, 64, Spread::Asymmetric), (8, 128, Spread::Symmetric)] {
            let pack =
                |matrix| drop(black_box(quantize(dtype, matrix, Scheme { bits, group, spread })));
            let speed = best_speed(|| matrices.chunks(matrix.len()).for_each(pack));
            let case = format!("{name} to {bits} bits by {group}");
            println!("{case:<32} {speed:>9.1} {:>8.0}%", 100.0 * speed / copy_speed);
        }
    }
}

/// Gigabytes a second, in the best of five passes over [`TOTAL`] bytes.
fn best_speed(mut pass: impl FnMut()) -> f64 {
    let timed = |_| {
        let started = Instant::now();
        pass();
        TOTAL as f64 / started.elapsed().as_secs_f64() / 1e9
    };
    (0..5).map(timed).fold(0.0, f64::max)
}
