//! All that a Build.toml may hold. A new kind of target is a crate under tasks/ and a line here.

use mlkiln_plan::Grammar;

#[rustfmt::skip]
pub const GRAMMAR: Grammar = Grammar {
    kinds: &[
        mlkiln_llm::KIND,
        mlkiln_lower::KIND,
        mlkiln_c::KIND,
        mlkiln_cnn::KIND, mlkiln_combine::KIND,
        mlkiln_command::KIND,
    ],
    sections: &[
        mlkiln_driver::budget::SECTION,
        mlkiln_remote::SECTION,
        mlkiln_toolchain::SECTION,
    ],
};
