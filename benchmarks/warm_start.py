"""Makes a worker's start cheap, for a benchmark that starts thousands. Their fork server imports this.

Half of a tiny sharded job is DTensor working out, once in each process, how the result of each operator is placed.
That follows from the shapes and the mesh alone, so the workers keep the answers for each other in $PLACEMENTS.
"""

import gc
import hashlib
import io
import os
import pickle
from pathlib import Path

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._pytree import tree_leaves

_propagate = ShardingPropagator.propagate_op_sharding_non_cached


def _remembered(propagator, schema):
    mesh = schema.get_mesh_from_args(validate=False)
    traits = [float if isinstance(each, float) else each for each in tree_leaves(schema._comparison_key)]
    key = repr((traits, mesh.shape, torch.distributed.get_rank()))
    file = Path(os.environ["PLACEMENTS"], hashlib.sha256(key.encode()).hexdigest())

    # A mesh holds its process's own connections, and an operator cannot be pickled.
    class Writer(pickle.Pickler):
        def persistent_id(self, value):
            assert not isinstance(value, DeviceMesh) or value == mesh
            return "mesh" if isinstance(value, DeviceMesh) else "op" if value is schema.op else None

    class Reader(pickle.Unpickler):
        persistent_load = staticmethod({"mesh": mesh, "op": schema.op}.get)

    if file.exists():
        return Reader(io.BytesIO(file.read_bytes())).load()
    Writer(content := io.BytesIO()).dump(answer := _propagate(propagator, schema))
    (unfinished := file.with_suffix(f".{os.getpid()}")).write_bytes(content.getvalue())
    unfinished.replace(file)
    return answer


ShardingPropagator.propagate_op_sharding_non_cached = _remembered
gc.freeze()  # or each worker's first full collection would copy the server's pages
gc.set_threshold(100_000)
