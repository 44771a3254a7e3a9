#!/usr/bin/env bash
# Usage: sdks.sh FOLDER NODE_MODULES
#
# Builds each SDK's package, and installs it in FOLDER as a user would: a wheel in a virtual environment, a tarball
# by npm, and a module's archive in a Go proxy. NODE_MODULES has the packages of tests/clients/package.json.
set -euo pipefail
sdks=$(realpath "$(dirname "$0")/../sdks")
rm -rf "$1/build" "$1/node" "$1/go"
mkdir -p "$1"/{build,node}
cd "$1/build"

[ -x ../python/bin/pip ] || /usr/bin/python3 -m venv ../python
cp -R "$sdks/python" .
../python/bin/pip wheel --quiet --no-deps ./python
../python/bin/pip uninstall --quiet --yes fumehood 2>/dev/null
../python/bin/pip install --quiet fumehood-*.whl

cp -R "$sdks/typescript" .
ln -sfn "$2" typescript/node_modules
(cd typescript && npm pack --silent --pack-destination .. >/dev/null)
npm install --silent --no-audit --prefix ../node ./fumehood-*.tgz

module=example.com/fumehood version=v0.1.0
mkdir -p "$module@$version" "../go/$module/@v"
cp "$sdks"/go/* "$module@$version"
cp "$sdks/go/go.mod" "../go/$module/@v/$version.mod"
echo "$version" >"../go/$module/@v/list"
echo "{\"Version\": \"$version\"}" >"../go/$module/@v/$version.info"
zip -qrD "../go/$module/@v/$version.zip" "$module@$version"
