//! Which of mlkiln's code, and which jobs, each node is keyed on.

use mlkiln_cache::Digest;
use mlkiln_graph::Visit;
use mlkiln_logic::Logic;
use mlkiln_tpu::logic::{COMPILE, LINKER, PACKER, TEMPLATE, VERIFY};
use mlkiln_tpu::{Chip, Quantize};

use crate::modules::{deploy, layer, noise};
use crate::rig::Rig;

const DIGESTS: [(&str, Logic); 5] = [
    ("compile", COMPILE),
    ("template", TEMPLATE),
    ("packer", PACKER),
    ("linker", LINKER),
    ("verify", VERIFY),
];

/// The names of the [`DIGESTS`] in the key of `visit`, and the number of its jobs.
fn keyed_on(visit: &Visit) -> (Vec<&'static str>, usize) {
    let (_, description) = visit.keyed.as_ref().unwrap();
    let is_in_key = |logic: &Logic| {
        let digest = Some(Digest::of_value("logic", logic));
        description.logic == digest || description.inputs.iter().any(|input| input.1 == digest)
    };
    let found = DIGESTS.iter().filter(|(_, logic)| is_in_key(logic));
    (found.map(|(name, _)| *name).collect(), description.jobs.len())
}

#[test]
fn a_linked_piece_is_keyed_on_the_code_of_the_nodes_that_it_only_needs() {
    let rig = Rig::new();
    let module = layer(0, 4, deploy(Chip::Bm1684x, Quantize::W4Bf16), noise(1));

    let linked = rig.build(&[&module], true);
    assert_eq!(linked.piece("block_0").method, Some("linked"), "{}", linked.errors());
    let all = vec!["compile", "template", "packer", "linker"];
    assert_eq!(keyed_on(linked.piece("block_0")), (all, 2));
    assert_eq!(keyed_on(linked.visit("t/block_0:template")), (vec!["template"], 2));
    assert_eq!(keyed_on(linked.visit("t/block_0:weights")), (vec!["packer"], 0));

    let compiled = rig.build(&[&module], false);
    assert_eq!(keyed_on(compiled.piece("block_0")), (vec!["compile"], 2));
}
