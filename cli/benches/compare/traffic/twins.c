/* What the verbs are compared with. */
#include "traffic.h"
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/socket.h>

struct mesh {
    int rank, sockets[MOST_RANKS];
    char *message;
};

static void send_to(struct mesh *mesh, int peer) {
    NEED(send(mesh->sockets[peer], mesh->message, settings.size, 0) == settings.size);
}

static void receive_from(struct mesh *mesh, int peer) {
    for (long left = settings.size; left > 0;) {
        long got = recv(mesh->sockets[peer], mesh->message, left, settings.events ? 0 : MSG_DONTWAIT);
        NEED(got != 0);
        left -= got > 0 ? got : 0;
    }
}

static uint64_t tcp_round(void *state) {
    struct mesh *mesh = state;
    int ranks = settings.ranks, answers = ranks == 2 && mesh->rank == 1;
    if (answers) receive_from(mesh, 0);
    for (int hop = 1; hop < ranks; hop++) send_to(mesh, (mesh->rank + hop) % ranks);
    for (int hop = 1; hop < ranks && !answers; hop++)
        receive_from(mesh, (mesh->rank + ranks - hop) % ranks);
    return ranks * (ranks - 1);
}

/* As `exchange`. With `events` it sleeps in `recv`, and otherwise it polls. */
double tcp_exchange(void) {
    struct mesh mesh = {.rank = start_ranks(), .message = calloc(1, settings.size)};
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    NEED(bind(listener, (void *)&address, length) == 0 && listen(listener, MOST_RANKS) == 0);
    NEED(getsockname(listener, (void *)&address, &length) == 0);
    cards[mesh.rank].port = address.sin_port;
    meet();
    for (int peer = 0; peer < mesh.rank; peer++) {
        int made = mesh.sockets[peer] = socket(AF_INET, SOCK_STREAM, 0);
        address.sin_port = cards[peer].port;
        NEED(connect(made, (void *)&address, length) == 0);
        NEED(send(made, &mesh.rank, sizeof mesh.rank, 0) == sizeof mesh.rank);
    }
    for (int later = mesh.rank + 1, peer; later < settings.ranks; later++) {
        int taken = accept(listener, NULL, NULL);
        NEED(recv(taken, &peer, sizeof peer, MSG_WAITALL) == sizeof peer);
        mesh.sockets[peer] = taken;
    }
    for (int peer = 0; peer < settings.ranks; peer++)
        NEED(peer == mesh.rank ||
             setsockopt(mesh.sockets[peer], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
    return race(mesh.rank, tcp_round, &mesh);
}
