"""Random operators, whose numbers are new in each run unless the node has a seed."""

import numpy as np
import onnx
import pytest

from support.client import OpdError, channels_last
from support.daemon import Daemon
from support.graphs import make_model, node, random

X = np.zeros((2, 8, 40, 40), np.float32)
IMAGES = {"x": ["N", 8, 40, 40]}


def on_images(*nodes, dtype=np.float32, **constants):
    return make_model(nodes, IMAGES, {"y": (dtype, None)}, constants)


MODELS = {
    "normal": on_images(node("RandomNormalLike", "x", "y", mean=1.0, scale=2.0)),
    "uniform": on_images(node("RandomUniformLike", "x", "y", low=-1.0, high=5.0)),
    "shaped": on_images(node("RandomNormal", "", "r", shape=X.shape), node("Add", "x r", "y")),
    "shaped_uniform": on_images(
        node("RandomUniform", "", "y", shape=X.shape, dtype=onnx.TensorProto.DOUBLE),
        dtype=np.float64,
    ),
    "of_a_shape": on_images(
        node("Shape", "x", "s"),
        node("ConstantOfShape", "s", "zeros"),
        node("RandomNormalLike", "zeros", "y"),
    ),
    "coin": on_images(
        node("Add", "x p", "chance"), node("Bernoulli", "chance", "y"), p=np.float32([0.25])
    ),
    "twice": on_images(
        node("Compress", "x keep", "kept", axis=0),
        node("RandomNormalLike", "kept", "a"),
        node("RandomNormalLike", "kept", "b"),
        node("Sub", "a b", "y"),
        keep=np.array([True, True]),
    ),
    "seeded": on_images(node("RandomNormalLike", "x", "y", seed=7.0)),
    "deciding": on_images(
        node("RandomUniform", "", "r", shape=[999]),
        node("Round", "r", "bits"),
        node("NonZero", "bits", "y"),
        dtype=np.int64,
    ),
}


@pytest.fixture(scope="module")
def client():
    with Daemon(MODELS) as daemon:
        yield daemon.client


@pytest.mark.parametrize(
    ("name", "mean", "variance"),
    [
        ("normal", 1, 4),
        ("uniform", 2, 3),
        ("shaped", 0, 1),
        ("shaped_uniform", 0.5, 1 / 12),
        ("of_a_shape", 0, 1),
        ("coin", 0.25, 3 / 16),
        ("twice", 0, 2),
    ],
)
def test_each_run_draws_from_the_distribution(client, name, mean, variance):
    """Each bound is at least eight standard errors."""
    one, other = (client.infer(name, {"x": X}).output for _ in range(2))
    assert one.shape == X.shape
    assert one.mean() == pytest.approx(mean, abs=0.05 * variance**0.5)
    assert one.var() == pytest.approx(variance, rel=0.08)
    assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 0.05
    assert abs(np.corrcoef(one.ravel()[1:], one.ravel()[:-1])[0, 1]) < 0.05
    assert not client.call("describe", model=name)["batchable"]


def test_random_numbers_may_decide_a_shape(client):
    one, other = (client.infer("deciding", {"x": X}).output for _ in range(2))
    assert not np.array_equal(one, other)


def test_a_seed_gives_the_same_numbers_in_any_layout(client):
    one, other = (client.infer("seeded", {"x": x}).output for x in (X, channels_last(X)))
    assert one.std() > 0.9
    assert np.array_equal(one, other)


def test_random_numbers_are_floats(client):
    with pytest.raises(OpdError, match="would be int32; expected floats"):
        client.run_op("RandomUniformLike", [random(3)], attrs={"dtype": onnx.TensorProto.INT32})
