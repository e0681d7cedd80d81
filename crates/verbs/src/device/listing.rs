//! The machine's devices.

use super::PortInfo;
use super::handle::DeviceList;
use bnxt_re_backend::Result;

/// One of the machine's RDMA devices.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name to open it by, such as `mlx5_0` or `rxe0`.
    pub name: String,
    /// Its ports. There are none if this process cannot open the device, and opening it says why.
    pub ports: Vec<PortInfo>,
}

/// The machine's RDMA devices, in libibverbs' order.
pub fn list() -> Result<Vec<DeviceInfo>> {
    let list = DeviceList::get()?;
    let describe = list.devices().map(|device| {
        let ports = device.open().and_then(|it| PortInfo::all(&it, &it.query_device()?));
        DeviceInfo { name: device.name(), ports: ports.unwrap_or_default() }
    });
    Ok(describe.collect())
}
