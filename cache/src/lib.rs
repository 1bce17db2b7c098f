//! Blobs, results and file digests for mlkiln.
