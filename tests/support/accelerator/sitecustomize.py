"""With this folder on PYTHONPATH, every process takes the accelerator's side for CPU arrays."""

import importlib.machinery
import sys

SNAPSHOT = "schemagen.checkpoint.save.snapshot"


class Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        assert callable(module.is_on_accelerator)
        module.is_on_accelerator = lambda value: isinstance(value, module.jax.Array)


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != SNAPSHOT:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder)
