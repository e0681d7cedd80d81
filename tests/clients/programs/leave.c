// A client that exits with its connection open, or a server that prints what it then hears.
#include <assert.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int listens = argc > 2;
    struct rdma_addrinfo *address;
    struct rdma_addrinfo hints = {.ai_flags = listens ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP};
    struct ibv_qp_init_attr qp = {.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct rdma_cm_id *id, *accepted;
    struct rdma_cm_event *event;
    assert(!rdma_getaddrinfo(argv[1], "7471", &hints, &address));
    assert(!rdma_create_ep(&id, address, NULL, &qp));
    if (!listens)
        return rdma_connect(id, NULL);
    assert(!rdma_listen(id, 1) && !rdma_get_request(id, &accepted) && !rdma_accept(accepted, NULL));
    assert(!rdma_get_cm_event(accepted->channel, &event));
    puts(rdma_event_str(event->event));
    return 0;
}
