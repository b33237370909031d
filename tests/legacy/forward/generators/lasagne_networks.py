"""Random Lasagne networks. Layers and options that came after 0.1 are used where they exist."""

# ruff: noqa: RUF005 (Python 2 cannot unpack inside a list)

import lasagne
import numpy as np
import theano
import theano.tensor as T
from cases import write_cases
from lasagne import layers as L
from lasagne import nonlinearities as N

NEW = hasattr(L, "BatchNormLayer")
PLAIN = theano.Mode(linker="py", optimizer=None)
ACTIVATIONS = [None, N.rectify, N.sigmoid, N.tanh, N.leaky_rectify, N.LeakyRectify(0.4), T.tanh]
ACTIVATIONS += [T.nnet.softplus, T.nnet.relu] + (
    [N.elu, N.selu, N.ScaledTanH(0.6, 2)] if NEW else []
)


def image(dice, axes=2, channels=2):
    return L.InputLayer((dice.pick(None, 3), channels) + dice.numbers(6, 9, axes))


def settings(dice):
    untied = dice.flag()
    return {"nonlinearity": dice.pick(*ACTIVATIONS), "untie_biases": untied}


def convolve(dice, cls, axes):
    pad = dice.pick("valid", "full", "same", 1, dice.numbers(0, 2, axes))
    size = tuple(n | 1 if pad == "same" else n for n in dice.numbers(1, 4, axes))
    options = dict(settings(dice), stride=dice.numbers(1, 3, axes), pad=pad)
    if NEW:
        options.update(flip_filters=dice.flag(), num_groups=dice.number(1, 2) if axes > 1 else 1)
    return cls(image(dice, axes), 4, size, **options)


def convolution(dice):
    return convolve(dice, L.Conv2DLayer, 2)


def convolution_1d(dice):
    return L.MaxPool1DLayer(L.pad(convolve(dice, L.Conv1DLayer, 1), 1), 2, dice.number(1, 3))


def pool(dice, incoming, cls=L.Pool2DLayer, axes=2):
    whole = dice.flag()
    return cls(
        incoming,
        dice.numbers(2, 4, axes),
        dice.pick(None, dice.numbers(1, 4, axes)),
        dice.numbers(0, int(whole), axes),
        ignore_border=whole,
        mode=dice.pick("max", "max", "average_inc_pad", "average_exc_pad"),
    )


def pooling(dice):
    return pool(dice, L.NINLayer(image(dice), 2, nonlinearity=None))


def feature_pooling(dice):
    net = L.NINLayer(image(dice), 12, **settings(dice))
    net = L.FeaturePoolLayer(net, 2, pool_function=dice.pick(T.max, T.mean, T.sum))
    net = L.FeatureWTALayer(L.LocalResponseNormalization2DLayer(net, 0.3, n=3), 3)
    return L.GlobalPoolLayer(net, dice.pick(T.max, T.mean, T.min))


def reshaping(dice):
    net = L.PadLayer(L.NINLayer(image(dice), 2), dice.pick(1, [(0, 2), 1]), val=dice.pick(0, 0.5))
    net = L.SliceLayer(net, dice.pick(-1, slice(1, None, 2)), dice.pick(2, -1))
    net = L.ReshapeLayer(L.GaussianNoiseLayer(net), ([0], -1, [1]))
    return L.FlattenLayer(L.DimshuffleLayer(net, (0, 2, "x", 1)), dice.number(2, 3))


def merging(dice):
    first, second = L.InputLayer((None, 2, 3)), L.InputLayer((None, 7))
    a, b, c = (L.DenseLayer(x, 5, nonlinearity=N.tanh) for x in (second, first, first))
    total = L.ElemwiseSumLayer([a, b], dice.pick(1, [0.5, -2]))
    merged = L.ElemwiseMergeLayer([total, c, a], dice.pick(T.maximum, T.mul, T.sub))
    return L.NonlinearityLayer(L.ConcatLayer([merged, b], dice.pick(1, -1)), N.softmax)


def tied_weights(dice):
    code = L.DenseLayer(L.InputLayer((None, 7)), 4, b=dice.pick(None, lasagne.init.Constant()))
    if NEW:
        return dice.pick(L.InverseLayer(code, code), L.DenseLayer(code, 7, code.W.T))
    return L.DenseLayer(L.DenseLayer(code, 7), 4, code.W)


def inversion(dice):
    convolved = L.Conv2DLayer(image(dice), 3, 3)
    pooled = L.MaxPool2DLayer(convolved, 2, dice.number(1, 2))
    return L.InverseLayer(L.InverseLayer(L.NonlinearityLayer(pooled, T.exp), pooled), convolved)


def recur(dice, cls, **options):
    words = L.InputLayer((None, None), T.imatrix())
    if dice.flag():
        options["mask_input"] = L.InputLayer((None, None), name="mask")
    if NEW and dice.flag():
        options["hid_init"] = L.InputLayer((None, 4))
    net = cls(L.EmbeddingLayer(words, 6, 3), 4, backwards=dice.flag(), **options)
    if NEW and dice.flag():
        net.only_return_final = True
        return net
    batch, steps = words.input_var.shape
    net = L.DenseLayer(L.ReshapeLayer(net, (-1, 4)), 2)
    return L.ReshapeLayer(net, (batch, steps, 2))


def recurrent(dice):
    return recur(dice, L.RecurrentLayer, nonlinearity=N.tanh)


def lstm(dice):
    return recur(dice, L.LSTMLayer, peepholes=dice.flag(), precompute_input=dice.flag())


def gru(dice):
    return recur(dice, L.GRULayer)


def volumes(dice):
    return pool(dice, L.pad(convolve(dice, L.Conv3DLayer, 3), 2), L.Pool3DLayer, 3)


def transposed_convolution(dice):
    crop, stride = dice.pick("valid", "full", "same", (1, 0)), dice.numbers(1, 3)
    options = dict(settings(dice), flip_filters=dice.flag())
    net = L.TransposedConv2DLayer(image(dice), 3, (3, 5), stride, crop, **options)
    return L.DilatedConv2DLayer(L.pad(net, 1), 2, 2, dice.numbers(1, 3))


def upscaling(dice):
    net = L.Upscale2DLayer(
        L.BiasLayer(image(dice)), dice.numbers(1, 3), dice.pick("repeat", "dilate")
    )
    mode, how = dice.pick("max", "average_inc_pad"), dice.pick("fast", "kaiming")
    return L.SpatialPyramidPoolingLayer(net, [3, 2, 1], mode, how)


def normalization(dice):
    axes = dice.pick("auto", (0,), (0, 2))
    net = L.BatchNormLayer(image(dice), axes, beta=dice.pick(None, lasagne.init.Constant()))
    net = dice.pick(L.layer_norm, L.instance_norm)(L.NonlinearityLayer(net, N.tanh))
    net = L.rrelu(L.ParametricRectifierLayer(net, shared_axes=dice.pick("auto", "all", (0, 3))))
    return L.DenseLayer(L.ExpressionLayer(net, T.sqr), 3, num_leading_axes=dice.pick(2, -1))


def cropping(dice):
    sides = [None, None] + [dice.pick("lower", "center", "upper") for _ in range(2)]
    cls = dice.pick(L.ConcatLayer, L.ElemwiseSumLayer)
    return cls([L.ScaleLayer(image(dice)), L.InputLayer((None, 2, 7, 8))], cropping=sides)


def example(layer, dice):
    shape = [size or (3, 5)[axis] for axis, size in enumerate(layer.shape)]
    if layer.input_var.dtype == "int32":
        return dice.randint(6, size=shape).astype("int32")
    return np.float32(dice.array(*shape) > -0.4) if layer.name == "mask" else dice.array(*shape)


def build(recipe, dice):
    net = recipe(dice)
    if dice.flag() and None not in net.output_shape[1:] and recipe not in (recurrent, lstm, gru):
        net = L.DenseLayer(L.dropout(net, rescale=dice.flag()), 4, nonlinearity=N.tanh)
    for param in L.get_all_params(net):
        param.set_value(dice.weights(*param.get_value().shape))
    inputs = [layer for layer in L.get_all_layers(net) if isinstance(layer, L.InputLayer)]
    values = [example(layer, dice) for layer in inputs]
    output = L.get_output(net, deterministic=True)
    run = theano.function([layer.input_var for layer in inputs], output, mode=PLAIN)
    return net, values, {"y": run(*values)}


RECIPES = [convolution, pooling] * 3 + [convolution_1d, feature_pooling, reshaping, merging]
RECIPES += [tied_weights, recurrent, lstm, gru]
if NEW:
    RECIPES += [inversion, volumes, transposed_convolution, upscaling, normalization, cropping]

if __name__ == "__main__":
    write_cases(RECIPES, build)
