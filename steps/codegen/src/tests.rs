//! Tests that span several modules.

use crate::generate::generate;
use crate::harness;
use crate::options::{Options, Profile};

#[test]
fn the_listed_system_headers_are_those_that_the_c_includes() {
    let included = |texts: &[&str]| -> Vec<String> {
        let lines = texts.iter().flat_map(|text| text.lines());
        let names = lines.filter_map(|line| line.strip_prefix("#include <")?.strip_suffix('>'));
        names.map(Into::into).collect()
    };
    let module = "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
        %y = stablehlo.tanh %x : tensor<2xf32>
        return %y : tensor<2xf32>
    }";
    for profile in [Profile::Portable, Profile::Host, Profile::Coral] {
        let model = generate(module, &Options::new("m", profile)).unwrap();
        let [header, source] =
            ["m.h", "m.c"].map(|name| str::from_utf8(&model.files[name]).unwrap());
        assert_eq!(included(&[header, source]), profile.system_headers());
        // Coral's harness has a second half for the host, which is keyed as the portable one is.
        let harness = model.interface.harness();
        let (own, on_host) = harness.split_once("/* On the host,").unwrap_or((&harness, ""));
        assert_eq!(included(&[header, own]), harness::system_headers(profile));
        let portable = harness::system_headers(Profile::Portable);
        assert!(included(&[on_host]).iter().all(|name| portable.contains(&name.as_str())));
    }
}
