// The ceiling for a two-copy SEND stream: one producer, one consumer, no WQE, key or CQE.
// ring SIZE COUNT CPU CPU      prints messages a second
#define _GNU_SOURCE
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifdef __x86_64__
#define PAUSE() __builtin_ia32_pause()
#else
#define PAUSE() __asm__ volatile("isb")
#endif

enum { RING = 512 << 10, FRAGMENT = 32 << 10, LINE = 64 };

struct shared {
	_Alignas(128) _Atomic uint64_t written;
	_Alignas(128) _Atomic uint64_t read;
	_Alignas(4096) char bytes[RING + FRAGMENT];
};

static void pin(int core)
{
	cpu_set_t set;
	CPU_ZERO(&set);
	CPU_SET(core, &set);
	sched_setaffinity(0, sizeof set, &set);
}

static double now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

static size_t room_for(size_t length) { return (length + LINE - 1) / LINE * LINE; }

static void consume(struct shared *ring, char *buffer, size_t size, long count)
{
	uint64_t at = 0, written = 0, published = 0;
	for (long message = 0; message < count; message++) {
		for (size_t done = 0, length; done < size; done += length, at += room_for(length)) {
			length = size - done < FRAGMENT ? size - done : FRAGMENT;
			if (at - published >= RING / 8)
				atomic_store_explicit(&ring->read, published = at, memory_order_release);
			// Looking less often leaves the producer its cache line.
			while (at == written && at == (written = ring->written))
				for (int i = 0; i < 16; i++)
					PAUSE();
			memcpy(buffer + done, ring->bytes + at % RING, length);
		}
		if (buffer[0] != (char)message)
			exit(1);
	}
	exit(0);
}

static void produce(struct shared *ring, char *buffer, size_t size, long count)
{
	uint64_t at = 0, read = 0;
	for (long message = 0; message < count; message++) {
		buffer[0] = (char)message;
		for (size_t done = 0, length; done < size; done += length) {
			length = size - done < FRAGMENT ? size - done : FRAGMENT;
			while (at + 2 * FRAGMENT - read > RING)
				read = ring->read;
			memcpy(ring->bytes + at % RING, buffer + done, length);
			atomic_store_explicit(&ring->written, at += room_for(length), memory_order_release);
		}
	}
}

int main(int argc, char **argv)
{
	if (argc != 5)
		return fprintf(stderr, "usage: %s SIZE COUNT CPU CPU\n", argv[0]), 2;
	size_t size = atol(argv[1]);
	long count = atol(argv[2]);
	struct shared *ring = mmap(0, sizeof *ring, PROT_READ | PROT_WRITE,
				   MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
	int is_consumer = fork() == 0, status;
	pin(atoi(argv[3 + is_consumer]));
	char *buffer = memset(aligned_alloc(LINE, room_for(size)), 1, size);
	if (is_consumer)
		consume(ring, buffer, size, count);
	usleep(20000);
	double start = now();
	produce(ring, buffer, size, count);
	wait(&status);
	printf("%.0f\n", count / (now() - start));
	return status != 0;
}
