//! The attribute ID of each CM message, and the position of each of its fields.

use super::Mad;

/// The size of the common MAD header.
pub const HEADER_BYTES: usize = 24;

/// A field after the common header: its byte offset, its bit offset, and its width in bits.
#[derive(Clone, Copy)]
pub struct Field(usize, usize, usize);

pub const FROM: Field = Field(0, 0, 32);
pub const TO: Field = Field(4, 0, 32);
pub const MSG_RESPONSE: Field = Field(8, 0, 2);

pub mod req {
    use super::Field;
    pub const ATTRIBUTE: u16 = 0x10;
    pub const SERVICE: Field = Field(8, 0, 64);
    pub const GUID: Field = Field(16, 0, 64);
    pub const QP: Field = Field(32, 0, 24);
    pub const RESPONDER_RESOURCES: Field = Field(35, 0, 8);
    pub const INITIATOR_DEPTH: Field = Field(39, 0, 8);
    pub const REMOTE_TIMEOUT: Field = Field(43, 0, 5);
    pub const TRANSPORT: Field = Field(43, 5, 2);
    pub const FLOW_CONTROL: Field = Field(43, 7, 1);
    pub const PSN: Field = Field(44, 0, 24);
    pub const LOCAL_TIMEOUT: Field = Field(47, 0, 5);
    pub const RETRY_COUNT: Field = Field(47, 5, 3);
    pub const PKEY: Field = Field(48, 0, 16);
    pub const MTU: Field = Field(50, 0, 4);
    pub const RNR_RETRY: Field = Field(50, 5, 3);
    pub const RETRIES: Field = Field(51, 0, 4);
    pub const SRQ: Field = Field(51, 4, 1);
    pub const LIDS: Field = Field(52, 0, 32);
    pub const SOURCE_GID: usize = 56;
    pub const DESTINATION_GID: usize = 72;
    pub const TRAFFIC_CLASS: Field = Field(92, 0, 8);
    pub const HOP_LIMIT: Field = Field(93, 0, 8);
    pub const ACK_TIMEOUT: Field = Field(95, 0, 5);
    pub const IP_HEADER: usize = 140;
}

pub mod mra {
    use super::Field;
    pub const ATTRIBUTE: u16 = 0x11;
    pub const TIMEOUT: Field = Field(9, 0, 5);
}

pub mod rej {
    use super::Field;
    pub const ATTRIBUTE: u16 = 0x12;
    pub const ARI_BYTES: Field = Field(9, 0, 7);
    pub const REASON: Field = Field(10, 0, 16);
    pub const GUID: Field = Field(12, 0, 64);
    pub const DATA: usize = 84;
}

pub mod rep {
    use super::Field;
    pub const ATTRIBUTE: u16 = 0x13;
    pub const QP: Field = Field(12, 0, 24);
    pub const PSN: Field = Field(20, 0, 24);
    pub const RESPONDER_RESOURCES: Field = Field(24, 0, 8);
    pub const INITIATOR_DEPTH: Field = Field(25, 0, 8);
    pub const ACK_DELAY: Field = Field(26, 0, 5);
    pub const FLOW_CONTROL: Field = Field(26, 7, 1);
    pub const RNR_RETRY: Field = Field(27, 0, 3);
    pub const SRQ: Field = Field(27, 3, 1);
    pub const GUID: Field = Field(28, 0, 64);
    pub const DATA: usize = 36;
}

pub const RTU: u16 = 0x14;
pub const DREQ: u16 = 0x15;
pub const DREQ_QP: Field = Field(8, 0, 24);
pub const DREP: u16 = 0x16;

pub mod sidr_req {
    use super::Field;
    pub const ATTRIBUTE: u16 = 0x17;
    pub const PKEY: Field = Field(4, 0, 16);
    pub const IP_HEADER: usize = 16;
}

pub mod sidr_rep {
    use super::Field;
    pub const ATTRIBUTE: u16 = 0x18;
    pub const TO: Field = Field(0, 0, 32);
    pub const STATUS: Field = Field(4, 0, 8);
    pub const QP: Field = Field(8, 0, 24);
    pub const SERVICE: Field = Field(12, 0, 64);
    pub const QKEY: Field = Field(20, 0, 32);
    pub const DATA: usize = 96;
}

/// The bytes after the common header.
pub struct Fields(pub [u8; Mad::BYTES - HEADER_BYTES]);

impl Fields {
    pub fn get(&self, Field(at, skipped, width): Field) -> u64 {
        u64::from_be_bytes(self.array(at)) << skipped >> (64 - width)
    }

    pub fn byte(&self, field: Field) -> u8 {
        self.get(field) as u8
    }

    pub fn word(&self, field: Field) -> u32 {
        self.get(field) as u32
    }

    pub fn array<const N: usize>(&self, at: usize) -> [u8; N] {
        *self.0[at..].first_chunk().expect("every field is inside")
    }

    pub fn data(&self, at: usize, length: usize) -> Vec<u8> {
        self.0[at..][..length].to_vec()
    }

    /// Writes the low bits of a value to a field that is still zero.
    pub fn set(&mut self, Field(at, skipped, width): Field, value: impl Into<u64>) {
        let bits = u64::from_be_bytes(self.array(at)) | value.into() << (64 - width) >> skipped;
        self.put(at, &bits.to_be_bytes());
    }

    pub fn put(&mut self, at: usize, bytes: &[u8]) {
        self.0[at..].iter_mut().zip(bytes).for_each(|(place, &byte)| *place = byte);
    }
}
