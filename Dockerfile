FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
# Not built, but Cargo.toml names them.
COPY benches benches
COPY connectors connectors
COPY crates crates
COPY sql sql
COPY web-client/demo/generated web-client/demo/generated
COPY src src
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked --package pgwake && cp target/release/pgwake /pgwake

FROM debian:bookworm-slim
# The certificates are for --jwks-url and sslmode=verify-full, and curl is for health checks.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/pgwake pgwake \
    && install -d -o pgwake -g pgwake -m 700 /var/lib/pgwake
COPY --from=build /pgwake /usr/local/bin/pgwake
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
ENV PGWAKE_DATA_DIR=/var/lib/pgwake \
    PGWAKE_LISTEN=0.0.0.0:7070 \
    PGWAKE_ADMIN_LISTEN=0.0.0.0:7071 \
    PGWAKE_LOG_FORMAT=json
VOLUME /var/lib/pgwake
EXPOSE 7070 7071
ENTRYPOINT ["pgwake"]
CMD ["serve"]
