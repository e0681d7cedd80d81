//! Hooks on the two `exec` functions that do not call libc's `execve`.

use crate::device::delayed_acks::send_all;
use nix::libc::{c_char, c_int};

type List = *const *const c_char;

hooks! { real;
    [fexecve](file: c_int, arguments: List, environment: List) -> c_int {
        send_all();
        real(file, arguments, environment)
    }
    [execveat](folder: c_int, path: *const c_char, arguments: List, environment: List, flags: c_int) -> c_int {
        send_all();
        real(folder, path, arguments, environment, flags)
    }
}
