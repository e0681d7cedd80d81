//! Builds the preloaded library for the command to embed, since `cargo install` installs none.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const SOURCES: [&str; 8] = [
    "Cargo.toml",
    "Cargo.lock",
    "src",
    "crates",
    "hw/Cargo.toml",
    "hw/src",
    "preload",
    "cli/build.rs",
];

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn build(workspace: &Path, out: &Path) -> PathBuf {
    let target = variable("TARGET");
    let profile = if variable("PROFILE") == "release" { "preload" } else { "debug" };
    // OUT_DIR is PROFILE/build/THIS/out, and changes with features. One build serves them all.
    let folder = out.ancestors().nth(3).unwrap_or(out).join("preload");
    let mut cargo = Command::new(variable("CARGO"));
    cargo.current_dir(workspace).args(["build", "--locked", "--package", "bnxt-re-preload"]);
    cargo.args(["--target", &target]).arg("--target-dir").arg(&folder);
    // The outer cargo holds the lock on a build folder that the user has set.
    cargo.env("CARGO_BUILD_BUILD_DIR", &folder);
    cargo.args((profile == "preload").then_some("--profile=preload"));
    let status = cargo.status().expect("cargo can be run");
    assert!(status.success(), "the preloaded library did not build");
    folder.join(target).join(profile).join("libbnxt_re_preload.so")
}

fn main() {
    let workspace = Path::new(&variable("CARGO_MANIFEST_DIR")).join("..");
    let out = PathBuf::from(variable("OUT_DIR"));
    // Clippy makes no program, so it need not wait for the library.
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    let library = if env::var_os("CLIPPY_ARGS").is_some() {
        Vec::new()
    } else {
        for source in SOURCES {
            println!("cargo::rerun-if-changed={}", workspace.join(source).display());
        }
        fs::read(build(&workspace, &out)).expect("the library has been built")
    };
    let mut hasher = DefaultHasher::new();
    hasher.write(&library);
    println!("cargo::rustc-env=PRELOAD_HASH={:016x}", hasher.finish());
    fs::write(out.join("preload.so"), library).expect("OUT_DIR can be written");
}
