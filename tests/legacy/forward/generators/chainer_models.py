"""Random models of Chainer and chainer-chemistry."""

from functools import partial

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from cases import write_cases
from chainer_chemistry import models
from chainer_chemistry.links.scaler.standard_scaler import StandardScaler
from chainer_chemistry.models.prediction import Classifier, Regressor
from chainer_chemistry.models.prediction.graph_conv_predictor import GraphConvPredictor

ACTIVATIONS = [
    *[F.relu, F.relu6, F.tanh, F.sigmoid, F.hard_sigmoid, F.elu, F.selu, F.leaky_relu, F.rrelu],
    *[F.softplus, F.softmax, F.log_softmax, F.identity, F.absolute, F.dropout, F.normalize],
    partial(F.leaky_relu, slope=0.05),
    partial(F.clipped_relu, z=0.3),
    partial(F.softplus, beta=2.0),
    partial(F.elu, alpha=0.5),
    partial(F.softmax, axis=-1),
    partial(F.local_response_normalization, n=4, alpha=0.3),
]


def chain(dice, *layers, axes=2, channels=4):
    """Run the layers on images, and then maybe a head."""
    head = dice.pick([], [L.Linear(None, 3, nobias=dice.flag())])
    model = chainer.Sequential(L.Bias(1, (channels,)), *layers, dice.pick(*ACTIVATIONS), *head)
    wrapped = dice.pick(model, L.Classifier(model))
    return wrapped, [dice.array(3, channels, *dice.numbers(6, 9, axes))]


def window(dice, axes=2):
    size, stride, pad = (dice.numbers(low, high, axes) for low, high in [(2, 3), (1, 3), (0, 1)])
    return {"ksize": size, "stride": stride, "pad": pad}


def options(dice, axes=2):
    extra = {"dilate": dice.numbers(1, 2, axes), "groups": dice.number(1, 2), "nobias": dice.flag()}
    return {**window(dice, axes), **extra}


def convolution(dice):
    return chain(dice, L.Convolution2D(4, 6, **options(dice)), L.BatchNormalization(6))


def deconvolution(dice):
    return chain(dice, L.Deconvolution2D(4, 6, **options(dice)))


def other_dimensions(dice):
    axes = dice.pick(1, 3)
    first = L.ConvolutionND(axes, 4, 2, cover_all=dice.flag(), **options(dice, axes))
    second = L.DeconvolutionND(axes, 2, 2, 3, dice.number(1, 2))
    pool = dice.pick(F.max_pooling_nd, partial(F.average_pooling_nd, pad_value=dice.pick(0, None)))
    return chain(dice, first, second, partial(pool, **window(dice, axes)), axes=axes)


def special_convolutions(dice):
    return chain(
        dice,
        L.DilatedConvolution2D(4, 3, 2, pad=2, dilate=2),
        L.DepthwiseConvolution2D(3, 2, **window(dice)),
        L.Inception(6, 2, 2, 2, 2, 2, 2),
        L.MLPConvolution2D(8, (4, 3), 2, activation=F.tanh),
    )


def max_pooling(dice):
    stride = dice.pick(None, dice.numbers(1, 2))
    settings = {**window(dice), "stride": stride, "cover_all": dice.flag(), "pad": (0, 0)}
    return chain(
        dice,
        partial(F.max_pooling_2d, ksize=3, stride=2, pad=1),
        partial(F.max_pooling_2d, **settings),
    )


def average_pooling(dice):
    unpool = partial(F.unpooling_2d, cover_all=dice.flag(), **window(dice))
    return chain(dice, unpool, partial(F.average_pooling_2d, **window(dice)))


def normalization(dice):
    axes = dice.pick((0, 2, 3), (0, 1), (0, 3))
    return chain(
        dice,
        L.BatchNormalization(axis=axes, eps=0.1, use_gamma=dice.flag(), use_beta=dice.flag()),
        L.GroupNormalization(2, 4),
        L.PReLU(dice.pick((), (4,))),
        L.Scale(1, (4,), bias_term=dice.flag()),
        L.Swish((4,)),
        F.crelu,
    )


def vectors(dice):
    model = chainer.Sequential(
        L.EmbedID(6, 4, ignore_label=dice.pick(None, 0)),
        partial(F.transpose, axes=(0, 2, 1)),
        partial(dice.pick(F.sum, F.mean, F.max), axis=2),
        L.Maxout(4, 5, 3),
        chainer.Sequential(L.Highway(5, activate=F.tanh), L.LayerNormalization(5)),
        partial(F.reshape, shape=(-1, 5, 1)),
    )
    return model, [dice.randint(6, size=(3, 4)).astype("int32")]


def molecules(dice, network, bonds):
    scaler = StandardScaler()
    scaler.fit(dice.array(9, 2))
    head = models.MLP(2, 5, dice.number(1, 3), dice.pick(F.relu, F.tanh))
    predictor = GraphConvPredictor(network, head, dice.pick(None, scaler))
    inputs = [dice.randint(8, size=(3, 5)).astype("int32"), np.float32(dice.array(*bonds) > 0.2)]
    inputs += dice.pick([], [np.float32(dice.array(3, 5) > -0.5)])
    return dice.pick(Classifier, Regressor)(predictor), inputs


def fingerprint(dice):
    network = models.NFP(4, 3, dice.number(1, 3), dice.number(2, 5), n_atom_types=8)
    return molecules(dice, network, (3, 5, 5))


def gated_graph(dice):
    edges, activation = dice.number(2, 4), dice.pick(F.identity, F.tanh)
    network = models.GGNN(4, 3, dice.number(1, 3), 8, dice.flag(), dice.flag(), activation, edges)
    return molecules(dice, network, (3, edges, 5, 5))


def build(recipe, dice):
    model, inputs = recipe(dice)
    forward = getattr(model, "predictor", model)
    with chainer.using_config("train", False):
        forward(*inputs)
        for _, param in sorted(model.namedparams(), key=lambda pair: pair[0]):
            if param.array is not None:  # One step of a GRU leaves its recurrent links unused.
                param.array[...] = dice.weights(*param.shape)
        for _, link in sorted(model.namedlinks(), key=lambda pair: pair[0]):
            if isinstance(link, L.BatchNormalization):
                link.avg_mean = dice.array(*link.avg_mean.shape)
                link.avg_var = dice.array(*link.avg_var.shape) + 1.5
        return model, inputs, {"y": forward(*inputs).array}


RECIPES = [convolution, max_pooling] * 2 + [deconvolution, other_dimensions, special_convolutions]
RECIPES += [average_pooling, normalization, vectors, fingerprint, gated_graph]

if __name__ == "__main__":
    write_cases(RECIPES, build)
