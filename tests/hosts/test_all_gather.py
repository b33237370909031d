"""The collective by itself. Saves and restores on real processes use it in the other tests."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxckpt.hosts import all_gather


def test_the_program_does_not_depend_on_the_calls_that_led_to_it():
    mesh = Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("process", "lane"))
    sharding = NamedSharding(mesh, P("process", "lane"))
    words = jax.ShapeDtypeStruct((2, 8), np.uint32, sharding=sharding)

    def compiled():
        jax.clear_caches()
        return all_gather._program(mesh).lower(words).compile().as_text()

    with ThreadPoolExecutor(1) as pool:
        on_another_thread = pool.submit(compiled).result()
    assert "all-gather" in on_another_thread
    assert compiled() == on_another_thread
