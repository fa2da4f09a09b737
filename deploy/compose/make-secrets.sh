#!/bin/sh
# Usage: make-secrets.sh FOLDER. Each secret is the one in the environment, or else the one it was, or else random.
set -eu

keep() {
    if [ -n "$2" ]; then
        printf %s "$2" >"$1"
    elif [ ! -s "$1" ]; then
        od -An -N24 -tx1 /dev/urandom | tr -d ' \n' >"$1"
    fi
    # The services run as other users. Each mounts only the folders that it needs.
    chmod 644 "$1"
}

keep "$1/tailwatch/token" "${TAILWATCH_TOKEN:-}"
keep "$1/tailwatch/read-token" "${TAILWATCH_READ_TOKEN:-}"
keep "$1/grafana/password" "${GRAFANA_ADMIN_PASSWORD:-}"
keep "$1/ray/token" ""
keep "$1/s3/secret-key" ""
keep "$1/s3/identities.json" "$(
    printf '{"identities": [{"name": "tailwatch", "actions": ["Read", "Write", "List"],
    "credentials": [{"accessKey": "tailwatch", "secretKey": "%s"}]}]}' "$(cat "$1/s3/secret-key")"
)"
