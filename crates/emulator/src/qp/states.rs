//! This device's limits on a change of a QP's state.

use crate::port::MAX_RD_ATOMIC;
use bnxt_re_backend::{Error, QpAttributes, QpState, Result, Transport, check_transition, within};

/// Clamps `max_rd_atomic` to the limit, as Linux's driver does. Programs pass their peer's value.
pub fn cap(attributes: QpAttributes) -> QpAttributes {
    let max_rd_atomic = attributes.max_rd_atomic.map(|depth| depth.min(MAX_RD_ATOMIC));
    QpAttributes { max_rd_atomic, ..attributes }
}

/// Checks a change to a QP that is in state `from`, and gives the state that it leads to.
pub fn check(transport: Transport, from: QpState, change: &QpAttributes) -> Result<QpState> {
    let to = check_transition(transport, from, change)?;
    if let Some(port) = change.port.filter(|&port| port != 1) {
        return Err(Error::Invalid(format!("there is no port {port}: the device has only port 1")));
    }
    within("pkey_index", change.pkey_index.unwrap_or(0), 0_u16)?;
    within("max_dest_rd_atomic", change.max_dest_rd_atomic.unwrap_or(0), MAX_RD_ATOMIC)?;
    Ok(to)
}
