{
let runtime = tambour::Runtime::builder().workers(1).slice(Duration::from_millis(1)).build()?;
let task = runtime.spawn(|| tambour::spawn(|| 6 * 7).join().unwrap()); // like thread::spawn
assert_eq!(task.join().unwrap(), 42); // join() -> thread::Result<T>, from a thread or a coroutine
}
