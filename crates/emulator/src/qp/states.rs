//! The QP state machine: which transitions exist, and which attributes each takes.

use crate::port::MAX_RD_ATOMIC;
use bnxt_re_backend::{
    AttributeMask as Mask, Error, QpAttributes, QpState, Result, Transport, within,
};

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

/// Clamps `max_rd_atomic` to the limit, as Linux's driver does. Programs pass their peer's value.
pub fn cap(attributes: QpAttributes) -> QpAttributes {
    let max_rd_atomic = attributes.max_rd_atomic.map(|depth| depth.min(MAX_RD_ATOMIC));
    QpAttributes { max_rd_atomic, ..attributes }
}

/// Checks a change to a QP that is in state `from`, and gives the state that it leads to.
pub fn check(transport: Transport, from: QpState, change: &QpAttributes) -> Result<QpState> {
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
    if let Some(port) = change.port.filter(|&port| port != 1) {
        return Err(Error::Invalid(format!("there is no port {port}: the device has only port 1")));
    }
    within("pkey_index", change.pkey_index.unwrap_or(0), 0_u16)?;
    within("dest_qp_num", change.dest_qp.unwrap_or_default().0, 0xff_ffff_u32)?;
    for (what, value, limit) in [
        ("timeout", change.timeout, 31),
        ("retry_cnt", change.retry_count, 7),
        ("rnr_retry", change.rnr_retry, 7),
        ("min_rnr_timer", change.min_rnr_timer, 31),
        ("max_dest_rd_atomic", change.max_dest_rd_atomic, MAX_RD_ATOMIC),
    ] {
        within(what, value.unwrap_or(0), limit)?;
    }
    Ok(to)
}
