# The server's image, for the kubernetes runtime. docs/kubernetes.md has the steps.
ARG BUILDER=rust:1.95-bookworm
ARG BASE=debian:bookworm-slim

FROM $BUILDER AS build
COPY . /src
RUN cargo install --locked --path /src --root /built

FROM $BASE
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates git tini && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --create-home --home-dir /var/lib/fumehood fumehood
COPY --from=build /built/bin/fumehood /usr/local/bin/
USER 65532:65532
WORKDIR /var/lib/fumehood
# The daemon is nobody's child, so something must reap it.
ENTRYPOINT ["tini", "--", "fumehood"]
CMD ["--help"]
