// A project's tests against PostgreSQL and Redis, as Testcontainers' own guide has them written.

import assert from "node:assert/strict";
import process from "node:process";
import { test } from "node:test";

import { PostgreSqlContainer } from "@testcontainers/postgresql";
import { RedisContainer } from "@testcontainers/redis";
import pg from "pg";
import { createClient } from "redis";

test("PostgreSQL runs its first script", async () => {
  const server = await new PostgreSqlContainer(`${process.env.REGISTRY}/postgres:15`)
    .withCopyContentToContainer([{ content: "CREATE TABLE answers AS SELECT 42 AS n", target: "/docker-entrypoint-initdb.d/1.sql" }])
    .start();
  const client = new pg.Client({ connectionString: server.getConnectionUri() });
  await client.connect();
  assert.deepEqual((await client.query("SELECT n FROM answers")).rows, [{ n: 42 }]);
  await client.end();
  await server.stop();
});

test("Redis counts", async () => {
  const server = await new RedisContainer(`${process.env.REGISTRY}/redis:7`).start();
  const client = await createClient({ url: server.getConnectionUrl() }).connect();
  assert.equal(await client.incr("visits"), 1);
  assert.equal((await server.exec(["redis-cli", "get", "visits"])).stdout, "1\n");
  await client.close();
  await server.stop();
});
