//! Handles that are dropped in any order, or forgotten, while transfers are under way.

use crate::backend::*;
use crate::misuse::{fail, panics};
use crate::support::*;
use bnxt_re::*;
use std::any::Any;
use std::thread;

type Handles = Vec<Box<dyn Any + Send>>;

macro_rules! boxed {
    ($($handle:expr),*) => { vec![$(Box::new($handle) as Box<dyn Any + Send>),*] };
}

fn open_twice() -> Net {
    let open = || Device::open().unwrap().alloc_pd().unwrap();
    Net { near: open(), far: open() }
}

/// Every kind of handle, with transfers under way between them.
fn busy_handles(has_windows: bool) -> Handles {
    let net = open_twice();
    let (cq, srq) = (net.far.device().create_cq(64).unwrap(), net.far.srq(8, 1).unwrap());
    let (mut a, mut b) = join(net.near.qp(), net.far.qp().cq(&cq).srq(&srq));
    let access = if has_windows { Access::all() } else { Access::REMOTE };
    let regions = Memory::ALL.map(|it| it.region(&net.far, 2 * FRAGMENT, access));
    let mut handles = Handles::new();
    for kind in [WindowType::One, WindowType::Two].into_iter().filter(|_| has_windows) {
        let mut window = net.far.window(kind).unwrap();
        let bound = run(&mut b, window.bind(&regions[0], 0..8, Access::REMOTE_WRITE));
        handles.extend(boxed!(window, bound));
    }
    let mut datagrams = net.near.qp().ud(1).unwrap();
    let way = net.near.address_handle(Path::to(datagrams.endpoint().gid)).unwrap();
    receive(&mut datagrams, 0, 64);
    let datagram = || Request::send(net.near.buffer(8).unwrap());
    let to = datagrams.number();
    let completion = run(&mut datagrams, datagram().to(&way, to, 1));
    datagrams.post_send(datagram().to(&way, to, 1)).unwrap();
    cq.arm().unwrap();
    let mut buffers = net.near.buffers(8, 2 * FRAGMENT).unwrap();
    for region in &regions {
        srq.post_recv(0, net.far.buffer(2 * FRAGMENT).unwrap()).unwrap();
        a.post_send(Request::send(buffers.remove(0)).unsignalled()).unwrap();
        a.post_send(Request::write(buffers.remove(0), region.remote())).unwrap();
        a.post_send(Request::read(buffers.remove(0), region.remote())).unwrap();
    }
    let (device, [ordinary, shared]) = (net.far.device().clone(), regions);
    handles.extend(boxed!(device, net.near, net.far, cq, srq, a, b, datagrams, way));
    handles.extend(boxed!(ordinary, shared, completion, buffers));
    handles
}

/// Runs `act`, which must close every device that it opens and unlock all memory.
fn leaves_nothing(what: &str, act: impl FnOnce()) {
    let held = || (procfs::descriptors("self").len(), procfs::status("self", "VmPin"));
    let before = held();
    act();
    eventually(&format!("{what} has left nothing"), || held() == before);
}

fn any_order_leaves_nothing(has_windows: bool) {
    // A library may keep what it opened for its first device.
    drop(busy_handles(has_windows));
    for seed in 0..18 {
        leaves_nothing(&format!("seed {seed}"), || {
            let mut handles = busy_handles(has_windows);
            fastrand::Rng::with_seed(seed).shuffle(&mut handles);
            match seed % 3 {
                0 => drop(handles),
                1 => thread::scope(|scope| {
                    handles.into_iter().for_each(|handle| _ = scope.spawn(|| drop(handle)));
                }),
                _ => panics(|| {
                    let _unwound = handles;
                    fail()
                }),
            }
        });
    }
}

#[test]
fn handles_can_be_dropped_in_any_order_and_all_at_once() {
    alone(&[], || any_order_leaves_nothing(false));
}

#[test]
fn bound_windows_can_be_among_them() {
    alone(&[], || any_order_leaves_nothing(true));
}

#[test]
fn each_handle_can_be_forgotten_while_the_rest_are_dropped() {
    alone(&[], || {
        let has_windows = open_twice().near.device().features().windows_2;
        for index in 0..busy_handles(has_windows).len() {
            let mut handles = busy_handles(has_windows);
            forget(handles.remove(index));
            drop(handles);
            let (mut a, mut b) = open_twice().pair();
            exchange(&mut a, &mut b);
        }
    });
}

#[test]
fn a_panic_in_an_iterator_frees_the_buffers_that_it_gave() {
    alone(&[], || {
        drop(open_twice());
        leaves_nothing("the list", || {
            let buffers = open_twice().near.buffers(100_000, 1).unwrap().into_iter();
            panics(|| drop(buffers.chain(std::iter::from_fn(|| fail())).collect::<Buffers>()));
        });
    });
}
