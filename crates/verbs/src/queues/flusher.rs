//! Moving a QP to ERR from a thread that does not own it.

use crate::abi::attributes::QpAttr;
use crate::abi::objects as raw;
use crate::library::Library;
use bnxt_re_backend::{AttributeMask, QpAttributes, QpState};
use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A QP's pointer, for as long as the QP exists.
pub struct Flusher {
    qp: Mutex<Option<NonNull<raw::Qp>>>,
    /// Whether it has moved the QP to ERR since the last RESET.
    pub has_flushed: AtomicBool,
}

// SAFETY: `ibv_modify_qp` is thread-safe, and the lock keeps the QP from being destroyed meanwhile.
unsafe impl Send for Flusher {}
// SAFETY: as above.
unsafe impl Sync for Flusher {}

impl Flusher {
    /// # Safety
    /// [`Self::revoke`] must be called before the QP is destroyed.
    pub unsafe fn new(qp: NonNull<raw::Qp>) -> Self {
        Self { qp: Mutex::new(Some(qp)), has_flushed: AtomicBool::new(false) }
    }

    fn lock(&self) -> MutexGuard<'_, Option<NonNull<raw::Qp>>> {
        self.qp.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn revoke(&self) {
        *self.lock() = None;
    }

    /// To the QP's owner this is like a failure that the device has found.
    #[cold]
    pub fn flush(&self, library: &Library) {
        self.has_flushed.store(true, SeqCst);
        if let Some(qp) = *self.lock() {
            // SAFETY: the QP exists while the lock is held.
            unsafe { move_to_error(library, qp) };
        }
    }
}

/// Moves a QP to ERR, for a caller that has nobody to report a failure to.
///
/// # Safety
/// The QP must exist.
pub unsafe fn move_to_error(library: &Library, qp: NonNull<raw::Qp>) {
    let mut attributes = QpAttr::encode(&QpAttributes::to(QpState::Error));
    let mask = AttributeMask::STATE.bits() as c_int;
    // SAFETY: as the caller promises, and the call only reads the attributes.
    unsafe { (library.ibv_modify_qp)(qp.as_ptr(), &mut attributes, mask) };
}
