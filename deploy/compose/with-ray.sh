#!/bin/sh
# Usage: with-ray.sh ARGUMENT... Starts a Ray head and then Tailwatch, which must be on one of its cluster's nodes.
set -eu

# Without this file a head asks three clouds' metadata services where it is.
echo "provider: {type: local}" >"$HOME/ray_bootstrap_config.yaml"
ray start --head --port="${TAILWATCH_RAY__ADDRESS##*:}" --num-cpus=1 --object-store-memory=536870912 \
    --include-dashboard=false --disable-usage-stats
exec tailwatch "$@"
