//! What a rank publishes about each of its devices. `docs/contributing/formats.md` has the layout.

use super::{ExchangeError, Unreachable};
use crate::{Gid, QpNum};
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 4] = *b"BNXP";
pub(super) const VERSION: u16 = 1;

/// Where one device of a rank is to be found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// The host's name, in 1 to 255 bytes.
    pub host: String,
    /// The device's name, in 1 to 255 bytes.
    pub device: String,
    /// The port's address.
    pub gid: Gid,
    /// The UD QP that takes connection requests.
    pub qp: QpNum,
    /// That QP's Q_Key.
    pub qkey: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Address {
    gid: [u8; 16],
    qp: U32,
    qkey: U32,
}

static_assertions::assert_eq_size!(Address, [u8; 24]);

/// This host's name.
pub(crate) fn host_name() -> String {
    let name = nix::unistd::gethostname().ok().filter(|name| !name.is_empty());
    name.map_or_else(|| "localhost".to_owned(), |name| name.to_string_lossy().into_owned())
}

impl Record {
    pub(super) fn is_on(&self, host: &str) -> bool {
        self.host.eq_ignore_ascii_case(host)
    }

    fn check(&self) -> Result<(), &'static str> {
        if ![&self.host, &self.device].iter().all(|name| (1..=255).contains(&name.len())) {
            Err("a host's or device's name must have 1 to 255 bytes")
        } else if self.gid.is_unspecified() {
            Err("the GID is zero")
        } else if self.qp.0 >> 24 != 0 {
            Err("the QP number has more than 24 bits")
        } else {
            Ok(())
        }
    }
}

pub(super) fn encode(records: &[Record]) -> Result<Vec<u8>, ExchangeError> {
    let count = u8::try_from(records.len()).map_err(|_| {
        ExchangeError::new(format_args!("{} records pass the limit of 255", records.len()))
    })?;
    let mut bytes = [&MAGIC[..], &VERSION.to_be_bytes(), &[count]].concat();
    for record in records {
        record.check().map_err(|why| {
            ExchangeError::new(format_args!("cannot publish {:?}: {why}", record.device))
        })?;
        let Record { host, device, gid, qp, qkey } = record;
        let address = Address { gid: gid.octets(), qp: qp.0.into(), qkey: (*qkey).into() };
        bytes.extend(address.as_bytes());
        for name in [host, device] {
            bytes.push(name.len() as u8);
            bytes.extend(name.as_bytes());
        }
    }
    Ok(bytes)
}

/// Decodes at least one record.
pub(super) fn decode(mut bytes: &[u8]) -> Result<Vec<Record>, Unreachable> {
    if bytes.is_empty() {
        return Err(Unreachable::Empty);
    }
    let rest = &mut bytes;
    // Every version starts with these two fields.
    let (magic, version) = (take::<[u8; 4]>(rest)?, take::<U16>(rest)?);
    if magic != MAGIC {
        return Err(Unreachable::Malformed("the first bytes are not BNXP"));
    }
    if version != VERSION {
        return Err(Unreachable::OtherVersion(version.get()));
    }
    let records = (0..take::<u8>(rest)?).map(|_| take_record(rest));
    match records.collect::<Result<Vec<_>, _>>()? {
        _ if !rest.is_empty() => Err(Unreachable::Malformed("bytes follow the last record")),
        records if records.is_empty() => Err(Unreachable::Empty),
        records => Ok(records),
    }
}

const CUT_SHORT: Unreachable = Unreachable::Malformed("the bytes end too soon");

fn take<T: FromBytes>(rest: &mut &[u8]) -> Result<T, Unreachable> {
    let (value, after) = T::read_from_prefix(rest).map_err(|_| CUT_SHORT)?;
    *rest = after;
    Ok(value)
}

fn take_name(rest: &mut &[u8]) -> Result<String, Unreachable> {
    let length = usize::from(take::<u8>(rest)?);
    let name = rest.split_off(..length).ok_or(CUT_SHORT)?;
    String::from_utf8(name.to_vec()).map_err(|_| Unreachable::Malformed("a name is not UTF-8"))
}

fn take_record(rest: &mut &[u8]) -> Result<Record, Unreachable> {
    let Address { gid, qp, qkey } = take(rest)?;
    let (host, device) = (take_name(rest)?, take_name(rest)?);
    let record = Record { host, device, gid: gid.into(), qp: QpNum(qp.get()), qkey: qkey.get() };
    record.check().map_err(Unreachable::Malformed)?;
    Ok(record)
}
