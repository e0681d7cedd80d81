//! What a rank publishes about each of its devices. `docs/contributing/formats.md` has the layout.

use super::{ExchangeError, Unreachable};
use crate::{Device, Gid, QpNum};
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 4] = *b"BNXP";
pub(super) const VERSION: u16 = 2;

/// Where one device of a rank is to be found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// The host's name, in 1 to 255 bytes.
    pub host: String,
    /// The device's name, in 1 to 255 bytes. A port other than the first follows it, as in
    /// `mlx5_0:2`.
    pub device: String,
    /// The port's address.
    pub gid: Gid,
    /// The port's LID on InfiniBand, and otherwise zero.
    pub lid: u16,
    /// Whether the device is the emulator.
    pub is_emulated: bool,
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
    lid: U16,
    is_emulated: u8,
}

static_assertions::assert_eq_size!(Address, [u8; 27]);

/// This host's name.
fn host_name() -> String {
    let name = nix::unistd::gethostname().ok().filter(|name| !name.is_empty());
    name.map_or_else(|| "localhost".to_owned(), |name| name.to_string_lossy().into_owned())
}

impl Record {
    /// The record of a device in this process.
    pub(crate) fn of(device: &Device, qp: QpNum, qkey: u32) -> Self {
        let name = match device.port() {
            1 => device.name().to_owned(),
            port => format!("{}:{port}", device.name()),
        };
        let (gid, lid, is_emulated) = (device.gid(), device.lid(), device.is_emulated());
        Self { host: host_name(), device: name, gid, lid, is_emulated, qp, qkey }
    }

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
        let address = Address {
            gid: record.gid.octets(),
            qp: record.qp.0.into(),
            qkey: record.qkey.into(),
            lid: record.lid.into(),
            is_emulated: record.is_emulated.into(),
        };
        bytes.extend(address.as_bytes());
        for name in [&record.host, &record.device] {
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
    let Address { gid, qp, qkey, lid, is_emulated } = take(rest)?;
    let (host, device) = (take_name(rest)?, take_name(rest)?);
    let (gid, lid, is_emulated) = (gid.into(), lid.get(), is_emulated != 0);
    let record =
        Record { host, device, gid, lid, is_emulated, qp: QpNum(qp.get()), qkey: qkey.get() };
    record.check().map_err(Unreachable::Malformed)?;
    Ok(record)
}
