//! Memory regions that peers can access.

use super::ProtectionDomain;
use super::domain::Registration;
use bnxt_re_backend::{Access, Key, OsContext, Result};
use bnxt_re_os::{Allocation, Registered, SharedMemory, Span};
use serde::{Deserialize, Serialize};
use std::sync::atomic::{AtomicU64, Ordering, fence};

/// An address in a peer's memory, with its rkey.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteAddress {
    /// The first byte.
    pub address: u64,
    /// The remote key.
    pub key: Key,
}

impl RemoteAddress {
    /// The address `offset` bytes further on.
    #[inline]
    #[must_use]
    pub fn at(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }

    /// The address and the key in network byte order, to send to a peer.
    pub fn to_bytes(self) -> [u8; 12] {
        let bytes = (u128::from(self.address) << 64 | u128::from(self.key.0) << 32).to_be_bytes();
        std::array::from_fn(|at| bytes[at])
    }

    /// The reverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; 12]) -> Self {
        let whole = bytes.into_iter().fold(0, |whole, byte| whole << 8 | u128::from(byte));
        Self { address: (whole >> 32) as u64, key: Key(whole as u32) }
    }
}

/// Registered memory that peers may use at any time, so it is never a slice.
///
/// Dropping or [revoking](Self::revoke) it also unbinds its memory windows. After that nothing
/// touches the memory, even a peer that was stopped in mid-copy.
#[derive(Debug)]
pub struct Region {
    pub(super) registration: Registration,
    memory: Registered,
}

impl ProtectionDomain {
    /// A region of `len` zeroed bytes of ordinary memory. `LOCAL_WRITE` is implied.
    pub fn region(&self, len: usize, access: Access) -> Result<Region> {
        let memory = Allocation::new(len).in_order_to(format_args!("allocate {len} bytes"))?;
        self.open_region(memory.into_registered(), access)
    }

    /// As [`Self::region`], in the device's own memory, which takes a descriptor.
    ///
    /// After their first request, peers on this host map it directly: they copy at the speed of
    /// `memcpy`, and use the processor's atomics. That holds for unfenced requests that are inline
    /// or have one buffer. Other requests go through the responder as usual.
    ///
    /// On a real device it is an ordinary region.
    pub fn shared_region(&self, len: usize, access: Access) -> Result<Region> {
        if !self.device().is_emulated() {
            return self.region(len, access);
        }
        let memory =
            SharedMemory::allocate(len).in_order_to(format_args!("allocate {len} shared bytes"))?;
        self.open_region(memory, access)
    }

    /// Registers a vector's bytes, without copying. [`Region::revoke`] gives the vector back.
    pub fn register(&self, bytes: Vec<u8>, access: Access) -> Result<Region> {
        self.open_region(Registered::from_vec(bytes), access)
    }

    fn open_region(&self, memory: Registered, access: Access) -> Result<Region> {
        Ok(Region {
            registration: self.register_memory(memory.clone(), access | Access::LOCAL_WRITE)?,
            memory,
        })
    }
}

impl Region {
    /// Its size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.memory.span().len()
    }

    /// Whether its size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What a peer needs to reach its first byte.
    pub fn remote(&self) -> RemoteAddress {
        RemoteAddress { address: self.memory.span().address() as u64, key: self.registration.rkey }
    }

    #[inline]
    #[track_caller]
    fn span(&self, offset: usize, len: usize) -> Span<'_> {
        let span = self.memory.span().get(offset, len);
        span.unwrap_or_else(|| {
            panic!("{len} bytes at offset {offset} are outside a region of {}", self.len())
        })
    }

    /// Copies out the bytes at `offset`.
    ///
    /// # Panics
    /// If the range is outside the region.
    #[inline]
    #[track_caller]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let source = self.span(offset, into.len());
        Span::from(into).copy_from(source);
        // A program that has seen a WRITE's last bytes must see the rest.
        fence(Ordering::Acquire);
    }

    /// Copies in `bytes` at `offset`.
    ///
    /// # Panics
    /// If the range is outside the region.
    #[inline]
    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.span(offset, bytes.len()).copy_from_slice(bytes);
    }

    /// A copy of all its bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        self.memory.clone().into_vec()
    }

    /// The word at `offset`. Peers' atomics are atomic with these if the device's
    /// [`atomics`](crate::Features::atomics) are global. On the emulator, a WRITE that ends on the word
    /// stores it whole and last. Verbs promises no such order.
    ///
    /// It cannot outlive the region, whose bytes may become a vector again:
    ///
    /// ```compile_fail,E0505
    /// # let pd = bnxt_re::Device::private()?.alloc_pd()?;
    /// let region = pd.register(vec![0; 8], bnxt_re::Access::REMOTE)?;
    /// let word = region.word(0);
    /// let bytes = region.revoke();
    /// word.store(1, std::sync::atomic::Ordering::Relaxed);
    /// # Ok::<(), bnxt_re::Error>(())
    /// ```
    ///
    /// # Panics
    /// If the word is outside the region, or not aligned to 8 bytes.
    #[inline]
    #[track_caller]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        self.span(offset, 8)
            .word()
            .unwrap_or_else(|| panic!("offset {offset} is not aligned to 8 bytes"))
    }

    /// Deregisters the region, and returns its contents. A registered vector is not copied.
    pub fn revoke(self) -> Vec<u8> {
        let Self { registration, memory } = self;
        drop(registration);
        memory.into_vec()
    }
}
