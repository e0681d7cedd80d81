//! The commands on domains, regions, windows and address handles.

use super::abi::{AllocWindow, CreateAh, ProviderPd, RegisterRegion};
use super::command::{Command, Outcome, memory};
use super::context::Context;
use super::doorbells::{DOORBELL_OFFSET, PAGE};
use crate::codes;
use crate::failure::{invalid, unusable};
use bnxt_re::{Access, AhId, Key, PdId, WindowType};
use std::os::unix::fs::FileExt;

/// Where in the shared page the provider looks for the id of the address handle just made.
const AV_ID_OFFSET: u64 = 16;

impl Context {
    pub fn alloc_pd(&self, command: &mut Command<'_>) -> Outcome {
        let PdId(id) = self.nic.alloc_pd()?;
        command.reply(id, ProviderPd { id, doorbell_index: 1, doorbell_offset: DOORBELL_OFFSET })
    }

    pub fn dealloc_pd(&self, command: &mut Command<'_>) -> Outcome {
        Ok(self.nic.dealloc_pd(PdId(command.take()?))?)
    }

    pub fn reg_mr(&self, command: &mut Command<'_>) -> Outcome {
        let RegisterRegion { start, length, hca_va, pd, access } = command.take()?;
        // Linux maps whole pages, so it asks this of every device.
        if start % PAGE != hca_va % PAGE {
            return Err(invalid("the iova and the address differ within a page"));
        }
        let (access, zero_based) = codes::region_access(access)?;
        let first = if zero_based { 0 } else { hca_va };
        let writable = access.intersects(!Access::REMOTE_READ);
        let memory = memory(start, length)
            .and_then(|memory| memory.check_rights(writable).map(|()| memory))
            .map_err(|error| unusable(start as usize, length as usize, error))?;
        let Key(key) = self.nic.register(PdId(pd), memory, first, access)?;
        command.reply([key; 3], ())
    }

    pub fn dereg_mr(&self, command: &mut Command<'_>) -> Outcome {
        Ok(self.nic.deregister(Key(command.take()?))?)
    }

    pub fn alloc_mw(&self, command: &mut Command<'_>) -> Outcome {
        let request: AllocWindow = command.take()?;
        let kind = match request.kind {
            1 => WindowType::One,
            2 => WindowType::Two,
            _ => return Err(invalid("the type of a window must be 1 or 2")),
        };
        command.reply([self.nic.alloc_window(PdId(request.pd), kind)?.0; 2], ())
    }

    pub fn dealloc_mw(&self, command: &mut Command<'_>) -> Outcome {
        Ok(self.nic.dealloc_window(Key(command.take()?))?)
    }

    pub fn create_ah(&self, command: &mut Command<'_>) -> Outcome {
        let request: CreateAh = command.take()?;
        let ah = self.nic.create_ah(PdId(request.pd), request.path().decode()?)?;
        self.pages
            .write_all_at(&ah.0.to_ne_bytes(), AV_ID_OFFSET)
            .inspect_err(|_| _ = self.nic.destroy_ah(ah))?;
        command.reply(ah.0, ())
    }

    pub fn destroy_ah(&self, command: &mut Command<'_>) -> Outcome {
        Ok(self.nic.destroy_ah(AhId(command.take()?))?)
    }
}
