//! Memory windows.

use super::backend::ByBackend;
use super::{ProtectionDomain, Region, RemoteAddress, Request};
use bnxt_re_backend::{Access, Backend, Key, Result, WindowType};
use bnxt_re_driver::{Bind, Opcode};
use std::fmt;
use std::ops::Range;

/// A memory window: an rkey for part of a [`Region`], which a request can rebind or invalidate.
///
/// ```
/// # use bnxt_re::*;
/// # let second = std::time::Duration::from_secs(5);
/// # let pd = Device::private()?.alloc_pd()?;
/// # let (mut client, mut server) = pd.connected_pair()?;
/// let region = pd.region(4096, Access::WINDOW_BIND)?;
/// let mut window = pd.window(WindowType::Two)?;
/// server.post_send(window.bind(&region, 64..72, Access::REMOTE_WRITE))?;
/// server.send_cq().wait(second)?.ok()?;
///
/// client.post_send(Request::write(b"8 bytes!", window.remote()))?;
/// client.send_cq().wait(second)?.ok()?;
/// assert_eq!(&region.to_vec()[64..72], b"8 bytes!");
/// # Ok::<(), Error>(())
/// ```
pub struct Window {
    remote: RemoteAddress,
    kind: WindowType,
    /// A real device's window, which frees itself.
    real: Option<bnxt_re_verbs::Mw>,
    pd: ProtectionDomain,
}

impl ProtectionDomain {
    /// A window that is not yet bound.
    pub fn window(&self, kind: WindowType) -> Result<Window> {
        let (key, real) = match self.backend() {
            ByBackend::Emulated(pd) => (pd.nic.alloc_mw(pd.id, kind)?, None),
            ByBackend::Verbs(pd) => {
                bnxt_re_verbs::Mw::new(pd, kind).map(|mw| (mw.first_key(), Some(mw)))?
            }
        };
        Ok(Window { remote: RemoteAddress { address: 0, key }, kind, real, pd: self.clone() })
    }
}

impl Window {
    /// A request that binds the window to `range` of a region, under a new key. The region needs
    /// [`Access::WINDOW_BIND`]. An empty range unbinds a type 1 window.
    pub fn bind(&mut self, region: &Region, range: Range<usize>, access: Access) -> Request<()> {
        self.bind_from(region, range, access, false)
    }

    /// As [`Self::bind`], but peers address the window from zero.
    pub fn bind_zero_based(
        &mut self,
        region: &Region,
        range: Range<usize>,
        access: Access,
    ) -> Request<()> {
        self.bind_from(region, range, access, true)
    }

    fn bind_from(
        &mut self,
        region: &Region,
        range: Range<usize>,
        access: Access,
        zero_based: bool,
    ) -> Request<()> {
        let RemoteAddress { address, key } = region.remote().at(range.start);
        self.remote = RemoteAddress {
            address: if zero_based { 0 } else { address },
            key: self.real.as_mut().map_or(self.remote.key.next(), bnxt_re_verbs::Mw::next_key),
        };
        let (window, window_type, length) = (self.remote.key, self.kind, range.len() as u64);
        let mut request = Request::new(Opcode::BIND_MW, ());
        request.raw.bind =
            Some(Bind { window, window_type, region: key, address, length, access, zero_based });
        request
    }

    /// What a peer needs to reach its first byte, once the last bind has completed.
    pub fn remote(&self) -> RemoteAddress {
        self.remote
    }

    /// Its key as of the last bind, which is the one to invalidate.
    pub fn key(&self) -> Key {
        self.remote.key
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window({:?}, {:?})", self.kind, self.remote)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if let ByBackend::Emulated(pd) = self.pd.backend() {
            let _ = pd.nic.dealloc_mw(self.remote.key);
        }
    }
}
