// One rank of an allreduce, with every word checked. The ranks meet in the working folder.
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/ibverbs/device.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

int main(int, char **argv)
{
	const int rank = std::stoi(argv[1]), ranks = std::stoi(argv[2]), count = 1 << 17;
	auto device = gloo::transport::ibverbs::CreateDevice({"bnxt_re0", 1, 3});
	auto context = std::make_shared<gloo::rendezvous::Context>(rank, ranks);
	gloo::rendezvous::FileStore store(".");
	context->connectFullMesh(store, device);

	std::vector<long> data(count);
	gloo::AllreduceRingChunked<long> allreduce(context, {data.data()}, count);
	for (long round = 0; round < 10; round++) {
		for (int i = 0; i < count; i++)
			data[i] = (rank + 1) * (i + round);
		allreduce.run();
		for (int i = 0; i < count; i++)
			if (data[i] != ranks * (ranks + 1) / 2 * (i + round)) {
				std::printf("round %ld: word %d is %ld\n", round, i, data[i]);
				return 1;
			}
	}

	// A rank that left early would fail the others' last notifications.
	store.set("done" + std::to_string(rank), {1});
	for (int other = 0; other < ranks; other++)
		store.wait({"done" + std::to_string(other)});
	// Gloo's destructors do not wait for its own thread. They throw if that has yet to poll the last
	// send, and they destroy the QP and the CQ while it still posts and polls there.
	std::_Exit(0);
}
