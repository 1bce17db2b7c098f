//! Nodes, keys and the scheduler of mlkiln.
