#!/usr/bin/env bash
# Streams random data to host1 through four failures, and checks that it all arrives, once.
#
#   bnxt-re run --hosts 2 --devices 2 --require-rdma --timeout 60s -- examples/failover/test.sh
set -euo pipefail
source=$(realpath "$(dirname "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
for program in client server; do
    cc -O2 -o $program "$source/$program.c" "$source/connection.c" -lrdmacm -libverbs
done

start_server() {
    bnxt-re on host1 -- ./server received &
    server=$!
    disown
}

produce() {
    until [[ -e stop ]]; do
        head -c 128K /dev/urandom
        sleep 0.02
    done
}

# The waits have no limits of their own: --timeout ends a run that is stuck, and says why.
rail_is() {
    until grep "^rail $1" log | tail -n 1 | grep -q "is $2"; do sleep 0.02; done
}

data_flows() {
    local goal=$(($(stat -c %s received) + 1000000))
    until (($(stat -c %s received) > goal)); do sleep 0.02; done
}

recovers() {
    rail_is 0 up
    rail_is 1 up
    data_flows
}

touch log received
start_server
produce | tee sent | ./client host1-eth0 host1-eth1 | tee log &
client=$!
recovers

for rail in 0 1; do
    echo "== rail $rail loses its link"
    bnxt-re fault port=down host=host1 device=bnxt_re$rail
    rail_is $rail down
    data_flows
    bnxt-re fault port=up host=host1 device=bnxt_re$rail
    recovers
done

echo "== the server is killed"
kill -KILL $server
rail_is 0 down
rail_is 1 down
start_server
recovers

echo "== its host loses power"
bnxt-re fault power=off host=host1
rail_is 0 down
rail_is 1 down
bnxt-re fault power=on host=host1
start_server
recovers

touch stop
wait $client
cmp sent received
echo "nothing was lost or repeated"
