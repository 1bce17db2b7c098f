//! Reads Build.toml and turns its targets into a graph.
