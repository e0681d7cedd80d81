//! The named fields of each layout. `Display`, `bnxt-re decode` and traces all show these.

use crate::{
    AtomicHeader, BindHeader, Cqe, CqeType, Doorbell, RcCqe, RdmaHeader, ReceiveHeader,
    ReceiveStatus, RequesterCqe, RequesterStatus, SendHeader, Sge, TerminalCqe, UdCqe, UdHeader,
    WqeBytes, WqeType,
};
use core::fmt::{self, Display};

/// A field's value, and how to format it.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    /// A count, an index or a bit.
    Number(u64),
    /// An address, a key or an identifier.
    Hex(u64),
    /// A code's name.
    Name(&'a dyn Display),
    /// The names of the flags that are set.
    Flags(&'a dyn Display),
    /// Bytes in memory order.
    Bytes(&'a [u8]),
}

impl Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Hex(number) => write!(f, "{number:#x}"),
            Self::Name(name) => write!(f, "{name}"),
            Self::Flags(flags) => write!(f, "[{flags}]"),
            Self::Bytes(bytes) => bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}")),
        }
    }
}

fn number(value: impl Into<u64>) -> Value<'static> {
    Value::Number(value.into())
}

fn hex(value: impl Into<u64>) -> Value<'static> {
    Value::Hex(value.into())
}

/// A layout that can list its fields.
pub trait Decode {
    /// The entry's type, such as `RDMA_WRITE`.
    fn title(&self) -> impl Display;

    /// Calls `field` for each field that is meaningful for this type.
    fn fields(&self, field: &mut impl FnMut(&'static str, Value<'_>));
}

macro_rules! display_by_fields {
    ($($layout:ty),*) => {$(
        impl Display for $layout {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{} {}", self.title(), Untitled(*self))
            }
        }
    )*};
}
display_by_fields!(SendHeader, UdHeader, ReceiveHeader, Sge, Cqe, Doorbell);

impl Decode for SendHeader {
    fn title(&self) -> impl Display {
        self.control().kind
    }

    fn fields(&self, field: &mut impl FnMut(&'static str, Value<'_>)) {
        let (control, rdma) = (self.control(), RdmaHeader::from_words(self.0));
        field("flags", Value::Flags(&control.flags));
        field("slots", number(control.slots()));
        match control.kind {
            kind if kind.is_atomic() => {
                let atomic = AtomicHeader::from_words(self.0);
                field("address", hex(atomic.address));
                field("rkey", hex(atomic.rkey));
                field("operand", hex(atomic.operand));
                if kind == WqeType::CMP_AND_SWP {
                    field("compare", hex(atomic.compare));
                }
                return;
            }
            WqeType::BIND => {
                let bind = BindHeader::from_words(self.0);
                field("window", hex(bind.window_key));
                field("region", hex(bind.parent_key));
                field("access", Value::Flags(&bind.access));
                field("mode", Value::Flags(&bind.window));
                field("address", hex(bind.address));
                return field("length", number(bind.length.get() & BindHeader::MAX_LENGTH));
            }
            WqeType::LOCAL_INV => return field("key", hex(rdma.immediate)),
            WqeType::SEND_WITH_INV => field("invalidate", hex(rdma.immediate)),
            WqeType::SEND_WITH_IMM | WqeType::RDMA_WRITE_WITH_IMM => {
                field("immediate", hex(rdma.immediate));
            }
            _ => {}
        }
        if !control.kind.is_send() {
            field("address", hex(rdma.address));
            field("rkey", hex(rdma.rkey));
        }
        field("length", number(rdma.length));
    }
}

impl Decode for UdHeader {
    fn title(&self) -> impl Display {
        self.control.kind
    }

    fn fields(&self, field: &mut impl FnMut(&'static str, Value<'_>)) {
        SendHeader(self.to_words()).fields(field);
        field("qkey", hex(self.qkey));
        field("remote_qp", hex(self.remote_qp.get() & 0xff_ffff));
        field("address_handle", hex(self.av_id.get() & 0xf_ffff));
    }
}

impl Decode for ReceiveHeader {
    fn title(&self) -> impl Display {
        self.control.kind
    }

    fn fields(&self, field: &mut impl FnMut(&'static str, Value<'_>)) {
        field("slots", number(self.control.size));
        field("tag", number(self.tag.get() & Self::TAG_MASK));
    }
}

impl Decode for Sge {
    fn title(&self) -> impl Display {
        "SGE"
    }

    fn fields(&self, field: &mut impl FnMut(&'static str, Value<'_>)) {
        field("address", hex(self.address));
        field("lkey", hex(self.lkey));
        field("length", number(self.length));
    }
}

impl Decode for WqeBytes<'_> {
    fn title(&self) -> impl Display {
        self.control().kind
    }

    fn fields(&self, field: &mut impl FnMut(&'static str, Value<'_>)) {
        const ENTRIES: [&str; crate::MAX_SGE] = [
            "sge0", "sge1", "sge2", "sge3", "sge4", "sge5", "sge6", "sge7", "sge8", "sge9",
            "sge10", "sge11", "sge12",
        ];
        match self.control().kind {
            WqeType::RECEIVE => self.receive_header().fields(field),
            kind if kind.is_send() && self.is_datagram() => {
                UdHeader::from_words(self.header().0).fields(field);
            }
            _ => self.header().fields(field),
        }
        for (name, entry) in ENTRIES.into_iter().zip(self.entries()) {
            field(name, Value::Name(&Untitled(entry)));
        }
        if !self.inline().is_empty() {
            field("inline", Value::Bytes(self.inline()));
        }
    }
}

/// Formats a layout's fields without its title, for nesting in another layout.
struct Untitled<T>(T);

impl<T: Decode> Display for Untitled<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut result, mut gap) = (Ok(()), "");
        self.0.fields(&mut |name, value| {
            result = result.and_then(|()| write!(f, "{gap}{name}={value}"));
            gap = " ";
        });
        result
    }
}

impl Decode for Cqe {
    fn title(&self) -> impl Display {
        self.control.kind()
    }

    fn fields(&self, field: &mut impl FnMut(&'static str, Value<'_>)) {
        let (control, flags) = (self.control, self.control.flags());
        field("phase", number(control.phase()));
        field("handle", hex(self.handle()));
        let RcCqe { length, immediate, .. } = RcCqe::from_words(self.body);
        match control.kind() {
            CqeType::REQUESTER => {
                field("status", Value::Name(&RequesterStatus(control.status())));
                return field("index", number(RequesterCqe::from_words(self.body).index));
            }
            CqeType::TERMINAL => {
                let TerminalCqe { sq_index, rq_index, .. } = TerminalCqe::from_words(self.body);
                field("sq_index", number(sq_index));
                return field("rq_index", number(rq_index));
            }
            CqeType::RC_RECEIVE => field("length", number(length)),
            CqeType::UD_RECEIVE => {
                let length = UdCqe::from_words(self.body).length.get() & UdCqe::LENGTH_MASK;
                field("length", number(length));
                field("source_qp", hex(self.source_qp()));
                field("network", Value::Name(&flags.network()));
            }
            _ => return,
        }
        if flags.immediate() {
            field("immediate", hex(immediate));
        } else if flags.invalidated() {
            field("invalidated", hex(immediate));
        }
        for (name, is_set) in [("rdma_write", flags.rdma_write()), ("srq", flags.shared())] {
            if is_set {
                field(name, number(true));
            }
        }
        field("status", Value::Name(&ReceiveStatus(control.status())));
        field("tag", number(control.tag()));
    }
}

impl Decode for Doorbell {
    fn title(&self) -> impl Display {
        self.kind()
    }

    fn fields(&self, field: &mut impl FnMut(&'static str, Value<'_>)) {
        field("id", hex(self.id()));
        field("index", number(self.index()));
        field("epoch", number(self.epoch()));
        field("toggle", number(self.toggle()));
    }
}
