//! From a program's work request to the driver's.

use super::super::abi::objects::{Ah, Mw};
use super::super::abi::work::{BindInfo, MW_TYPE_1, SendWr, Sge};
use bnxt_re::hw::MAX_SGE;
use bnxt_re::{Access, AhId, Key, QpNum, WindowType};
use bnxt_re_driver::{Bind, Datagram, Opcode, Payload, SendFlags, SendRequest};

/// A C array, whose address may be null if it is empty.
///
/// # Safety
/// Otherwise it must hold `length` values, for as long as the slice is used.
#[inline]
pub unsafe fn slice<'a, T>(first: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, length) } }
}

/// A request's scatter entries.
#[derive(Clone, Copy)]
pub struct Entries<'a> {
    list: &'a [Sge],
    /// The request's `num_sge`, which may be too large for `list`.
    count: usize,
    inline: bool,
}

impl<'a> Entries<'a> {
    #[inline]
    pub fn keyed(list: &'a [Sge]) -> Self {
        Self { list, count: list.len(), inline: false }
    }

    /// # Safety
    /// If `inline`, each entry must name readable bytes.
    #[inline]
    pub unsafe fn new(list: &'a [Sge], inline: bool) -> Self {
        Self { list, count: list.len(), inline }
    }

    /// A list too long for any queue is not borrowed: its length may be a negative `num_sge`.
    ///
    /// # Safety
    /// A shorter list must be as [`slice`] and [`Self::new`] require.
    #[inline]
    pub unsafe fn of_request(first: *const Sge, num_sge: u32, inline: bool) -> Self {
        let count = num_sge as usize;
        // SAFETY: the caller's promise.
        let list = if count <= MAX_SGE { unsafe { slice(first, count) } } else { &[] };
        Self { list, count, inline }
    }
}

impl Payload<()> for Entries<'_> {
    #[inline]
    fn is_inline(&self) -> bool {
        self.inline
    }

    #[inline]
    fn is_single(&self) -> bool {
        self.list.len() == 1
    }

    #[inline]
    fn measure(&self) -> (usize, u64) {
        (self.count, self.list.iter().map(|sge| u64::from(sge.length)).sum())
    }

    #[inline]
    fn entries(&self) -> impl Iterator<Item = bnxt_re::Sge> {
        self.list.iter().map(|sge| {
            // The hardware has the length and the key the other way round: one load and a rotation.
            // SAFETY: an entry is two words, with no padding.
            let [address, both] = unsafe { std::mem::transmute::<Sge, [u64; 2]>(*sge) };
            let both = both.rotate_left(32);
            let [lkey, length]: [u32; 2] = zerocopy::transmute!(both);
            bnxt_re::Sge::new(address, lkey, length)
        })
    }

    #[inline]
    fn bytes(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: the driver asks only if the data is inline, which `new` vouches for.
        self.list.iter().map(|sge| unsafe { slice(sge.addr as *const u8, sge.length as usize) })
    }

    #[inline]
    fn into_token(self) {}
}

#[inline]
pub fn flags(send_flags: u32) -> SendFlags {
    SendFlags::from_bits_truncate(send_flags as u8)
}

#[inline]
pub fn datagram(ah: Option<&Ah>, qp: u32, qkey: u32) -> Option<Datagram> {
    ah.map(|ah| Datagram { ah: AhId(ah.handle), qp: QpNum(qp), qkey })
}

/// A bind that sets the key byte of the window's rkey from `rkey`.
///
/// # Safety
/// `info.mr` must be null or a live region.
pub unsafe fn bind(window: Option<&Mw>, rkey: u32, info: &BindInfo) -> Option<Bind> {
    const ZERO_BASED: u32 = 1 << 5;
    window.map(|window| Bind {
        window: Key(window.rkey & !0xff | rkey & 0xff),
        window_type: if window.r#type == MW_TYPE_1 { WindowType::One } else { WindowType::Two },
        // SAFETY: the caller's promise.
        region: Key(unsafe { info.mr.as_ref() }.map_or(0, |region| region.lkey)),
        address: info.addr,
        length: info.length,
        access: Access::from_bits_truncate(info.mw_access_flags as u8),
        zero_based: info.mw_access_flags & ZERO_BASED != 0,
    })
}

/// Reads only the fields that the opcode and the QP's type give a meaning.
///
/// # Safety
/// Those fields must be valid. `opcode` is the request's own, given apart so that it can be a
/// constant.
// It must be inlined for a constant opcode to remove the other arms.
#[inline(always)]
pub unsafe fn decode(wr: &SendWr, opcode: Opcode, on_ud: bool) -> SendRequest {
    let mut request =
        SendRequest { id: wr.wr_id, opcode, flags: flags(wr.send_flags), ..SendRequest::default() };
    request.immediate = match opcode {
        Opcode::SEND_WITH_IMM | Opcode::RDMA_WRITE_WITH_IMM => u32::from_be(wr.imm_data),
        Opcode::SEND_WITH_INV | Opcode::LOCAL_INV => wr.imm_data,
        _ => 0,
    };
    // SAFETY: each arm reads the member that the caller vouches for.
    unsafe {
        match opcode {
            Opcode::SEND | Opcode::SEND_WITH_IMM if on_ud => {
                let to = &wr.wr.ud;
                request.datagram = datagram(to.ah.as_ref(), to.remote_qpn, to.remote_qkey);
            }
            Opcode::RDMA_WRITE | Opcode::RDMA_WRITE_WITH_IMM | Opcode::RDMA_READ => {
                (request.address, request.rkey) = (wr.wr.rdma.remote_addr, Key(wr.wr.rdma.rkey));
            }
            Opcode::ATOMIC_CMP_AND_SWP | Opcode::ATOMIC_FETCH_AND_ADD => {
                let atomic = &wr.wr.atomic;
                (request.address, request.rkey) = (atomic.remote_addr, Key(atomic.rkey));
                (request.compare_add, request.swap) = (atomic.compare_add, atomic.swap);
            }
            Opcode::BIND_MW => {
                request.bind = bind(wr.bind_mw.mw.as_ref(), wr.bind_mw.rkey, &wr.bind_mw.bind_info);
            }
            _ => {}
        }
    }
    request
}
