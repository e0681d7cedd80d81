//! The commands on PDs, MRs, MWs and address handles.

use super::abi::{AllocWindow, CreateAh, ProviderPd, RegisterRegion};
use super::command::{Command, range};
use super::context::Context;
use super::doorbells::DOORBELL_OFFSET;
use super::handles::Kind;
use crate::device::codes;
use crate::device::failure::Result;
use bnxt_re::{AhId, Key, PdId};
use bnxt_re_backend::{Backend, RegionFlags, RegionMemory};
use std::os::unix::fs::FileExt;

/// The offset in the shared page from which the provider reads a new address handle's id.
const AV_ID_OFFSET: u64 = 16;

impl Context {
    pub fn alloc_pd(&self, command: &mut Command<'_>) -> Result {
        let PdId(id) = self.nic.alloc_pd()?;
        command.reply(
            self.handles.add(Kind::Pd, id),
            ProviderPd { id, doorbell_index: 1, doorbell_offset: DOORBELL_OFFSET },
        )
    }

    pub fn dealloc_pd(&self, command: &mut Command<'_>) -> Result {
        let handle = command.take()?;
        let pd = self.pd(handle)?;
        self.handles.remove(Kind::Pd, handle, |_| self.nic.dealloc_pd(pd))
    }

    pub fn reg_mr(&self, command: &mut Command<'_>) -> Result {
        let RegisterRegion { start, length, hca_va, pd, access } = command.take()?;
        let memory = RegionMemory::Pinned(range(start, length));
        let Key(key) = self.nic.reg_mr(self.pd(pd)?, memory, hca_va, RegionFlags(access))?;
        command.reply([self.handles.add(Kind::Region, key), key, key], ())
    }

    pub fn dereg_mr(&self, command: &mut Command<'_>) -> Result {
        self.handles.remove(Kind::Region, command.take()?, |key| self.nic.dereg_mr(Key(key)))
    }

    pub fn alloc_mw(&self, command: &mut Command<'_>) -> Result {
        let request: AllocWindow = command.take()?;
        let kind = codes::window_type(request.kind.into())?;
        let Key(key) = self.nic.alloc_mw(self.pd(request.pd)?, kind)?;
        command.reply([self.handles.add(Kind::Window, key), key], ())
    }

    pub fn dealloc_mw(&self, command: &mut Command<'_>) -> Result {
        self.handles.remove(Kind::Window, command.take()?, |key| self.nic.dealloc_mw(Key(key)))
    }

    pub fn create_ah(&self, command: &mut Command<'_>) -> Result {
        let request: CreateAh = command.take()?;
        let path = self.nic.resolve_path(request.path.decode()?)?;
        let ah = self.nic.create_ah(self.pd(request.pd)?, path)?;
        self.pages
            .write_all_at(&ah.0.to_ne_bytes(), AV_ID_OFFSET)
            .inspect_err(|_| _ = self.nic.destroy_ah(ah))?;
        command.reply(self.handles.add(Kind::Ah, ah.0), ())
    }

    pub fn destroy_ah(&self, command: &mut Command<'_>) -> Result {
        self.handles.remove(Kind::Ah, command.take()?, |ah| self.nic.destroy_ah(AhId(ah)))
    }
}
