"""RNN, GRU and LSTM give ONNX Runtime's results, on every plugin that has them."""

import numpy as np
import pytest

from support.client import OpdError
from support.graphs import assert_close, make_model, node, random, run_onnxruntime
from support.single import scramble

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FUNCTIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}
TUNED = {"Sigmoid": 0, "Tanh": 0, "Relu": 0, "LeakyRelu": 1, "HardSigmoid": 2}
PARAMETERS = TUNED | {"Elu": 1, "Softsign": 0, "Softplus": 0, "Affine": 2, "ScaledTanh": 2}
"""How many of alpha and beta each function takes."""


def draw_layer(op, dice, functions):
    """The inputs by name, None where absent, and the attributes."""
    direction = dice.choice(["forward", "reverse", "bidirectional"])
    both = 1 + (direction == "bidirectional")
    steps, samples, width = dice.integers(1, 6), dice.choice([1, 2, 7, 27]), dice.integers(1, 20)
    hidden = int(dice.choice([1, 5, 16, 33, 70]))
    rows = GATES[op] * hidden

    def floats(*shape, chance=1.0):
        values = dice.uniform(-1, 1, shape).astype(np.float32)
        return values if dice.random() < chance else None

    lengths = dice.integers(1, steps + 1, samples, np.int32)
    inputs = {
        "x": floats(steps, samples, width),
        "w": floats(both, rows, width) / 2,
        "r": floats(both, rows, hidden) / hidden**0.5,
        "b": floats(both, 2 * rows, chance=0.7),
        "lengths": lengths if dice.random() < 0.5 else None,
        "h": floats(both, samples, hidden, chance=0.5),
    }
    attrs = {"direction": str(direction), "hidden_size": hidden}
    if op == "LSTM":
        inputs["c"] = floats(both, samples, hidden, chance=0.5)
        inputs["p"] = floats(both, 3 * hidden, chance=0.4)
        attrs["input_forget"] = int(dice.random() < 0.3)
    if op == "GRU":
        attrs["linear_before_reset"] = int(dice.random() < 0.5)
    if dice.random() < 0.3:
        attrs["clip"] = 0.75
    if dice.random() < 0.5:
        names = [str(name) for name in dice.choice(list(functions), FUNCTIONS[op])] * both
        attrs["activations"] = names
        for least, key in enumerate(["activation_alpha", "activation_beta"], 1):
            if taking := [name for name in names if functions[name] >= least]:
                attrs[key] = dice.uniform(0.2, 0.6, len(taking)).tolist()
    return inputs, attrs


def in_onnxruntime(op, inputs, attrs):
    feed = {name: array for name, array in inputs.items() if array is not None}
    names = [name if name in feed else "" for name in inputs]
    outputs = dict.fromkeys(["y", "last_h", "last_c"][: 2 + (op == "LSTM")])
    model = make_model([node(op, names, list(outputs), **attrs)], feed, outputs)
    return list(run_onnxruntime(model, feed).values())


def samples_first(array):
    return np.moveaxis(array, -2, 0)


@pytest.mark.parametrize("plugin", ["reference", "simd"])
@pytest.mark.parametrize("op", GATES)
def test_random_layers(client, op, plugin):
    for seed in range(25):
        dice = np.random.default_rng(seed)
        inputs, attrs = draw_layer(op, dice, TUNED if plugin == "simd" else PARAMETERS)
        wanted = in_onnxruntime(op, inputs, attrs)
        if seed % 3 == 0:  # which ONNX Runtime lacks
            attrs["layout"] = 1
            wanted = [samples_first(array) for array in wanted]
            for name in {"x", "h", "c"} & inputs.keys():
                inputs[name] = None if inputs[name] is None else samples_first(inputs[name])
        arrays = [None if array is None else scramble(array) for array in inputs.values()]
        result = client.run_op(op, arrays, attrs=attrs, num_outputs=len(wanted), plugin=plugin)
        for got, want in zip(result.outputs, wanted, strict=True):
            np.testing.assert_allclose(got, want, 1e-4, 2e-5, err_msg=f"{seed}: {attrs}")


@pytest.mark.parametrize("plugin", ["reference", "simd"])
def test_sequence_lengths_at_and_past_their_ends(client, plugin):
    def run(*lengths):
        layer = [random(3, 2, 4), random(1, 20, 4), random(1, 20, 5), None, np.int32(lengths)]
        return client.run_op("LSTM", [*layer, random(1, 2, 5)], num_outputs=3, plugin=plugin)

    for output in run(0, 3).outputs:
        assert not output[..., 0, :].any()
        assert output[..., 1, :].all()
    with pytest.raises(OpdError, match="sequence_lens holds 4; expected 0 to 3"):
        run(1, 4)


def test_threads_that_share_a_step_change_no_bit(serve):
    """The layer is wide enough for its units to be divided, and is batched like any other."""
    weights = {"w": random(1, 2000, 8), "r": random(1, 2000, 500) / 30}
    nodes = [
        node("Transpose", "x", "steps", perm=[1, 0, 2]),
        node("LSTM", "steps w r", "all last", hidden_size=500),
        node("Transpose", "last", "y", perm=[1, 0, 2]),
    ]
    model, x = make_model(nodes, {"x": ["N", 5, 8]}, constants=weights), random(2, 5, 8)
    clients = [serve({"net": model}, ["--threads", threads]).client for threads in (1, 2)]
    alone, shared = (client.infer("net", {"x": x}).output for client in clients)
    np.testing.assert_array_equal(alone, shared)
    assert_close(shared, run_onnxruntime(model, {"x": x})["y"])
    assert clients[0].call("describe", model="net")["batchable"]


@pytest.mark.parametrize(
    ("recurrent", "attrs", "message"),
    [
        ((1, 15, 4), {}, "the shape of W does not fit"),
        ((1, 15, 5), {"direction": "bidirectional"}, r"2 direction\(s\)"),
        ((1, 15, 5), {"hidden_size": 0}, "hidden_size is 0"),
        ((1, 15, 5), {"activations": ["Tanh"]}, "activations has 1 names; expected 2"),
        ((1, 15, 5), {"activations": ["Tanh", "Gelu"]}, 'activation "Gelu" is unknown'),
        ((1, 15, 5), {"clip": -1.0}, "clip is -1"),
    ],
)
def test_refusals(client, recurrent, attrs, message):
    with pytest.raises(OpdError, match=message):
        client.run_op("GRU", [random(3, 2, 4), random(1, 15, 4), random(*recurrent)], attrs=attrs)
