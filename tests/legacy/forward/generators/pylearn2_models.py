"""Random pylearn2 models."""

import numpy as np
import theano
from cases import write_cases
from pylearn2.corruption import BinomialCorruptor
from pylearn2.energy_functions.rbm_energy import GRBM_Type_1
from pylearn2.expr.normalize import CrossChannelNormalizationBC01
from pylearn2.models import autoencoder, maxout, mlp, rbm
from pylearn2.models.softmax_regression import SoftmaxRegression
from pylearn2.space import CompositeSpace, Conv2DSpace, VectorSpace

PLAIN = theano.Mode(linker="py", optimizer=None)
AXES = [("b", 0, 1, "c"), ("b", "c", 0, 1), ("c", 0, 1, "b"), ("b", 1, "c", 0)]


def named(dice, **options):
    return dict(options, layer_name="layer" + str(dice.number(0, 10**6)))


def dense(dice, dim=5):
    options = named(dice, dim=dim, irange=0.1)
    cls = dice.pick(mlp.Linear, mlp.Tanh, mlp.Sigmoid, mlp.Softplus, mlp.RectifiedLinear)
    if cls is mlp.RectifiedLinear:
        options["left_slope"] = dice.pick(0.0, 0.2)
    return cls(use_bias=dice.pick(True, True, False), **options)


def softmax(dice):
    return mlp.Softmax(3, irange=0.1, non_redundant=dice.flag(), **named(dice))


def images(dice):
    return Conv2DSpace(dice.numbers(9, 12), num_channels=2, axes=dice.pick(*AXES))


def convolution(dice):
    pool, mode = dice.numbers(1, 3), dice.pick("valid", "full")
    options = named(
        dice,
        output_channels=3,
        kernel_shape=dice.numbers(2, 4),
        # pylearn2 gets the size of a strided full convolution wrong.
        kernel_stride=dice.numbers(1, 2 if mode == "valid" else 1),
        border_mode=mode,
        pool_type=dice.pick("max", "max", None),
        pool_shape=pool,
        pool_stride=dice.pick(pool, dice.numbers(1, 4)),
        tied_b=dice.flag(),
        irange=0.1,
    )
    stage = dice.pick("detector_normalization", "output_normalization")
    options[stage] = dice.pick(None, CrossChannelNormalizationBC01(0.3, n=3))
    nonlinearity = dice.pick(
        None, mlp.TanhConvNonlinearity, mlp.SigmoidConvNonlinearity, mlp.IdentityConvNonlinearity
    )
    if nonlinearity is None:
        layer = mlp.ConvRectifiedLinear(left_slope=dice.pick(0.0, 0.3), **options)
    else:
        layer = mlp.ConvElemwise(nonlinearity=nonlinearity(), **options)
    return mlp.MLP([layer, dice.pick(dense, softmax)(dice)], input_space=images(dice))


def mean_pooling(dice):
    # Its mean of a partial window is minus infinity, so these windows all fit.
    options = named(dice, pool_type="mean", pool_shape=(3, 2), pool_stride=(2, 1), irange=0.1)
    layer = mlp.ConvElemwise(2, (2, 2), nonlinearity=mlp.TanhConvNonlinearity(), **options)
    return mlp.MLP([layer], input_space=Conv2DSpace((8, 5), num_channels=2))


def pieces(dice):
    options = named(dice, randomize_pools=dice.flag(), min_zero=dice.flag(), irange=0.1)
    layer = maxout.Maxout(num_units=3, num_pieces=3, pool_stride=dice.number(1, 3), **options)
    pools = mlp.SoftmaxPool(6, pool_size=dice.number(1, 3), irange=0.1, **named(dice))
    return mlp.MLP([layer, pools], input_space=dice.pick(VectorSpace(7), images(dice)))


def nested(dice):
    inner = mlp.MLP([dense(dice), dense(dice, 4)], **named(dice))
    both = mlp.CompositeLayer(layers=[inner, dense(dice, 2)], **named(dice))
    return mlp.MLP([dense(dice), mlp.FlattenerLayer(both), softmax(dice)], nvis=6)


def two_inputs(dice):
    routes = {0: [1], 1: [0, 2]}
    layers = [dense(dice) for _ in range(3)]
    both = mlp.CompositeLayer(layers=layers, inputs_to_layers=routes, **named(dice))
    space = CompositeSpace([VectorSpace(4), images(dice)])
    return mlp.MLP([both, dense(dice)], input_space=space, input_source=("first", "second"))


def spaces(dice):
    space = Conv2DSpace((4, 5), num_channels=2, axes=dice.pick(*AXES))
    convert = mlp.SpaceConverter(output_space=space, **named(dice))
    window = mlp.WindowLayer(window=(1, 0, 2, 3), **named(dice))
    return mlp.MLP([dense(dice, 40), convert, window, dense(dice)], nvis=6)


def coder(dice, visible=6, hidden=4):
    sizes = visible, hidden, dice.pick("tanh", "sigmoid", "softplus"), dice.pick(None, "sigmoid")
    if dice.flag():
        return autoencoder.DenoisingAutoencoder(BinomialCorruptor(0.0), *sizes)
    cls = dice.pick(autoencoder.Autoencoder, autoencoder.ContractiveAutoencoder)
    return cls(*sizes, tied_weights=dice.flag())


def deep_coder(dice):
    return autoencoder.DeepComposedAutoencoder([coder(dice), coder(dice, 4, 3)])


def boltzmann(dice):
    if dice.flag():
        return rbm.RBM(6, 4)
    options = {"init_sigma": 1.5, "sigma_lr_scale": dice.pick(1.0, 0.5), "learn_sigma": True}
    return rbm.GaussianBinaryRBM(GRBM_Type_1, nvis=6, nhid=4, **options)


def pretrained(dice):
    contents = [dice.pick(coder, boltzmann)(dice), coder(dice, 4, 3)]
    frozen = dice.flag()
    layers = [
        mlp.PretrainedLayer(**named(dice, layer_content=c, freeze_params=frozen)) for c in contents
    ]
    return mlp.MLP([layers[0], layers[1], softmax(dice)], nvis=6)


def regression(dice):
    return SoftmaxRegression(3, irange=0.1, input_space=images(dice))


def build(recipe, dice):
    model = recipe(dice)
    space = model.get_input_space()
    batch = space.make_theano_batch()
    forward = next(
        getattr(model, name)
        for name in ("fprop", "mean_h_given_v", "reconstruct")
        if hasattr(model, name)
    )
    output = forward(batch)
    for variable in theano.gof.graph.inputs([output]):
        if hasattr(variable, "default_update") or not hasattr(variable, "set_value"):
            continue
        shape = np.shape(variable.get_value())
        if shape and variable.name != "sigma_driver":
            variable.set_value(dice.weights(*shape))
    variables, parts = [batch], [space]
    if isinstance(space, CompositeSpace):
        variables, parts = list(batch), space.components
    values = [dice.array(*part.get_origin_batch(3).shape) for part in parts]
    return model, values, {"y": theano.function(variables, output, mode=PLAIN)(*values)}


RECIPES = [convolution, convolution, mean_pooling, pieces, nested, two_inputs, spaces]
RECIPES += [coder, deep_coder, boltzmann, pretrained, regression]

if __name__ == "__main__":
    write_cases(RECIPES, build)
