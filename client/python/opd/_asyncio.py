"""The asyncio client."""

import asyncio
import ssl
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

from opd import _requests, _tasks
from opd._async_connection import Connection
from opd._call import DEFAULT_TIMEOUT, MAX_RETRIES, Call, Settings, closed
from opd._errors import Error, InvalidArgumentError, UnavailableError
from opd._inputs import Input, Pictures
from opd._message import unwrap_reply
from opd._requests import DetectOptions, InferOptions, OpOptions, TaskOptions
from opd._results import OpResult, Result
from opd._tasks import Detection, Samples
from opd._tensors import Array, Map


class AsyncClient:
    """`Client` for asyncio, with many requests in flight on one connection.

    Calls past `max_in_flight` wait their turn, within their timeouts. A call may be cancelled.
    Its arrays are sent from their own memory, so leave them unchanged until it ends.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        retries: int = MAX_RETRIES,
        ssl_context: ssl.SSLContext | None = None,
        max_in_flight: int = 128,
    ) -> None:
        if max_in_flight < 1:
            raise InvalidArgumentError(f"max_in_flight is {max_in_flight}; expected at least 1")
        self._settings = Settings(url, token, timeout, retries, ssl_context)
        self._max_in_flight = max_in_flight
        self._closed = False
        self._bind_to_loop(None)

    def _bind_to_loop(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """What belongs to another loop, as after a second asyncio.run() or a fork, is left."""
        self._loop = loop
        self._slots = asyncio.Semaphore(self._max_in_flight)
        self._current: Connection | None = None
        self._connections: set[Connection] = set()

    def __repr__(self) -> str:
        return f"opd.AsyncClient({self.url!r})"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def url(self) -> str:
        return self._settings.address.url

    async def close(self) -> None:
        """Calls that are in flight fail with `UnavailableError`."""
        self._closed = True
        if self._loop is asyncio.get_running_loop() and self._connections:
            for connection in self._connections:
                connection.fail(closed())
            await asyncio.wait([connection.ended for connection in self._connections])

    def _connection_other_than(self, failed: Connection | None) -> Connection:
        """Behind a load balancer, only a new connection reaches another daemon."""
        if failed and failed is self._current:
            failed.retire()
        if not self._current or self._current.retired:
            connection = self._current = Connection(self._settings.address)
            connections = self._connections
            connections.add(connection)
            connection.ended.add_done_callback(lambda _: connections.discard(connection))
        return self._current

    async def call(self, method: str, /, *, timeout: float | None = None, **fields: Any) -> Map:
        """Any method, with keys that msgpack can send. Returns the reply's keys."""
        call = Call(self._settings, method, fields, timeout)
        connection, replies_before = None, 0
        if self._loop is not asyncio.get_running_loop():
            self._bind_to_loop(asyncio.get_running_loop())
        try:
            async with asyncio.timeout(call.time_left()), self._slots:
                while not self._closed:
                    connection = self._connection_other_than(connection)
                    replies_before = connection.replies
                    try:
                        return unwrap_reply(await connection.exchange(call))
                    except UnavailableError as error:
                        if not self._closed:
                            await asyncio.sleep(call.pause_after(error, connection.greeted))
        except TimeoutError as error:
            if isinstance(error, Error):
                raise
            if connection and connection.replies == replies_before:
                connection.retire()  # it was silent all that time, and may lead nowhere
            raise call.expired() from None
        raise closed()

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, Input],
        *,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Result:
        """Runs a model. Arrays and torch tensors are sent as they lie in memory."""
        fields = _requests.for_model(model, inputs, options, with_data=True)
        return Result(await self.call("infer", timeout=timeout, **fields))

    async def detect(
        self,
        model: str,
        pictures: Pictures,
        *,
        timeout: float | None = None,
        **options: Unpack[DetectOptions],
    ) -> Samples[list[Detection]]:
        """Each sample's objects, best first, in the picture's own pixels."""
        fields = _requests.for_task(model, pictures, options)
        return _tasks.detections(await self.call("detect", timeout=timeout, **fields))

    async def segment(
        self,
        model: str,
        pictures: Pictures,
        *,
        timeout: float | None = None,
        **options: Unpack[TaskOptions],
    ) -> Samples[Array]:
        """Each sample's class map, of the picture's height and width."""
        fields = _requests.for_task(model, pictures, options)
        return _tasks.arrays(await self.call("segment", timeout=timeout, **fields), "class_maps")

    async def embed(
        self,
        model: str,
        pictures: Pictures,
        *,
        timeout: float | None = None,
        **options: Unpack[TaskOptions],
    ) -> Samples[Array]:
        """Each sample's embedding, a float32 vector of length 1."""
        fields = _requests.for_task(model, pictures, options)
        return _tasks.arrays(await self.call("embed", timeout=timeout, **fields), "embeddings")

    async def render(
        self,
        model: str,
        pictures: Pictures,
        *,
        timeout: float | None = None,
        **options: Unpack[TaskOptions],
    ) -> Samples[Array]:
        """Each sample's output as a uint8 picture [H,W,C]: grey, RGB or RGBA."""
        fields = _requests.for_task(model, pictures, options)
        return _tasks.arrays(await self.call("render", timeout=timeout, **fields), "pictures")

    async def run_op(
        self,
        op: str,
        inputs: Sequence[Input | None],
        attrs: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[OpOptions],
    ) -> OpResult:
        """Runs one ONNX operator. None skips an optional input."""
        fields = _requests.for_operator(op, inputs, attrs, options)
        return OpResult(await self.call("run_op", timeout=timeout, **fields))

    async def explain(
        self,
        model: str,
        inputs: Mapping[str, Input],
        *,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Map:
        """The plan that `infer` would run. No elements are sent, so an `Outline` will do."""
        fields = _requests.for_model(model, inputs, options, with_data=False)
        return await self.call("explain", timeout=timeout, **fields)

    async def tune(
        self,
        model: str,
        inputs: Mapping[str, Input],
        *,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Map:
        """Runs every round of tuning, each within the timeout, and returns the last reply."""
        tuning = _requests.Tuning(model, inputs, options)
        for fields in tuning:
            tuning.reply = await self.call("tune", timeout=timeout, **fields)
        return tuning.reply

    async def describe(
        self,
        model: str | None = None,
        *,
        version: int | None = None,
        labels: bool = False,
        metadata: bool = False,
        timeout: float | None = None,
    ) -> Map:
        """A model's inputs and outputs; or else the daemon's version, limits and features."""
        return await self.call(
            "describe",
            timeout=timeout,
            model=model,
            version=version,
            labels=labels or None,
            metadata=metadata or None,
        )

    async def list_ops(self, *, timeout: float | None = None) -> Map:
        """The `plugins`, `operators` and `kernels`."""
        return await self.call("list_ops", timeout=timeout)

    async def list_models(self, *, timeout: float | None = None) -> list[Map]:
        """The `name`, `version`, `state` and `error` of each version of each model."""
        return list((await self.call("list_models", timeout=timeout))["models"])

    async def load(
        self, model: str, *, version: int | None = None, timeout: float | None = None
    ) -> Map:
        """Loads a model from the daemon's folder, and returns once that is done. Admins only."""
        return await self.call("load", timeout=timeout, model=model, version=version)

    async def unload(
        self, model: str, *, version: int | None = None, timeout: float | None = None
    ) -> Map:
        """Unloads a model, and returns once that is done. Admins only."""
        return await self.call("unload", timeout=timeout, model=model, version=version)

    async def stats(self, *, timeout: float | None = None) -> Map:
        """The workers, and the counters of each model."""
        return await self.call("stats", timeout=timeout)

    async def health(self, *, timeout: float | None = None) -> Map:
        """Whether the daemon is `ready`, and how many models are `loading` or have `failed`."""
        return await self.call("health", timeout=timeout)
