// A thread that makes lists of OpenCL calls in order, with no need of Python's lock. courier.py is its only user.

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdlib.h>

enum { RING = 256 };

// On Linux, each argument takes a word, and a function ignores any that it doesn't have.
typedef uintptr_t Word;
typedef struct {
  int32_t (*function)(Word, Word, Word, Word, Word, Word, Word, Word, Word);
  Word arguments[9];
} Command;

typedef struct {
  // Counts of lists, and the first failure, after which it makes no call. Python reads these three.
  _Atomic uint64_t sent, done;
  _Atomic int32_t error;
  _Atomic int is_closed;
  struct { const Command *first, *end; } lists[RING];
  pthread_mutex_t delivering;
  sem_t news;
  pthread_t thread;
} Courier;

// Hold `delivering`, which this lets go.
static void deliver_one(Courier *courier) {
  if (courier->done < courier->sent) {
    const Command *each = courier->lists[courier->done % RING].first, *end = courier->lists[courier->done % RING].end;
    for (; each < end && !courier->error; each++) {
      const Word *x = each->arguments;
      courier->error = each->function(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8]);
    }
    courier->done++;
  }
  pthread_mutex_unlock(&courier->delivering);
}

static void *work(void *given) {
  Courier *courier = given;
  while (!courier->is_closed) {
    if (sem_wait(&courier->news)) continue;
    pthread_mutex_lock(&courier->delivering);
    deliver_one(courier);
  }
  return NULL;
}

Courier *courier_open(void) {
  Courier *courier = calloc(1, sizeof(Courier));
  if (!courier) return NULL;
  pthread_mutex_init(&courier->delivering, NULL);
  sem_init(&courier->news, 0, 0);
  if (!pthread_create(&courier->thread, NULL, work, courier)) return courier;
  free(courier);
  return NULL;
}

// The thread may take longer to wake than the calls take, so a waiter makes them itself where it can.
void courier_wait(Courier *courier, uint64_t count) {
  while (courier->done < count) {
    if (pthread_mutex_trylock(&courier->delivering)) sched_yield();
    else deliver_one(courier);
  }
}

void courier_send(Courier *courier, const Command *first, size_t count) {
  if (courier->sent >= RING) courier_wait(courier, courier->sent - RING + 1);
  courier->lists[courier->sent % RING].first = first;
  courier->lists[courier->sent % RING].end = first + count;
  courier->sent++;
  sem_post(&courier->news);
}

void courier_close(Courier *courier) {
  courier->is_closed = 1;
  sem_post(&courier->news);
  pthread_join(courier->thread, NULL);
  free(courier);
}
