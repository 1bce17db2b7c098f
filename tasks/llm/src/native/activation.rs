//! The functions that `hidden_act` can name.

use anyhow::{Context, Result};

/// The values of `hidden_act` that mean one function, and the operation that computes it.
#[derive(Debug)]
pub struct Activation {
    pub names: &'static [&'static str],
    pub op: &'static str,
    pub attributes: &'static str,
}

/// GELU with the error function.
pub const GELU: Activation =
    Activation { names: &["gelu", "gelu_python"], op: "GELU", attributes: "" };

const ACTIVATIONS: &[Activation] = &[
    Activation { names: &["silu", "swish"], op: "SiLU", attributes: "" },
    GELU,
    Activation {
        names: &["gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"],
        op: "GELU",
        attributes: "approx_mode = \"tanh\"",
    },
    Activation { names: &["quick_gelu"], op: "Swish", attributes: "beta = 1.702 : f64" },
    Activation { names: &["relu"], op: "Relu", attributes: "" },
];

impl Activation {
    /// The function that this value of `hidden_act` means.
    pub fn named(name: &str) -> Result<&'static Self> {
        let found = ACTIVATIONS.iter().find(|row| row.names.contains(&name));
        found.with_context(|| format!("hidden_act {name:?} is not supported"))
    }
}
