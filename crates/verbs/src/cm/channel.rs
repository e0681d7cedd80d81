//! An event channel and its ids.

use super::abi::{self, event};
use super::library::Library;
use crate::abi::attributes::QpAttr;
use crate::library::{created, set_nonblocking};
use bnxt_re_backend::cm::{Channel, Event, Id, Param, Route};
use bnxt_re_backend::{AttributeMask, OsContext, QpAttributes, QpNum, QpState, Result};
use bnxt_re_os::ForkGeneration;
use nix::errno::Errno;
use nix::libc::sockaddr_storage;
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use std::collections::HashMap;
use std::ffi::{CStr, c_int};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// An `rdma_event_channel`. Dropping it destroys its ids. In a `fork` child its calls fail with
/// EACCES, and dropping it does nothing.
pub struct EventChannel {
    library: &'static Library,
    channel: NonNull<abi::Channel>,
    /// Held during each call, since reading an event changes that event's id.
    ids: Mutex<Ids>,
    fork_generation: ForkGeneration,
}

// SAFETY: librdmacm ties nothing to a thread, and the ids are used only under the lock.
unsafe impl Send for EventChannel {}
// SAFETY: as above.
unsafe impl Sync for EventChannel {}

/// The live ids. Each has its number as its `context`.
#[derive(Default)]
struct Ids {
    by_number: HashMap<Id, *mut abi::Id>,
    last: usize,
}

impl Ids {
    /// # Safety
    /// The id must be a new one of this channel.
    unsafe fn add(&mut self, raw: *mut abi::Id) -> Id {
        self.last += 1;
        // SAFETY: the id is live, and this field is the program's.
        unsafe { (*raw).context = self.last };
        self.by_number.insert(Id(self.last as u64), raw);
        Id(self.last as u64)
    }
}

impl EventChannel {
    /// Loads librdmacm, and opens a channel.
    pub fn open() -> Result<Self> {
        let library = Library::get()?;
        // SAFETY: it takes no arguments.
        let channel = created(|| unsafe { (library.rdma_create_event_channel)() })
            .in_order_to("open /dev/infiniband/rdma_cm, which the module rdma_ucm provides")?;
        let (ids, fork_generation) = (Mutex::default(), ForkGeneration::current());
        let opened = Self { library, channel, ids, fork_generation };
        set_nonblocking(opened.as_fd()).map(|()| opened)
    }

    fn ids(&self) -> nix::Result<MutexGuard<'_, Ids>> {
        if self.fork_generation.is_inherited() {
            return Err(Errno::EACCES);
        }
        Ok(self.ids.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Gives `act` an id that is live, and that no other thread uses meanwhile.
    fn with_id<R>(
        &self,
        id: Id,
        act: impl FnOnce(*mut abi::Id) -> nix::Result<R>,
    ) -> nix::Result<R> {
        let ids = self.ids()?;
        act(*ids.by_number.get(&id).ok_or(Errno::ENOENT)?)
    }

    /// As [`Self::with_id`], for a call that returns -1 and sets `errno`.
    fn call(&self, id: Id, call: impl FnOnce(*mut abi::Id) -> c_int) -> nix::Result<()> {
        self.with_id(id, |raw| Errno::result(call(raw)).map(drop))
    }
}

fn millis(timeout: Duration) -> c_int {
    timeout.as_millis().try_into().unwrap_or(c_int::MAX)
}

fn length(private_data: &[u8]) -> nix::Result<u8> {
    private_data.len().try_into().or(Err(Errno::EINVAL))
}

/// The result points into `param`.
fn encode(param: &Param) -> nix::Result<abi::ConnParam> {
    Ok(abi::ConnParam {
        private_data: param.private_data.as_ptr(),
        private_data_len: length(&param.private_data)?,
        responder_resources: param.responder_resources,
        initiator_depth: param.initiator_depth,
        flow_control: 0,
        retry_count: param.retry_count,
        rnr_retry_count: param.rnr_retry,
        srq: param.srq.into(),
        qp_num: param.qp.0,
    })
}

/// # Safety
/// `param` must be that of an event which has not been acknowledged.
unsafe fn decode(param: &abi::ConnParam) -> Param {
    let private_data = match param.private_data_len.into() {
        0 => Vec::new(),
        // SAFETY: the event holds that many bytes.
        len => unsafe { std::slice::from_raw_parts(param.private_data, len) }.to_vec(),
    };
    Param {
        qp: QpNum(param.qp_num),
        responder_resources: param.responder_resources,
        initiator_depth: param.initiator_depth,
        retry_count: param.retry_count,
        rnr_retry: param.rnr_retry_count,
        srq: param.srq != 0,
        private_data,
    }
}

fn socket_address(storage: &sockaddr_storage) -> Option<SocketAddr> {
    let len = size_of::<sockaddr_storage>() as u32;
    // SAFETY: the storage has that many bytes.
    let address = unsafe { SockaddrStorage::from_raw(ptr::from_ref(storage).cast(), Some(len)) }?;
    let v4 = address.as_sockaddr_in().map(|&v4| SocketAddr::V4(v4.into()));
    v4.or_else(|| address.as_sockaddr_in6().map(|&v6| SocketAddr::V6(v6.into())))
}

/// # Safety
/// The event must be of the channel that has `ids`, and must not have been acknowledged.
unsafe fn translate(raw: &abi::Event, ids: &mut Ids) -> Option<(Id, Event)> {
    // SAFETY: an event's ids live at least until it is acknowledged.
    let number = |id: *mut abi::Id| Id(unsafe { (*id).context } as u64);
    // SAFETY: as the caller promises.
    let param = || unsafe { decode(&raw.param.conn) };
    let event = match raw.event {
        event::ADDR_RESOLVED => Event::AddressResolved,
        event::ROUTE_RESOLVED => Event::RouteResolved,
        // The kernel negates its errno. librdmacm's own failures are -1, for lack of the device.
        event::ADDR_ERROR | event::ROUTE_ERROR => Event::Unresolved(match raw.status {
            -1 => Errno::ENODEV,
            status => Errno::from_raw(status.saturating_abs()),
        }),
        event::CONNECT_REQUEST => {
            // SAFETY: librdmacm has just made this id.
            let new = unsafe { ids.add(raw.id) };
            return Some((number(raw.listen_id), Event::Request(new, param())));
        }
        event::CONNECT_RESPONSE => Event::Response(param()),
        event::CONNECT_ERROR | event::UNREACHABLE => Event::Unanswered,
        event::REJECTED => Event::Rejected(raw.status as u16, param().private_data),
        event::ESTABLISHED => Event::Established,
        event::DISCONNECTED => Event::Disconnected,
        event::DEVICE_REMOVAL => Event::DeviceRemoved,
        _ => return None,
    };
    Some((number(raw.id), event))
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the channel is destroyed.
        unsafe { BorrowedFd::borrow_raw(self.channel.as_ref().fd) }
    }
}

impl Channel for EventChannel {
    fn create(&self) -> nix::Result<Id> {
        let (mut ids, mut raw) = (self.ids()?, ptr::null_mut());
        // SAFETY: the channel is live, and on success `raw` is a new id.
        unsafe {
            let channel = self.channel.as_ptr();
            Errno::result((self.library.rdma_create_id)(channel, &mut raw, 0, abi::PS_TCP))?;
            Ok(ids.add(raw))
        }
    }

    fn destroy(&self, id: Id) {
        if let Ok(mut ids) = self.ids()
            && let Some(raw) = ids.by_number.remove(&id)
        {
            // SAFETY: the id was live, and is now forgotten. Its events have all been acknowledged,
            // so the call does not wait.
            unsafe { (self.library.rdma_destroy_id)(raw) };
        }
    }

    fn bind(&self, id: Id, address: SocketAddr) -> nix::Result<()> {
        let address = SockaddrStorage::from(address);
        // SAFETY: the id is live, and the address is as long as its family says.
        self.call(id, |raw| unsafe { (self.library.rdma_bind_addr)(raw, address.as_ptr()) })
    }

    fn listen(&self, id: Id) -> nix::Result<()> {
        // SAFETY: the id is live.
        self.call(id, |raw| unsafe { (self.library.rdma_listen)(raw, 0) })
    }

    fn resolve_address(
        &self,
        id: Id,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        timeout: Duration,
    ) -> nix::Result<()> {
        let (source, destination) = (source.map(SockaddrStorage::from), destination.into());
        let from = source.as_ref().map_or(ptr::null(), SockaddrLike::as_ptr);
        let (to, resolve) = (SockaddrStorage::as_ptr(&destination), self.library.rdma_resolve_addr);
        // SAFETY: the id is live, and each address is as long as its family says.
        self.call(id, |raw| unsafe { resolve(raw, from, to, millis(timeout)) })
    }

    fn resolve_route(&self, id: Id, timeout: Duration) -> nix::Result<()> {
        // SAFETY: the id is live.
        self.call(id, |raw| unsafe { (self.library.rdma_resolve_route)(raw, millis(timeout)) })
    }

    fn route(&self, id: Id) -> nix::Result<Route> {
        self.with_id(id, |raw| {
            // SAFETY: the id is live, and keeps its context and that context's device.
            let (raw, device) = unsafe { (&*raw, (*raw).verbs.as_ref().map(|it| &*it.device)) };
            let name = device.and_then(|device| CStr::from_bytes_until_nul(&device.name).ok());
            Ok(Route {
                local: socket_address(&raw.route.addr.src_storage),
                peer: socket_address(&raw.route.addr.dst_storage),
                device: name.map(|name| (name.to_string_lossy().into(), raw.port_num)),
            })
        })
    }

    fn qp_attributes(&self, id: Id, state: QpState) -> nix::Result<QpAttributes> {
        let (mut raw, mut mask) = (QpAttr { qp_state: state as u32, ..QpAttr::default() }, 0);
        // SAFETY: the id is live, and the call fills in the other two.
        self.call(id, |id| unsafe { (self.library.rdma_init_qp_attr)(id, &mut raw, &mut mask) })?;
        // EINVAL would say that the id is in the wrong state.
        raw.decode(AttributeMask::from_bits_truncate(mask as u32)).or(Err(Errno::EPROTO))
    }

    fn connect(&self, id: Id, param: &Param) -> nix::Result<()> {
        let mut param = encode(param)?;
        self.with_id(id, |raw| {
            // SAFETY: the id is live. librdmacm needs it to have a device, and copies the data.
            unsafe {
                (*raw).verbs.as_ref().ok_or(Errno::EINVAL)?;
                Errno::result((self.library.rdma_connect)(raw, &mut param)).map(drop)
            }
        })
    }

    fn accept(&self, id: Id, param: &Param) -> nix::Result<()> {
        let mut param = encode(param)?;
        self.with_id(id, |raw| {
            // SAFETY: as for `connect`.
            unsafe {
                (*raw).verbs.as_ref().ok_or(Errno::EINVAL)?;
                Errno::result((self.library.rdma_accept)(raw, &mut param)).map(drop)
            }
        })
    }

    fn establish(&self, id: Id) -> nix::Result<()> {
        // SAFETY: the id is live.
        self.call(id, |raw| unsafe { (self.library.rdma_establish)(raw) })
    }

    fn reject(&self, id: Id, private_data: &[u8]) -> nix::Result<()> {
        let (bytes, len) = (private_data.as_ptr(), length(private_data)?);
        // SAFETY: the id is live, and the call copies `len` bytes.
        self.call(id, |raw| unsafe { (self.library.rdma_reject)(raw, bytes, len) })
    }

    fn disconnect(&self, id: Id) -> nix::Result<()> {
        // SAFETY: the id is live.
        self.call(id, |raw| unsafe { (self.library.rdma_disconnect)(raw) })
    }

    fn try_event(&self) -> nix::Result<Option<(Id, Event)>> {
        let (mut ids, mut raw) = (self.ids()?, ptr::null_mut());
        loop {
            // SAFETY: the channel is live.
            let code = unsafe { (self.library.rdma_get_cm_event)(self.channel.as_ptr(), &mut raw) };
            match Errno::result(code) {
                Err(Errno::EAGAIN) => return Ok(None),
                outcome => outcome?,
            };
            // SAFETY: the call has given an event, which is acknowledged once, after its last use.
            unsafe {
                let event = translate(&*raw, &mut ids);
                (self.library.rdma_ack_cm_event)(raw);
                if event.is_some() {
                    return Ok(event);
                }
            }
        }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        let Ok(left) = self.ids().map(|ids| Vec::from_iter(ids.by_number.keys().copied())) else {
            return;
        };
        left.into_iter().for_each(|id| self.destroy(id));
        // SAFETY: the channel has no ids, and is not used again.
        unsafe { (self.library.rdma_destroy_event_channel)(self.channel.as_ptr()) };
    }
}
