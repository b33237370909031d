# Installs the real PyTorch with its data loaders, transformers and peft, an Orbax of 2024 with its
# JAX, and libraries with pytrees of their own, for the tests marked old_libraries.

# peer NAME PACKAGE...
peer() {
    local prefix="$CACHE/$1"
    shift
    # The stamp is written last, so an interrupted or outdated install is made again.
    [ "$(cat "$prefix/.installed" 2>/dev/null)" = "$*" ] && [ -x "$prefix/bin/python" ] && return
    rm -rf "$prefix"
    python -m venv "$prefix"
    "$prefix/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
    echo "$*" >"$prefix/.installed"
}

peer torch torch==2.13.0 numpy safetensors torchdata datasets transformers peft
peer old-orbax orbax-checkpoint==0.6.4 jax==0.4.34 jaxlib==0.4.34 tensorstore==0.1.67 'numpy<2.2'
# The tests import jaxckpt there from the checkout. The last line has what it needs beside JAX.
peer pytrees --no-compile jax==0.10.2 blackjax==1.7.1 diffrax==0.7.2 dm-haiku==0.0.17 \
    e3nn-jax==0.21.0 flashbax==0.1.3 jraph==0.0.6.dev0 numpyro==0.22.0 optax==0.2.9 penzai==0.2.5 \
    lazy-loader msgpack psutil xxhash zstandard

export JAXCKPT_TORCH_PYTHON="$CACHE/torch/bin/python"
export JAXCKPT_OLD_ORBAX_PYTHON="$CACHE/old-orbax/bin/python"
export JAXCKPT_PYTREES_PYTHON="$CACHE/pytrees/bin/python"
