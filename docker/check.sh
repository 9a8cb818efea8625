#!/usr/bin/env bash
# Builds the three images. A server and a worker from them then tune a kernel, and the serving image calls it.
# It needs buildah and curl, but no container engine or GPU. Arguments are passed on to `buildah build`.
set -euo pipefail
cd "$(dirname "$0")/.."

port=${PORT:-8719}
url=http://127.0.0.1:$port
scratch=$(mktemp -d)
containers=()
# The server and the worker run for as long as this script holds the pipe open.
mkfifo "$scratch/lifeline"
exec 9<>"$scratch/lifeline"
export BUILDAH_ISOLATION=${BUILDAH_ISOLATION:-chroot} STORAGE_DRIVER=${STORAGE_DRIVER:-vfs}
# Only Docker's format keeps a health check.
export BUILDAH_FORMAT=docker

clean_up() {
    local status=$?
    exec 9>&-
    wait
    ((status == 0)) || tail -n 20 "$scratch"/*.log || true
    for name in "${containers[@]}"; do buildah rm "$name" && buildah rmi "$name"; done >/dev/null
    rm -rf "$scratch"
}
trap clean_up EXIT

step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }

# `buildah run` ignores an image's own commands, so they are read from its configuration.
configured() { buildah inspect --format "{{range .Docker.Config.$2}}{{.}} {{end}}" "warptune-check-$1"; }

# Starts a target as an engine would. The containers share the host's network, so the server stays on loopback.
start() {
    local command
    read -ra command <<<"$(configured "$1" Entrypoint) $(configured "$1" Cmd)"
    # A signal would end buildah and leave the command running, so a shell inside passes on the pipe's end.
    setsid buildah run "${@:2}" "warptune-check-$1" -- sh -c '"$@" & read _; kill $!; wait' sh "${command[@]}" \
        <"$scratch/lifeline" >"$scratch/$1.log" 2>&1 9>&- &
}

await_health() {
    local command
    read -ra command <<<"$(configured "$1" Healthcheck.Test)"
    for _ in {1..60}; do
        buildah run "${@:2}" "warptune-check-$1" -- "${command[@]:1}" 2>/dev/null && return
        sleep 2
    done
    echo "the $1 never became healthy" >&2
    return 1
}

for target in server worker serving; do
    step "Build $target"
    buildah build "$@" --file docker/Dockerfile --ignorefile docker/Dockerfile.dockerignore \
        --target "$target" --tag "warptune-check-$target" .
    containers+=("$(buildah from --pull-never --name "warptune-check-$target" "warptune-check-$target")")
done

step "Start a server and a worker"
on_loopback=(--env WARPTUNE_HOST=127.0.0.1 --env "WARPTUNE_PORT=$port" --env WARPTUNE_CLUSTER_PORT=0)
start server "${on_loopback[@]}" --env WARPTUNE_REQUIRE_TOKEN=1
await_health server "${on_loopback[@]}"
token() { buildah run warptune-check-server -- warptune token create --scope "$1"; }
start worker --env "WARPTUNE_SERVER=$url" --env "WARPTUNE_TOKEN=$(token worker)"
await_health worker

step "Tune a kernel"
ask=(curl --silent --show-error --fail-with-body --noproxy '*' --header "Authorization: Bearer $(token tune)")
"${ask[@]}" "$url/v1/jobs?wait=600" --output "$scratch/job.log" \
    --data '{"workload": {"op": "matmul", "m": 32, "n": 64, "k": 64, "dtype": "int8"}, "arch": "cpu", "trials": 4}'
serving() { buildah run warptune-check-serving -- python -c "$1"; }
kernel=$(serving 'import json, sys; print(json.load(sys.stdin)["kernel"]["id"])' <"$scratch/job.log")
"${ask[@]}" "$url/v1/kernels/$kernel/bundle" --output "$scratch/kernel.zip"

step "Call it in the serving image"
serving '
import sys, numpy, warptune_runtime
kernel = warptune_runtime.load(sys.stdin.buffer.read())
a, b = (numpy.random.default_rng(rows).integers(-128, 128, (rows, 64), numpy.int8) for rows in (32, 64))
assert numpy.array_equal(kernel(a, b), a.astype(int) @ b.astype(int).T)
print(kernel.record.workload, "is exact")
' <"$scratch/kernel.zip"

step "Passed"
