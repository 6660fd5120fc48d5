//! The tests on tokio's current-thread runtime, its fastest on one core.

use runtimes::{CONTENDER_COUNT, PAIR_COUNT, SLEEP_COUNT, get_sleep_duration};
use std::sync::Arc;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, mpsc};
use tokio::task::{spawn, yield_now};

async fn run_tasks<F: Future<Output = ()> + Send + 'static>(
    tasks: usize,
    body: impl Fn(usize) -> F,
) {
    for task in Vec::from_iter((0..tasks).map(|index| spawn(body(index)))) {
        task.await.unwrap();
    }
}

async fn echo_pair(rounds: usize) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut client = TcpStream::connect(listener.local_addr().unwrap())
        .await
        .unwrap();
    let (mut server, _) = listener.accept().await.unwrap();
    spawn(async move {
        let mut buffer = [0; 256];
        while let read @ 1.. = server.read(&mut buffer).await.unwrap() {
            server.write_all(&buffer[..read]).await.unwrap();
        }
    });
    for _ in 0..rounds {
        client.write_all(&[7; 64]).await.unwrap();
        assert_eq!(client.read(&mut [0; 256]).await.unwrap(), 64);
    }
}

async fn run(test: &str, count: usize) {
    match test {
        "spawn" => {
            for index in 0..count {
                assert_eq!(spawn(async move { index }).await.unwrap(), index);
            }
        }
        "switch" => {
            run_tasks(2, |_| async move {
                for _ in 0..count / 2 {
                    yield_now().await
                }
            })
            .await
        }
        "channel" => {
            let ((request_sender, mut requests), (reply_sender, mut replies)) =
                (mpsc::unbounded_channel(), mpsc::unbounded_channel());
            spawn(async move {
                while let Some(value) = requests.recv().await {
                    reply_sender.send(value).unwrap()
                }
            });
            for index in 0..count {
                request_sender.send(index).unwrap();
                assert_eq!(replies.recv().await, Some(index));
            }
        }
        "mutex" => {
            let total = Arc::new(Mutex::new(0));
            let contend = |total: Arc<Mutex<usize>>| async move {
                for _ in 0..count / CONTENDER_COUNT {
                    let mut total = total.lock().await;
                    yield_now().await;
                    *total += 1;
                }
            };
            run_tasks(CONTENDER_COUNT, |_| contend(total.clone())).await;
            assert_eq!(*total.lock().await, count);
        }
        "echo" => run_tasks(PAIR_COUNT, |_| echo_pair(count / PAIR_COUNT)).await,
        _ => {
            run_tasks(count, |sleeper| async move {
                for _ in 0..SLEEP_COUNT {
                    tokio::time::sleep(get_sleep_duration(sleeper)).await
                }
            })
            .await
        }
    }
}

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    runtimes::report(|test, count| runtime.block_on(runtime.spawn(run(test, count))).unwrap());
}
