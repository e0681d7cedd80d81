//! The fuzz targets' bodies. Each reads its input as a sequence of mostly valid operations.
//!
//! libfuzzer-sys aborts on a panic in any thread, so one in a device's thread is a crash too.

pub mod connections;
pub mod cqes;
pub mod fragments;
mod input;
mod memory;
#[path = "../../tests/mock_device/mod.rs"]
mod mock_device;
#[path = "../../tests/wire/network.rs"]
#[allow(dead_code)] // The fuzzer injects its own faults.
mod network;
pub mod packets;
pub mod peer;
mod program;
pub mod records;
mod rings;
mod wqe;

use input::Input;
use program::{Device, Program};

/// Writes WQEs and doorbells to QPs that are connected to each other.
pub fn wqes(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    let mut program = Program::start(Device::pick(input), None, input);
    while input.goes_on() {
        program.step(input);
    }
    program.finish();
}
