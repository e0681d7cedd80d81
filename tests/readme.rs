//! The README's example is `examples/hello.rs`, which `cargo test` runs.

#[test]
fn the_readme_shows_the_tested_example() {
    let (_, rest) = include_str!("../README.md").split_once("```rust\n").unwrap();
    let (shown, _) = rest.split_once("```").unwrap();
    assert!(shown.contains("fn main()"));
    assert!(include_str!("../examples/hello.rs").contains(shown), "the two have drifted apart");
}
