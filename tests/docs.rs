//! The documentation: its code is that of the tested examples, and its links lead somewhere.

use std::fs;
use std::path::{Path, PathBuf};

#[test]
fn the_readme_shows_the_tested_example() {
    let (_, rest) = include_str!("../README.md").split_once("```rust\n").unwrap();
    let (shown, _) = rest.split_once("```").unwrap();
    assert!(shown.contains("fn main()"));
    assert!(include_str!("../examples/hello.rs").contains(shown), "the two have drifted apart");
}

#[test]
fn the_guide_to_comm_shows_the_whole_of_the_tested_tour() {
    let blocks = include_str!("../docs/guide/comm.md").split("```rust\n").skip(1);
    let shown: String = blocks.map(|block| block.split_once("```").unwrap().0).collect();
    fn code(text: &str) -> Vec<&str> {
        text.lines().filter(|line| !line.is_empty() && !line.starts_with("//!")).collect()
    }
    assert_eq!(code(&shown), code(include_str!("../examples/tour.rs")));
}

#[test]
fn the_guide_to_connections_shows_the_tested_examples() {
    let guide = include_str!("../docs/guide/connections.md");
    for example in
        [include_str!("../examples/echo/server.rs"), include_str!("../examples/echo/client.rs")]
    {
        assert!(guide.contains(&example[example.find("fn main()").unwrap()..]));
    }
}

/// The anchor that GitHub gives a heading.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase();
    words.replace(|it: char| !it.is_alphanumeric() && !" -_".contains(it), "").replace(' ', "-")
}

/// The files in a folder and in its subfolders.
fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let manual = files_under(&root.join("docs")).into_iter();
    let pages = manual.chain(["README.md", "CHANGELOG.md"].map(|name| root.join(name)));
    let mut links = 0;
    for page in pages.filter(|page| page.extension().is_some_and(|ending| ending == "md")) {
        let text = fs::read_to_string(&page).unwrap();
        let prose: String = text.split("```").step_by(2).collect();
        let targets = prose.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, heading) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = || {
                let text = fs::read_to_string(&file).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            assert!(file.exists() && (heading.is_empty() || has_heading()), "{page:?}: {target}");
            links += 1;
        }
    }
    assert!(links > 50);
}
