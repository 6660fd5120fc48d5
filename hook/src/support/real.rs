//! The functions that the hooks replace: `real::read()` returns libc's own `read`.

use super::symbol::declare_real_functions;
use libc::*;

pub type PhdrCallback =
    Option<unsafe extern "C-unwind" fn(*mut dl_phdr_info, usize, *mut c_void) -> c_int>;

declare_real_functions! {
    read(c_int, *mut c_void, usize) -> isize;
    readv(c_int, *const iovec, c_int) -> isize;
    recv(c_int, *mut c_void, usize, c_int) -> isize;
    recvfrom(c_int, *mut c_void, usize, c_int, *mut sockaddr, *mut socklen_t) -> isize;
    recvmsg(c_int, *mut msghdr, c_int) -> isize;
    recvmmsg(c_int, *mut mmsghdr, c_uint, c_int, *mut timespec) -> c_int;
    write(c_int, *const c_void, usize) -> isize;
    writev(c_int, *const iovec, c_int) -> isize;
    send(c_int, *const c_void, usize, c_int) -> isize;
    sendto(c_int, *const c_void, usize, c_int, *const sockaddr, socklen_t) -> isize;
    sendmsg(c_int, *const msghdr, c_int) -> isize;
    sendmmsg(c_int, *mut mmsghdr, c_uint, c_int) -> c_int;
    sendfile(c_int, c_int, *mut off_t, usize) -> isize;
    sendfile64(c_int, c_int, *mut loff_t, usize) -> isize;
    splice(c_int, *mut loff_t, c_int, *mut loff_t, usize, c_uint) -> isize;
    connect(c_int, *const sockaddr, socklen_t) -> c_int;
    accept4(c_int, *mut sockaddr, *mut socklen_t, c_int) -> c_int;

    poll(*mut pollfd, nfds_t, c_int) -> c_int;
    ppoll(*mut pollfd, nfds_t, *const timespec, *const sigset_t) -> c_int;
    select(c_int, *mut fd_set, *mut fd_set, *mut fd_set, *mut timeval) -> c_int;
    pselect(c_int, *mut fd_set, *mut fd_set, *mut fd_set, *const timespec, *const sigset_t) -> c_int;
    epoll_create1(c_int) -> c_int;
    epoll_ctl(c_int, c_int, c_int, *mut epoll_event) -> c_int;
    epoll_wait(c_int, *mut epoll_event, c_int, c_int) -> c_int;
    epoll_pwait(c_int, *mut epoll_event, c_int, c_int, *const sigset_t) -> c_int;
    waitpid(pid_t, *mut c_int, c_int) -> pid_t;
    waitid(idtype_t, id_t, *mut siginfo_t, c_int) -> c_int;

    clock_nanosleep(clockid_t, c_int, *const timespec, *mut timespec) -> c_int;
    nanosleep(*const timespec, *mut timespec) -> c_int;
    usleep(c_uint) -> c_int;
    sleep(c_uint) -> c_uint;
    pause() -> c_int;
    sched_yield() -> c_int;

    syscall(c_long, ...) -> c_long;
    pthread_mutex_lock(*mut pthread_mutex_t) -> c_int;
    pthread_mutex_timedlock(*mut pthread_mutex_t, *const timespec) -> c_int;
    pthread_mutex_trylock(*mut pthread_mutex_t) -> c_int;
    pthread_rwlock_trywrlock(*mut pthread_rwlock_t) -> c_int;
    pthread_mutex_unlock(*mut pthread_mutex_t) -> c_int;
    pthread_rwlock_rdlock(*mut pthread_rwlock_t) -> c_int;
    pthread_rwlock_wrlock(*mut pthread_rwlock_t) -> c_int;
    pthread_rwlock_timedrdlock(*mut pthread_rwlock_t, *const timespec) -> c_int;
    pthread_rwlock_timedwrlock(*mut pthread_rwlock_t, *const timespec) -> c_int;
    pthread_rwlock_unlock(*mut pthread_rwlock_t) -> c_int;
    sem_wait(*mut sem_t) -> c_int;
    sem_timedwait(*mut sem_t, *const timespec) -> c_int;
    sem_post(*mut sem_t) -> c_int;
    pthread_cond_init(*mut pthread_cond_t, *const pthread_condattr_t) -> c_int;
    pthread_cond_destroy(*mut pthread_cond_t) -> c_int;
    pthread_cond_wait(*mut pthread_cond_t, *mut pthread_mutex_t) -> c_int;
    pthread_cond_timedwait(*mut pthread_cond_t, *mut pthread_mutex_t, *const timespec) -> c_int;
    pthread_cond_signal(*mut pthread_cond_t) -> c_int;
    pthread_cond_broadcast(*mut pthread_cond_t) -> c_int;
    pthread_cancel(pthread_t) -> c_int;
    pthread_join(pthread_t, *mut *mut c_void) -> c_int;
    flock(c_int, c_int) -> c_int;
    fsync(c_int) -> c_int;
    fdatasync(c_int) -> c_int;

    socket(c_int, c_int, c_int) -> c_int;
    socketpair(c_int, c_int, c_int, *mut c_int) -> c_int;
    pipe2(*mut c_int, c_int) -> c_int;
    eventfd(c_uint, c_int) -> c_int;
    close(c_int) -> c_int;
    fclose(*mut FILE) -> c_int;
    pclose(*mut FILE) -> c_int;
    dup(c_int) -> c_int;
    dup2(c_int, c_int) -> c_int;
    dup3(c_int, c_int, c_int) -> c_int;
    fcntl(c_int, c_int, ...) -> c_int;
    ioctl(c_int, c_ulong, ...) -> c_int;
    setsockopt(c_int, c_int, c_int, *const c_void, socklen_t) -> c_int;

    sigaction(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int;
    pthread_exit(*mut c_void) -> !;
    pthread_once(*mut pthread_once_t, Option<unsafe extern "C-unwind" fn()>) -> c_int;
    dl_iterate_phdr(PhdrCallback, *mut c_void) -> c_int;
    dlclose(*mut c_void) -> c_int;
}
