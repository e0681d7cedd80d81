//! A domain's windows, and what each may be bound to.
//!
//! A window must be unbound before its region or, for type 2, its QP is destroyed. Only a request on
//! a working QP can do that, so the window is freed instead.

use crate::Context;
use crate::abi::work::{BindInfo, BindMw, MW_TYPE_1, MW_TYPE_2};
use crate::abi::{Function, objects as raw};
use crate::library::created;
use bnxt_re_backend::{Error, Key, OsContext, QpNum, Result, WindowType};
use bnxt_re_driver::Bind;
use nix::errno::Errno;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::transmute;
use std::ptr::NonNull;

#[derive(Default)]
pub struct Windows {
    /// By the index in their keys.
    windows: BTreeMap<usize, Window>,
    /// The regions that allow binds, by rkey.
    regions: BTreeMap<Key, NonNull<raw::Mr>>,
    /// The window of each outstanding bind, by the bind's serial number.
    pending: BTreeMap<u32, usize>,
}

struct Window {
    raw: NonNull<raw::Mw>,
    /// Tells this window from an earlier one with the same index.
    serial: u32,
    kind: WindowType,
    /// The last binding that is known to have taken effect, and then those posted since.
    bindings: Vec<Binding>,
    /// A bind has failed or been discarded, and may or may not have changed the key.
    is_key_unknown: bool,
}

struct Binding {
    /// Keys recur, so a completion finds its bind by this.
    serial: u32,
    key: Key,
    region: Option<NonNull<raw::Mr>>,
    /// The QP that a type 2 window is tied to.
    qp: Option<QpNum>,
}

impl Window {
    fn key(&self) -> Key {
        self.bindings.last().expect("a window always has a binding").key
    }

    /// Says whether the window has gone. If not, it stays in the table and keeps its regions' memory.
    fn free(&mut self, context: &Context) -> bool {
        type Dealloc = unsafe extern "C" fn(*mut raw::Mw) -> c_int;
        self.is_key_unknown = true;
        // SAFETY: a provider that has allocated a window has this function. After it has succeeded,
        // the caller forgets the window.
        context.is_destroyed(unsafe {
            transmute::<Function, Dealloc>(context.operations().dealloc_mw)(self.raw.as_ptr())
        })
    }
}

impl Windows {
    /// Allocates a window in `pd`, which must be the domain that has this table, and gives its key.
    pub(super) fn allocate(
        &mut self,
        context: &Context,
        pd: *mut raw::Pd,
        kind: WindowType,
        serial: u32,
    ) -> Result<Key> {
        type Alloc = Option<unsafe extern "C" fn(*mut raw::Pd, u32) -> *mut raw::Mw>;
        // SAFETY: the slot is null, or has this type.
        let alloc = unsafe { transmute::<Function, Alloc>(context.operations().alloc_mw) };
        let code = if kind == WindowType::One { MW_TYPE_1 } else { MW_TYPE_2 };
        // SAFETY: the domain is alive.
        let raw = match alloc.map(|alloc| created(|| unsafe { alloc(pd, code) })) {
            None | Some(Err(Errno::EOPNOTSUPP)) => return Err(Error::Unsupported("windows")),
            Some(raw) => raw.in_order_to("allocate a window")?,
        };
        // SAFETY: the call has just made it.
        let key = Key(unsafe { (*raw.as_ptr()).rkey });
        let bindings = vec![Binding { serial, key, region: None, qp: None }];
        let window = Window { raw, serial, kind, bindings, is_key_unknown: false };
        self.windows.insert(key.index(), window);
        Ok(key)
    }

    /// A window's key as of its last bind, unless that is unknown or the window has been freed.
    pub(super) fn current_key(&self, any_key: Key, serial: u32) -> Option<Key> {
        let window = self.windows.get(&any_key.index());
        window.filter(|it| it.serial == serial && !it.is_key_unknown).map(Window::key)
    }

    pub(super) fn free(&mut self, context: &Context, any_key: Key, serial: u32) {
        let window = self.windows.get_mut(&any_key.index()).filter(|it| it.serial == serial);
        if window.is_some_and(|window| window.free(context)) {
            self.windows.remove(&any_key.index());
        }
    }

    pub(super) fn add_region(&mut self, rkey: Key, region: NonNull<raw::Mr>) {
        self.regions.insert(rkey, region);
    }

    /// Frees the windows that may be bound to a region, and says whether they all went.
    pub(super) fn remove_region(&mut self, context: &Context, region: NonNull<raw::Mr>) -> bool {
        // SAFETY: the caller's region is alive.
        let rkey = Key(unsafe { (*region.as_ptr()).rkey });
        if self.regions.get(&rkey) != Some(&region) {
            return true;
        }
        self.regions.remove(&rkey);
        self.free_where(context, |binding| binding.region == Some(region))
    }

    /// Frees the type 2 windows that may be tied to a QP.
    pub fn remove_qp(&mut self, context: &Context, qp: QpNum) {
        self.free_where(context, |binding| binding.qp == Some(qp));
    }

    fn free_where(&mut self, context: &Context, is_affected: impl Fn(&Binding) -> bool) -> bool {
        let is_affected = |window: &Window| window.bindings.iter().any(&is_affected);
        self.windows.retain(|_, window| !(is_affected(window) && window.free(context)));
        !self.windows.values().any(is_affected)
    }

    /// Calls `post` with the provider's arguments for a bind and its serial number, and records the bind if that succeeds.
    pub fn bind(
        &mut self,
        bind: &Bind,
        qp: QpNum,
        post: impl FnOnce(BindMw, u32) -> Result<()>,
    ) -> Result<()> {
        const ZERO_BASED: u32 = 1 << 5;
        let window = self.windows.get_mut(&bind.window.index());
        let window = window.filter(|it| it.kind == bind.window_type).ok_or(Error::Malformed(
            "its window has been dropped, or is in another protection domain",
        ))?;
        let region = *self.regions.get(&bind.region).ok_or(Error::Malformed(
            "its region lacks WINDOW_BIND, has been dropped, or is in another protection domain",
        ))?;
        // The provider chooses a type 1 window's next key in the same way.
        if bind.window != window.key().next() {
            return Err(Error::Malformed("its window has been bound since the request was made"));
        }
        let bind_info = BindInfo {
            mr: region.as_ptr(),
            addr: bind.address,
            length: bind.length,
            mw_access_flags: u32::from(bind.access.bits())
                | (ZERO_BASED * u32::from(bind.zero_based)),
        };
        let serial = Context::next_id();
        post(BindMw { mw: window.raw.as_ptr(), rkey: bind.window.0, bind_info }, serial)?;
        self.pending.insert(serial, bind.window.index());
        let qp = Some(qp).filter(|_| window.kind == WindowType::Two);
        window.bindings.push(Binding { serial, key: bind.window, region: Some(region), qp });
        // Providers read the current key from the struct, and update it only for type 1.
        // SAFETY: the window is alive, and only posts that hold this table read the field.
        unsafe { (*window.raw.as_ptr()).rkey = bind.window.0 };
        Ok(())
    }

    /// Records the end of a bind. One that is not known to have succeeded may still have taken effect.
    pub fn settle(&mut self, serial: u32, has_succeeded: bool) {
        let index = self.pending.remove(&serial);
        let Some(window) = index.and_then(|index| self.windows.get_mut(&index)) else { return };
        match window.bindings[1..].iter().position(|it| it.serial == serial) {
            Some(before) if has_succeeded => drop(window.bindings.drain(..=before)),
            Some(_) => window.is_key_unknown = true,
            None => {}
        }
    }
}
