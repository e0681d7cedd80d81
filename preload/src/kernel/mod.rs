//! The kernel's side: sysfs and the device nodes, served from hooks on libc.
