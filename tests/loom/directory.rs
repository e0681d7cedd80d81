//! Threads that race for a peer get the same one, and a release removes it whole.

use crate::explore;
use bnxt_re::comm::test_support::Directory;
use bnxt_re::comm::{Exchange, ExchangeError, Pairings};
use loom::thread;
use std::sync::Arc;

struct Silent;

impl Exchange for Silent {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        2
    }

    fn publish(&self, _: &[u8]) -> Result<(), ExchangeError> {
        Ok(())
    }

    fn fetch(&self, _: usize) -> Result<Vec<u8>, ExchangeError> {
        Ok(Vec::new())
    }
}

fn directory() -> Arc<Directory> {
    Arc::new(Directory::join(Box::new(Silent), Vec::new(), Pairings::default()).unwrap())
}

fn race<T: 'static>(directory: &Arc<Directory>, act: fn(&Directory) -> T) -> thread::JoinHandle<T> {
    let directory = directory.clone();
    thread::spawn(move || act(&directory))
}

#[test]
fn first_uses_share_one_peer() {
    explore(4, || {
        let directory = directory();
        let others = [(); 2].map(|()| race(&directory, |directory| directory.peer(1).unwrap()));
        let own = directory.peer(1).unwrap();
        for other in others {
            assert!(Arc::ptr_eq(&own, &other.join().unwrap()));
        }
        assert_eq!(directory.known(), [1]);
    });
}

#[test]
fn only_a_release_parts_two_users() {
    explore(4, || {
        let directory = directory();
        let other = race(&directory, |directory| directory.peer(1).unwrap());
        let release = race(&directory, |directory| directory.release(1));
        let (own, other) = (directory.peer(1).unwrap(), other.join().unwrap());
        let (released, same) = (release.join().unwrap(), Arc::ptr_eq(&own, &other));
        assert!(released || same);
        assert_eq!(directory.known().is_empty(), released && same);
    });
}
