# Builds every platform's packages, tries each on its own platform, and attaches them to a draft release.
# It publishes to no registry.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15-intel, target: x86_64-apple-darwin, guest: x86_64-unknown-linux-musl }
          - { runner: macos-15, target: aarch64-apple-darwin, guest: aarch64-unknown-linux-musl }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/setup-node@v6
        with:
          node-version: 22
      - name: Install Rust
        env:
          GUEST: ${{ matrix.guest }}
        run: |
          rustup default "$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)"
          [ -z "$GUEST" ] || rustup target add "$GUEST"
      - name: Build the packages
        env:
          TARGET: ${{ matrix.target }}
        run: packaging/release.sh "$TARGET"
      - name: Install the wheel and the npm package
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install dist/*.whl
          "$RUNNER_TEMP/venv/bin/fumehood" --version
          npm install --ignore-scripts --prefix "$RUNNER_TEMP/npm" ./dist/*.tgz
          "$RUNNER_TEMP/npm/node_modules/.bin/fumehood" --version
      - uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.target }}
          path: dist
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v6
        with:
          path: built
      - name: Make a draft release
        env:
          GH_TOKEN: ${{ github.token }}
          DOWNLOADS: ${{ github.server_url }}/${{ github.repository }}/releases/download/${{ github.ref_name }}
          NAMESPACE: io.github.${{ github.repository_owner }}
        run: |
          mkdir dist
          for folder in built/*; do cp "$folder"/* dist; done
          packaging/release.sh --list
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes-file CHANGELOG.md dist/*
