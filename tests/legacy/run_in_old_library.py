"""Loads rewritten models in the library that wrote them. Runs under Python 2.7 and 3.

Usage: python run_in_old_library.py (CASE_FOLDER REWRITTEN_FILE)...
Each model must give the case's `y`, and a training step must lower a loss.
"""

import json
import os
import sys

import numpy as np

try:
    import cPickle as pickle
except ImportError:
    import pickle


def load(path):
    with open(path, "rb") as file:
        if path.endswith(".zip"):
            from theano.misc import pkl_utils

            return pkl_utils.load(file)
        return pickle.load(file)


def run_graph(symbol, output, training_output, params, x):
    import theano

    y = theano.function([symbol], output)(x)
    loss = ((output - 1) ** 2).mean()
    steps = [
        (p, p - np.float32(0.05) * theano.grad(loss, p, disconnected_inputs="ignore"))
        for p in params
    ]
    train = theano.function([symbol], [loss, training_output], updates=steps)
    return y, [train(x)[0] for _ in range(2)]


def run_theano(model, x):
    if hasattr(model, "predict"):
        np.testing.assert_allclose(model.predict(x), model.output.eval({model.x: x}), atol=1e-6)
    return run_graph(model.x, model.output, getattr(model, "noisy", model.output), model.params, x)


def run_lasagne(net, x):
    import theano
    from lasagne import layers

    symbol = theano.tensor.TensorType("float32", [False] * x.ndim)()
    output = layers.get_output(net, symbol, deterministic=True)
    params = layers.get_all_params(net, trainable=True)
    return run_graph(symbol, output, layers.get_output(net, symbol), params, x)


def run_chainer(model, x):
    import chainer

    assert model.xp is np
    optimizer = chainer.optimizers.MomentumSGD(0.01)
    optimizer.setup(model)
    losses = []
    with chainer.using_config("train", False):
        y = model(x).array
        for _ in range(2):
            loss = chainer.functions.mean((model(x) - 1) ** 2)
            optimizer.update(lambda loss=loss: loss)
            losses.append(loss.array)
    return y, losses


RUNNERS = {"theano": run_theano, "lasagne": run_lasagne, "chainer": run_chainer}


def check(case, path):
    definitions = os.path.join(case, "model_def.py")
    if os.path.exists(definitions):
        with open(definitions) as file:
            exec(file.read(), vars(sys.modules["__main__"]))
    with open(os.path.join(case, "case.json")) as file:
        library = json.load(file)["library"]
    expected = np.load(os.path.join(case, "expected.npz"))
    y, losses = RUNNERS[library](load(path), expected["x"])
    np.testing.assert_allclose(y, expected["y"], atol=1e-5)
    assert losses[1] < losses[0], losses
    print("passed " + path)


if __name__ == "__main__":
    sys.setrecursionlimit(50000)
    for folder, rewritten in zip(sys.argv[1::2], sys.argv[2::2]):  # noqa: B905
        check(folder, rewritten)
