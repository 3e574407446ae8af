"""The blocking client."""

import os
import ssl
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, Unpack

from opd import _requests, _tasks
from opd._call import DEFAULT_TIMEOUT, MAX_RETRIES, Call, Settings, closed
from opd._connection import Connection
from opd._errors import UnavailableError
from opd._inputs import Input, Pictures
from opd._message import unwrap_reply
from opd._requests import DetectOptions, InferOptions, OpOptions, TaskOptions
from opd._results import OpResult, Result
from opd._tasks import Detection, Samples
from opd._tensors import Array, Map

_MOST_IDLE = 64


class Client:
    """A client of one daemon. Threads may share it, and a child process may inherit it.

    `url` is ipc://PATH, tcp://HOST:PORT or tls+tcp://HOST:PORT; by default $OPD_URL, or else the
    local daemon's socket. `token` is by default $OPD_TOKEN. `timeout` limits each call, in seconds,
    with its connecting and its retries; None is no limit. A method's own `timeout` replaces it.
    After `UnavailableError` a request is sent again, on a new connection, up to `retries` times.

    Nothing connects until the first call.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        retries: int = MAX_RETRIES,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        self.__setstate__(Settings(url, token, timeout, retries, ssl_context))

    def __getstate__(self) -> Settings:
        return self._settings

    def __setstate__(self, settings: Settings) -> None:
        self._settings = settings
        self._closed = False
        # A call has a connection to itself. A deque needs no lock, which a fork could leave held.
        self._idle: deque[tuple[int, Connection]] = deque(maxlen=_MOST_IDLE)

    def __repr__(self) -> str:
        return f"opd.Client({self.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        return self._settings.address.url

    def close(self) -> None:
        """Calls that other threads have begun still end as they would have, less their retries."""
        self._closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop()[1].close()

    def _take_idle(self) -> Connection | None:
        with suppress(IndexError):
            while True:
                process, connection = self._idle.pop()
                if process == os.getpid() and not connection.is_stale():
                    return connection
                connection.close()
        return None

    def _keep(self, connection: Connection) -> None:
        self._idle.append((os.getpid(), connection))
        if self._closed:
            self.close()

    def _attempt(self, connection: Connection, call: Call) -> Map:
        try:
            reply = connection.exchange(call)
        except BaseException as error:
            connection.close()  # which also makes the daemon drop the request
            if isinstance(error, TimeoutError):
                raise call.expired() from None
            raise
        try:
            return unwrap_reply(reply)
        except UnavailableError:
            connection.close()  # behind a load balancer, only a new one reaches another daemon
            raise
        finally:
            if not connection.closed:
                self._keep(connection)

    def call(self, method: str, /, *, timeout: float | None = None, **fields: Any) -> Map:
        """Any method, with keys that msgpack can send. Returns the reply's keys."""
        call = Call(self._settings, method, fields, timeout)
        connection = self._take_idle()
        while not self._closed:
            connection = connection or Connection(self._settings.address)
            try:
                return self._attempt(connection, call)
            except UnavailableError as error:
                time.sleep(call.pause_after(error, connection.greeted))
                connection = None
        raise closed()

    def infer(
        self,
        model: str,
        inputs: Mapping[str, Input],
        *,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Result:
        """Runs a model. Arrays and torch tensors are sent as they lie in memory."""
        fields = _requests.for_model(model, inputs, options, with_data=True)
        return Result(self.call("infer", timeout=timeout, **fields))

    def detect(
        self,
        model: str,
        pictures: Pictures,
        *,
        timeout: float | None = None,
        **options: Unpack[DetectOptions],
    ) -> Samples[list[Detection]]:
        """Each sample's objects, best first, in the picture's own pixels."""
        fields = _requests.for_task(model, pictures, options)
        return _tasks.detections(self.call("detect", timeout=timeout, **fields))

    def segment(
        self,
        model: str,
        pictures: Pictures,
        *,
        timeout: float | None = None,
        **options: Unpack[TaskOptions],
    ) -> Samples[Array]:
        """Each sample's class map, of the picture's height and width."""
        fields = _requests.for_task(model, pictures, options)
        return _tasks.arrays(self.call("segment", timeout=timeout, **fields), "class_maps")

    def embed(
        self,
        model: str,
        pictures: Pictures,
        *,
        timeout: float | None = None,
        **options: Unpack[TaskOptions],
    ) -> Samples[Array]:
        """Each sample's embedding, a float32 vector of length 1."""
        fields = _requests.for_task(model, pictures, options)
        return _tasks.arrays(self.call("embed", timeout=timeout, **fields), "embeddings")

    def render(
        self,
        model: str,
        pictures: Pictures,
        *,
        timeout: float | None = None,
        **options: Unpack[TaskOptions],
    ) -> Samples[Array]:
        """Each sample's output as a uint8 picture [H,W,C]: grey, RGB or RGBA."""
        fields = _requests.for_task(model, pictures, options)
        return _tasks.arrays(self.call("render", timeout=timeout, **fields), "pictures")

    def run_op(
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
        return OpResult(self.call("run_op", timeout=timeout, **fields))

    def explain(
        self,
        model: str,
        inputs: Mapping[str, Input],
        *,
        timeout: float | None = None,
        **options: Unpack[InferOptions],
    ) -> Map:
        """The plan that `infer` would run. No elements are sent, so an `Outline` will do."""
        fields = _requests.for_model(model, inputs, options, with_data=False)
        return self.call("explain", timeout=timeout, **fields)

    def tune(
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
            tuning.reply = self.call("tune", timeout=timeout, **fields)
        return tuning.reply

    def describe(
        self,
        model: str | None = None,
        *,
        version: int | None = None,
        labels: bool = False,
        metadata: bool = False,
        timeout: float | None = None,
    ) -> Map:
        """A model's inputs and outputs; or else the daemon's version, limits and features."""
        return self.call(
            "describe",
            timeout=timeout,
            model=model,
            version=version,
            labels=labels or None,
            metadata=metadata or None,
        )

    def list_ops(self, *, timeout: float | None = None) -> Map:
        """The `plugins`, `operators` and `kernels`."""
        return self.call("list_ops", timeout=timeout)

    def list_models(self, *, timeout: float | None = None) -> list[Map]:
        """The `name`, `version`, `state` and `error` of each version of each model."""
        return list((self.call("list_models", timeout=timeout))["models"])

    def load(self, model: str, *, version: int | None = None, timeout: float | None = None) -> Map:
        """Loads a model from the daemon's folder, and returns once that is done. Admins only."""
        return self.call("load", timeout=timeout, model=model, version=version)

    def unload(
        self, model: str, *, version: int | None = None, timeout: float | None = None
    ) -> Map:
        """Unloads a model, and returns once that is done. Admins only."""
        return self.call("unload", timeout=timeout, model=model, version=version)

    def stats(self, *, timeout: float | None = None) -> Map:
        """The workers, and the counters of each model."""
        return self.call("stats", timeout=timeout)

    def health(self, *, timeout: float | None = None) -> Map:
        """Whether the daemon is `ready`, and how many models are `loading` or have `failed`."""
        return self.call("health", timeout=timeout)
