//! Address handles, and each engine's cache of them, which needs no lock.

use super::{Destination, PacketPath};
use crate::transport::roce::IpUdpFields;
use bnxt_re_backend::{AhId, PdId, QpNum};
use bnxt_re_hw::NetworkType;
use bnxt_re_os::sync::{Mutex, MutexGuard, lock};
use slab::Slab;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The bytes at the start of every UD receive, for the GRH or the IP header.
pub const GRH_BYTES: u32 = 40;

const PLACES: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct AddressHandle {
    pub pd: PdId,
    pub destination: Destination,
}

#[derive(Default)]
pub struct AddressHandles {
    table: Mutex<Slab<AddressHandle>>,
    /// Counts destroyed handles, under the table's lock. Ids are reused, so any change makes every
    /// cached copy stale.
    destroyed: AtomicU64,
}

impl AddressHandles {
    /// The table, to read or add to.
    pub fn lock(&self) -> MutexGuard<'_, Slab<AddressHandle>> {
        lock(&self.table)
    }

    pub fn remove(&self, id: AhId) -> Option<AddressHandle> {
        let mut table = self.lock();
        self.destroyed.fetch_add(1, Relaxed);
        table.try_remove(id.0 as usize)
    }
}

/// A copy of a handle, with the network header of the last datagram that used it.
#[derive(Clone)]
pub struct CachedHandle {
    id: AhId,
    destroyed: u64,
    pub handle: AddressHandle,
    pub network: NetworkType,
    header: Option<(u32, [u8; GRH_BYTES as usize])>,
}

impl CachedHandle {
    /// The network header for a packet of `size` bytes.
    #[inline]
    pub fn header(&mut self, size: u32) -> &[u8; GRH_BYTES as usize] {
        self.header.take_if(|(made_for, _)| *made_for != size);
        let (_, header) = self.header.get_or_insert_with(|| {
            // The sender's QP number appears only in the UDP header, which a receive does not get.
            let PacketPath { envelope, .. } = PacketPath::new(&self.handle.destination, QpNum(0));
            (size, network_header(&envelope, self.network, size as usize))
        });
        header
    }
}

/// A direct-mapped cache, allocated at the first datagram.
#[derive(Default)]
pub struct HandleCache(Vec<Option<CachedHandle>>);

impl HandleCache {
    #[inline]
    pub fn find(&mut self, id: AhId, handles: &AddressHandles) -> Option<&mut CachedHandle> {
        let (place, destroyed) = (id.0 as usize % PLACES, handles.destroyed.load(Relaxed));
        let known = self.0.get(place).and_then(Option::as_ref);
        if known.is_none_or(|known| (known.id, known.destroyed) != (id, destroyed)) {
            self.load(id, handles);
        }
        self.0[place].as_mut()
    }

    #[cold]
    fn load(&mut self, id: AhId, handles: &AddressHandles) {
        self.0.resize(PLACES, None);
        let table = handles.lock();
        self.0[id.0 as usize % PLACES] = table.get(id.0 as usize).map(|&handle| CachedHandle {
            id,
            destroyed: handles.destroyed.load(Relaxed),
            handle,
            network: handle.destination.source.network(),
            header: None,
        });
    }
}

/// The GRH or IP header of a packet of `size` bytes. An IPv4 header fills only the second half.
pub fn network_header(
    envelope: &IpUdpFields,
    network: NetworkType,
    size: usize,
) -> [u8; GRH_BYTES as usize] {
    const UDP_BYTES: usize = 8;
    const IB_TRANSPORT: u8 = 0x1b;
    if network == NetworkType::ROCE_V1 {
        return envelope.ipv6_header(IB_TRANSPORT, size as u16);
    }
    let (headers, mut bytes) = (envelope.headers(size, false), [0; GRH_BYTES as usize]);
    let header = &headers[..headers.len() - UDP_BYTES];
    bytes[GRH_BYTES as usize - header.len()..].copy_from_slice(header);
    bytes
}
