//! The values that `rdma_set_option` passes.

use super::abi;
use super::caller::copy_from_user;
use bnxt_re::Mtu;
use bnxt_re_cm::{IdOption, PathParams};
use nix::errno::Errno;
use nix::libc::c_int;
use zerocopy::FromBytes;

pub fn setting(
    abi::SetOption { value, level, name, length, .. }: abi::SetOption,
) -> nix::Result<IdOption> {
    fn exactly<T: FromBytes>(value: &[u8]) -> nix::Result<T> {
        T::read_from_bytes(value).map_err(|_| Errno::EINVAL)
    }
    let value = &copy_from_user(value, length)?;
    let switch = || exactly::<c_int>(value).map(|on| on != 0);
    match (level, name) {
        (0, 0) => exactly(value).map(IdOption::TypeOfService),
        (0, 1) => switch().map(IdOption::ReuseAddress),
        (0, 2) => switch().map(IdOption::AfOnly),
        (0, 3) => exactly(value).map(IdOption::AckTimeout),
        (1, 1) => primary_path(value).map(IdOption::Path).ok_or(Errno::EINVAL),
        _ => Err(Errno::ENOSYS),
    }
}

fn primary_path(records: &[u8]) -> Option<PathParams> {
    /// `IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL`.
    const PRIMARY: u32 = 0x2b;
    let records = records.chunks(size_of::<abi::PathData>()).map(abi::PathData::read_from_bytes);
    let records: Vec<_> = records.collect::<Result<_, _>>().ok()?;
    let path = records.into_iter().find(|path| path.flags == PRIMARY)?;
    let mtu = Mtu::ALL.into_iter().find(|&mtu| mtu as u8 == path.mtu & 0x3f)?;
    Some(PathParams::new(mtu, path.traffic_class, path.life & 0x3f))
}
