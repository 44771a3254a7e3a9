#!/usr/bin/env bash
# Usage: release.sh [TARGET]
#        release.sh --list
#
# Builds Fumehood for a Rust target, by default this machine's, and packs it into dist/: a wheel, two npm packages, a
# tarball, a Claude Desktop extension, and for Linux a .deb. server.json there lists this version's extensions, of
# every target so far; --list writes only that. It needs Python 3.11 or later, and npm.
#
#   DIST          another folder for the packages
#   BINARY        a fumehood for that target, in place of a build
#   NODE_MODULES  a folder with the TypeScript SDK's devDependencies, in place of an install
#   DOWNLOADS     the URL of the folder that they will be published in
#   NAMESPACE     the publisher's, in the MCP registry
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
    x86_64-unknown-linux-gnu) platform=linux architecture=amd64 cpu=x64 ;;
    aarch64-unknown-linux-gnu) platform=linux architecture=arm64 cpu=arm64 ;;
    x86_64-apple-darwin) platform=darwin cpu=x64 wheel_tag=macosx_11_0_x86_64 ;;
    aarch64-apple-darwin) platform=darwin cpu=arm64 wheel_tag=macosx_11_0_arm64 ;;
    --list) ;;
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

# For macOS, build.rs embeds a Linux guest for the same CPU. For Linux, Zig links against an older glibc than this
# machine has. It cannot link glibc statically, so the machine's own compiler builds the guest first.
build() {
    local built=${CARGO_TARGET_DIR:-target}
    if [ "$platform" = darwin ]; then
        MACOSX_DEPLOYMENT_TARGET=11.0 cargo build --locked --profile dist --target "$target"
    else
        RUSTFLAGS=-Ctarget-feature=+crt-static cargo build --locked --profile guest --target "$target" \
            --bin fumehood-guest --no-default-features --features guest-binary
        python3 -m venv "$built/zig"
        "$built/zig/bin/pip" install --quiet cargo-zigbuild==0.24.1 ziglang==0.16.0
        PATH=$(realpath "$built/zig/bin"):$PATH FUMEHOOD_GUEST=$built/$target/guest/fumehood-guest \
            cargo zigbuild --locked --profile dist --target "$target.2.28"
    fi
    binary=$built/$target/dist/fumehood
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
    local root=$stage/$name docs=$stage/$name/share/doc/fumehood as_root=(--owner=0 --group=0)
    put 755 "$root/bin/fumehood" <"$binary"
    completions "$root/share"
    [ "$platform" != linux ] || put 644 "$root/lib/systemd/user/fumehood.service" <packaging/fumehood.service
    mkdir -p "$docs"
    cp -R README.md CHANGELOG.md LICENSE docs claude-skill "$docs"
    # The tar of macOS has other names for these options.
    [[ $(tar --version) = *GNU* ]] || as_root=(--uid 0 --gid 0)
    tar -czf "$dist/$name.tar.gz" -C "$stage" "${as_root[@]}" --numeric-owner "$name"
}

deb() {
    local root=$stage/deb script
    mkdir "$root"
    cp -R "$stage/$name" "$root/usr"
    put 644 "$root/usr/share/apparmor/extra-profiles/fumehood" <packaging/apparmor
    put 644 "$root/usr/share/doc/fumehood/copyright" <LICENSE
    fill packaging/deb/control "ARCHITECTURE=$architecture" "GLIBC=$glibc" "KIB=$(du -sk "$root/usr" | cut -f1)" |
        put 644 "$root/DEBIAN/control"
    for script in postinst prerm; do put 755 "$root/DEBIAN/$script" <"packaging/deb/$script"; done
    dpkg-deb --root-owner-group -Zgzip --build "$root" "$dist/fumehood_${version}_$architecture.deb" >/dev/null
}

# `fumehood` has the TypeScript SDK and a launcher. npm installs whichever of its optional dependencies fits the machine.
npm_packages() {
    local main=$stage/npm native=$stage/npm-$platform one libc=
    [ "$platform" != linux ] || libc='"libc": ["glibc"],'
    put 755 "$native/bin/fumehood" <"$binary"
    put 644 "$native/LICENSE" <LICENSE
    fill packaging/npm.json "PLATFORM=$platform" "CPU=$cpu" "LIBC=$libc" >"$native/package.json"
    mkdir "$main"
    cp -R sdks/typescript/{README.md,package.json,src,tsconfig.json} LICENSE "$main"
    (
        cd "$main"
        if [ -n "${NODE_MODULES:-}" ]; then ln -s "$NODE_MODULES" node_modules; else npm install --silent --no-audit --ignore-scripts; fi
        node_modules/.bin/tsc
        npm pkg delete scripts devDependencies
        npm pkg set bin.fumehood=dist/cli.js
        for one in {linux,darwin}-{x64,arm64}; do npm pkg set "optionalDependencies.@fumehood/$one=$version"; done
    )
    npm pack --silent --pack-destination "$dist" "$main" "$native" >/dev/null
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

if [ "$target" != --list ]; then
    [ -n "$binary" ] || build
    tarball
    if [ "$platform" = linux ]; then
        glibc=$(readelf --version-info "$binary" | sed -n 's/.*Name: GLIBC_\([0-9]*\.[0-9]*\).*Flags: none.*/\1/p' | sort -V | tail -n 1)
        wheel_tag=manylinux_${glibc/./_}_${target%%-*}
        deb
    fi
    python3 packaging/wheel.py "$binary" "$wheel_tag" "$dist"
    npm_packages
    extension
fi
listing
ls "$dist"
