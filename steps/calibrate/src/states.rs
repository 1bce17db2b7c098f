//! The hidden states of the float model and of the quantised one, as they are kept between layers.
//!
//! Each value is two bf16 numbers: the float model's, and what the quantised model's differs from it by.
//! That is half the size of float32, and the difference, which the refit works on, keeps its own eight
//! bits however small it is.

use half::bf16;

/// The bytes of one value of both models.
pub const BYTES_PER_VALUE: usize = 4;

/// The bytes for the `float` model's values and the `quantized` one's.
pub fn encode(float: &[f32], quantized: &[f32]) -> Vec<u8> {
    let pair = |(&float, &quantized): (&f32, &f32)| {
        [float, quantized - float].map(|value| bf16::from_f32(value).to_le_bytes())
    };
    float.iter().zip(quantized).map(pair).collect::<Vec<_>>().into_flattened().into_flattened()
}

/// The float model's values, and the quantised one's.
pub fn decode(bytes: &[u8]) -> [Vec<f32>; 2] {
    let pairs = bytes.as_chunks::<2>().0.as_chunks::<2>().0.iter();
    let pairs = pairs.map(|pair| pair.map(|half| bf16::from_le_bytes(half).to_f32()));
    let (float, quantized) = pairs.map(|[float, difference]| (float, float + difference)).unzip();
    [float, quantized]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_far_below_the_precision_of_a_value_is_kept() {
        let [float, quantized] = decode(&encode(&[100.3, -2.0], &[100.301, -2.5]));
        assert_eq!(float, [100.5, -2.0]);
        assert!((quantized[0] - float[0] - 0.001).abs() < 2e-5 && quantized[1] == -2.5);
    }
}
