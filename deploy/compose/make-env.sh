#!/bin/sh
# Adds a random value to .env, beside docker-compose.yml, for each secret that it does not hold yet.
set -eu
umask 077
file="$(dirname "$0")/../../.env"
touch "$file"
for name in TAILWATCH_TOKEN TAILWATCH_READ_TOKEN GRAFANA_ADMIN_PASSWORD; do
    if ! grep -q "^$name=." "$file"; then
        printf '\n%s=%s\n' "$name" "$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')" >>"$file"
    fi
done
echo "The tokens and Grafana's password are in .env."
