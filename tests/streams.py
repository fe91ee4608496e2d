"""Long-lived streams whose every byte is checked, and a steady rate of new connections.

streams.py serve PORT
streams.py load HOST PORT STREAMS CALLS_PER_SECOND

`load` prints "ready" once every stream is open. On SIGTERM it proves that each still works, and prints a summary.
"""

import asyncio
import hashlib
import json
import random
import resource
import signal
import socket
import sys
import time

PATIENCE = 60


def noise(seed, number, length):
    return random.Random(f"{seed}/{number}").randbytes(length)


async def serve(port):
    uploads = {}

    async def handle(reader, writer):
        try:
            kind, seed = (await reader.readline()).decode().split()
            if kind == "echo":
                while data := await reader.read(1 << 16):
                    writer.write(data)
                    await writer.drain()
            elif kind == "download":
                for number in range(10**9):
                    writer.write(noise(seed, number, 500))
                    await writer.drain()
                    await asyncio.sleep(1)
            elif kind == "upload":
                writer.write_eof()
                uploads[seed] = asyncio.ensure_future(reader.read())
                await uploads[seed]
            else:
                writer.write(hashlib.sha256(await uploads[seed]).digest())
        except (OSError, ValueError):
            writer.transport.abort()
        writer.close()

    await (await asyncio.start_server(handle, "0.0.0.0", port, backlog=4096)).serve_forever()


class Load:
    def __init__(self, host, port):
        self.address, self.over = (host, port), asyncio.Event()
        self.longest, self.calls, self.resets, self.errors = 0.0, 0, 0, []

    async def open(self, kind, seed):
        reader, writer = await asyncio.open_connection(*self.address)
        writer.write(f"{kind} {seed}\n".encode())
        return reader, writer

    async def rest(self, seconds):
        """Returns whether to go on."""
        try:
            await asyncio.wait_for(self.over.wait(), seconds)
        except TimeoutError:
            return True
        return False

    @staticmethod
    async def exchange(reader, writer, data):
        writer.write(data)
        assert await reader.readexactly(len(data)) == data, "wrong bytes"

    async def finish(self, reader, writer, seed):
        await self.exchange(reader, writer, noise(seed, "last", 1000))
        writer.write_eof()
        assert await reader.read() == b"", "bytes after the end"
        writer.close()

    async def talk(self, seed, opened, pause):
        reader, writer = await self.open("echo", seed)
        await self.exchange(reader, writer, b"hello")
        opened()
        number = 0
        while await self.rest(pause and pause * random.uniform(0.5, 1.5)):
            number, started = number + 1, time.monotonic()
            await self.exchange(reader, writer, noise(seed, number, 2000))
            self.longest = max(self.longest, time.monotonic() - started)
        await self.finish(reader, writer, seed)

    async def stall(self, seed, opened):
        reader, writer = await self.open("echo", seed)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        await self.exchange(reader, writer, b"hello")
        data = noise(seed, 0, 1 << 20)
        writer.write(data)
        # Half of them have nothing more to say, so their far end may have finished too.
        if seed % 2:
            writer.write_eof()
        opened()
        await self.over.wait()
        assert await reader.readexactly(len(data)) == data, "wrong bytes"
        if seed % 2:
            assert await reader.read() == b"", "bytes after the end"
        else:
            await self.finish(reader, writer, seed)

    async def download(self, seed, opened):
        reader, writer = await self.open("download", seed)
        writer.write_eof()
        number = after_the_end = 0
        while after_the_end < 2:
            assert await reader.readexactly(500) == noise(seed, number, 500), "wrong bytes"
            if number == 0:
                opened()
            number, after_the_end = number + 1, after_the_end + self.over.is_set()
        writer.transport.abort()

    async def upload(self, seed, opened):
        (reader, writer), sent = await self.open("upload", seed), hashlib.sha256()
        assert await reader.read() == b""
        opened()
        while await self.rest(random.uniform(0.5, 1.5)):
            data = random.randbytes(500)
            sent.update(data)
            writer.write(data)
            await writer.drain()
        writer.close()
        reader, writer = await self.open("digest", seed)
        assert await reader.read() == sent.digest(), "wrong bytes"

    async def call(self, seed):
        await self.finish(*await self.open("echo", seed), seed)
        self.calls += 1

    async def checked(self, name, work):
        try:
            await work
        except (AssertionError, EOFError, OSError) as error:
            self.errors.append(f"{name}: {error!r}")
            self.resets += name == "call" and isinstance(error, OSError)

    async def run(self, streams, rate):
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.over.set)
        kinds = (
            [("busy", lambda *own: self.talk(*own, 0.05))]
            + [("slow", lambda *own: self.talk(*own, 0.5))] * 5
            + [("stalled", self.stall)] * 4
            + [("download", self.download), ("upload", self.upload)] * 4
            + [("idle", lambda *own: self.talk(*own, None))] * 82
        )
        tasks, first, opening = [], random.getrandbits(40), asyncio.Semaphore(20)
        for number in range(streams):
            name, kind = kinds[number % len(kinds)]
            await asyncio.wait_for(opening.acquire(), PATIENCE)
            tasks.append(asyncio.create_task(self.checked(name, kind(first + number, opening.release))))
        for _ in range(20):
            await asyncio.wait_for(opening.acquire(), PATIENCE)
        await asyncio.sleep(1)
        self.longest, due = 0.0, time.monotonic()
        print("ready", flush=True)
        while await self.rest(max(0.001, due - time.monotonic())):
            due += 1 / rate
            tasks.append(asyncio.create_task(self.checked("call", self.call(len(tasks)))))
        longest = self.longest
        ended, hung = await asyncio.wait(tasks, timeout=PATIENCE)
        self.errors += [repr(task.exception()) for task in ended if task.exception()]
        summary = {"errors": len(self.errors) + len(hung), "calls": self.calls, "resets": self.resets}
        print(
            json.dumps(summary | {"longest_ms": round(longest * 1000), "first": self.errors[:5]}), flush=True
        )


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    match sys.argv[1:]:
        case ["serve", port]:
            asyncio.run(serve(int(port)))
        case ["load", host, port, streams, rate]:
            asyncio.run(Load(host, int(port)).run(int(streams), int(rate)))
        case _:
            sys.exit(__doc__)
