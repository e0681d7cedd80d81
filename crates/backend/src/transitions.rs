//! The QP state machine: which transitions exist, and which attributes each takes.

use super::{AttributeMask as Mask, Error, QpAttributes, QpState, Result, Transport, within};

/// A transition's required attributes, and its optional ones.
fn rule(transport: Transport, from: QpState, to: QpState) -> Option<(Mask, Mask)> {
    use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
    let rc = transport == Transport::Rc;
    let pick = |on_rc: Mask, on_ud: Mask| if rc { on_rc } else { on_ud };
    let none = Mask::empty();
    let rights = pick(Mask::ACCESS_FLAGS, Mask::QKEY);
    let initial = Mask::PKEY_INDEX | Mask::PORT | rights;
    let retries = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC;
    let responding = Mask::AV | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
    let running = Mask::CUR_STATE | rights | pick(Mask::MIN_RNR_TIMER, none);
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (none, none),
        (Reset, Init) => (initial, none),
        (Init, Init) => (none, initial),
        (Init, Rtr) => (
            pick(responding | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN, none),
            Mask::PKEY_INDEX | rights,
        ),
        (Rtr, Rts) => (Mask::SQ_PSN | pick(retries, none), running),
        (Rts | Sqd | Sqe, Rts) => (none, running),
        (Rts, Sqd) => (none, Mask::EN_SQD_ASYNC_NOTIFY),
        (Sqd, Sqd) => (none, pick(initial | retries | responding, Mask::PKEY_INDEX | rights)),
        _ => return None,
    })
}

/// Checks a change to a QP that is in state `from` by the rules of every device, and gives the state
/// that it leads to.
pub fn check_transition(
    transport: Transport,
    from: QpState,
    change: &QpAttributes,
) -> Result<QpState> {
    let to = change.state.unwrap_or(from);
    let (needed, optional) = rule(transport, from, to).ok_or(Error::Transition { from, to })?;
    let (missing, foreign) =
        (needed - change.mask(), change.mask() - needed - optional - Mask::STATE);
    if !missing.is_empty() {
        return Err(Error::MissingAttributes { from, to, missing });
    }
    if !foreign.is_empty() {
        return Err(Error::ForeignAttributes { from, to, transport, foreign });
    }
    if let Some(believed) = change.current_state.filter(|&believed| believed != from) {
        return Err(Error::Invalid(format!("the QP is in {from}, and not in {believed}")));
    }
    within("dest_qp_num", change.dest_qp.unwrap_or_default().0, 0xff_ffff_u32)?;
    for (what, value, limit) in [
        ("timeout", change.timeout, 31_u8),
        ("retry_cnt", change.retry_count, 7),
        ("rnr_retry", change.rnr_retry, 7),
        ("min_rnr_timer", change.min_rnr_timer, 31),
    ] {
        within(what, value.unwrap_or(0), limit)?;
    }
    Ok(to)
}
