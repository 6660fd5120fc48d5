/* Ordinary C: thread-local state, errno, malloc, a callback from libc, stdio and a pthread mutex. */
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static __thread uint64_t state;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static volatile uint64_t owner;

static int compare(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

uint64_t run_c_workload(uint64_t seed) {
    enum { COUNT = 3000 };
    uint64_t *values = malloc(COUNT * sizeof *values), sum = 0;
    state = seed;
    for (int i = 0; i < COUNT; i++) values[i] = state = state * 6364136223846793005u + 1;
    qsort(values, COUNT, sizeof *values, compare);
    for (int i = 0; i < COUNT; i += 10) {
        char text[32];
        snprintf(text, sizeof text, "%llu", (unsigned long long)values[i]);
        sum = sum * 31 + strtoull(text, NULL, 10);
    }
    free(values);

    pthread_mutex_lock(&mutex);
    owner = seed;
    *(volatile int *)&errno = seed % 100;
    for (int i = 0; i < 100000; i++) sum += owner + *(volatile int *)&errno;
    pthread_mutex_unlock(&mutex);
    return sum + state;
}
