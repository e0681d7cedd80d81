//! What a window's target makes of operations that no origin of ours would send.

use crate::support::*;
use bnxt_re::comm::Op;
use bnxt_re::comm::test_support::{Operation, RmaOpcode, apply};
use bnxt_re::{Access, Device};
use zerocopy::IntoBytes;

#[test]
fn an_operation_outside_the_window_fails_its_origin_and_touches_nothing() {
    let window = Device::private().unwrap().alloc_pd().unwrap().region(32, Access::REMOTE).unwrap();
    // After the header: a tag if it fetches, and operands. The last offset is the last valid one.
    let cases: [(RmaOpcode, &[u64], usize); 5] = [
        (RmaOpcode::Get, &[0, 16], 16),
        (RmaOpcode::CompareAndSwap, &[0, 0, 0], 24),
        (RmaOpcode::FetchAndOp, &[0, 0], 24),
        (RmaOpcode::Update, &[0, 0], 16),
        (RmaOpcode::Update, &[0], 24),
    ];
    for (opcode, body, last) in cases {
        let at = |offset| {
            let operands = 8 * (body.len() - usize::from(opcode != RmaOpcode::Update));
            let header = Operation::of(opcode, Op::Replace, offset, operands).into_bits();
            apply::<u64>(&window, [&[header], body].concat().as_bytes(), 64, &mut |_, _| Ok(()))
        };
        window.write(0, &[1; 32]);
        for offset in [last + 8, last - 4, Operation::MAX_BYTES - 7] {
            says(at(offset).unwrap_err(), "an operation outside a window");
        }
        assert_eq!(window.to_vec(), [1; 32]);
        at(last).unwrap();
    }
}
