"""Saves a small convolutional network in its own library. Runs under Python 2.7 and 3.

Usage: python write_convnets.py (lasagne | chainer) FOLDER
Beside the weights, `expected.npz` has an input `x` and the library's output `y`. No kernel or
feature map is square, and every value is drawn, so that any wrong order changes the output.
"""

import os
import sys

import numpy as np

try:
    import cPickle as pickle
except ImportError:
    import pickle

RANDOM = np.random.RandomState(0)


def drawn(shape):
    return RANDOM.uniform(-0.5, 0.5, shape).astype("float32")


def write_lasagne(x):
    import theano
    from lasagne import layers, nonlinearities

    source = layers.InputLayer((None,) + x.shape[1:])  # noqa: RUF005
    net = layers.Conv2DLayer(source, 4, (3, 2))
    net = layers.MaxPool2DLayer(net, (2, 2))
    net = layers.Conv2DLayer(net, 6, (2, 3))
    net = layers.DenseLayer(net, 7)
    net = layers.DenseLayer(net, 5, nonlinearity=nonlinearities.identity)
    layers.set_all_param_values(net, [drawn(one.shape) for one in layers.get_all_param_values(net)])

    values = layers.get_all_param_values(net)
    np.savez("lasagne.npz", *values)
    with open("lasagne.pkl", "wb") as file:
        pickle.dump(values, file, pickle.HIGHEST_PROTOCOL)
    return theano.function([source.input_var], layers.get_output(net, deterministic=True))(x)


def write_chainer(x):
    import chainer
    from chainer import functions, links

    net = chainer.Chain()
    with net.init_scope():
        net.conv1 = links.Convolution2D(3, 4, (3, 2))
        net.conv2 = links.Convolution2D(4, 6, (2, 3))
        net.norm = links.BatchNormalization(6)
        net.fc1 = links.Linear(6 * 4 * 3, 7)
        net.fc2 = links.Linear(7, 5)
    for _, parameter in sorted(net.namedparams()):
        parameter.array = drawn(parameter.shape)
    net.norm.avg_mean = drawn(6)
    net.norm.avg_var = drawn(6) + 1

    chainer.serializers.save_npz("chainer.npz", net)
    with chainer.using_config("train", False):
        hidden = functions.max_pooling_2d(functions.relu(net.conv1(x)), 2, cover_all=False)
        hidden = functions.relu(net.norm(net.conv2(hidden)))
        return net.fc2(functions.relu(net.fc1(hidden))).array


if __name__ == "__main__":
    library, folder = sys.argv[1:]
    os.chdir(folder)
    images = drawn((2, 3, 12, 11))
    write = {"lasagne": write_lasagne, "chainer": write_chainer}[library]
    np.savez("expected.npz", x=images, y=write(images))
