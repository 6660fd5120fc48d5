use crate::support::*;
use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;
use tambour_reactor::SchedulingClass::Normal;
use tambour_reactor::{Interest, MonotonicTime, NextAction, Runtime, Socket, wake_all_sessions};
use tambour_services::{Latch, wait_until};

#[test]
fn a_stream_is_echoed_whole_through_back_pressure_and_a_half_close() {
    let runtime = start_runtime(1);
    let (client, sent) = (
        connect_per_byte(&runtime, write_byte),
        Vec::from_iter((0..20_000).map(|n| n as u8)),
    );
    (&client).write_all(&sent).unwrap();
    client.shutdown(std::net::Shutdown::Write).unwrap();
    let mut received = Vec::new();
    (&client).read_to_end(&mut received).unwrap();
    assert_eq!(received, sent);
}

#[test]
fn an_extended_deadline_still_fires() {
    let (runtime, step) = (start_runtime(1), Duration::from_millis(10));
    let last = MonotonicTime::now() + step * 5;
    let client =
        connect(
            &runtime,
            (Normal, MonotonicTime::now() + step),
            move |_| match MonotonicTime::now() {
                now if now < last => NextAction::Wait(Interest::Read, now + step),
                _ => NextAction::Close,
            },
        );
    assert_eq!(read_byte(&client), None);
    assert!(MonotonicTime::now() >= last);
}

#[test]
fn every_session_is_woken_on_request_and_closed_on_drop() {
    let runtime = start_runtime(2);
    let send_greeting = |socket: &Socket| {
        // A wake counts as input until a read has found none.
        let _ = socket.try_read(&mut [0]);
        socket
            .try_write(b"!")
            .map_or(NextAction::Close, |_| WAIT_FOR_INPUT)
    };
    let clients: Vec<_> = (0..10)
        .map(|_| connect(&runtime, (Normal, MonotonicTime::NEVER), send_greeting))
        .collect();
    wake_all_sessions(&runtime);
    assert!(clients.iter().all(|client| read_byte(client) == Some(b'!')));
    drop(runtime);
    assert!(clients.iter().all(|client| read_byte(client).is_none()));
}

#[test]
fn a_panic_closes_its_session_alone() {
    let runtime = start_runtime(1);
    let [good, bad] =
        [(); 2].map(|()| connect_per_byte(&runtime, |socket, byte| write_byte(socket, 100 / byte)));
    assert_eq!(
        [exchange_byte(&bad, 0), exchange_byte(&good, 4)],
        [None, Some(25)]
    );
}

#[test]
fn deferred_writes_are_sent_when_the_next_handler_parks_spins_or_blocks() {
    let block: fn(&Latch) = |latch| {
        while !latch.is_open() {
            let _held = tambour_reactor::hold_preemption();
            thread::sleep(Duration::from_millis(50));
        }
    };
    for stall in [Latch::park, Latch::spin, block] {
        let (runtime, latch) = (start_runtime(1), Latch::default());
        let handler_latch = latch.clone();
        let client = connect_per_byte(&runtime, move |socket, _| {
            // More than the socket holds, so the poller has to send the rest.
            let mut buffer = vec![1; 1 << 20];
            socket.defer_write(&mut buffer, || stall(&handler_latch));
            write_byte(socket, 2 + buffer.len().min(9) as u8);
        });
        (&client).write_all(b"?").unwrap();
        (&client).read_exact(&mut vec![0; 1 << 20]).unwrap();
        latch.open_and_wake();
        assert_eq!(read_byte(&client), Some(2));
    }
}

#[test]
fn the_cap_blocks_requests_but_not_their_tasks() {
    for workers in [1, 2] {
        let runtime = Runtime::builder()
            .workers(workers)
            .max_coroutines(4)
            .build()
            .unwrap();
        let (started, latch) = (Arc::new(AtomicUsize::new(0)), Latch::default());
        let open_connection = || {
            let (started, latch) = (started.clone(), latch.clone());
            let client = connect_per_byte(&runtime, move |socket, byte| {
                started.fetch_add(1, SeqCst);
                latch.park();
                write_byte(
                    socket,
                    tambour_reactor::spawn(move || byte + 1).join().unwrap(),
                );
            });
            (&client).write_all(&[1]).unwrap();
            client
        };
        let clients: Vec<_> = (0..40).map(|_| open_connection()).collect();
        wait_until("the cap is reached", || started.load(SeqCst) >= 4);
        park_for(Duration::from_millis(50));
        // Workers can take the last slot at the same moment.
        assert!(started.load(SeqCst) < 4 + workers);
        latch.open_and_wake();
        assert!(clients.iter().all(|client| read_byte(client) == Some(2)));
    }
}

#[test]
fn an_always_ready_session_does_not_starve_others() {
    let runtime = start_runtime(1);
    let _always_ready = connect(&runtime, (Normal, MonotonicTime::now()), |_| {
        NextAction::Yield
    });
    assert_eq!(
        exchange_byte(&connect_per_byte(&runtime, write_byte), 9),
        Some(9)
    );
}

#[test]
#[cfg_attr(not(native), ignore = "this target has no coroutines")]
fn a_few_connections_are_distributed_evenly() {
    let runtime = Runtime::builder()
        .workers(2)
        .slice(Duration::from_secs(60))
        .build()
        .unwrap();
    let threads = Arc::new(std::sync::Mutex::new(Vec::new()));
    let open_connection = |_| {
        let threads = threads.clone();
        connect_per_byte(&runtime, move |socket, byte| {
            threads.lock().unwrap().push(gettid());
            write_byte(socket, byte);
        })
    };
    let clients: Vec<_> = (0..4).map(open_connection).collect();
    clients
        .iter()
        .for_each(|client| assert_eq!(exchange_byte(client, 1), Some(1)));
    let threads = threads.lock().unwrap();
    assert_eq!(
        threads
            .iter()
            .filter(|&&thread| thread == threads[0])
            .count(),
        2
    );
}

#[test]
#[cfg_attr(not(native), ignore = "this target has no coroutines")]
fn data_takes_precedence_over_a_timeout_in_the_same_poll() {
    let runtime = Runtime::builder()
        .workers(1)
        .slice(Duration::from_secs(60))
        .build()
        .unwrap();
    let (late, sent, deadline) = (
        Latch::default(),
        Latch::default(),
        Duration::from_millis(20),
    );
    let (is_late, is_sent) = (late.clone(), sent.clone());
    // Two coroutines, so that the hog starts without a wait.
    runtime
        .spawn(|| tambour_reactor::spawn(|| ()).join())
        .join()
        .unwrap()
        .unwrap();
    let client = connect_per_byte(&runtime, move |socket, _| {
        // Until a read has failed, the wait below would return at once.
        let _ = socket.try_read(&mut [0]);
        let (late, sent) = (is_late.clone(), is_sent.clone());
        tambour_reactor::spawn(move || {
            late.open_and_wake();
            sent.spin();
        });
        write_byte(
            socket,
            socket
                .wait_until_ready(Interest::Read, MonotonicTime::now() + deadline)
                .is_ok()
                .into(),
        );
    });
    (&client).write_all(b"1").unwrap();
    late.park();
    park_for(deadline * 2);
    (&client).write_all(b"2").unwrap();
    sent.open_and_wake();
    assert_eq!(read_byte(&client), Some(1));
}
