"""A real redis-server for one test."""

import contextlib

from redis.asyncio import Redis

from loadtests.replicas_rig import RedisServer, find_redis
from tests.support.programs import require


@contextlib.asynccontextmanager
async def redis_server(folder, password=None):
    """Its `client` is for the test's own commands."""
    require(find_redis() or "redis-server")
    server = RedisServer(folder, *(("--requirepass", password) if password else ()))
    try:
        await server.start()
        async with Redis(host="127.0.0.1", port=server.port, password=password) as server.client:
            yield server
    finally:
        await server.kill()
