//! Gives a bmodel of one net another name and other weights. Each method takes the root table.

use crate::schema::Kind;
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

    /// Says that the last tensor among the weights of every stage is longer by so many bytes.
    pub fn lengthen_last_tensor(&mut self, bytes: u64) {
        let stages = self.tables_mut("net").iter_mut().flat_map(|net| net.tables_mut("parameter"));
        for weights in stages.flat_map(|stage| stage.tables_mut("coeff_mem")) {
            let locations = weights.tables_mut("location").iter_mut();
            if let Some(last) = locations.max_by_key(|location| location.number("offset")) {
                last.set_number("size", last.number("size") + bytes);
            }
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
