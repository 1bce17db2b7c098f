//! Gives a bmodel of one net another name and other weights. Each method takes the root table.

use crate::schema::{COEFFICIENTS, Kind, LOCATION};
use crate::table::{Table, Value};

impl<B: Clone> Table<B> {
    /// Renames the net.
    pub fn set_net_name(&mut self, name: &str) {
        for net in self.tables_mut("net") {
            net.set("name", Value::Bytes(name.into()));
        }
    }

    /// Makes `section` the weights of every stage. The runtime tells sections apart by their
    /// `check_code`, a hash of the bytes.
    pub fn set_coefficients(&mut self, section: B, check_code: &[u8]) {
        let stages = self.tables_mut("net").iter_mut().flat_map(|net| net.tables_mut("parameter"));
        for weights in stages.flat_map(|stage| stage.tables_mut("coeff_mem")) {
            weights.set("binary_coeff", Value::Binaries(vec![section.clone()]));
            weights.set("check_code", Value::Bytes(check_code.into()));
        }
    }

    /// Gives every stage weights at `address`, whose bytes are yet to be [set](Self::set_coefficients).
    /// Each of the `tensors` is a role, an offset and a length.
    pub fn place_tensors(&mut self, address: u64, tensors: &[(&str, u64, u64)]) {
        let location = |&(role, offset, size): &(&str, u64, u64)| {
            let mut location = Self::empty(&LOCATION);
            location.set("name", Value::Bytes(role.into()));
            location.set_number("offset", offset);
            location.set_number("size", size);
            location
        };
        let mut weights = Self::empty(&COEFFICIENTS);
        weights.set_number("address", address);
        weights.set("location", Value::Tables(tensors.iter().map(location).collect()));
        for stage in self.tables_mut("net").iter_mut().flat_map(|net| net.tables_mut("parameter")) {
            stage.set("coeff_mem", Value::Tables(vec![weights.clone()]));
        }
    }

    /// Passes every string of the tables through `replace`.
    pub fn replace_texts(&mut self, replace: impl Fn(&[u8]) -> Vec<u8>) {
        self.edit_fields(&mut |_, kind, value| {
            if let (Kind::Text, Some(Value::Bytes(text))) = (kind, value) {
                *text = replace(text);
            }
        });
    }
}
