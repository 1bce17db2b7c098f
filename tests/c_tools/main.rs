//! `[c]` with the real JAX, the Coral NPU's compiler and qemu.

#[path = "../e2e/c_product_cases.rs"]
mod c_product_cases;
mod coral;
mod coral_vectors;
mod exports;
mod jax;
