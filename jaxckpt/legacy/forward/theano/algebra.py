"""Products and linear algebra, with the BLAS ops that the optimiser puts in their place."""

import jax.numpy as jnp
from jax.scipy import linalg

from jaxckpt.legacy.forward.primitives import Array
from jaxckpt.legacy.forward.registry import plain_rules, rule
from jaxckpt.legacy.forward.stored import Stored

plain_rules(
    "theano",
    {
        "Dot Dot22 GpuDot22": jnp.dot,
        "MatMul": jnp.matmul,
        "Outer": jnp.outer,
        "Dot22Scalar GpuDot22Scalar": lambda x, y, scale: scale * jnp.dot(x, y),
        "Gemm GpuGemm Gemv CGemv GpuGemv": lambda z, a, x, y, b: b * z + a * jnp.dot(x, y),
        "GpuGemmBatch": lambda z, a, x, y, b: b * z + a * jnp.matmul(x, y),
        "Ger CGer ScipyGer GpuGer": lambda z, a, x, y: z + a * jnp.outer(x, y),
        "MatrixInverse": jnp.linalg.inv,
        "Det": jnp.linalg.det,
        "SLogDet": lambda x: tuple(jnp.linalg.slogdet(x)),
    },
)


@rule("theano", "BatchedDot GpuBatchedDot")
def _batched_dot(_: Stored, x: Array, y: Array) -> Array:
    left = "bij" if x.ndim == 3 else "bj"
    right = "bjk" if y.ndim == 3 else "bj"
    return jnp.einsum(f"{left},{right}->{left[:-1]}{right[2:]}", x, y)


@rule("theano", "Cholesky GpuCholesky")
def _cholesky(op: Stored, x: Array) -> Array:
    return linalg.cholesky(x, lower=op.get("lower", True))


@rule("theano", "Solve")
def _solve(op: Stored, a: Array, b: Array) -> Array:
    structure = op.get("A_structure", "general")
    if structure.endswith("_triangular"):
        return linalg.solve_triangular(a, b, lower=structure == "lower_triangular")
    if op.get("assume_a", "gen") != "gen":
        raise op.unsupported("assume_a")
    return jnp.linalg.solve(a, b)


@rule("theano", "SolveTriangular")
def _solve_triangular(op: Stored, a: Array, b: Array) -> Array:
    return linalg.solve_triangular(a, b, op.get("trans", 0), op.lower, op.unit_diagonal)
