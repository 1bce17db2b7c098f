//! NumPy's `.npz`: an uncompressed zip of arrays, in which the compiler takes its weights.

mod lowered;
mod read;
mod types;
mod write;

pub(crate) use lowered::{Array, read_arrays};
pub use read::{StoredWeight, import_npz};
pub(crate) use write::{NpzWriter, write_npz};

#[cfg(test)]
mod tests {
    use std::fs::File;

    use mlkiln_cache::Store;

    use super::*;
    use crate::dtype::DType;
    use crate::module::DeclaredWeight;
    use crate::tensor::Tensor;
    use crate::weight::Weight;

    fn matrix(values: [f32; 6]) -> Tensor {
        let uses = vec![("top.MatMul".into(), 1)];
        let declared =
            DeclaredWeight { name: "a.b".into(), shape: vec![2, 3], dtype: DType::F32, uses };
        let bytes: Vec<u8> = values.into_iter().flat_map(f32::to_le_bytes).collect();
        Tensor {
            declared,
            weight: Weight::bytes("a.b", DType::F32, bytes).transposed().labelled("the label"),
        }
    }

    #[test]
    fn what_is_written_is_read_back_in_the_narrowest_type_that_loses_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let path = folder.path().join("w.npz");
        for (last, dtype) in [(6.0, DType::Bf16), (1025.0, DType::F16), (0.1, DType::F32)] {
            write_npz(
                &store,
                &[matrix([1.0, 4.0, 2.0, 5.0, 3.0, last])],
                &mut File::create(&path).unwrap(),
            )
            .unwrap();
            let [stored] = &import_npz(&store, &path).unwrap()[..] else { panic!("one array") };
            assert_eq!((&*stored.name, stored.dtype), ("a.b", dtype));
            let mut values = Vec::new();
            crate::float::widen(dtype, &store.read(stored.blob).unwrap(), &mut values);
            assert_eq!(values, [1.0, 2.0, 3.0, 4.0, 5.0, last]);
        }
    }

    #[test]
    fn damage_to_any_byte_is_refused_or_leaves_the_values_alone() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let path = folder.path().join("w.npz");
        write_npz(&store, &[matrix([0.1; 6])], &mut File::create(&path).unwrap()).unwrap();
        let whole = std::fs::read(&path).unwrap();
        let expected = import_npz(&store, &path).unwrap();
        let mut refused = 0;
        for (at, flip) in (0..whole.len()).flat_map(|at| [(at, 1), (at, 0xFF)]) {
            let mut damaged = whole.clone();
            damaged[at] ^= flip;
            std::fs::write(&path, damaged).unwrap();
            match import_npz(&store, &path) {
                Ok(found) => assert_eq!(found[0].blob, expected[0].blob, "byte {at}"),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 300, "only {refused} were refused");
    }

    #[test]
    fn a_nan_is_reported_with_the_tensors_name() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let tensors = [matrix([0.0, 1.0, f32::NAN, 0.0, 0.0, 0.0])];
        let error = write_npz(&store, &tensors, &mut tempfile::tempfile().unwrap()).unwrap_err();
        assert!(error.to_string().contains("the label holds NaN"), "{error}");
    }
}
