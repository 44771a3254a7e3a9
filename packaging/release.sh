#!/usr/bin/env bash
# Usage: release.sh [TARGET]
#
# Builds Fumehood for a Rust target, by default this machine's, and packs it into dist/: a tarball, a Claude Desktop
# extension, and for Linux a .deb. server.json there lists this version's extensions, of every target so far.
#
#   DIST       another folder for the packages
#   BINARY     a fumehood for that target, in place of a build
#   DOWNLOADS  the URL of the folder that they will be published in
#   NAMESPACE  the publisher's, in the MCP registry
set -euo pipefail
umask 022
mkdir -p "${DIST:=$(dirname "$0")/../dist}"
dist=$(realpath "$DIST")
binary=${BINARY:+$(realpath "$BINARY")}
cd "$(dirname "$0")/.."

target=${1:-$(rustc --print host-tuple)}
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
name=fumehood-$version-$target
case $target in
    x86_64-unknown-linux-gnu) platform=linux architecture=amd64 ;;
    aarch64-unknown-linux-gnu) platform=linux architecture=arm64 ;;
    *-apple-darwin) platform=darwin ;;
    *) echo "There is no release for $target. Name a linux-gnu or apple-darwin target." >&2 && exit 2 ;;
esac
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

# Usage: fill FILE NAME=VALUE... Prints the file, with each @NAME@ replaced.
fill() {
    local text pair
    shopt -u patsub_replacement 2>/dev/null || true
    text=$(<"$1")
    for pair in "VERSION=$version" "${@:2}"; do text=${text//@${pair%%=*}@/${pair#*=}}; done
    printf '%s\n' "$text"
}

# Usage: put MODE PATH <CONTENT
put() {
    mkdir -p "$(dirname "$2")" && cat >"$2" && chmod "$1" "$2"
}

# For macOS, build.rs embeds a Linux guest for the same CPU.
build() {
    cargo build --locked --release --target "$target"
    binary=${CARGO_TARGET_DIR:-target}/$target/release/fumehood
}

# Usage: completions FOLDER. Another target's program may not run here.
completions() {
    local own=("$binary")
    "$binary" --version >/dev/null 2>&1 || own=(cargo run --locked --quiet --)
    "${own[@]}" completions bash | put 644 "$1/bash-completion/completions/fumehood"
    "${own[@]}" completions zsh | put 644 "$1/zsh/vendor-completions/_fumehood"
    "${own[@]}" completions fish | put 644 "$1/fish/vendor_completions.d/fumehood.fish"
}

# Laid out as a prefix, such as ~/.local.
tarball() {
    local root=$stage/$name docs=$stage/$name/share/doc/fumehood
    put 755 "$root/bin/fumehood" <"$binary"
    completions "$root/share"
    [ "$platform" != linux ] || put 644 "$root/lib/systemd/user/fumehood.service" <packaging/fumehood.service
    mkdir -p "$docs"
    cp -R README.md CHANGELOG.md LICENSE docs claude-skill "$docs"
    tar -czf "$dist/$name.tar.gz" -C "$stage" --owner=0 --group=0 --numeric-owner "$name"
}

deb() {
    local root=$stage/deb glibc script
    mkdir "$root"
    cp -R "$stage/$name" "$root/usr"
    put 644 "$root/usr/share/apparmor/extra-profiles/fumehood" <packaging/apparmor
    put 644 "$root/usr/share/doc/fumehood/copyright" <LICENSE
    glibc=$(readelf --version-info "$binary" | sed -n 's/.*Name: GLIBC_\([0-9.]*\) *Flags: none.*/\1/p' | sort -V | tail -n 1)
    fill packaging/deb/control "ARCHITECTURE=$architecture" "GLIBC=$glibc" "KIB=$(du -sk "$root/usr" | cut -f1)" |
        put 644 "$root/DEBIAN/control"
    for script in postinst prerm; do put 755 "$root/DEBIAN/$script" <"packaging/deb/$script"; done
    dpkg-deb --root-owner-group -Zgzip --build "$root" "$dist/fumehood_${version}_$architecture.deb" >/dev/null
}

extension() {
    local root=$stage/mcpb
    put 755 "$root/fumehood" <"$binary"
    put 644 "$root/LICENSE" <LICENSE
    fill packaging/manifest.json "PLATFORM=$platform" >"$root/manifest.json"
    rm -f "$dist/$name.mcpb"
    zip -qXj "$dist/$name.mcpb" "$root"/*
}

listing() {
    local file packages=
    for file in "$dist/fumehood-$version"-*.mcpb; do
        packages+=$(printf '%s\n    {"registryType": "mcpb", "identifier": "%s", "fileSha256": "%s", "transport": {"type": "stdio"}}' \
            "${packages:+,}" "${DOWNLOADS:-https://example.com/fumehood}/${file##*/}" "$(shasum -a 256 <"$file" | cut -c-64)")
    done
    fill packaging/server.json "NAMESPACE=${NAMESPACE:-com.example}" "PACKAGES=$packages"$'\n  ' >"$dist/server.json"
}

[ -n "$binary" ] || build
tarball
[ "$platform" != linux ] || deb
extension
listing
ls "$dist"
