//! The code in the README is `examples/hello.rs`, and that in the guide is `examples/tour.rs`.

#[test]
fn the_readme_shows_the_tested_example() {
    let (_, rest) = include_str!("../README.md").split_once("```rust\n").unwrap();
    let (shown, _) = rest.split_once("```").unwrap();
    assert!(shown.contains("fn main()"));
    assert!(include_str!("../examples/hello.rs").contains(shown), "the two have drifted apart");
}

#[test]
fn the_guide_to_comm_shows_the_whole_of_the_tested_tour() {
    let blocks = include_str!("../docs/comm.md").split("```rust\n").skip(1);
    let shown: String = blocks.map(|block| block.split_once("```").unwrap().0).collect();
    fn code(text: &str) -> Vec<&str> {
        text.lines().filter(|line| !line.is_empty() && !line.starts_with("//!")).collect()
    }
    assert_eq!(code(&shown), code(include_str!("../examples/tour.rs")));
}
