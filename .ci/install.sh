#!/usr/bin/env bash
# Installs Fumehood from its packaged crate, in a scratch home, and runs a sandbox with it outside the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
target=${CARGO_TARGET_DIR:-$PWD/target}

rm -f "$target"/package/fumehood-*.crate
cargo package --locked --quiet --no-verify --allow-dirty
# Always the same path, so that builds do not pile up in the cache. The times in a crate are all long ago.
source=$target/package/unpacked
rm -rf "$source"
mkdir "$source" "$scratch/project"
tar -xzmf "$target"/package/fumehood-*.crate -C "$source" --strip-components 1
# With the one feature that the tests add, so that it shares their builds of its dependencies.
CARGO_TARGET_DIR=$target cargo install --locked --quiet --profile test --features tokio/test-util --root "$scratch/.cargo" --path "$source"
rm -rf "$source"

cd "$scratch/project"
echo hello >greeting
fumehood() { env -i HOME="$scratch" PATH="$scratch/.cargo/bin:/usr/bin:/bin" FUMEHOOD_RUNTIME=embedded fumehood "$@"; }
[ "$(ls "$scratch/.cargo/bin")" = fumehood ]
[ "$(fumehood run -- cat /workspace/greeting)" = hello ]
fumehood install claude-code
fumehood shutdown
