//! The loops on the `sideway` crate, through `ibv_post_send` and through `ibv_wr_*`.

use crate::{BYTES, CHAIN, Case, Result};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::completion::{GenericCompletionQueue, WorkCompletionStatus};
use sideway::ibverbs::device::DeviceList;
use sideway::ibverbs::queue_pair::{
    PostSendGuard, QueuePair, SetInlineData, SetScatterGatherEntry, WorkRequestFlags,
};
use std::hint::black_box;

/// The two kinds of CQ share no trait for polling.
macro_rules! subject {
    ($name:ident, $build:ident) => {
        pub fn $name(case: Case, rounds: u64) -> Result<Option<u64>> {
            let context = DeviceList::new()?.iter().next().ok_or("no device")?.open()?;
            let (pd, bytes) = (context.alloc_pd()?, black_box(&[0; BYTES][..]));
            let cq = context.create_cq_builder().setup_cqe(256).$build()?;
            let any_cq = GenericCompletionQueue::from(cq.clone());
            let mut builder = pd.create_qp_builder();
            let mut qp = builder.setup_send_cq(any_cq.clone()).setup_recv_cq(any_cq).$build()?;
            // SAFETY: the device touches no memory.
            let region = unsafe { pd.reg_mr(bytes.as_ptr() as _, BYTES, AccessFlags::LocalWrite) }?;
            let poll = || {
                let completion = cq.start_poll()?.next().map(|it| (it.status(), it.wr_id()));
                let (status, id) = completion.expect("the device completes at once");
                assert!(status == WorkCompletionStatus::Success as u32);
                Ok(id)
            };
            run(case, &mut qp, bytes, region.lkey(), rounds, poll).map(Some)
        }
    };
}

subject!(basic, build);
subject!(extended, build_ex);

fn run<Q: QueuePair>(
    case: Case,
    qp: &mut Q,
    bytes: &[u8],
    lkey: u32,
    rounds: u64,
    poll: impl Fn() -> Result<u64>,
) -> Result<u64> {
    let (address, length, flags) =
        (bytes.as_ptr() as u64, bytes.len() as u32, WorkRequestFlags::Signaled);
    // SAFETY: the device touches no memory.
    unsafe {
        match case {
            Case::Send => each_round(rounds, poll, |id| {
                let mut guard = qp.start_post_send();
                guard.construct_wr(id, flags).setup_send().setup_sge(lkey, address, length);
                Ok(guard.post()?)
            }),
            Case::Inline => each_round(rounds, poll, |id| {
                let mut guard = qp.start_post_send();
                guard.construct_wr(id, flags).setup_send().setup_inline_data(bytes);
                Ok(guard.post()?)
            }),
            Case::Write => each_round(rounds, poll, |id| {
                let mut guard = qp.start_post_send();
                guard.construct_wr(id, flags).setup_write(1, 4096).setup_sge(lkey, address, length);
                Ok(guard.post()?)
            }),
            Case::Chain => each_round(rounds, poll, |id| {
                let mut guard = qp.start_post_send();
                for index in 1..=CHAIN {
                    let flags = if index == CHAIN { flags } else { WorkRequestFlags::none() };
                    guard
                        .construct_wr(id, flags)
                        .setup_write(1, 4096)
                        .setup_sge(lkey, address, length);
                }
                Ok(guard.post()?)
            }),
            Case::Receive => each_round(rounds, poll, |id| {
                let mut guard = qp.start_post_recv();
                guard.construct_wr(id).setup_sge(lkey, address, length);
                Ok(guard.post()?)
            }),
        }
    }
}

#[inline(never)]
fn each_round(
    rounds: u64,
    poll: impl Fn() -> Result<u64>,
    mut post: impl FnMut(u64) -> Result<()>,
) -> Result<u64> {
    let mut sum = 0;
    for id in 0..rounds {
        post(id)?;
        sum += poll()?;
    }
    Ok(sum)
}
