/* A card pins a region's pages, so requests go on using them whatever the program does to its mappings. */
#include "../../conformance/harness.h"

#include <malloc.h>
#include <stdio.h>
#include <sys/shm.h>
#include <sys/syscall.h>

enum { SIZE = 128 * 1024, READ_WRITE = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

/* What the region under test should hold. */
static uint8_t model[SIZE] __attribute__((aligned(8)));

static struct ibv_mr *filled_region(void *memory)
{
	fill(memory, SIZE);
	fill(model, SIZE);
	return reg(memory, SIZE, LOCAL | REMOTE | (device.max_mw ? IBV_ACCESS_MW_BIND : 0));
}

static uint8_t *map(void *at, size_t length, int flags, int file)
{
	void *memory = mmap(at, length, READ_WRITE, flags | (at ? MAP_FIXED : 0), file, 0);

	EQUAL(memory == MAP_FAILED, false);
	return memory;
}

static uint8_t *map_blank(void *at, size_t length)
{
	return memset(map(at, length, ANONYMOUS, -1), BLANK, length);
}

static int new_file(void)
{
	int file = memfd_create("region", 0);

	OK(ftruncate(file, SIZE));
	return file;
}

static void remote(enum ibv_wr_opcode opcode, void *address, uint32_t rkey, uint32_t length)
{
	struct ibv_send_wr wr = request(opcode, 1, SGE(A.mr, 0, length));

	aim(&wr, (uintptr_t)address, rkey);
	if (is_atomic(opcode))
		wr.wr.atomic.compare_add = 3;
	run(wr);
}

/* Reads some of the region both as a peer and as its owner. */
static void expect_model(struct ibv_mr *mr, size_t offset, uint32_t length)
{
	memset(A.buf, BLANK, length);
	remote(IBV_WR_RDMA_READ, (uint8_t *)mr->addr + offset, mr->rkey, length);
	OK(memcmp(A.buf, model + offset, length));
	memset(B.buf, BLANK, length);
	run(request(IBV_WR_RDMA_WRITE, 1, SGE(mr, offset, length)));
	OK(memcmp(B.buf, model + offset, length));
}

/* Puts new bytes in the model and in both ends' buffers. */
static void change_model(size_t offset, uint32_t length)
{
	for (size_t i = offset; i < offset + length; i++)
		model[i] += 7;
	memcpy(A.buf, model + offset, length);
	memcpy(B.buf, model + offset, length);
}

/* Every kind of request, in the middle of the region, across two of its pages and on all of it. */
static void expect_working(struct ibv_mr *mr)
{
	static const uint32_t lengths[] = { 3, 8, 1000, SIZE };
	uint8_t *start = mr->addr;

	expect_model(mr, 0, SIZE);
	for (size_t i = 0; i < COUNT(lengths); i++) {
		uint32_t length = lengths[i], offset = (SIZE - length) / 2;

		change_model(offset, length);
		remote(IBV_WR_RDMA_WRITE, start + offset, mr->rkey, length);
		expect_model(mr, offset, length);
		change_model(offset, length);
		run(request(IBV_WR_RDMA_READ, 1, SGE(mr, offset, length)));
		expect_model(mr, offset, length);
		change_model(offset, length);
		receive_into(2, SGE(mr, offset, length), 1);
		run(request(IBV_WR_SEND, 1, SGE(A.mr, 0, length)));
		received(2);
		expect_model(mr, offset, length);
	}
	remote(IBV_WR_ATOMIC_FETCH_AND_ADD, start + SIZE / 2, mr->rkey, 8);
	EQUAL(*word(A.buf), *word(model + SIZE / 2));
	*word(model + SIZE / 2) += 3;
	*word(model + SIZE - 8) = *word(B.buf);
	run(request(IBV_WR_ATOMIC_FETCH_AND_ADD, 1, SGE(mr, SIZE - 8, 8)));
	expect_model(mr, 0, SIZE);
}

/* The bytes in mappings that a child would not get, as kept pages are. */
static long kept_bytes(void)
{
	FILE *mappings = MADE(fopen("/proc/self/smaps", "r"));
	long sum = 0, size = 0;

	for (char line[512]; fgets(line, sizeof(line), mappings);)
		if (sscanf(line, "Size: %ld", &size) != 1 && !strncmp(line, "VmFlags:", 8) && strstr(line, " dc "))
			sum += 1024 * size;
	fclose(mappings);
	return sum;
}

static long kept_at_first;

static void start(void)
{
	atomic_pair();
	exchange(9, 0);
	kept_at_first = kept_bytes();
}

static void finish(struct ibv_mr *mr)
{
	OK(ibv_dereg_mr(mr));
	EQUAL(kept_bytes(), kept_at_first);
}

/* The program now has other memory at `reused`, which no request may touch. */
static void expect_kept(struct ibv_mr *mr, uint8_t *reused, size_t length)
{
	memset(reused, BLANK, length);
	expect_working(mr);
	expect_blank(reused, length);
	finish(mr);
}

/* ---- Mappings ---- */

static void unmap(uint8_t *memory, size_t length)
{
	OK(munmap(memory, length));
	map_blank(memory, length);
}

static void unmap_by_number(uint8_t *memory, size_t length)
{
	OK(syscall(SYS_munmap, memory, length));
	map_blank(memory, length);
}

static void map_over(uint8_t *memory, size_t length)
{
	map_blank(memory, length);
}

static void move_over(uint8_t *memory, size_t length)
{
	EQUAL(mremap(blank_pages(length), length, length, MREMAP_MAYMOVE | MREMAP_FIXED, memory) == memory, true);
}

static void attach_over(uint8_t *memory, size_t length)
{
	int segment = shmget(IPC_PRIVATE, length, 0600);
	void *attached = shmat(segment, memory, SHM_REMAP);

	OK(shmctl(segment, IPC_RMID, NULL));
	EQUAL(attached == memory, true);
}

static uint8_t *new_mapping(int kind)
{
	return map(NULL, SIZE, (kind & 1 ? MAP_SHARED : MAP_PRIVATE) | (kind & 2 ? 0 : MAP_ANONYMOUS),
		   kind & 2 ? new_file() : -1);
}

/* Private and shared memory, with a file and without; all of it, and its upper half but a page. */
static void for_each_mapping(void (*take)(uint8_t *, size_t))
{
	start();
	for (int kind = 0; kind < 8; kind++) {
		uint8_t *memory = new_mapping(kind);
		struct ibv_mr *mr = filled_region(memory);
		size_t offset = kind & 4 ? SIZE / 2 : 0, length = kind & 4 ? SIZE / 2 - PAGE : SIZE;

		/* The device has then met the region. */
		expect_model(mr, 0, 8);
		take(memory + offset, length);
		expect_kept(mr, memory + offset, length);
		OK(memcmp(memory, model, offset));
	}
}

CASE(unmapped)
{
	for_each_mapping(unmap);
}

CASE(unmapped_through_syscall)
{
	for_each_mapping(unmap_by_number);
}

CASE(mapped_over)
{
	for_each_mapping(map_over);
}

CASE(moved_over)
{
	for_each_mapping(move_over);
}

CASE(attached_over)
{
	for_each_mapping(attach_over);
}

CASE(unmapped_file_is_still_written)
{
	start();
	int file = new_file();
	struct ibv_mr *mr = filled_region(map(NULL, SIZE, MAP_SHARED, file));

	OK(munmap(mr->addr, SIZE));
	expect_working(mr);
	OK(memcmp(map(NULL, SIZE, MAP_SHARED, file), model, SIZE));
	finish(mr);
}

CASE(made_of_several_mappings)
{
	start();
	uint8_t *memory = blank_pages(SIZE);

	map(memory + SIZE / 2, PAGE, MAP_SHARED, new_file());
	struct ibv_mr *mr = filled_region(memory);

	OK(mprotect(memory, PAGE, PROT_NONE));
	unmap(memory, SIZE);
	expect_kept(mr, memory, SIZE);
}

/* The second range has a hole, in which the kernel would gladly put what is kept. */
CASE(unmapped_in_two_steps)
{
	start();
	uint8_t *memory = blank_pages(3 * SIZE);
	struct ibv_mr *mr = filled_region(memory);

	OK(munmap(memory + SIZE / 2, 2 * SIZE));
	OK(munmap(memory, 3 * SIZE));
	EQUAL(mmap(memory, 3 * SIZE, READ_WRITE, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == memory, true);
	expect_kept(mr, memory, 3 * SIZE);
}

CASE(detached)
{
	start();
	int segment = shmget(IPC_PRIVATE, SIZE, 0600);
	uint8_t *memory = shmat(segment, NULL, 0), *twin = shmat(segment, NULL, 0);

	OK(shmctl(segment, IPC_RMID, NULL));
	struct ibv_mr *mr = filled_region(memory);

	OK(shmdt(memory));
	expect_kept(mr, map_blank(memory, SIZE), SIZE);
	OK(memcmp(twin, model, SIZE));
}

CASE(discarded)
{
	start();
	for (int kind = 0; kind < 4; kind++) {
		uint8_t *memory = new_mapping(kind);
		struct ibv_mr *mr = filled_region(memory);

		/* Shared pages are only faulted in again, and lazy freeing spares those that are pinned. */
		if (kind != 2)
			OK(madvise(memory, SIZE, kind & 1 ? MADV_DONTNEED : MADV_FREE));
		expect_working(mr);
		OK(memcmp(memory, model, SIZE));
		OK(madvise(memory + SIZE / 2, SIZE / 2, kind & 1 ? MADV_REMOVE : MADV_DONTNEED));
		EQUAL(*word(memory + SIZE / 2), 0);
		expect_kept(mr, memory + SIZE / 2, SIZE / 2);
	}
}

CASE(moved)
{
	start();
	uint8_t *memory = blank_pages(SIZE), *there = blank_pages(2 * SIZE);
	struct ibv_mr *mr = filled_region(memory);

	EQUAL(mremap(memory, SIZE, 2 * SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, there) == there, true);
	map_blank(memory, SIZE);
	expect_working(mr);
	OK(memcmp(there, model, SIZE));
	expect_blank(memory, SIZE);
	EQUAL(mremap(there, 2 * SIZE, SIZE / 2, 0) == there, true);
	expect_kept(mr, map_blank(there + SIZE / 2, SIZE), SIZE);
	OK(memcmp(there, model, SIZE / 2));
}

CASE(protected)
{
	start();
	for (int kind = 0; kind < 8; kind++) {
		uint8_t *memory = new_mapping(kind);
		struct ibv_mr *mr = filled_region(memory);

		expect_model(mr, 0, 8);
		OK(kind & 4 ? mprotect(memory + SIZE / 2, SIZE / 2, PROT_READ) : mprotect(memory, SIZE, PROT_NONE));
		expect_working(mr);
		OK(mprotect(memory, SIZE, READ_WRITE));
		OK(memcmp(memory, model, SIZE));
		expect_working(mr);
		OK(memcmp(memory, model, SIZE));
		finish(mr);
	}
}

CASE(a_call_that_fails_takes_nothing)
{
	start();
	uint8_t *memory = blank_pages(SIZE);
	struct ibv_mr *mr = filled_region(memory);

	refused("munmap within a page", munmap(memory + 1, SIZE));
	refused("mmap of no file", mmap(memory, SIZE, READ_WRITE, MAP_PRIVATE | MAP_FIXED, -1, 0) == MAP_FAILED);
	EQUAL(errno, EBADF);
	refused("MADV_REMOVE with no file", madvise(memory, SIZE, MADV_REMOVE));
	refused("shmdt of no segment", shmdt(memory));
	OK(mlock(memory, PAGE));
	refused("MADV_DONTNEED on a locked page", madvise(memory, PAGE, MADV_DONTNEED));
	expect_working(mr);
	OK(memcmp(memory, model, SIZE));
	finish(mr);
}

/* ---- The heap ---- */

/* Leaves room low in the heap, so that later allocations do not come above the block. */
static uint8_t *block_at_the_top(size_t length)
{
	mallopt(M_MMAP_THRESHOLD, 16 * MIB);
	void *volatile room = malloc(4 * MIB);
	uint8_t *block = MADE(malloc(length));

	free(room);
	return block;
}

/* Whole pages, clear of what the allocator keeps in a free block. */
static uint8_t *pages_in(uint8_t *block)
{
	return (uint8_t *)roundup((uintptr_t)block + MIB, PAGE);
}

CASE(break_is_lowered)
{
	start();
	block_at_the_top(5 * MIB);
	uint8_t *old_break = sbrk(SIZE + PAGE), *memory = (uint8_t *)roundup((uintptr_t)old_break, PAGE);
	struct ibv_mr *mr = filled_region(memory);

	OK(brk(old_break));
	EQUAL(sbrk(SIZE + PAGE) == old_break, true);
	expect_kept(mr, memory, SIZE);
}

CASE(large_block_is_freed)
{
	mallopt(M_MMAP_THRESHOLD, MIB);
	start();
	uint8_t *block = MADE(malloc(8 * MIB)), *memory = pages_in(block);
	struct ibv_mr *mr = filled_region(memory);

	free(block);
	refused("msync of the freed block", msync(memory, SIZE, MS_ASYNC));
	expect_kept(mr, map_blank(memory, SIZE), SIZE);
}

CASE(large_block_is_reallocated)
{
	mallopt(M_MMAP_THRESHOLD, MIB);
	start();
	uint8_t *block = MADE(malloc(8 * MIB)), *memory = pages_in(block);
	size_t offset = memory - block;
	struct ibv_mr *mr = filled_region(memory);

	block = MADE(realloc(block, 256 * MIB));
	EQUAL(block + offset != memory, true);
	expect_working(mr);
	OK(memcmp(block + offset, model, SIZE));
	MADE(realloc(block, PAGE));
	expect_kept(mr, map_blank(memory, SIZE), SIZE);
}

/* A freed block stays in the heap, where requests reach it, until a later call trims the heap. */
static void *free_and_trim(void *unused)
{
	uint8_t *block = block_at_the_top(5 * MIB), *memory = pages_in(block);
	void *volatile above = malloc(5 * MIB);
	struct ibv_mr *mr = filled_region(memory);

	mallopt(M_TOP_PAD, 0);
	free(block);
	expect_working(mr);
	OK(memcmp(memory, model, SIZE));
	free(above);
	block = MADE(malloc(12 * MIB));
	EQUAL(block < memory && memory + SIZE < block + 12 * MIB, true);
	EQUAL(*word(memory), 0);
	expect_kept(mr, memory, SIZE);
	return unused;
}

CASE(heap_is_trimmed)
{
	start();
	free_and_trim(NULL);
}

CASE(a_threads_heap_is_trimmed)
{
	start();
	OK(pthread_join(start_thread(free_and_trim, NULL), NULL));
}

/* ---- Several regions, threads and processes ---- */

CASE(overlapping_regions_share_the_pages)
{
	start();
	uint8_t *memory = blank_pages(2 * SIZE);
	struct ibv_mr *twin = reg(memory + PAGE + 8, SIZE, LOCAL | REMOTE), *mr = filled_region(memory);

	unmap(memory, 2 * SIZE);
	/* A region on the new pages has nothing to do with the old ones. */
	struct ibv_mr *later = reg(memory, SIZE, LOCAL | REMOTE);

	expect_working(mr);
	OK(ibv_dereg_mr(mr));
	remote(IBV_WR_RDMA_READ, twin->addr, twin->rkey, SIZE);
	OK(memcmp(A.buf, model + PAGE + 8, SIZE - PAGE - 8));
	remote(IBV_WR_RDMA_READ, memory, later->rkey, SIZE);
	expect_blank(A.buf, SIZE);
	finish(twin);
}

static uint32_t bind_window(struct ibv_mr *mr, size_t offset, size_t length)
{
	struct ibv_mw *window = MADE(ibv_alloc_mw(pd, IBV_MW_TYPE_1));
	struct ibv_mw_bind bind = {
		.wr_id = 3,
		.send_flags = IBV_SEND_SIGNALED,
		.bind_info = { mr, (uintptr_t)mr->addr + offset, length, REMOTE },
	};

	OK(ibv_bind_mw(B.qp, window, &bind));
	completes(B.send_cq, 3, IBV_WC_SUCCESS);
	return window->rkey;
}

CASE(windows_open_the_old_pages)
{
	start();
	uint8_t *memory = blank_pages(SIZE);
	struct ibv_mr *mr = filled_region(memory);

	struct ibv_mw *probe = ibv_alloc_mw(pd, IBV_MW_TYPE_1);

	skip_unless(probe);
	uint32_t before = bind_window(mr, 100, 2 * PAGE);

	unmap(memory + PAGE, 2 * PAGE);
	uint32_t after = bind_window(mr, 2 * PAGE, 2 * PAGE);

	change_model(100, 2 * PAGE);
	remote(IBV_WR_RDMA_WRITE, memory + 100, before, 2 * PAGE);
	change_model(2 * PAGE, 2 * PAGE);
	remote(IBV_WR_RDMA_WRITE, memory + 2 * PAGE, after, 2 * PAGE);
	expect_model(mr, 0, SIZE);
	expect_blank(memory + PAGE, 2 * PAGE);
}

static struct ibv_mr *inherited;

static void unmap_and_register_again(int socket)
{
	(void)socket;
	unmap(inherited->addr, SIZE);
	context = NULL;
	start();
	struct ibv_mr *mr = filled_region(blank_pages(SIZE));

	unmap(mr->addr, SIZE);
	expect_kept(mr, mr->addr, SIZE);
}

CASE(a_child_has_only_its_own_regions)
{
	start();
	inherited = filled_region(blank_pages(SIZE));
	expect_exit(spawn(unmap_and_register_again));
	expect_working(inherited);
	OK(memcmp(inherited->addr, model, SIZE));
}

enum { ROUNDS = 12, SLOW_WRITES = 100 };

/* Writes to each region that it hears of: a stream of large requests, or small ones with pauses. */
static void write_until_told(int socket)
{
	open_requester(socket);
	for (int round = 0; round < ROUNDS; round++) {
		bool is_slow = round % 4 == 0;
		struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, 1, SGE(A.mr, 0, is_slow ? 8 : SIZE));
		uint64_t address = hear(socket);

		aim(&wr, address, hear(socket));
		for (int left = is_slow ? SLOW_WRITES : 1; left > 0 || !readable(socket, 0); left--) {
			++*word(A.buf);
			post(wr);
			spin_for_completion(A.send_cq, 1);
			if (left == 1)
				tell(socket, 0);
			if (is_slow)
				usleep(200);
		}
		hear(socket);
		for (int i = 0; i < 4; i++)
			run(wr);
		tell(socket, 0);
	}
}

CASE(unmapped_under_a_peers_writes)
{
	struct process peer = spawn(write_until_told);

	open_responder(peer.socket);
	for (int round = 0; round < ROUNDS; round++) {
		uint8_t *memory = blank_pages(SIZE);
		struct ibv_mr *mr = reg(memory, SIZE, LOCAL | REMOTE);

		tell(peer.socket, (uintptr_t)memory);
		tell(peer.socket, mr->rkey);
		hear(peer.socket);
		map(memory, SIZE, ANONYMOUS, -1);
		meet(peer.socket);
		for (size_t at = 0; at < SIZE; at += 8)
			EQUAL(*word(memory + at), 0);
		OK(ibv_dereg_mr(mr));
	}
	expect_exit(peer);
}

static atomic_int threads_at_work;

/* Each free trims the heap, with the allocator's lock held. */
static void *free_before_deregistering(void *unused)
{
	for (int round = 0; round < 100; round++) {
		uint8_t *block = MADE(malloc(2 * MIB));
		struct ibv_mr *mr = reg(pages_in(block), SIZE, LOCAL);

		free(block);
		OK(ibv_dereg_mr(mr));
	}
	threads_at_work--;
	return unused;
}

CASE(threads_trim_one_heap_while_another_posts)
{
	mallopt(M_ARENA_MAX, 1);
	mallopt(M_MMAP_THRESHOLD, 16 * MIB);
	start();
	threads_at_work = 2;
	start_thread(free_before_deregistering, NULL);
	start_thread(free_before_deregistering, NULL);
	while (threads_at_work)
		exchange(1, 0);
	EQUAL(kept_bytes(), kept_at_first);
}
