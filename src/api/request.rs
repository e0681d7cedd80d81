//! Send requests, and the data that they can carry.

use super::{AddressHandle, BorrowedSlice, Buffer, Buffers, RemoteAddress};
use bnxt_re_backend::{Error, Key, QpNum};
use bnxt_re_driver::{Datagram, Opcode, Payload, Refused, SendFlags, SendRequest};
use std::convert::identity;

mod sealed {
    /// Data that stays valid for as long as the device may use it. Only this crate can guarantee
    /// that.
    pub trait Owned {
        /// Whether it is registered memory that the device may only read.
        const IS_READ_ONLY: bool = false;
    }
}

/// Data that a request can take its bytes from.
///
/// | Type | What happens |
/// |---|---|
/// | [`Buffer`] | It moves into the queue, and comes back in the completion |
/// | [`Buffers`] | The same, as a scatter list |
/// | `&[u8]`, `&[u8; N]` | The bytes are copied into the WQE, up to the QP's `max_inline` |
/// | [`BorrowedSlice`] | The device reads the bytes where they are |
/// | `()` | The message is empty |
///
/// Scatter entries could name any memory, so they need [`post_send_raw`](crate::QueuePair::post_send_raw):
///
/// ```compile_fail,E0277
/// # let pd = bnxt_re::Device::private()?.alloc_pd()?;
/// # let (mut qp, _) = pd.connected_pair()?;
/// qp.post_send(bnxt_re::Request::send(&[bnxt_re::Sge::default()][..]))?;
/// # Ok::<(), bnxt_re::Error>(())
/// ```
pub trait Source: sealed::Owned + Payload<Buffers> {
    /// What a refused post returns: the buffers, or `()` for borrowed bytes, so that the error
    /// borrows nothing.
    type Returned: Send + Sync + 'static;

    /// Converts the data of a refused request.
    fn returned(self) -> Self::Returned;

    /// Recovers the data of a refused request from the buffers that its queue held.
    #[doc(hidden)]
    fn restored(buffers: Buffers) -> Self::Returned;
}

/// Drops any borrowed bytes from a refused request.
#[inline]
pub(super) fn returned<D: Source>(Refused { error, data }: Refused<D>) -> Refused<D::Returned> {
    Refused { error, data: data.returned() }
}

/// As [`returned`], for a real device, whose queues take the buffers before the provider can refuse.
#[inline]
pub(super) fn restored<D: Source>(
    Refused { error, data }: Refused<Buffers>,
) -> Refused<D::Returned> {
    Refused { error, data: D::restored(data) }
}

/// Data that a request can put bytes in: a [`Buffer`], [`Buffers`], or `()` for none.
///
/// ```compile_fail,E0277
/// # let pd = bnxt_re::Device::private()?.alloc_pd()?;
/// # let (mut qp, _) = pd.connected_pair()?;
/// qp.post_recv(0, b"borrowed bytes cannot be written later")?;
/// # Ok::<(), bnxt_re::Error>(())
/// ```
pub trait Destination: Source<Returned = Self> {}

macro_rules! owned {
    ($($type:ty = $restore:expr),*) => {$(
        impl sealed::Owned for $type {}
        impl Destination for $type {}
        impl Source for $type {
            type Returned = Self;

            #[inline]
            fn returned(self) -> Self {
                self
            }

            #[inline]
            fn restored(buffers: Buffers) -> Self {
                $restore(buffers)
            }
        }
    )*};
}

owned!(Buffer = only_buffer, Buffers = identity, () = drop);

fn only_buffer(mut buffers: Buffers) -> Buffer {
    buffers.next().expect("a refusal returns the buffer")
}

impl sealed::Owned for BorrowedSlice {
    const IS_READ_ONLY: bool = true;
}

impl Source for BorrowedSlice {
    type Returned = ();

    fn returned(self) {}

    fn restored(_: Buffers) {}
}

impl sealed::Owned for &[u8] {}
impl Source for &[u8] {
    type Returned = ();

    fn returned(self) {}

    fn restored(_: Buffers) {}
}

impl<const N: usize> sealed::Owned for &[u8; N] {}
impl<const N: usize> Source for &[u8; N] {
    type Returned = ();

    fn returned(self) {}

    fn restored(_: Buffers) {}
}

impl Payload<Buffers> for () {
    #[inline]
    fn into_token(self) -> Buffers {
        Buffers::default()
    }
}

/// Borrowed bytes go inline.
macro_rules! inline_payload {
    () => {
        #[inline]
        fn is_inline(&self) -> bool {
            true
        }

        #[inline]
        fn measure(&self) -> (usize, u64) {
            // Inline bytes use no scatter entry.
            (0, self.len() as u64)
        }

        #[inline]
        fn bytes(&self) -> impl Iterator<Item = &[u8]> {
            std::iter::once(&self[..])
        }

        #[inline]
        fn into_token(self) -> Buffers {
            Buffers::default()
        }
    };
}

impl Payload<Buffers> for &[u8] {
    inline_payload!();
}

impl<const N: usize> Payload<Buffers> for &[u8; N] {
    inline_payload!();
}

/// A request for [`QueuePair::post_send`](crate::QueuePair::post_send).
///
/// It has id 0 and is signalled, unless its methods say otherwise.
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<D> {
    pub(super) raw: SendRequest,
    pub(super) data: D,
}

impl<D> Request<D> {
    #[inline]
    pub(super) fn new(opcode: Opcode, data: D) -> Self {
        Self {
            raw: SendRequest { opcode, flags: SendFlags::SIGNALLED, ..SendRequest::default() },
            data,
        }
    }

    #[inline]
    fn with(mut self, change: impl FnOnce(&mut SendRequest)) -> Self {
        change(&mut self.raw);
        self
    }

    #[inline]
    fn remote(opcode: Opcode, data: D, at: RemoteAddress) -> Self {
        Self::new(opcode, data).with(|raw| (raw.address, raw.rkey) = (at.address, at.key))
    }

    /// A SEND, which fills the peer's next receive.
    #[inline]
    pub fn send(data: D) -> Self {
        Self::new(Opcode::SEND, data)
    }

    /// A SEND with immediate data, which appears in the peer's completion.
    #[inline]
    pub fn send_with_immediate(data: D, immediate: u32) -> Self {
        Self::new(Opcode::SEND_WITH_IMM, data).with(|raw| raw.immediate = immediate)
    }

    /// A SEND that also invalidates one of the peer's type 2 windows.
    #[inline]
    pub fn send_with_invalidate(data: D, key: Key) -> Self {
        Self::new(Opcode::SEND_WITH_INV, data).with(|raw| raw.immediate = key.0)
    }

    /// An RDMA WRITE into the peer's memory. The peer gets no completion.
    #[inline]
    pub fn write(data: D, to: RemoteAddress) -> Self {
        Self::remote(Opcode::RDMA_WRITE, data, to)
    }

    /// An RDMA WRITE that then completes the peer's next receive with immediate data.
    #[inline]
    pub fn write_with_immediate(data: D, to: RemoteAddress, immediate: u32) -> Self {
        Self::remote(Opcode::RDMA_WRITE_WITH_IMM, data, to).with(|raw| raw.immediate = immediate)
    }

    /// An RDMA READ of the peer's memory. `into` must be a [`Destination`].
    #[inline]
    pub fn read(into: D, from: RemoteAddress) -> Self {
        Self::remote(Opcode::RDMA_READ, into, from)
    }

    /// Replaces the peer's word with `new` if it is `expected`. `into`, a [`Destination`] of 8
    /// bytes, gets the original value: see [`Completion::fetched`](crate::Completion::fetched).
    #[inline]
    pub fn compare_swap(into: D, word: RemoteAddress, expected: u64, new: u64) -> Self {
        Self::remote(Opcode::ATOMIC_CMP_AND_SWP, into, word)
            .with(|raw| (raw.compare_add, raw.swap) = (expected, new))
    }

    /// Adds to the peer's word, with wrapping. `into` gets the original value.
    #[inline]
    pub fn fetch_add(into: D, word: RemoteAddress, addend: u64) -> Self {
        Self::remote(Opcode::ATOMIC_FETCH_AND_ADD, into, word).with(|raw| raw.compare_add = addend)
    }

    /// Sets the id that comes back in the completion.
    #[inline]
    pub fn id(self, id: u64) -> Self {
        self.with(|raw| raw.id = id)
    }

    /// Gives no completion unless it fails. Its buffers, and its place in the queue, come back
    /// with the next completion of that queue.
    #[inline]
    pub fn unsignalled(self) -> Self {
        self.with(|raw| raw.flags.remove(SendFlags::SIGNALLED))
    }

    /// Starts only when the earlier READs and atomics have finished. The emulator waits for all earlier
    /// requests.
    #[inline]
    pub fn fenced(self) -> Self {
        self.with(|raw| raw.flags.insert(SendFlags::FENCE))
    }

    /// Wakes a peer that has called [`arm_solicited`](crate::CompletionQueue::arm_solicited).
    #[inline]
    pub fn solicited(self) -> Self {
        self.with(|raw| raw.flags.insert(SendFlags::SOLICITED))
    }

    /// Sets the destination of a UD SEND.
    #[inline]
    pub fn to(self, ah: &AddressHandle, qp: QpNum, qkey: u32) -> Self {
        self.with(|raw| raw.datagram = Some(Datagram { ah: ah.id, qp, qkey }))
    }
}

impl<D: Source> Request<D> {
    /// Refuses a READ or an atomic into borrowed bytes. A real device cannot be left to do so, since some
    /// providers copy a short response themselves, with no check of the key.
    #[inline(always)]
    pub(super) fn check_destination(&self) -> Result<(), Refused<Buffers>> {
        use Opcode as Op;
        match self.raw.opcode {
            Op::RDMA_READ | Op::ATOMIC_CMP_AND_SWP | Op::ATOMIC_FETCH_AND_ADD
                if D::IS_READ_ONLY =>
            {
                let error = Error::Malformed("a READ or an atomic cannot write to borrowed bytes");
                Err(Refused { error, data: Buffers::default() })
            }
            _ => Ok(()),
        }
    }
}

impl Request<()> {
    /// Invalidates one of this domain's type 2 windows.
    #[inline]
    pub fn invalidate(key: Key) -> Self {
        Self::new(Opcode::LOCAL_INV, ()).with(|raw| raw.immediate = key.0)
    }
}
