//! Running out of something gives an error that names it, and does no lasting harm.

use crate::peer::*;
use crate::process::*;
use crate::support::*;
use bnxt_re::*;
use nix::libc;
use nix::sys::resource::{Resource, UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use std::any::Any;
use std::time::Duration;

const NO_DESCRIPTOR: &str = "Too many open files";
const NO_MEMORY: &str = "Cannot allocate memory";
const LINK_STEPS: [&str; 2] = ["link to its process could not be made", "could not take the link"];

/// Opens two devices and sends a message between them. The result of `before_sending` is kept until
/// the message has arrived.
fn first_message<T>(before_sending: impl FnOnce() -> T) -> Result<()> {
    let (near, far) = (Device::open()?.alloc_pd()?, Device::open()?.alloc_pd()?);
    let (mut a, mut b) = (near.qp().rc()?, far.qp().rc()?);
    // With no timeout, only a NAK can end the wait.
    let options = ConnectOptions { timeout: 0, ..ConnectOptions::default() };
    a.connect_with(b.endpoint(), options)?;
    b.connect_with(a.endpoint(), options)?;
    a.send_cq().descriptor()?;
    b.recv_cq().descriptor()?;
    b.post_recv(0, far.buffer(8)?)?;
    let _kept = before_sending();
    a.post_send(Request::send(b"at last"))?;
    a.send_cq().wait(PATIENCE)?.ok()?;
    assert_eq!(b.recv_cq().wait(PATIENCE)?.ok()?.data(), b"at last");
    Ok(())
}

/// Raises a limit step by step until the message arrives, so that each step gets its turn to fail.
fn fails_at_each_step(cap: impl Fn(u64) -> Cap, cause: &str, steps: &[&str]) {
    let descriptors = open_descriptors();
    let attempt = |allowed, from_the_start| {
        let outcome = match from_the_start {
            true => (cap(allowed), first_message(|| ())).1,
            false => first_message(|| cap(allowed)),
        };
        assert_eq!(open_descriptors(), descriptors, "after {outcome:?}");
        outcome.err().map(|error| error.to_string())
    };
    let sweep = |from_the_start| (0..).map_while(move |allowed| attempt(allowed, from_the_start));
    let errors: Vec<_> = sweep(true).chain(sweep(false)).collect();
    errors.iter().for_each(|error| says(error, cause));
    steps.iter().for_each(|step| says(errors.join("\n"), step));
    let left = std::fs::read_dir(Fabric::from_env().unwrap().path()).unwrap().count();
    assert_eq!(left, 2, "the table of numbers, and the socket of the test's own device");
}

#[test]
fn each_step_names_a_lack_of_descriptors() {
    let steps = [&["join the fabric", "make a timer", "make an event queue"], &LINK_STEPS[..1]];
    alone(|| fails_at_each_step(Cap::descriptors, NO_DESCRIPTOR, &steps.concat()));
}

#[test]
#[cfg_attr(sanitized, ignore = "the sanitizer dies if it cannot map a thread's stack")]
fn each_step_names_a_lack_of_memory() {
    let steps = [&["open a device", "make the QP table"], &LINK_STEPS[..]];
    alone(|| fails_at_each_step(|step| Cap::memory(step << 17), NO_MEMORY, &steps.concat()));
}

#[test]
fn each_step_names_a_limit_on_file_size() {
    let cap = |step| Cap::at(Resource::RLIMIT_FSIZE, step << 18);
    alone(|| fails_at_each_step(cap, "File too large", &["join the fabric", LINK_STEPS[0]]));
}

#[test]
fn opening_names_a_lack_of_threads() {
    alone(|| {
        let descriptors = open_descriptors();
        let open = || {
            crate::sandbox::refuse(&[libc::SYS_clone, libc::SYS_clone3], libc::EAGAIN);
            Device::open().unwrap_err()
        };
        let error = std::thread::spawn(open).join().unwrap();
        assert_eq!((error.errno(), open_descriptors()), (libc::EAGAIN, descriptors));
        says(error, "cannot start the device's thread");
        first_message(|| ()).unwrap();
    });
}

#[test]
fn a_responder_that_is_short_says_so_and_recovers() {
    let shortages: [(fn() -> Cap, _); 3] = [
        (|| Cap::descriptors(0), NO_DESCRIPTOR),
        (|| Cap::descriptors(1), NO_DESCRIPTOR),
        (|| Cap::memory(512 << 10), NO_MEMORY),
    ];
    let busy_ms = || {
        let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
        (usage.user_time() + usage.system_time()).num_milliseconds()
    };
    let stage = Stage::with_peer(|line| {
        let (shortage, cause) = shortages[line.hear::<usize>()];
        let pd = open();
        let _qps = [line.connect(&pd), line.connect(&pd)];
        let region = line.offer(&pd, Memory::Ordinary, 8);
        let cap = shortage();
        line.meet();
        line.meet();
        let before = busy_ms();
        std::thread::sleep(Duration::from_millis(200));
        assert!(busy_ms() - before < 50, "it spins");
        says(&pd.device().explanations().unwrap()[0], cause);
        drop(cap);
        line.meet();
        assert_eq!(region.to_vec(), b"patience");
    });
    for (index, (_, cause)) in shortages.into_iter().enumerate() {
        let mut peer = stage.start();
        peer.tell(index);
        let mut hasty = peer.connect_with(&stage.pd.qp(), impatient());
        let seconds = ConnectOptions { timeout: 17, ..ConnectOptions::default() };
        let mut patient = peer.connect_with(&stage.pd.qp(), seconds);
        let remote = peer.accept(&mut patient);
        peer.meet();
        patient.post_send(Request::write(b"patience", remote)).unwrap();
        let error = fails(&mut hasty, Request::write(b"haste", remote), Status::RetriesExceeded);
        says(error, format!("its process could not take the link: {cause}"));
        peer.meet();
        done(patient.send_cq());
        peer.meet();
        peer.finish();
    }
}

#[test]
fn objects_made_up_to_a_memory_cap_end_in_an_error() {
    alone(|| {
        let pd = open();
        let (cq, path) = (pd.device().create_cq(8).unwrap(), Path::to(pd.device().gid()));
        fn boxed(object: impl Any) -> Box<dyn Any> {
            Box::new(object)
        }
        let kinds: [&dyn Fn() -> Result<Box<dyn Any>>; 6] = [
            &|| pd.qp().cq(&cq).depth(1, 1).rc().map(boxed),
            &|| pd.device().create_cq(1).map(boxed),
            &|| pd.srq(1000, 1).map(boxed),
            &|| pd.region(1, Access::REMOTE).map(boxed),
            &|| pd.buffer(1 << 20).map(boxed),
            &|| pd.address_handle(path).map(boxed),
        ];
        for make in kinds {
            let _cap = Cap::memory(8 << 20);
            let mut made = Vec::new();
            let error = loop {
                match make() {
                    Ok(object) => made.push(object),
                    Err(error) => break error,
                }
            };
            says(error, NO_MEMORY);
            assert!(!made.is_empty());
            drop(made);
            make().unwrap();
        }
    });
}

#[test]
fn a_link_takes_one_descriptor_when_they_are_scarce() {
    alone(|| {
        let (near, far) = (open(), open());
        let (mut a, mut b) = join(near.qp(), far.qp());
        [a.send_cq(), b.recv_cq()].map(|cq| cq.descriptor().unwrap());
        // A socket at each end, and the ring's memfd while it is being passed.
        let _cap = Cap::descriptors(4);
        for _ in 0..3 {
            exchange(&mut a, &mut b);
            std::thread::sleep(QUIET);
        }
        let free: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        assert_eq!(free.len(), 2);
    });
}
