"""Copies between a whole tensor and its shards, by global tile coordinates."""

import torch_tilescale.language as T


def between(mesh, info, shard_shape, collects):
    """Fills `whole` from all the ranks' shards, or the other way round."""
    functions, shape, block = (
        T.mesh_tensor_functions(mesh),
        info["global_shape"],
        info["block_shape"],
    )
    copy = functions["mesh_tensor_copy"]

    @T.prim_func
    def between(shard: T.Tensor(shard_shape), whole: T.Tensor(shape)):
        functions["annotate_mesh_tensor_info"]({shard: info})
        with T.Kernel(T.ceildiv(shape[0], block[0]), T.ceildiv(shape[1], block[1])) as (i, j):
            tile = T.alloc_shared(block, "float32")
            if collects:
                copy(shard, tile, src_coord=(i, j))
                T.copy(tile, whole[i * block[0], j * block[1]])
            else:
                T.copy(whole[i * block[0], j * block[1]], tile)
                copy(tile, shard, dst_coord=(i, j))

    return between
