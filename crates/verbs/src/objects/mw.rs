//! Memory windows.

use super::Pd;
use bnxt_re_backend::{Error, Key, Result, WindowType};
use std::sync::Arc;

/// A memory window.
pub struct Mw {
    /// Its first key. The device's window is replaced when it is unbound by force.
    first_key: Key,
    serial: u32,
    kind: WindowType,
    pd: Arc<Pd>,
}

impl Mw {
    /// Allocates a window that is not bound.
    pub fn new(pd: &Arc<Pd>, kind: WindowType) -> Result<Self> {
        pd.context().check_owner()?;
        let features = pd.context().features();
        match kind {
            WindowType::One if !features.windows_1 => Err(Error::Unsupported("type 1 windows")),
            WindowType::Two if !features.windows_2 => Err(Error::Unsupported("type 2 windows")),
            _ => {
                let serial = crate::Context::next_id();
                let first_key = pd.windows().allocate(pd.context(), pd.raw(), kind, serial)?;
                Ok(Self { first_key, serial, kind, pd: pd.clone() })
            }
        }
    }

    /// The key that it has before any bind.
    pub fn first_key(&self) -> Key {
        self.first_key
    }

    /// The key that its next bind must give it. If the window has been freed with its region or its
    /// QP, or a bind has failed, this allocates another. Should that fail, no bind takes the key that it returns.
    pub fn next_key(&mut self) -> Key {
        let Self { first_key, serial, kind, pd } = self;
        let current = pd.context().check_owner().and_then(|()| {
            let mut windows = pd.windows();
            if let Some(key) = windows.current_key(*first_key, *serial) {
                return Ok(key);
            }
            windows.free(pd.context(), *first_key, *serial);
            *first_key = windows.allocate(pd.context(), pd.raw(), *kind, *serial)?;
            Ok(*first_key)
        });
        current.map_or(Key(u32::MAX), Key::next)
    }
}

impl Drop for Mw {
    fn drop(&mut self) {
        if !self.pd.context().is_inherited() {
            self.pd.windows().free(self.pd.context(), self.first_key, self.serial);
        }
    }
}
