//! Locks, channels and thread pools from other crates, shared with real threads.

use crate::{CALL_COUNT, assert_calls_share_threads};
use parking_lot::{Condvar, Mutex, RwLock};
use rayon::prelude::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;
use tambour_services::{TEST_TIMEOUT, wait_until};

#[test]
fn parking_lot_locks_work_in_both_directions() {
    let shared = Arc::new((Mutex::new(0), Condvar::new(), RwLock::new(0)));
    let use_locks = move || {
        let (arrival_count, all_arrived, total) = &*shared;
        let mut arrival_count = arrival_count.lock();
        *arrival_count += 1;
        all_arrived.notify_all();
        assert!(
            !all_arrived
                .wait_while_for(
                    &mut arrival_count,
                    |count| *count <= CALL_COUNT,
                    TEST_TIMEOUT
                )
                .timed_out()
        );
        drop(arrival_count);
        let mut write_guard = total.write();
        let before = *write_guard;
        thread::sleep(Duration::from_millis(1));
        *write_guard = before + 1;
        drop(write_guard);
        wait_until("every writer finishes", || *total.read() == CALL_COUNT + 1);
    };
    let on_thread = use_locks.clone();
    assert_calls_share_threads(move |index| (use_locks(), index).1, on_thread);
}

#[test]
fn crossbeam_channels_work_in_both_directions() {
    let (request_sender, request_receiver) = crossbeam_channel::bounded(0);
    let call = move |index| {
        let (reply, reply_receiver) = crossbeam_channel::bounded(0);
        request_sender.send((index, reply)).unwrap();
        crossbeam_channel::select! {
            recv(reply_receiver) -> value => value.unwrap(),
            recv(crossbeam_channel::after(TEST_TIMEOUT)) -> _ => panic!("no reply within {TEST_TIMEOUT:?}"),
        }
    };
    assert_calls_share_threads(call, || {
        let all: Vec<_> = request_receiver.iter().take(CALL_COUNT).collect();
        all.into_iter()
            .for_each(|(index, reply)| reply.send(index).unwrap());
    });
}

#[test]
fn rayon_jobs_are_awaited_without_a_thread_each() {
    let arrival_count = AtomicUsize::new(0);
    let call = move |index| {
        arrival_count.fetch_add(1, SeqCst);
        let run_job = |_| {
            (
                wait_until("every call starts", || {
                    arrival_count.load(SeqCst) == CALL_COUNT
                }),
                index,
            )
                .1
        };
        (0..100).into_par_iter().map(run_job).sum::<usize>() / 100
    };
    assert_calls_share_threads(call, || ());
}
