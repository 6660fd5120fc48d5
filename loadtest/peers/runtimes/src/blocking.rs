//! The tests in blocking style, over whichever names the including program brings.

use super::{Mutex, TcpListener, TcpStream, mpsc, sleep, spawn, yield_now};
use runtimes::{CONTENDER_COUNT, PAIR_COUNT, SLEEP_COUNT, get_sleep_duration};
use std::io::{Read, Write};
use std::sync::Arc;

fn run_tasks(tasks: usize, body: impl Fn(usize) + Clone + Send + 'static) {
    let start = |index| {
        let body = body.clone();
        spawn(move || body(index))
    };
    Vec::from_iter((0..tasks).map(start))
        .into_iter()
        .for_each(|task| task.join().unwrap());
}

pub fn run(test: &str, count: usize) {
    match test {
        "spawn" => {
            (0..count).for_each(|index| assert_eq!(spawn(move || index).join().unwrap(), index))
        }
        "switch" => run_tasks(2, move |_| (0..count / 2).for_each(|_| yield_now())),
        "channel" => {
            let ((request_sender, requests), (reply_sender, replies)) =
                (mpsc::channel(), mpsc::channel());
            spawn(move || {
                requests
                    .iter()
                    .for_each(|value| reply_sender.send(value).unwrap())
            });
            for index in 0..count {
                request_sender.send(index).unwrap();
                assert_eq!(replies.recv().unwrap(), index);
            }
        }
        "mutex" => {
            let total = Arc::new(Mutex::new(0));
            let shared = total.clone();
            run_tasks(CONTENDER_COUNT, move |_| {
                for _ in 0..count / CONTENDER_COUNT {
                    let mut total = shared.lock().unwrap();
                    yield_now();
                    *total += 1;
                }
            });
            assert_eq!(*total.lock().unwrap(), count);
        }
        "echo" => run_tasks(PAIR_COUNT, move |_| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (mut server, _) = listener.accept().unwrap();
            spawn(move || {
                let mut buffer = [0; 256];
                while let read @ 1.. = server.read(&mut buffer).unwrap() {
                    server.write_all(&buffer[..read]).unwrap();
                }
            });
            for _ in 0..count / PAIR_COUNT {
                client.write_all(&[7; 64]).unwrap();
                assert_eq!(client.read(&mut [0; 256]).unwrap(), 64);
            }
        }),
        _ => run_tasks(count, |sleeper| {
            (0..SLEEP_COUNT).for_each(|_| sleep(get_sleep_duration(sleeper)))
        }),
    }
}
