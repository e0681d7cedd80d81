//! Fragments of `comm`. Whole ones must do to a window what a model does; damaged ones may be
//! refused, and must not panic.

mod model;

use crate::input::Input;
use bnxt_re::comm::test_support::apply;
use bnxt_re::comm::test_support::wire::{CONTROL_BYTES, Context, Control, Kind, WireRecord};
use bnxt_re::comm::{Element, Failure};
use bnxt_re::{Access, Device, Region};
use model::{MOST_FETCHED, Model, Number, Outcome, WINDOW_BYTES};
use std::sync::LazyLock;

static WINDOW: LazyLock<Region> = LazyLock::new(|| {
    let pd = Device::private().unwrap().alloc_pd().unwrap();
    pd.region(WINDOW_BYTES, Access::REMOTE_WRITE).unwrap()
});

/// Takes a fragment's records, up to the first that is refused.
fn receive<T: Element>(mut records: &[u8]) -> Result<Outcome, Failure> {
    let mut outcome = Outcome::default();
    while !records.is_empty() {
        let before = records.len();
        let record = WireRecord::take(&mut records)?;
        assert_eq!(before - records.len(), WireRecord::size(record.body().len()));
        if record.kind == Kind::CONTROL {
            check_control(Control::decode(record.body())?);
        } else if record.kind == Kind::OPERATIONS {
            let mut reply = |ticket, bytes: &[u8]| {
                assert!(bytes.len() <= MOST_FETCHED);
                outcome.replies.push((ticket, bytes.to_vec()));
                Ok(())
            };
            let served = apply::<T>(&WINDOW, record.body(), MOST_FETCHED, &mut reply)?;
            outcome.writes += served.writes;
            outcome.reads += served.reads;
        } else {
            outcome.others.push(record.body().to_vec());
        }
    }
    Ok(outcome)
}

/// Whatever is accepted could have been sent.
fn check_control(control: Control) {
    let again = Control::decode(control.encode(&mut [0; CONTROL_BYTES])).unwrap();
    assert_eq!(format!("{again:?}"), format!("{control:?}"));
}

fn append(fragment: &mut Vec<u8>, kind: Kind, body: &[u8]) {
    let start = fragment.len();
    fragment.resize(start + WireRecord::size(body.len()), 0xff);
    WireRecord::write(&mut fragment[start..], kind, Context::of_window(0), body, &[]);
}

fn run_on<T: Number>(bytes: &[u8], input: &mut Input) {
    let (mut model, mut fragment) = (Model::<T>::new(), Vec::new());
    WINDOW.write(0, &model.bytes());
    let damage: [(u16, u8); 3] = input.any();
    while input.goes_on() {
        if input.below(8) == 7 {
            let message = vec![input.any(); input.below(40)];
            append(&mut fragment, Kind::MESSAGE, &message);
            model.outcome.others.push(message);
        } else {
            let operations: Vec<_> = (0..=input.below(4)).flat_map(|_| model.step(input)).collect();
            append(&mut fragment, Kind::OPERATIONS, &operations);
        }
    }
    assert_eq!(receive::<T>(&fragment).expect("it is whole"), model.outcome);
    assert!(WINDOW.to_vec() == model.bytes(), "the window differs from the model");

    let length = fragment.len();
    for (at, bits) in damage.into_iter().filter(|_| length != 0) {
        fragment[usize::from(at) % length] ^= bits;
        let _ = receive::<T>(&fragment);
        let _ = receive::<T>(&fragment[..usize::from(at) % length]);
    }
    let _ = receive::<T>(bytes);
    for kind in [Kind::CONTROL, Kind::OPERATIONS] {
        fragment.clear();
        append(&mut fragment, kind, bytes);
        let _ = receive::<T>(&fragment);
    }
}

pub fn run(bytes: &[u8]) {
    // The last byte chooses, since the first ones are also read as a fragment.
    let Some((choice, bytes)) = bytes.split_last() else { return };
    let runs = [run_on::<u64>, run_on::<i64>, run_on::<i32>, run_on::<u16>, run_on::<i8>];
    runs[usize::from(*choice) % runs.len()](bytes, &mut Input::new(bytes));
}
