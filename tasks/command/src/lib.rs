//! The task kind of mlkiln: any command as a cached node.
