//! The one translation from verbs opcodes to the hardware's.

use super::CompletionOpcode;
use bnxt_re_hw::WqeType;

/// What a send request asks for, numbered as in verbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Opcode(pub u32);

#[allow(missing_docs)] // Named as in verbs.
impl Opcode {
    pub const RDMA_WRITE: Self = Self(0);
    pub const RDMA_WRITE_WITH_IMM: Self = Self(1);
    pub const SEND: Self = Self(2);
    pub const SEND_WITH_IMM: Self = Self(3);
    pub const RDMA_READ: Self = Self(4);
    pub const ATOMIC_CMP_AND_SWP: Self = Self(5);
    pub const ATOMIC_FETCH_AND_ADD: Self = Self(6);
    pub const LOCAL_INV: Self = Self(7);
    pub const BIND_MW: Self = Self(8);
    pub const SEND_WITH_INV: Self = Self(9);

    /// What the hardware calls this request, if it has it.
    #[inline(always)]
    pub(super) fn translate(self) -> Option<&'static Translation> {
        TRANSLATIONS.get(self.0 as usize)
    }
}

/// All that follows from an opcode.
#[derive(Clone, Copy)]
#[repr(C, align(4))]
pub(super) struct Translation {
    pub kind: WqeType,
    pub completion: CompletionOpcode,
    pub form: Form,
}

/// What a request does with its local data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Carries,
    Reads,
    Atomic,
    /// It has none, and sends no packet.
    Local,
}

/// Indexed by opcode. A table costs no jump when the opcode is not a constant.
const TRANSLATIONS: &[Translation] = &{
    use CompletionOpcode as Done;
    const fn to(kind: WqeType, completion: Done, form: Form) -> Translation {
        Translation { kind, completion, form }
    }
    [
        to(WqeType::RDMA_WRITE, Done::Write, Form::Carries),
        to(WqeType::RDMA_WRITE_WITH_IMM, Done::Write, Form::Carries),
        to(WqeType::SEND, Done::Send, Form::Carries),
        to(WqeType::SEND_WITH_IMM, Done::Send, Form::Carries),
        to(WqeType::RDMA_READ, Done::Read, Form::Reads),
        to(WqeType::CMP_AND_SWP, Done::CompareSwap, Form::Atomic),
        to(WqeType::FETCH_AND_ADD, Done::FetchAdd, Form::Atomic),
        to(WqeType::LOCAL_INV, Done::LocalInvalidate, Form::Local),
        to(WqeType::BIND, Done::Bind, Form::Local),
        to(WqeType::SEND_WITH_INV, Done::Send, Form::Carries),
    ]
};
