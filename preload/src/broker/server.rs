//! The broker process. It has no capabilities, and does not trust its clients.
//!
//! The broker is cloned from the program without running `fork` handlers, so it must not allocate:
//! another thread may have held the allocator's lock.

use super::message::{Location, Operation, Request, receive, send};
use crate::descriptors::internal::{close_between, for_each_range_except};
use bnxt_re_emulator::block_signals;
use bnxt_re_emulator::fabric::BROKER_NAME;
use bnxt_re_emulator::transport::roce::Interface;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat, renameat};
use nix::libc::{self, syscall};
use nix::sys::socket::{Backlog, UnixAddr, bind, connect, listen};
use nix::sys::stat::{Mode, SFlag, fstat, mkdirat};
use nix::unistd::{UnlinkatFlags, fchdir, unlinkat};
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use zerocopy::IntoBytes;

/// Runs `act` in a cloned child, whose exit raises no SIGCHLD and is invisible to a plain `wait`.
fn in_child(act: impl FnOnce() -> nix::Result<()>) -> nix::Result<libc::pid_t> {
    // SAFETY: with no flags the child shares nothing, and it never returns from this block.
    unsafe {
        let child =
            Errno::result(syscall(libc::SYS_clone, 0_usize, 0_usize, 0_usize, 0_usize, 0_usize))?;
        if child == 0 {
            libc::_exit(act().err().map_or(0, |errno| errno as i32));
        }
        Ok(child as libc::pid_t)
    }
}

/// Starts a broker that serves `roots` until the other end of `socket` is closed everywhere.
pub fn spawn(
    socket: BorrowedFd<'_>,
    roots: &[OwnedFd],
    interfaces: &[Interface],
) -> nix::Result<()> {
    let serve = || serve(socket, roots, interfaces);
    let mut kept = Vec::from_iter(roots.iter().map(AsRawFd::as_raw_fd).chain([socket.as_raw_fd()]));
    kept.sort_unstable();
    let mask = block_signals()?;
    let started = match adopts_orphans() {
        // A grandchild would be reparented to this process as an ordinary child, which `wait` sees.
        true => in_child(|| detach(&kept).and_then(|()| serve())).map(drop),
        // A double fork reparents the broker to init, even if the program later calls `exec`.
        false => in_child(|| detach(&kept).and_then(|()| in_child(serve).map(drop)))
            .and_then(wait_for_child),
    };
    mask.thread_set_mask()?;
    started
}

/// Waits for a child of [`in_child`], whose exit status is an `errno`.
fn wait_for_child(copy: libc::pid_t) -> nix::Result<()> {
    let mut status = 0;
    // SAFETY: `waitpid` only writes the status.
    unsafe { libc::waitpid(copy, &mut status, libc::__WCLONE) };
    match libc::WEXITSTATUS(status) {
        0 => Ok(()),
        errno => Err(Errno::from_raw(errno)),
    }
}

fn adopts_orphans() -> bool {
    std::process::id() == 1 || nix::sys::prctl::get_child_subreaper() == Ok(true)
}

/// Whether this thread's next child will be the init of a new PID namespace. The namespace would
/// die when the broker exits.
pub fn would_be_init() -> bool {
    let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC;
    match open(c"/proc/thread-self/ns/pid_for_children", flags, Mode::empty()) {
        // Older kernels hide the link until the namespace has an init.
        Err(Errno::ENOENT) => nix::sys::stat::stat(c"/proc/thread-self/ns/pid").is_ok(),
        // Newer ones show it, and can look up process 1 in the namespace.
        namespace => namespace.is_ok_and(|namespace| {
            // SAFETY: the ioctl takes a process id by value.
            let init =
                unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_PID_FROM_PIDNS, 1) };
            Errno::result(init) == Err(Errno::ESRCH)
        }),
    }
}

/// Drops the program's descriptors, session and working directory, and all capabilities.
fn detach(kept: &[RawFd]) -> nix::Result<()> {
    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    // SAFETY: the code that owns these descriptors never runs in this process.
    let close = |first, last| unsafe { close_between(first, last) };
    for_each_range_except(0, u32::MAX, kept.iter().copied(), close)?;
    nix::unistd::setsid()?;
    nix::unistd::chdir(c"/")?;
    let (mut this_thread, no_capabilities) = ([CAPABILITY_VERSION_3, 0], [0_u32; 6]);
    // SAFETY: the name is a C string, and the arrays are the kernel's header and its two sets.
    unsafe {
        libc::prctl(libc::PR_SET_NAME, BROKER_NAME.as_ptr());
        Errno::result(syscall(libc::SYS_capset, &raw mut this_thread, &raw const no_capabilities))
            .map(drop)
    }
}

fn serve(socket: BorrowedFd<'_>, roots: &[OwnedFd], interfaces: &[Interface]) -> nix::Result<()> {
    loop {
        let (request, [Some(client), passed]) = receive::<Request>(socket)? else { continue };
        let (errno, made) = match execute(&request, roots, interfaces, passed) {
            Ok(made) => (0, made),
            Err(errno) => (errno as i32, None),
        };
        let _ = send(client.as_fd(), errno.as_bytes(), [made.as_ref().map(AsFd::as_fd), None]);
    }
}

/// Opens a path's parent directory, and returns it with the last component. Neither a symlink nor
/// `..` can escape the root.
fn walk<'a>(roots: &[OwnedFd], location: Location<'a>) -> nix::Result<(OwnedFd, &'a [u8])> {
    let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW;
    let enter = |from: &OwnedFd, name: &[u8]| openat(from, name, flags, Mode::empty());
    let (mut dir, mut name) =
        (enter(roots.get(location.root).ok_or(Errno::EACCES)?, b".")?, &b"."[..]);
    for next in location.path.split(|&byte| byte == b'/').filter(|next| !next.is_empty()) {
        if next == b".." {
            return Err(Errno::EACCES);
        }
        (dir, name) = (enter(&dir, name)?, next);
    }
    Ok((dir, name))
}

fn open_at(roots: &[OwnedFd], location: Location<'_>, flags: OFlag) -> nix::Result<OwnedFd> {
    let creation = OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_TRUNC;
    let flags = flags
        & (OFlag::O_ACCMODE | OFlag::O_APPEND | OFlag::O_PATH | OFlag::O_DIRECTORY | creation);
    let root = roots.get(location.root).ok_or(Errno::EACCES)?;
    if fstat(root)?.st_mode & SFlag::S_IFMT.bits() == SFlag::S_IFDIR.bits() {
        let (dir, name) = walk(roots, location)?;
        return openat(dir, name, flags | OFlag::O_NOFOLLOW, Mode::S_IRUSR | Mode::S_IWUSR);
    }
    // A root that is a file, such as a capture.
    let mut path = std::io::Cursor::new([0; 32]);
    write!(path, "/proc/self/fd/{}", root.as_raw_fd()).or(Err(Errno::EINVAL))?;
    open(&path.get_ref()[..path.position() as usize], flags - OFlag::O_CREAT, Mode::empty())
}

fn execute(
    request: &Request,
    roots: &[OwnedFd],
    interfaces: &[Interface],
    passed: Option<OwnedFd>,
) -> nix::Result<Option<OwnedFd>> {
    let location = |index| walk(roots, request.location(index)?);
    // Sockets are served only in the fabric's directory, where no other user can plant a symlink.
    let socket_and_address = || {
        let (dir, name) = walk(&roots[..1], request.location(0)?)?;
        fchdir(dir)?;
        Ok::<_, Errno>((passed.as_ref().ok_or(Errno::EBADF)?, UnixAddr::new(name)?))
    };
    match request.operation()? {
        Operation::Open => {
            let flags = OFlag::from_bits_retain(request.argument);
            return open_at(roots, request.location(0)?, flags).map(Some);
        }
        // The client never gets an unbound socket: with one that root owns, it could share the port
        // of any of root's servers that set SO_REUSEPORT.
        Operation::BindRocePort => {
            let interface = interfaces.get(request.argument as usize >> 1).ok_or(Errno::EACCES)?;
            let socket = interface.bind_roce_port(request.argument & 1 != 0);
            return socket.map(Some).map_err(|error| error.try_into().unwrap_or(Errno::EIO));
        }
        Operation::Mkdir => location(0).and_then(|(at, name)| mkdirat(at, name, Mode::S_IRWXU))?,
        Operation::Unlink => {
            location(0).and_then(|(at, name)| unlinkat(at, name, UnlinkatFlags::NoRemoveDir))?;
        }
        Operation::Rename => {
            let ((from, old), (to, new)) = (location(0)?, location(1)?);
            renameat(from, old, to, new)?;
        }
        Operation::Listen => {
            let (socket, address) = socket_and_address()?;
            bind(socket.as_raw_fd(), &address)?;
            listen(socket, Backlog::MAXALLOWABLE)?;
        }
        Operation::Connect => {
            let (socket, address) = socket_and_address()?;
            connect(socket.as_raw_fd(), &address)?;
        }
    }
    Ok(None)
}
