//! The `bnxt-re` command.
fn main() {}
