//! The list of devices.

use super::abi::objects as raw;
use super::reply::{Result, require};
use crate::device::settings::settings;
use crate::device::{identity, removal};
use nix::{errno::Errno, libc};
use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

#[repr(C)]
pub struct Device {
    raw: raw::Device,
    /// Zeros. Other vendors' libraries read past `ibv_device` to recognise their own devices.
    vendor_padding: [usize; 32],
    pub index: usize,
    pub kernel_index: u32,
    /// The device that has taken its place after a removal. A program may still hold this one.
    successor: OnceLock<Box<Device>>,
}

// SAFETY: only the `OnceLock` of a device changes, and its pointers are null.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// Text in a C array.
pub fn c_text<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| if at + 1 < N { *text.as_bytes().get(at).unwrap_or(&0) } else { 0 })
}

impl Device {
    fn new(index: usize) -> Self {
        const NODE_CA: i32 = 1;
        let (name, kernel_index) = (identity::name(index), removal::kernel_index(index));
        let raw = raw::Device {
            node_type: NODE_CA,
            name: c_text(&name),
            dev_name: c_text(&format!("uverbs{index}")),
            dev_path: c_text(&format!("/sys/class/infiniband_verbs/uverbs{index}")),
            ibdev_path: c_text(&format!("/sys/class/infiniband/{name}")),
            ..Default::default()
        };
        Self { raw, vendor_padding: [0; _], index, kernel_index, successor: OnceLock::new() }
    }

    /// This device, or its last successor.
    fn current(&self) -> &Self {
        match self.kernel_index == removal::kernel_index(self.index) {
            true => self,
            false => self.successor.get_or_init(|| Box::new(Self::new(self.index))).current(),
        }
    }

    pub fn name(&self) -> *const c_char {
        self.raw.name.as_ptr().cast()
    }
}

pub fn device_list(count: Option<&mut c_int>) -> Result<*mut *const Device> {
    static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();
    let all = DEVICES.get_or_init(|| (0..settings().devices).map(Device::new).collect());
    let devices: Vec<_> = removal::present().map(|device| all[device].current()).collect();
    // SAFETY: the call takes no pointers. Its zeros end the list.
    let list: *mut *const Device =
        unsafe { libc::calloc(devices.len() + 1, size_of::<&Device>()) }.cast();
    require(!list.is_null(), Errno::ENOMEM.into())?;
    for (at, &device) in devices.iter().enumerate() {
        // SAFETY: the list has a slot for each device.
        unsafe { list.add(at).write(device) };
    }
    if let Some(count) = count {
        *count = devices.len() as c_int;
    }
    Ok(list)
}
