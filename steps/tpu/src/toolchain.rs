//! The environment in which tpu_mlir's programs run.

use mlkiln_exec::{Job, Text, Tool};

/// A job without commands, in the environment that the toolchain's programs need.
pub fn toolchain_job<'a>(tpu_mlir: &Tool) -> Job<'a> {
    // The compiler locks each kernel through a file `/tmp/ppl_KEY.lock`, whatever TMPDIR says.
    let mut job =
        Job { tools: vec![tpu_mlir.clone()], shell_safe: true, uses_tmp: true, ..Job::default() };
    for &(name, folders) in mlkiln_toolchain::TPU_MLIR_ENV {
        let folders = folders.iter().map(|folder| tpu_mlir.path(folder));
        match name {
            "PATH" => job.path.extend(folders),
            _ => _ = job.env.insert(name.to_owned(), Text::search_path(folders)),
        }
    }
    // Pieces run side by side, and OpenMP's waiting threads would only take their time.
    job.env.insert("OMP_NUM_THREADS".into(), "1".into());
    // The compiler copies its weights many times. Huge pages save it a third of its time.
    job.env.insert("GLIBC_TUNABLES".into(), "glibc.malloc.hugetlb=1".into());
    job
}
