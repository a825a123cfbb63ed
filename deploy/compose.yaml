# Postgres with a table `todo`, and pgwake serving it at ws://127.0.0.1:7070/sync.
#   export POSTGRES_PASSWORD=… APP_PASSWORD=…
#   docker compose -f deploy/compose.yaml up --build
name: pgwake

x-login: &login
  DATABASE_URL: postgres://app@postgres/shop
  PGPASSWORD: ${APP_PASSWORD:?set it to a password for the role app}

x-pgwake: &pgwake
  build: ..
  read_only: true
  cap_drop: [ALL]

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=10GB]
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a password for the superuser}
      APP_PASSWORD: ${APP_PASSWORD}
    configs:
      - source: schema
        target: /docker-entrypoint-initdb.d/schema.sql
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      # Over TCP, since the image's first, temporary server has only a socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres]
      interval: 2s
      retries: 30
    restart: unless-stopped

  init:
    <<: *pgwake
    entrypoint: [sh, -c, pgwake init && pgwake enable todo --writable]
    environment: *login
    depends_on:
      postgres: { condition: service_healthy }

  pgwake:
    <<: *pgwake
    environment:
      <<: *login
      # Anyone who reaches the port is `web`. For logins, set PGWAKE_ROLE, PGWAKE_JWKS_URL and PGWAKE_JWT_ISSUER instead.
      PGWAKE_ANON_ROLE: web
    ports:
      - 127.0.0.1:7070:7070
      - 127.0.0.1:7071:7071 # /metrics, /healthz and /readyz
    volumes:
      - log:/var/lib/pgwake
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:7071/readyz"]
      interval: 5s
      start_period: 1m
    depends_on:
      init: { condition: service_completed_successfully }
    restart: unless-stopped

configs:
  schema:
    content: |
      \getenv password APP_PASSWORD
      create role app login replication password :'password';
      create role web;
      grant web to app;
      alter database shop owner to app;
      set role app;
      create table todo (id serial primary key, title text not null, done boolean not null default false);
      grant select, insert, update, delete on todo to web;
      grant usage on sequence todo_id_seq to web;

volumes:
  postgres:
  log:
