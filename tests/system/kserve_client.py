"""Asks the demo's model through KServe's two clients. tests/system/kserve runs it."""

import asyncio
import re
import sys
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig


async def wait_for_addresses(log: Path) -> tuple[str, str]:
    while not (found := re.search(r"on (http://\S+).*on grpc://(\S+)", log.read_text(), re.S)):
        await asyncio.sleep(0.05)
    return found[1], found[2]


def make_request(name: str, x: Any, binary: bool) -> Any:
    tensor = InferInput(name, list(x.shape), "FP32")
    tensor.set_data_from_numpy(x, binary_data=binary)
    return InferRequest("digits", [tensor], request_id="7")


async def main(log: Path, images: Path) -> None:
    url, address = await wait_for_addresses(log)
    rest, rpc = InferenceRESTClient(RESTConfig(protocol="v2")), InferenceGRPCClient(address)
    while not await rpc.is_server_ready():
        await asyncio.sleep(0.05)
    assert await rpc.is_server_live() and await rpc.is_model_ready("digits")
    assert await rest.is_server_live(url) and await rest.is_server_ready(url)
    assert await rest.is_model_ready(url, "digits")

    (port,) = httpx.get(f"{url}/v2/models/digits").json()["inputs"]
    x = np.load(images).astype(np.float32).reshape(-1, *port["shape"][1:])
    answers = []
    for binary in (False, True):
        answers.append(await rest.infer(url, make_request(port["name"], x, binary), "digits"))
        answers.append(await rpc.infer(make_request(port["name"], x, binary)))
    scores = [answer.outputs[0].as_numpy() for answer in answers]
    assert all(answer.id == "7" for answer in answers)
    assert scores[0].shape == (len(x), 10) and len(set(scores[0].argmax(1))) > 1
    assert all(np.array_equal(each, scores[0]) for each in scores)
    await rest.close()
    await rpc.close()
    print("KServe's client gets the same scores over HTTP and gRPC, as numbers and as bytes")


if __name__ == "__main__":
    asyncio.run(asyncio.wait_for(main(Path(sys.argv[1]), Path(sys.argv[2])), 120))
