//! Constants that are worked out from others. Each is worked out once, so that weights which many
//! products share, as the steps of a recurrent layer do, are packed and stored once.

use std::collections::HashMap;

use mlkiln_stablehlo::{Tensor, Type};

/// What tells a tensor from others, without a look at the values of weights: equal weights that
/// came apart would otherwise change the C.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    OneElement(u64),
    /// The address of its bytes, which the program keeps alive.
    Address(usize),
}

/// The results so far, by their operands and what was done to those.
#[derive(Default)]
pub struct Derived(HashMap<(Vec<(Type, Identity)>, String), Tensor>);

impl Derived {
    /// What `make` gives, which depends only on the program's constants `from` and on `recipe`.
    pub fn get(
        &mut self,
        from: &[&Tensor],
        recipe: String,
        make: impl FnOnce() -> Tensor,
    ) -> Tensor {
        let identify = |tensor: &&Tensor| match tensor.ty().count() {
            1 => (tensor.ty().clone(), Identity::OneElement(tensor.bits(0))),
            _ => (tensor.ty().clone(), Identity::Address(tensor.bytes().as_ptr().addr())),
        };
        let key = (from.iter().map(identify).collect(), recipe);
        self.0.entry(key).or_insert_with(make).clone()
    }
}
