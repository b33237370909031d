"""Random models of unsupervised-videos, run by its own classes over a NumPy stand-in for cudamat.

Model N is saved as `N.h5` and `N.pbtxt`.
"""

import os
import sys
import types

import numpy as np
from cases import Dice


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def in_place(fn):
    def method(matrix, *arguments, **options):
        values = [a.data if isinstance(a, Matrix) else a for a in arguments]
        matrix.data[...] = fn(matrix.data, *values, **options)

    return method


class Matrix:
    def __init__(self, data):
        self.data, self.shape = data, data.shape

    def __getattr__(self, name):
        if name != "T":
            raise AttributeError(name)
        return Matrix(self.data.T)

    def asarray(self):
        return self.data

    def col_slice(self, start, stop):
        return Matrix(self.data[:, start:stop])

    assign = overwrite = in_place(lambda _, value: value)
    mult = in_place(np.multiply)
    add_row_vec = in_place(np.add)
    lower_bound = in_place(np.maximum)
    apply_sigmoid = in_place(sigmoid)
    apply_relu_squash = in_place(lambda x, lambdaa: 2 * sigmoid(lambdaa * x) - 1)
    apply_softmax_row_major = in_place(lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True))


def lstm_fprop(before, after, dense, diagonal, bias, use_relu, init):
    """Each state is the six blocks h, c, i, f, a, o."""
    h, c = np.split(before.data * (not init), 6, axis=1)[:2]
    gates = after.data[:, 2 * h.shape[1] :] + h.dot(dense.data.T) + bias.data
    i, f, a, o = np.split(gates, 4, axis=1)
    peep_i, peep_f, peep_o = np.split(diagonal.data, 3, axis=1)
    i, f = sigmoid(i + c * peep_i), sigmoid(f + c * peep_f)
    a = np.maximum(a, 0) if use_relu else np.tanh(a)
    c = c * f + i * a
    o = sigmoid(o + c * peep_o)
    after.data[...] = np.hstack([o * (c if use_relu else np.tanh(c)), c, i, f, a, o])


def install_stand_ins():
    for name in ("cudamat", "matplotlib", "matplotlib.pyplot"):
        sys.modules[name] = types.ModuleType(name)
    sys.modules["matplotlib"].pyplot = sys.modules["matplotlib.pyplot"]
    sys.modules["matplotlib.pyplot"].ion = lambda: None
    vars(sys.modules["cudamat"]).update(
        cudamat_conv_gemm=None,
        gpu_lock2=None,
        empty=lambda shape: Matrix(np.zeros(shape, "float32")),
        empty_like=lambda matrix: Matrix(np.zeros_like(matrix.data)),
        dot=lambda a, b, target: target.assign(a.data.dot(b.data)),
        lstm_fprop=lstm_fprop,
    )


FEATURES, BATCH = 3, 2


class Videos:
    def __init__(self, frames):
        self.GetDims, self.GetBatchSize = lambda: FEATURES, lambda: BATCH
        self.GetSeqLength = lambda: frames


def add_stack(dice, layers, name, sizes, has_input, has_output):
    for index, size in enumerate(sizes):
        layer = layers.add(name=name + str(index), num_hid=size, use_relu=dice.flag())
        layer.has_input = has_input or index > 0
        layer.input_dims = sizes[index - 1] if index else FEATURES
        layer.output_dropprob = 0.5
    layer.has_output, layer.output_dims = has_output, FEATURES


def configure(config, dice, seed):
    """Count through the switches, so that each is on and off with each kind of data."""
    sizes = dice.numbers(2, 4, dice.number(1, 2))
    config.dec_seq_length, config.future_seq_length = dice.number(1, 3), dice.pick(0, 1, 3, 3)
    config.dec_conditional, config.future_conditional = seed % 2 == 0, seed % 3 > 0
    config.decoder_copy_init_state, config.future_copy_init_state = dice.flag(), dice.flag()
    kind = ("binary_data", "relu_data", "squash_relu", None)[seed // 2 % 4]
    if kind is not None:
        setattr(config, kind, True)
    config.squash_relu_lambda = 1.5
    add_stack(dice, config.lstm, "enc", sizes, True, False)
    add_stack(dice, config.lstm_dec, "dec", sizes, config.dec_conditional, True)
    add_stack(dice, config.lstm_future, "future", sizes, config.future_conditional, True)


def main():
    install_stand_ins()
    import lstm_combo

    for seed in range(int(sys.argv[2])):
        dice, config = Dice(seed), lstm_combo.config_pb2.Model(name="combo")
        configure(config, dice, seed)
        model = lstm_combo.LSTMCombo(config)
        for stack in (model.lstm_stack_enc_, model.lstm_stack_dec_, model.lstm_stack_fut_):
            for _, param in stack.GetParams():
                param.GetW().assign(dice.array(*param.GetW().shape))
        model.SetBatchSize(Videos(config.dec_seq_length + config.future_seq_length))
        x = dice.array(*model.v_.shape)
        model.v_.overwrite(x)
        model.Fprop()
        future = model.v_fut_.data if config.future_seq_length else x[:, :0]
        stem = os.path.join(sys.argv[1], str(seed))
        np.savez(stem + ".npz", x=x, reconstruction=model.v_dec_.data, future=future)
        model.Save(stem + ".h5")
        lstm_combo.WritePbtxt(config, stem + ".pbtxt")


if __name__ == "__main__":
    main()
