//! Builds the header of each kind of send WQE, and refuses a request that has none.

use super::{Bind, SendFlags, SendRequest};
use crate::control::{Access, Error, Result, Transport, WindowType, within};
use bnxt_re_hw::{
    AtomicHeader, BindAccess, BindFlags, BindHeader, RdmaHeader, SendHeader, UdHeader, WqeControl,
    WqeFlags, WqeType,
};

/// The WQE's flags for a request's.
#[inline(always)]
pub fn flags(flags: SendFlags, inline: bool) -> WqeFlags {
    let mut wqe = WqeFlags::empty();
    wqe.set(WqeFlags::FENCE, flags.contains(SendFlags::FENCE));
    wqe.set(WqeFlags::SIGNALLED, flags.contains(SendFlags::SIGNALLED));
    wqe.set(WqeFlags::SOLICITED, flags.contains(SendFlags::SOLICITED));
    wqe.set(WqeFlags::INLINE, inline);
    wqe
}

/// The header of an RC request whose data is `length` bytes in `entries` pieces.
#[inline(always)]
pub fn connected(
    control: WqeControl,
    request: &SendRequest,
    entries: usize,
    length: u32,
) -> Result<SendHeader> {
    let kind = control.kind;
    if control.flags.contains(WqeFlags::INLINE) && kind.fetches() {
        return Err(Error::Malformed("a READ or an atomic cannot be inline"));
    }
    if kind.is_atomic() {
        if (entries, length) != (1, 8) {
            return Err(Error::AtomicShape { entries, length: length.into() });
        }
        return Ok(atomic(control, request));
    }
    if kind.is_local() {
        return local(control, request, length);
    }
    let header = RdmaHeader {
        control,
        immediate: request.immediate.into(),
        length: length.into(),
        address: request.address.into(),
        rkey: request.rkey.0.into(),
        ..RdmaHeader::default()
    };
    Ok(SendHeader(header.to_words()))
}

#[inline(always)]
fn atomic(control: WqeControl, request: &SendRequest) -> SendHeader {
    // The hardware reads an addend from the operand. Older software put it in the compare
    // field, so it goes in both.
    let adds = control.kind == WqeType::FETCH_AND_ADD;
    let header = AtomicHeader {
        control,
        rkey: request.rkey.0.into(),
        address: request.address.into(),
        operand: if adds { request.compare_add } else { request.swap }.into(),
        compare: request.compare_add.into(),
    };
    SendHeader(header.to_words())
}

#[inline(always)]
fn local(control: WqeControl, request: &SendRequest, length: u32) -> Result<SendHeader> {
    if length != 0 || control.size != 2 {
        return Err(Error::Malformed("a bind or a local invalidation takes no data"));
    }
    let flags = control.flags - WqeFlags::INLINE;
    if control.kind == WqeType::BIND {
        return bind(flags, request.bind.ok_or(Error::Malformed("a bind needs a window"))?);
    }
    let control = WqeControl { flags, size: 0, ..control };
    let header =
        RdmaHeader { control, immediate: request.immediate.into(), ..RdmaHeader::default() };
    Ok(SendHeader(header.to_words()))
}

fn bind(flags: WqeFlags, bind: Bind) -> Result<SendHeader> {
    within("the window's length", bind.length, BindHeader::MAX_LENGTH)?;
    let mut access = BindAccess::empty();
    access.set(BindAccess::REMOTE_READ, bind.access.contains(Access::REMOTE_READ));
    access.set(BindAccess::REMOTE_WRITE, bind.access.contains(Access::REMOTE_WRITE));
    access.set(BindAccess::REMOTE_ATOMIC, bind.access.contains(Access::REMOTE_ATOMIC));
    let mut window = BindFlags::empty();
    window.set(BindFlags::ZERO_BASED, bind.zero_based);
    window.set(BindFlags::TYPE_2, bind.window_type == WindowType::Two);
    let header = BindHeader {
        kind: WqeType::BIND,
        flags,
        access,
        window,
        parent_key: bind.region.0.into(),
        window_key: bind.window.0.into(),
        address: bind.address.into(),
        length: bind.length.into(),
        ..BindHeader::default()
    };
    Ok(SendHeader(header.to_words()))
}

/// The header of a UD request.
#[inline(always)]
pub fn datagram(control: WqeControl, request: &SendRequest, length: u32) -> Result<SendHeader> {
    if !matches!(control.kind, WqeType::SEND | WqeType::SEND_WITH_IMM) {
        return Err(Error::Opcode { opcode: request.opcode.0, transport: Transport::Ud });
    }
    if control.flags.contains(WqeFlags::FENCE) {
        return Err(Error::Malformed("a datagram cannot be fenced"));
    }
    let Some(to) = request.datagram else {
        return Err(Error::Malformed("a datagram needs an address handle"));
    };
    let header = UdHeader {
        control,
        immediate: request.immediate.into(),
        length: length.into(),
        qkey: to.qkey.into(),
        remote_qp: (to.qp.0 & 0xff_ffff).into(),
        av_id: (to.ah.0 & 0xf_ffff).into(),
        ..UdHeader::default()
    };
    Ok(SendHeader(header.to_words()))
}
