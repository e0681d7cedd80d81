/* WRITEs, READs and atomics on another process, which takes no part in them. */
#include "harness.h"

/* The last write sets the byte at 2 * PAGE, to tell a spinning target that all is done. */
static void use_every_one_sided_operation(void)
{
	skip_unless(device.atomic_cap != IBV_ATOMIC_NONE);
	for (uint64_t round = 0; round < 20; round++) {
		struct ibv_send_wr add = request(IBV_WR_ATOMIC_FETCH_AND_ADD, 3, SGE(A.mr, 2 * PAGE, 8));
		struct ibv_send_wr swap = request(IBV_WR_ATOMIC_CMP_AND_SWP, 4, SGE(A.mr, 2 * PAGE, 8));
		uint32_t length = round % 2 ? PAGE : 8;

		run(request(IBV_WR_RDMA_WRITE, 1, SGE(A.mr, round, length)));
		run(request(IBV_WR_RDMA_READ, 2, SGE(A.mr, 4 * PAGE, length)));
		expect_pattern(A.buf + 4 * PAGE, round, length);
		aim(&add, A.peer.buffer + PAGE, A.peer.rkey);
		add.wr.atomic.compare_add = 3;
		run(add);
		EQUAL(*word(A.buf + 2 * PAGE), 10 * round);
		aim(&swap, A.peer.buffer + PAGE, A.peer.rkey);
		swap.wr.atomic.compare_add = 10 * round + 3;
		swap.wr.atomic.swap = 10 * round + 10;
		run(swap);
		EQUAL(*word(A.buf + 2 * PAGE), 10 * round + 3);
		usleep(round % 5 ? 0 : 50000); /* long enough for a device to go idle */
	}
	struct ibv_send_wr done = request(IBV_WR_RDMA_WRITE, 5, SGE(A.mr, 1, 1));

	aim(&done, A.peer.buffer + 2 * PAGE, A.peer.rkey);
	run(done);
}

static void be_a_target(int socket, bool spin)
{
	open_responder(socket);
	*word(B.buf + PAGE) = 0;
	meet(socket);
	while (spin && __atomic_load_n(B.buf + 2 * PAGE, __ATOMIC_ACQUIRE) == BLANK)
		continue;
	meet(socket);
	expect_pattern(B.buf, 19, PAGE);
	EQUAL(*word(B.buf + PAGE), 200);
	EQUAL(B.buf[2 * PAGE], 1);
}

static void sleeping_target(int socket)
{
	be_a_target(socket, false);
}

static void spinning_target(int socket)
{
	be_a_target(socket, true);
}

static void work_on_target(void (*target)(int socket))
{
	struct process peer = spawn(target);

	open_requester(peer.socket);
	meet(peer.socket);
	use_every_one_sided_operation();
	meet(peer.socket);
	expect_exit(peer);
}

CASE(one_sided_while_the_target_sleeps)
{
	work_on_target(sleeping_target);
}

CASE(one_sided_while_the_target_spins)
{
	work_on_target(spinning_target);
}

/* Each message is one byte value repeated. The check runs backwards, to catch up with a copy. */
static void watch_the_last_byte(int socket)
{
	open_responder(socket);
	for (uint64_t length; (length = hear(socket));) {
		uint64_t *words = word(B.buf), expected = hear(socket) * 0x0101010101010101;

		tell(socket, 0);
		while (__atomic_load_n(B.buf + length - 1, __ATOMIC_ACQUIRE) != (uint8_t)expected)
			continue;
		for (size_t i = length / 8; i-- > 0;)
			if (__atomic_load_n(words + i, __ATOMIC_RELAXED) != expected)
				fail("expected the last of %" PRIu64 " bytes to land last, got it before byte %zu",
				     length, 8 * i);
	}
}

/* The specification does not promise this, but NICs do it and programs rely on it. */
CASE(last_byte_of_a_write_lands_last)
{
	uint32_t lengths[] = { PAGE, PAGE + 8, 20000, 65536, 300000, MIB };
	uint8_t value = 0;

	config.buffer = MIB;
	struct process peer = spawn(watch_the_last_byte);

	open_requester(peer.socket);
	for (size_t i = 0; i < COUNT(lengths); i++) {
		int64_t stop = now_ms() + 1000;

		for (int round = 0; round < 3000 && (round < 20 || now_ms() < stop); round++) {
			value = value % 200 + 1;
			memset(A.buf, value, lengths[i]);
			tell(peer.socket, lengths[i]);
			tell(peer.socket, value);
			hear(peer.socket);
			run(request(IBV_WR_RDMA_WRITE, 1, SGE(A.mr, 0, lengths[i])));
		}
	}
	tell(peer.socket, 0);
	expect_exit(peer);
}

/* Every byte of a written word is the same, so two different ones show a tear. */
static void watch_the_last_word(int socket)
{
	open_responder(socket);
	meet(socket);
	for (uint64_t value; (value = __atomic_load_n(word(B.buf + PAGE - 8), __ATOMIC_ACQUIRE));)
		if (value != (value & 0xff) * 0x0101010101010101)
			fail("expected a whole word, got %#" PRIx64, value);
	meet(socket);
}

/*
 * Writes of several lengths all end at one word, and a zero ends the stream. The
 * specification does not promise this, but programs spin on 8-byte flags.
 */
CASE(last_word_of_a_write_is_never_torn)
{
	uint32_t lengths[] = { 8, 9, 16, 72, 1001, PAGE };
	struct process peer = spawn(watch_the_last_word);

	open_requester(peer.socket);
	meet(peer.socket);
	int64_t stop = now_ms() + 2000;

	for (int round = 0, last = false; !last; round++) {
		uint32_t length = lengths[round % COUNT(lengths)];
		struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, round, SGE(A.mr, 0, length));

		last = round >= 100 && now_ms() > stop;
		memset(A.buf, last ? 0 : round % 200 + 1, length);
		aim(&wr, A.peer.buffer + PAGE - length, A.peer.rkey);
		run(wr);
	}
	meet(peer.socket);
	expect_exit(peer);
}

/* Reports the sum of the values that it fetched. */
static void add_5000_times(int socket)
{
	uint64_t sum = 0;

	open_requester(socket);
	meet(socket);
	for (int batch = 0; batch < 5000 / 8; batch++) {
		for (int i = 0; i < 8; i++) {
			struct ibv_send_wr wr = request(IBV_WR_ATOMIC_FETCH_AND_ADD, i, SGE(A.mr, 8 * i, 8));

			wr.wr.atomic.compare_add = 1;
			post(wr);
		}
		for (int i = 0; i < 8; i++) {
			sent(i);
			sum += word(A.buf)[i];
		}
	}
	tell(socket, sum);
}

CASE(fetch_and_add_from_two_processes)
{
	struct process peers[] = { spawn(add_5000_times), spawn(add_5000_times) };

	open_responder(peers[0].socket);
	skip_unless(device.atomic_cap != IBV_ATOMIC_NONE);
	struct end second = sibling(&B);

	connect_over(peers[1].socket, &second);
	*word(B.buf) = 0;
	meet(peers[0].socket);
	meet(peers[1].socket);
	uint64_t sum_of_fetched_values = hear(peers[0].socket) + hear(peers[1].socket);

	EQUAL(*word(B.buf), 10000);
	EQUAL(sum_of_fetched_values, 10000 * 9999 / 2);
	expect_exit(peers[0]);
	expect_exit(peers[1]);
}

/* For each length that it hears, this connects afresh and writes until it is refused. */
static void write_until_refused(int socket)
{
	for (uint64_t length; (length = hear(socket));) {
		uint64_t posted = 0, done = 0;
		struct ibv_wc wc;

		open_requester(socket);
		do {
			while (posted < done + 8)
				post(request(IBV_WR_RDMA_WRITE, posted++, SGE(A.mr, 0, length)));
			wc = any_completion(A.send_cq, done++);
		} while (wc.status == IBV_WC_SUCCESS);
		EQUAL(wc.status, IBV_WC_REM_ACCESS_ERR);
		meet(socket);
	}
}

static void deregister_under_writes(bool stop_the_writer)
{
	uint32_t lengths[] = { 8, PAGE, 65536, MIB };
	int status;

	config.buffer = MIB;
	struct process peer = spawn(write_until_refused);

	for (int round = 0; round < 32; round++) {
		tell(peer.socket, lengths[round % COUNT(lengths)]);
		open_responder(peer.socket);
		for (int64_t deadline = now_ms() + WAIT_MS; *(volatile uint8_t *)B.buf == BLANK; usleep(50))
			if (now_ms() > deadline)
				fail("expected the data to arrive, got nothing");
		usleep(round * 37);
		if (stop_the_writer) {
			OK(kill(peer.pid, SIGSTOP));
			EQUAL(waitpid(peer.pid, &status, WUNTRACED), peer.pid);
		}
		OK(ibv_dereg_mr(B.mr));
		memset(B.buf, BLANK, MIB);
		if (stop_the_writer)
			OK(kill(peer.pid, SIGCONT));
		meet(peer.socket);
		usleep(5000);
		expect_blank(B.buf, MIB);
	}
	tell(peer.socket, 0);
	expect_exit(peer);
}

CASE(nothing_lands_after_deregistration)
{
	deregister_under_writes(false);
}

/* Deregistration must not wait for the stopped writer either. */
CASE(nothing_lands_from_a_resumed_writer)
{
	deregister_under_writes(true);
}
