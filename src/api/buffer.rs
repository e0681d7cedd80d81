//! Registered memory that has one owner at a time: the program, or a posted request.

use super::ProtectionDomain;
use super::domain::Registration;
use bnxt_re_backend::{Access, OsContext, Result, within};
use bnxt_re_driver::{Payload, Token};
use bnxt_re_hw::Sge;
use bnxt_re_os::{Allocation, Piece};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

/// Registered bytes that only this process's own requests can reach.
///
/// It derefs to a slice. Posting moves it into the queue, and its [`Completion`] gives it back,
/// so the program and the device never use it at once.
///
/// ```compile_fail,E0382
/// # let pd = bnxt_re::Device::private()?.alloc_pd()?;
/// # let (_, mut qp) = pd.connected_pair()?;
/// let buffer = pd.buffer(8)?;
/// qp.post_recv(0, buffer)?;
/// println!("{}", buffer[0]); // The device may be writing it.
/// # Ok::<(), bnxt_re::Error>(())
/// ```
///
/// [`Completion`]: crate::Completion
pub struct Buffer(Box<Node>);

struct Node {
    /// The scatter entry for the bytes in use.
    sge: Sge,
    next: Buffers,
    piece: Piece,
    _registration: Arc<Registration>,
}

impl ProtectionDomain {
    /// A buffer of `len` zeroed bytes.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        Ok(self.buffers(1, len)?.remove(0))
    }

    /// A buffer that holds a copy of `bytes`.
    pub fn buffer_from(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.buffer(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// `count` buffers of `len` zeroed bytes, which share one allocation and one key.
    pub fn buffers(&self, count: usize, len: usize) -> Result<Vec<Buffer>> {
        within("a buffer's length", len as u64, u32::MAX)?;
        // SAFETY: the registration is closed to peers, so the device reaches a piece only through
        // a posted request, and posting moves the piece's `Buffer` into the queue.
        #[allow(unsafe_code)]
        let (whole, pieces) = unsafe { Allocation::pieces(count, len) }
            .in_order_to(format_args!("allocate {count} buffer(s) of {len} bytes"))?;
        let registration = Arc::new(self.register_memory(whole, Access::LOCAL_WRITE)?);
        let buffer = |piece: Piece| {
            let sge = Sge::new(piece.address() as u64, registration.lkey.0, len as u32);
            Buffer(Box::new(Node {
                sge,
                next: Buffers::default(),
                piece,
                _registration: registration.clone(),
            }))
        };
        Ok(pieces.into_iter().map(buffer).collect())
    }
}

impl Buffer {
    /// The length that it was made with.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.piece.bytes().len()
    }

    /// Sets how many of its bytes the slice and requests cover. The others keep their values.
    ///
    /// # Panics
    /// If `len` is more than the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity(), "a buffer of {} bytes cannot hold {len}", self.capacity());
        self.0.sge.length.set(len as u32);
    }
}

impl Node {
    #[inline]
    fn bytes(&self) -> &[u8] {
        &self.piece.bytes()[..self.sge.length.get() as usize]
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let len = self.0.sge.length.get() as usize;
        &mut self.0.piece.bytes_mut()[..len]
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.len(), self.capacity())
    }
}

/// A list of buffers: a scatter list to post, or those that a completion returns.
///
/// Make one with `from` or `collect`, and take it apart by iterating. It allocates nothing.
#[derive(Default)]
pub struct Buffers(Option<Box<Node>>);

impl Buffers {
    /// Whether it holds no buffer.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The bytes of each buffer.
    #[inline]
    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        self.nodes().map(Node::bytes)
    }

    #[inline]
    fn nodes(&self) -> impl Iterator<Item = &Node> {
        std::iter::successors(self.0.as_deref(), |node| node.next.0.as_deref())
    }

    /// Puts each of `buffers` at the front in turn, which reverses them.
    #[inline]
    fn push_reversed(&mut self, buffers: impl IntoIterator<Item = Buffer>) {
        for Buffer(mut node) in buffers {
            node.next = std::mem::take(self);
            self.0 = Some(node);
        }
    }
}

impl Iterator for Buffers {
    type Item = Buffer;

    #[inline]
    fn next(&mut self) -> Option<Buffer> {
        let mut node = self.0.take()?;
        std::mem::swap(self, &mut node.next);
        Some(Buffer(node))
    }
}

impl Drop for Buffers {
    #[inline]
    fn drop(&mut self) {
        /// Frees the buffers in a loop, since recursion would overflow the stack on a long list.
        /// `extern "C"` rules out unwinding, which would force the callers' values out of
        /// registers.
        #[cold]
        #[inline(never)]
        extern "C" fn free(first: Box<Node>) {
            Buffers(Some(first)).for_each(drop);
        }
        if let Some(first) = self.0.take() {
            free(first);
        }
    }
}

impl From<Buffer> for Buffers {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self(Some(buffer.0))
    }
}

impl<const N: usize> From<[Buffer; N]> for Buffers {
    fn from(buffers: [Buffer; N]) -> Self {
        buffers.into_iter().collect()
    }
}

impl From<Vec<Buffer>> for Buffers {
    fn from(buffers: Vec<Buffer>) -> Self {
        buffers.into_iter().collect()
    }
}

impl FromIterator<Buffer> for Buffers {
    fn from_iter<I: IntoIterator<Item = Buffer>>(buffers: I) -> Self {
        let mut reversed = Self::default();
        reversed.push_reversed(buffers);
        reversed.release()
    }
}

impl fmt::Debug for Buffers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Buffers")?;
        f.debug_list().entries(self.slices().map(<[u8]>::len)).finish()
    }
}

/// The list is kept newest first while it absorbs, and `release` restores the posting order.
impl Token for Buffers {
    #[inline]
    fn absorb(&mut self, later: Self) {
        self.push_reversed(later);
    }

    #[inline]
    fn release(&mut self) -> Self {
        let mut in_order = Self::default();
        if !self.is_empty() {
            in_order.push_reversed(self);
        }
        in_order
    }
}

impl Payload<Buffers> for Buffer {
    #[inline]
    fn entries(&self) -> impl Iterator<Item = Sge> {
        std::iter::once(self.0.sge)
    }

    #[inline]
    fn into_token(self) -> Buffers {
        self.into()
    }
}

impl Payload<Buffers> for Buffers {
    #[inline]
    fn is_single(&self) -> bool {
        self.0.as_ref().is_some_and(|first| first.next.is_empty())
    }

    #[inline]
    fn entries(&self) -> impl Iterator<Item = Sge> {
        self.nodes().map(|node| node.sge)
    }

    #[inline]
    fn into_token(self) -> Self {
        self
    }
}
