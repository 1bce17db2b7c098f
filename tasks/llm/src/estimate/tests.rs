//! Speeds against the table in sample/Qwen/README.md of sophgo/sophon-demo, and one row of its
//! Llama2 sample. All have 4-bit layers, a 16-bit head and static nets.

use mlkiln_tpu::Chip::{self, Bm1684x, Bm1684x2, Bm1688, Bm1690, Cv186x};
use mlkiln_tpu::Quantize::{self, W4Bf16, W8Bf16};
use serde_json::json;

use super::footprint::Footprint;
use super::model::Model;
use super::speed::Speed;
use crate::native::Config;
use crate::options::Options;

/// Hidden size, FFN size, layers, heads, key heads and vocabulary. A head has 128 values.
type Sizes = [u64; 6];

const QWEN_1_5B: Sizes = [1536, 8960, 28, 12, 2, 151_936];
const QWEN1_5_1_8B: Sizes = [2048, 5504, 24, 16, 16, 151_936];
const QWEN1_5_4B: Sizes = [2560, 6912, 40, 20, 20, 151_936];
const QWEN3_4B: Sizes = [2560, 9728, 36, 32, 8, 151_936];
const QWEN_7B: Sizes = [3584, 18_944, 28, 28, 4, 152_064];
const QWEN1_5_7B: Sizes = [4096, 11_008, 32, 32, 32, 151_936];
const LLAMA2_7B: Sizes = [4096, 11_008, 32, 32, 32, 32_000];
const QWEN_14B: Sizes = [5120, 13_824, 48, 40, 8, 152_064];

/// Chip, cores, model, length, seconds to the first token, and tokens a second.
const PUBLISHED: &[(Chip, u32, Sizes, u64, f64, f64)] = &[
    (Bm1684x, 1, QWEN_1_5B, 512, 0.185, 41.078),
    (Bm1684x, 1, QWEN_1_5B, 1024, 0.370, 39.335),
    (Bm1684x, 1, QWEN_1_5B, 8192, 4.983, 25.689),
    (Bm1684x, 1, QWEN3_4B, 512, 0.464, 15.857),
    (Bm1684x, 1, QWEN_7B, 512, 0.652, 10.26),
    (Bm1684x, 1, QWEN_7B, 512, 0.728, 9.504),
    (Bm1684x, 1, QWEN_7B, 2048, 2.704, 9.753),
    (Bm1684x, 1, QWEN_7B, 2048, 2.937, 8.301),
    (Bm1684x, 1, QWEN1_5_7B, 512, 0.728, 9.504),
    (Bm1684x, 1, QWEN1_5_7B, 512, 0.739, 9.840),
    (Bm1684x, 1, QWEN1_5_7B, 2048, 3.234, 7.083),
    (Bm1684x, 1, QWEN1_5_7B, 2048, 3.328, 7.245),
    (Bm1684x, 1, LLAMA2_7B, 512, 0.731, 10.25),
    (Bm1684x, 1, QWEN_14B, 512, 1.297, 5.652),
    (Bm1688, 2, QWEN_1_5B, 1024, 1.283, 20.171),
    (Bm1688, 2, QWEN_1_5B, 1024, 1.418, 19.261),
    (Bm1688, 2, QWEN_1_5B, 2048, 3.016, 14.613),
    (Bm1688, 2, QWEN1_5_1_8B, 512, 0.559, 21.171),
    (Bm1688, 2, QWEN3_4B, 512, 1.656, 7.982),
    (Bm1688, 2, QWEN_7B, 1024, 10.565, 5.286),
    (Bm1688, 1, QWEN1_5_1_8B, 512, 1.094, 12.995),
    (Bm1688, 1, QWEN3_4B, 512, 2.991, 6.161),
    (Cv186x, 1, QWEN1_5_1_8B, 512, 1.007, 13.226),
];

/// Rows of sophon-demo's older Qwen and Qwen1.5 samples, which had no part in choosing the rates: the
/// mode, the model and the two figures, on bm1684x. They state no length; their 7B model takes the
/// time that it has at 512 tokens above.
const HELD_BACK: &[(Quantize, Sizes, f64, f64)] = &[
    (W4Bf16, QWEN1_5_1_8B, 0.191, 31.863),
    (W8Bf16, QWEN1_5_1_8B, 0.177, 22.117),
    (W4Bf16, QWEN1_5_4B, 0.379, 15.526),
    (W4Bf16, QWEN1_5_7B, 0.728, 10.151),
    (W8Bf16, QWEN1_5_7B, 0.682, 6.162),
];

fn options(chip: Chip, num_core: u32, length: u64) -> Options {
    Options { chip, num_core, quantize: Some(W4Bf16), ..Options::new("m", length) }
}

fn estimate(options: &Options, sizes: Sizes) -> (Footprint, Option<Speed>) {
    let [hidden, ffn, layers, heads, key_heads, vocab] = sizes;
    let json = json!({
        "model_type": "qwen2", "hidden_size": hidden, "intermediate_size": ffn, "head_dim": 128,
        "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": key_heads,
        "vocab_size": vocab,
    });
    let config = Config::read(json.as_object().unwrap(), options.seq_length).unwrap();
    let model = Model::new(&config, options).unwrap();
    (Footprint::of(&model), Speed::of(&model))
}

fn assert_near(options: &Options, sizes: Sizes, first_token: f64, tokens: f64) {
    let speed = estimate(options, sizes).1.unwrap();
    let decoding = speed.tokens_per_second / tokens - 1.0;
    let reading = speed.first_token_seconds / first_token - 1.0;
    let row = format!("{} {sizes:?} at {}", options.chip, options.seq_length);
    println!("{row}: first token {:+.0}%, decoding {:+.0}%", 100.0 * reading, 100.0 * decoding);
    assert!(decoding.abs() < 0.2 && reading.abs() < 0.35, "{row}: {speed:?}");
}

#[test]
fn speeds_are_near_every_published_row() {
    for &(chip, cores, sizes, length, first_token, tokens) in PUBLISHED {
        assert_near(&options(chip, cores, length), sizes, first_token, tokens);
    }
}

#[test]
fn speeds_are_near_the_published_rows_that_were_held_back() {
    for &(mode, sizes, first_token, tokens) in HELD_BACK {
        let options = Options { quantize: Some(mode), ..options(Bm1684x, 1, 512) };
        assert_near(&options, sizes, first_token, tokens);
    }
}

#[test]
fn a_chip_without_published_figures_gets_no_speed() {
    for chip in [Bm1684x2, Bm1690] {
        assert!(estimate(&options(chip, 4, 512), QWEN_7B).1.is_none());
    }
}

#[test]
fn the_largest_and_smallest_sizes_do_not_overflow() {
    let largest = [1 << 24, 1 << 24, 4096, 4096, 1, 1 << 24];
    for chip in [Bm1684x, Bm1688, Cv186x, Bm1684x2, Bm1690] {
        assert!(estimate(&options(chip, 1, 1 << 22), largest).0.memory.total() > 1 << 60);
        assert!(estimate(&options(chip, 1, 1), [1; 6]).0.memory.total() < 1 << 20);
    }
}
