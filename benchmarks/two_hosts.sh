#!/usr/bin/env bash
# One run across two hosts, made of network namespaces, against the same run on one host.
# The hosts share no run folder. Needs root and iproute2, with the project's environment on PATH.
set -euo pipefail
scratch=$(mktemp -d)
hosts=("samplewise-$$-0" "samplewise-$$-1")
trap 'for host in "${hosts[@]}"; do ip netns delete "$host"; done; rm -rf "$scratch"' EXIT

for host in "${hosts[@]}"; do ip netns add "$host"; done
ip link add wire netns "${hosts[0]}" type veth peer name wire netns "${hosts[1]}"
for rank in 0 1; do
    ip -n "${hosts[rank]}" address add "10.77.0.$((rank + 1))/24" dev wire
    ip -n "${hosts[rank]}" link set wire up
    ip -n "${hosts[rank]}" link set lo up
done

export OMP_NUM_THREADS=1
for until in "15 steps" "3 epochs"; do  # the second command resumes the first
    started=()
    for rank in 0 1; do
        GLOO_SOCKET_IFNAME=wire timeout 200 ip netns exec "${hosts[rank]}" \
            torchrun --nnodes 2 --node-rank $rank --master-addr 10.77.0.1 --master-port 29500 \
            -m samplewise -- train image --run "$scratch/host$rank" --until "$until" --device cpu &
        started+=($!)
    done
    for process in "${started[@]}"; do wait "$process"; done
done

samplewise train image --run "$scratch/local" --until "3 epochs" --device cpu --workers 2
test ! -e "$scratch/host1"
cmp "$scratch/host0/model.safetensors" "$scratch/local/model.safetensors"
echo "two hosts and one host ended with the same bits"
