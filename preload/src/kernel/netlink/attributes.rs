//! The attributes of a request, and those of a reply.

use super::abi::Attribute;
use crate::device::identity;
use crate::device::removal::{kernel_index, present};
use netlink_packet_core::{
    DefaultNla, NLA_F_NESTED, Nla, NlaBuffer, NlasIterator, parse_string, parse_u32,
};
use nix::errno::Errno;
use zerocopy::{Immutable, IntoBytes};

/// The only port.
pub const PORT: u32 = 1;

/// A request's attributes. As in Linux, unknown ones are ignored, and the last of a kind counts.
pub struct Request<'a>(Vec<NlaBuffer<'a>>);

impl<'a> Request<'a> {
    pub fn parse(payload: &'a [u8]) -> Result<Self, Errno> {
        NlasIterator::new(payload).map(|all| Self(all.collect())).map_err(|_| Errno::EINVAL)
    }

    fn value(&self, attribute: Attribute) -> Option<&'a [u8]> {
        self.0.iter().rfind(|it| it.kind_bare() == attribute.0).map(NlaBuffer::value)
    }

    pub fn has(&self, attribute: Attribute) -> bool {
        self.value(attribute).is_some()
    }

    pub fn number(&self, attribute: Attribute) -> Result<u32, Errno> {
        let value = self.value(attribute).and_then(|value| value.get(..size_of::<u32>()));
        value.and_then(|value| parse_u32(value).ok()).ok_or(Errno::EINVAL)
    }

    pub fn text(&self, attribute: Attribute) -> Result<String, Errno> {
        self.value(attribute).and_then(|value| parse_string(value).ok()).ok_or(Errno::EINVAL)
    }

    /// The device index, which the request must have.
    pub fn device(&self) -> Result<usize, Errno> {
        let index = self.number(Attribute::DEV_INDEX)?;
        present().find(|&device| kernel_index(device) == index).ok_or(Errno::EINVAL)
    }

    /// The device, for a request that must name a port too.
    pub fn device_with_port(&self) -> Result<usize, Errno> {
        if self.names_port()? { self.device() } else { Err(Errno::EINVAL) }
    }

    /// Whether the request has a port index. An index other than 1 is an error.
    pub fn names_port(&self) -> Result<bool, Errno> {
        match self.has(Attribute::PORT_INDEX) {
            true if self.number(Attribute::PORT_INDEX)? != PORT => Err(Errno::EINVAL),
            named => Ok(named),
        }
    }
}

/// Attributes, encoded.
#[derive(Clone, Default)]
pub struct Attributes(pub Vec<u8>);

impl Attributes {
    /// The index and the name, with which every reply about a device starts.
    pub fn of_device(device: usize) -> Self {
        Self::default()
            .put(Attribute::DEV_INDEX, kernel_index(device))
            .text(Attribute::DEV_NAME, &identity::name(device))
    }

    pub fn of_port(device: usize) -> Self {
        Self::of_device(device).put(Attribute::PORT_INDEX, PORT)
    }

    fn bytes(mut self, kind: u16, value: Vec<u8>) -> Self {
        DefaultNla::new(kind, value).emit(&mut self.0).expect("no reply is near 64 KiB");
        self
    }

    pub fn put(self, attribute: Attribute, value: impl IntoBytes + Immutable) -> Self {
        self.bytes(attribute.0, value.as_bytes().into())
    }

    pub fn maybe(self, attribute: Attribute, value: Option<impl IntoBytes + Immutable>) -> Self {
        value.into_iter().fold(self, |all, value| all.put(attribute, value))
    }

    pub fn text(self, attribute: Attribute, text: &str) -> Self {
        self.bytes(attribute.0, [text.as_bytes(), b"\0"].concat())
    }

    pub fn and(mut self, more: Self) -> Self {
        self.0.extend(more.0);
        self
    }

    /// Nests entries in a table. `kinds` are those of the table and of an entry.
    pub fn table(self, kinds: [Attribute; 2], entries: impl IntoIterator<Item = Self>) -> Self {
        let entries =
            entries.into_iter().fold(Self::default(), |all, entry| all.bytes(kinds[1].0, entry.0));
        self.bytes(kinds[0].0, entries.0)
    }
}

/// Sets `NLA_F_NESTED` on the attribute types of a table. Linux does so only for its newer tables.
pub fn nested(kinds: [Attribute; 2]) -> [Attribute; 2] {
    kinds.map(|kind| Attribute(kind.0 | NLA_F_NESTED))
}
