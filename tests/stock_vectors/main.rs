//! Replays recordings of Broadcom's own provider through the driver: see `tests/vectors`.

#[path = "../mock_device/mod.rs"]
mod mock_device;
mod provider_bugs;
mod record;
mod replay;

use bnxt_re::Profile;
use record::Record;
use serde_json::{Value, json};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

const BUNDLED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/vectors");

#[test]
fn the_driver_agrees_with_every_recording() {
    replay_folder(Path::new(&std::env::var_os("BNXT_RE_VECTORS").unwrap_or(BUNDLED.into())));
}

#[test]
#[should_panic(expected = "holds no recording")]
fn an_empty_folder_fails() {
    replay_folder(tempfile::tempdir().unwrap().path());
}

#[test]
fn a_change_to_any_kind_of_output_is_noticed() {
    let original = load(&Path::new(BUNDLED).join("thor.jsonl"));
    for (field, wrong) in [
        ("/wqes/0/hex", json!("ff".repeat(48))),
        ("/wqes", json!([])),
        ("/entries/0/hex", json!("ff".repeat(16))),
        ("/doorbells/0", json!("0x1")),
        ("/sq_slots", json!(8)),
        ("/result", json!(22)),
        ("/bad_wr", json!(9)),
        ("/wcs/0/byte_len", json!(u32::MAX)),
    ] {
        let mut lines = original.clone();
        *lines.iter_mut().find_map(|line| line.pointer_mut(field)).unwrap() = wrong;
        assert!(replay_lines(Profile::Thor, lines).is_err(), "a wrong {field} passed");
    }
}

fn replay_folder(folder: &Path) {
    let listing = folder.read_dir().unwrap_or_else(|error| panic!("{folder:?}: {error}"));
    let mut files: Vec<PathBuf> = listing.map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "jsonl"));
    files.sort();
    let mut replayed = 0;
    for file in files {
        let lines = load(&file);
        let count = lines.len();
        let outcome = match target(&lines[0]) {
            Ok(profile) => {
                if let Err(place) = replay_lines(profile, lines) {
                    panic!("the driver differs from {} at {place}", file.display());
                }
                replayed += 1;
                format!("{count} records agree")
            }
            Err(reason) => format!("NOT REPLAYED: {reason}"),
        };
        // Unlike `eprintln!`, this shows when the test passes too.
        let _ = writeln!(std::io::stderr(), "{}: {outcome}", file.display());
    }
    assert!(replayed > 0, "{folder:?} holds no recording of rdma-core 65 on thor or thor2");
}

fn load(file: &Path) -> Vec<Value> {
    let text = std::fs::read_to_string(file).unwrap_or_else(|error| panic!("{file:?}: {error}"));
    let parse = |line| serde_json::from_str(line).unwrap_or_else(|e| panic!("{file:?}: {e}"));
    let lines: Vec<Value> = text.lines().map(parse).collect();
    assert!(
        lines.len() > 1 && lines[0]["op"] == "device" && lines[0]["format"] == 1,
        "{file:?} is not a recording in format 1"
    );
    lines
}

/// The chip to replay a recording on, or why the driver is not meant to match it.
fn target(device: &Value) -> Result<Profile, String> {
    if device["rdma_core"] != 65 {
        return Err(format!("it is of rdma-core {}, and the target is 65", device["rdma_core"]));
    }
    if device["profile"] == "thor-push" {
        return Err("it uses push doorbells, which the driver does not".into());
    }
    let profile = Profile::ALL.into_iter().find(|profile| device["profile"] == profile.name());
    let profile = profile.unwrap_or_else(|| panic!("there is no profile {}", device["profile"]));
    assert_eq!(device["chip"], profile.part_id());
    assert_eq!(device["max_sge"], profile.max_sge());
    assert_eq!(device["wqe_mode"] == "variable", profile.is_variable());
    Ok(profile)
}

/// Replays each scenario on a new device, or says where the first difference is.
fn replay_lines(profile: Profile, mut lines: Vec<Value>) -> Result<(), String> {
    let mut line_number = 1;
    for scenario in lines[1..].chunk_by_mut(|_, next| next["op"] != "scenario") {
        let name = scenario[0].text("name").to_owned();
        provider_bugs::correct(&name, profile, scenario);
        let mut replay = replay::Replay::new(profile);
        for line in scenario {
            line_number += 1;
            catch_unwind(AssertUnwindSafe(|| replay.step(line)))
                .map_err(|_| format!("line {line_number}, in {name}: {line}"))?;
        }
    }
    Ok(())
}
