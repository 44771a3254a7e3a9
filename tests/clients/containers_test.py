"""A project's tests against PostgreSQL and Redis, as Testcontainers' own guide has them written."""

import os
import unittest

import pg8000.native
from testcontainers.postgres import PostgresContainer
from testcontainers.redis import RedisContainer

REGISTRY = os.environ["REGISTRY"]


class Servers(unittest.TestCase):
    def test_postgres(self):
        with PostgresContainer(f"{REGISTRY}/postgres:15") as server:
            host, port = server.get_container_host_ip(), int(server.get_exposed_port(5432))
            with pg8000.native.Connection("test", password="test", host=host, port=port) as database:
                self.assertEqual(database.run("SELECT 6 * 7"), [[42]])

    def test_redis(self):
        with RedisContainer(f"{REGISTRY}/redis:7") as server:
            self.assertEqual(server.get_client().incr("visits"), 1)
            self.assertEqual(server.exec(["redis-cli", "get", "visits"]).output, b"1\n")
