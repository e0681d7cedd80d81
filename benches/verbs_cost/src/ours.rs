//! The loops on bnxt-re's safe API.

use crate::{BYTES, CHAIN, Case};
use bnxt_re::{
    Access, Buffer, Buffers, CompletionQueue, Device, QueuePair, RemoteAddress, Request, Result,
};
use std::hint::black_box;

pub fn run(case: Case, rounds: u64) -> crate::Result<Option<u64>> {
    let pd = Device::builder().nic("null0").open()?.alloc_pd()?;
    let (mut qp, _peer) = pd.connected_pair()?;
    let (cq, buffer) = (qp.send_cq().clone(), pd.buffer(BYTES)?);
    let to = pd.region(BYTES, Access::REMOTE_WRITE)?.remote();
    Ok(Some(match case {
        Case::Send => with_buffer(&mut qp, &cq, buffer, rounds, |qp, id, buffer| {
            Ok(qp.post_send(Request::send(buffer).id(id))?)
        }),
        Case::Write => with_buffer(&mut qp, &cq, buffer, rounds, |qp, id, buffer| {
            Ok(qp.post_send(Request::write(buffer, to).id(id))?)
        }),
        Case::Receive => {
            with_buffer(
                &mut qp,
                &cq,
                buffer,
                rounds,
                |qp, id, buffer| Ok(qp.post_recv(id, buffer)?),
            )
        }
        Case::Chain => chains(&mut qp, &cq, pd.buffers(CHAIN, BYTES)?.into(), to, rounds),
        Case::Inline => inline(&mut qp, &cq, black_box(&[0; BYTES][..]), rounds),
    }?))
}

#[inline(never)]
fn with_buffer(
    qp: &mut QueuePair,
    cq: &CompletionQueue,
    mut buffer: Buffer,
    rounds: u64,
    post: impl Fn(&mut QueuePair, u64, Buffer) -> Result<()>,
) -> Result<u64> {
    let mut sum = 0;
    for id in 0..rounds {
        post(qp, id, buffer)?;
        let completion = cq.poll()?.expect("the device completes at once").ok()?;
        sum += completion.id();
        buffer = completion.into_buffer().expect("the buffer comes back");
    }
    Ok(sum)
}

#[inline(never)]
fn inline(qp: &mut QueuePair, cq: &CompletionQueue, bytes: &[u8], rounds: u64) -> Result<u64> {
    let mut sum = 0;
    for id in 0..rounds {
        qp.post_send(Request::send(bytes).id(id))?;
        sum += cq.poll()?.expect("the device completes at once").ok()?.id();
    }
    Ok(sum)
}

#[inline(never)]
fn chains(
    qp: &mut QueuePair,
    cq: &CompletionQueue,
    mut buffers: Buffers,
    to: RemoteAddress,
    rounds: u64,
) -> Result<u64> {
    let (mut sum, mut last) = (0, buffers.next());
    for id in 0..rounds {
        let mut chain = qp.chain();
        for buffer in buffers {
            chain.post_send(Request::write(buffer, to).unsignalled())?;
        }
        chain.post_send(Request::write(last.expect("the buffer comes back"), to).id(id))?;
        drop(chain);
        let mut completion = cq.poll()?.expect("the device completes at once").ok()?;
        sum += completion.id();
        (buffers, last) = (completion.take_unsignalled(), completion.into_buffer());
    }
    Ok(sum)
}
