"""Changes JAX's global settings for the length of a `with` block."""

import contextlib

import jax
from jax.experimental.compilation_cache import compilation_cache


@contextlib.contextmanager
def configured(**settings):
    before = {name: getattr(jax.config, name) for name in settings}
    try:
        for item in settings.items():
            jax.config.update(*item)
        yield
    finally:
        for item in before.items():
            jax.config.update(*item)


def using_shardy(is_on):
    return configured(jax_use_shardy_partitioner=is_on)


@contextlib.contextmanager
def persistent_cache(folder):
    try:
        with configured(jax_compilation_cache_dir=str(folder), jax_persistent_cache_min_compile_time_secs=0):
            compilation_cache.reset_cache()
            yield
    finally:
        compilation_cache.reset_cache()
