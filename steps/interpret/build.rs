//! Works out the digests that logic.toml describes.

fn main() {
    mlkiln_logic::build::write_digests().expect("logic.toml describes the sources");
}
