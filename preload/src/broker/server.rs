//! The broker's process. It has no capabilities, and does not trust those whom it serves.
//!
//! It is a copy of the program made with no `fork` handlers, so it must not allocate: another
//! thread may have held the heap's lock.

use super::message::{Operation, Place, Request, receive, send};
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

/// Runs `act` in a copy of this process, whose end raises no SIGCHLD and wakes no plain `wait`.
fn in_copy(act: impl FnOnce() -> nix::Result<()>) -> nix::Result<libc::pid_t> {
    // SAFETY: with no flags the copy shares nothing, and it never returns from here.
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
    interface: Option<&Interface>,
) -> nix::Result<()> {
    let serve = || serve(socket, roots, interface);
    let mut kept = Vec::from_iter(roots.iter().map(AsRawFd::as_raw_fd).chain([socket.as_raw_fd()]));
    kept.sort_unstable();
    let mask = block_signals()?;
    let started = match adopts_orphans() {
        // An orphan would come back as an ordinary child, which `wait` would wait for.
        true => in_copy(|| detach(&kept).and_then(|()| serve())).map(drop),
        // As a grandchild it is left to init, even if the program goes on to `exec`.
        false => {
            in_copy(|| detach(&kept).and_then(|()| in_copy(serve).map(drop))).and_then(outcome)
        }
    };
    mask.thread_set_mask()?;
    started
}

/// Waits for a copy to end.
fn outcome(copy: libc::pid_t) -> nix::Result<()> {
    let mut status = 0;
    // SAFETY: it only writes the status.
    unsafe { libc::waitpid(copy, &mut status, libc::__WCLONE) };
    match libc::WEXITSTATUS(status) {
        0 => Ok(()),
        errno => Err(Errno::from_raw(errno)),
    }
}

fn adopts_orphans() -> bool {
    std::process::id() == 1 || nix::sys::prctl::get_child_subreaper() == Ok(true)
}

/// Whether this thread's next child will be the init of a new PID namespace, which ends with it.
pub fn would_be_init() -> bool {
    let exists = |path| nix::sys::stat::stat(path).is_ok();
    exists(c"/proc/thread-self/ns/pid") && !exists(c"/proc/thread-self/ns/pid_for_children")
}

/// Gives up the program's descriptors, session and folder, and all of root but its user id.
fn detach(kept: &[RawFd]) -> nix::Result<()> {
    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    // SAFETY: the code that owns them never runs in this process.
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

fn serve(
    socket: BorrowedFd<'_>,
    roots: &[OwnedFd],
    interface: Option<&Interface>,
) -> nix::Result<()> {
    loop {
        let (request, [Some(asker), subject]) = receive::<Request>(socket)? else { continue };
        let (errno, made) = match carry_out(&request, roots, interface, subject) {
            Ok(made) => (0, made),
            Err(errno) => (errno as i32, None),
        };
        let _ = send(asker.as_fd(), errno.as_bytes(), [made.as_ref().map(AsFd::as_fd), None]);
    }
}

/// The folder that holds a place, and its name there. No link or `..` leads out of the root.
fn walk<'a>(roots: &[OwnedFd], place: Place<'a>) -> nix::Result<(OwnedFd, &'a [u8])> {
    let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW;
    let enter = |from: &OwnedFd, name: &[u8]| openat(from, name, flags, Mode::empty());
    let (mut folder, mut name) =
        (enter(roots.get(place.root).ok_or(Errno::EACCES)?, b".")?, &b"."[..]);
    for next in place.path.split(|&byte| byte == b'/').filter(|next| !next.is_empty()) {
        if next == b".." {
            return Err(Errno::EACCES);
        }
        (folder, name) = (enter(&folder, name)?, next);
    }
    Ok((folder, name))
}

fn open_at(roots: &[OwnedFd], place: Place<'_>, flags: OFlag) -> nix::Result<OwnedFd> {
    let creation = OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_TRUNC;
    let flags = flags
        & (OFlag::O_ACCMODE | OFlag::O_APPEND | OFlag::O_PATH | OFlag::O_DIRECTORY | creation);
    let root = roots.get(place.root).ok_or(Errno::EACCES)?;
    if fstat(root)?.st_mode & SFlag::S_IFMT.bits() == SFlag::S_IFDIR.bits() {
        let (folder, name) = walk(roots, place)?;
        return openat(folder, name, flags | OFlag::O_NOFOLLOW, Mode::S_IRUSR | Mode::S_IWUSR);
    }
    // A root that is a file, such as a capture.
    let mut path = std::io::Cursor::new([0; 32]);
    write!(path, "/proc/self/fd/{}", root.as_raw_fd()).or(Err(Errno::EINVAL))?;
    open(&path.get_ref()[..path.position() as usize], flags - OFlag::O_CREAT, Mode::empty())
}

fn carry_out(
    request: &Request,
    roots: &[OwnedFd],
    interface: Option<&Interface>,
    subject: Option<OwnedFd>,
) -> nix::Result<Option<OwnedFd>> {
    let place = |index| walk(roots, request.place(index)?);
    // Sockets are only in the fabric, where nobody else can have put a link.
    let socket_and_address = || {
        let (folder, name) = walk(&roots[..1], request.place(0)?)?;
        fchdir(folder)?;
        Ok::<_, Errno>((subject.as_ref().ok_or(Errno::EBADF)?, UnixAddr::new(name)?))
    };
    match request.operation()? {
        Operation::Open => {
            let flags = OFlag::from_bits_retain(request.argument);
            return open_at(roots, request.place(0)?, flags).map(Some);
        }
        // The client never gets an unbound socket: with one that root owns, it could share the port
        // of any of root's servers that set SO_REUSEPORT.
        Operation::BindRocePort => {
            let socket = interface.ok_or(Errno::EACCES)?.bind_roce_port(request.argument != 0);
            return socket.map(Some).map_err(|error| error.try_into().unwrap_or(Errno::EIO));
        }
        Operation::MakeFolder => {
            place(0).and_then(|(at, name)| mkdirat(at, name, Mode::S_IRWXU))?
        }
        Operation::Unlink => {
            place(0).and_then(|(at, name)| unlinkat(at, name, UnlinkatFlags::NoRemoveDir))?;
        }
        Operation::Rename => {
            let ((from, old), (to, new)) = (place(0)?, place(1)?);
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
