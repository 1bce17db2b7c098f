//! Runs mlkiln's jobs in private folders and process groups.
