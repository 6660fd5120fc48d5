/* Built with _FORTIFY_SOURCE and loaded with dlopen, as a distribution's library would be. */
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/socket.h>
#include <unistd.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int arrival_count;

/* Returns once `count` callers have arrived, to one caller at a time. */
int wait_at_barrier(int count, int unused) {
    pthread_mutex_lock(&mutex);
    arrival_count++;
    pthread_cond_broadcast(&changed);
    while (arrival_count < count)
        pthread_cond_wait(&changed, &mutex);
    usleep(100);
    return pthread_mutex_unlock(&mutex);
}

/* The compiler cannot know `length`, so each call becomes its _chk variant. */
int read_byte(int fd, int length) {
    unsigned char byte[1];
    struct pollfd entry[1] = {{fd, POLLIN, 0}};
    static _Atomic int call_count;
    switch (call_count++ % 3) {
    case 0:
        return recv(fd, byte, length, 0) == 1 ? *byte : -1;
    case 1:
        poll(entry, length, -1); /* falls through */
    default:
        return read(fd, byte, length) == 1 ? *byte : -1;
    }
}

static pthread_mutex_t blocked_mutex = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
static pthread_cond_t never_signaled = PTHREAD_COND_INITIALIZER;
static sem_t started;
static int unlock_status;

static void unlock(void *unused) { unlock_status = pthread_mutex_unlock(&blocked_mutex); }

static void *block_until_cancelled(void *read_fd) {
    char byte;
    pthread_mutex_lock(&blocked_mutex);
    pthread_cleanup_push(unlock, NULL);
    sem_post(&started);
    while (!read_fd)
        pthread_cond_wait(&never_signaled, &blocked_mutex);
    while (read(*(int *)read_fd, &byte, 1)) {}
    pthread_cleanup_pop(0);
    return NULL;
}

/* Cancels a real thread that waits on a condition, or reads `fd`. Returns 1 if it cleaned up. */
int cancel_blocked_thread(int fd, int blocks_in_read) {
    pthread_t thread;
    void *result;
    unlock_status = -1;
    sem_init(&started, 0, 0);
    pthread_create(&thread, NULL, block_until_cancelled, blocks_in_read ? &fd : NULL);
    sem_wait(&started);
    usleep(20000);
    pthread_cancel(thread);
    pthread_join(thread, &result);
    return result == PTHREAD_CANCELED && unlock_status == 0;
}
