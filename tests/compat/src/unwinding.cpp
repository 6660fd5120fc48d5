// Unwinds through a hooked call, by pthread_cancel or by an exception. Each exported function takes
// the call's name, and returns 1 if the caller's destructors ran.
#include <arpa/inet.h>
#include <atomic>
#include <csignal>
#include <fstream>
#include <link.h>
#include <pthread.h>
#include <string>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace {

struct TestException {};

struct Attempt {
    std::string call;
    // What a callback of pthread_once or dl_iterate_phdr does.
    void (*run_callback)();
    std::atomic<long> thread_id{0};
    bool was_unwound = false;
    bool was_caught = false;
};

struct UnwindDetector {
    Attempt &attempt;
    bool has_returned = false;
    ~UnwindDetector() { attempt.was_unwound = !has_returned; }
};

void throw_exception() { throw TestException(); }

void block_forever() {
    for (;;)
        pause();
}

// A TCP socket on which read, write and close all block: nothing arrives, its send buffer is full,
// and it lingers.
int create_blocked_socket() {
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    auto *generic_address = reinterpret_cast<sockaddr *>(&address);
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), fd = socket(AF_INET, SOCK_STREAM, 0);
    bind(listener, generic_address, length);
    listen(listener, 1);
    getsockname(listener, generic_address, &length);
    connect(fd, generic_address, length);
    static const char data[65536] = {};
    while (send(fd, data, sizeof data, MSG_DONTWAIT) > 0) {}
    linger linger_option{1, 3600};
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &linger_option, sizeof linger_option);
    return fd;
}

void make_call(Attempt &attempt) {
    int fd = create_blocked_socket();
    char byte = 0;
    pthread_once_t once = PTHREAD_ONCE_INIT;
    auto visit_object = [](dl_phdr_info *, size_t, void *attempt) {
        static_cast<Attempt *>(attempt)->run_callback();
        return 0;
    };
    UnwindDetector detector{attempt};
    attempt.thread_id = syscall(SYS_gettid);
    if (attempt.call == "read")
        while (read(fd, &byte, 1) > 0) {}
    else if (attempt.call == "write")
        while (write(fd, &byte, 1) > 0) {}
    else if (attempt.call == "close")
        close(fd);
    else if (attempt.call == "pthread_once")
        pthread_once(&once, attempt.run_callback);
    else if (attempt.call == "dl_iterate_phdr")
        dl_iterate_phdr(visit_object, &attempt);
    detector.has_returned = true;
}

void *run_attempt(void *argument) {
    auto &attempt = *static_cast<Attempt *>(argument);
    try {
        make_call(attempt);
    } catch (TestException) {
        attempt.was_caught = true;
    }
    return nullptr;
}

// The same call, with cancellation already pending. An interrupted close has released the descriptor,
// so newer glibc versions return from it rather than act on the cancellation.
void *run_cancelled_attempt(void *argument) {
    auto &attempt = *static_cast<Attempt *>(argument);
    int fd = dup(STDERR_FILENO);
    UnwindDetector detector{attempt};
    pthread_cancel(pthread_self());
    close(fd);
    detector.has_returned = true;
    return nullptr;
}

// Starts a thread that makes the call, and returns when it sleeps in the kernel.
pthread_t start_blocked_thread(Attempt &attempt) {
    pthread_t thread;
    pthread_create(&thread, nullptr, run_attempt, &attempt);
    for (std::string state; state.find(") S ") == std::string::npos; usleep(1000)) {
        std::ifstream stat("/proc/self/task/" + std::to_string(attempt.thread_id) + "/stat");
        std::getline(stat, state);
    }
    return thread;
}

} // namespace

extern "C" int unwind_by_cancel(const char *call) {
    Attempt attempt{call, block_forever};
    pthread_t thread;
    if (attempt.call == "close")
        pthread_create(&thread, nullptr, run_cancelled_attempt, &attempt);
    else
        pthread_cancel(thread = start_blocked_thread(attempt));
    void *result;
    pthread_join(thread, &result);
    return result == PTHREAD_CANCELED && attempt.was_unwound;
}

// Throws from a signal handler, on a thread that is blocked in the call.
extern "C" int unwind_from_signal_handler(const char *call) {
    Attempt attempt{call, block_forever};
    signal(SIGUSR1, [](int) { throw_exception(); });
    pthread_t thread = start_blocked_thread(attempt);
    pthread_kill(thread, SIGUSR1);
    pthread_join(thread, nullptr);
    return attempt.was_caught && attempt.was_unwound;
}

// Throws from the call's callback, on the calling thread or coroutine.
extern "C" int unwind_from_callback(const char *call) {
    Attempt attempt{call, throw_exception};
    run_attempt(&attempt);
    return attempt.was_caught && attempt.was_unwound;
}
