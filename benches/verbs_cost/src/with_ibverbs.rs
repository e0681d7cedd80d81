//! The loops on the `ibverbs` crate, which has only SEND and receive.

use crate::{BYTES, Case, Result};
use ibverbs::{CompletionQueue, ibv_qp_type, ibv_wc};

pub fn run(case: Case, rounds: u64) -> Result<Option<u64>> {
    let context = ibverbs::devices()?.get(0).ok_or("no device")?.open()?;
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(256, 0)?);
    let prepared = pd.create_qp(&cq, &cq, ibv_qp_type::IBV_QPT_RC).build()?;
    let endpoint = prepared.endpoint();
    let (mut qp, mut region) = (prepared.handshake(endpoint)?, pd.allocate::<u8>(BYTES)?);
    // SAFETY: the device touches no memory.
    unsafe {
        match case {
            Case::Send => each_round(&cq, rounds, |id| qp.post_send(&mut region, .., id)),
            Case::Receive => each_round(&cq, rounds, |id| qp.post_receive(&mut region, .., id)),
            Case::Inline | Case::Write | Case::Chain => Ok(None),
        }
    }
}

#[inline(never)]
fn each_round(
    cq: &CompletionQueue<'_>,
    rounds: u64,
    mut post: impl FnMut(u64) -> std::io::Result<()>,
) -> Result<Option<u64>> {
    let (mut sum, mut room) = (0, [ibv_wc::default()]);
    for id in 0..rounds {
        post(id)?;
        let completion = cq.poll(&mut room)?.first().expect("the device completes at once");
        assert!(completion.is_valid());
        sum += completion.wr_id();
    }
    Ok(Some(sum))
}
