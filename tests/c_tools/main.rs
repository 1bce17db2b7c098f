//! `[c]` with the real JAX, the Coral NPU's compiler and qemu.

mod coral;
mod exports;
mod jax;
