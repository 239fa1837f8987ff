// c = a @ b.T in 128x128x64 tiles, with one producer and two consumers. The blocks of a cluster
// take neighbouring rows, and each multicasts its share of b's tile.
constexpr int TILE_BYTES = 128 * 64 * 2;

extern "C" __global__ void __launch_bounds__(384, 1)
kernel(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b,
       const __grid_constant__ CUtensorMap c, int M, int N, int K) {
  const int thread = ts::thread_index(), warp = ts::warp_index(), rank = ts::block_index() % CLUSTER;
  const int columns = (N + 127) / 128, tiles = (M + 128 * CLUSTER - 1) / (128 * CLUSTER) * columns;
  const int first_tile = ts::block_index() / CLUSTER, clusters = ts::block_count() / CLUSTER;
  const int steps = (K + 63) / 64;

  if (thread == 0) {
    ts::prefetch_map(uint64_t(&a));
    for (int slot = 0; slot < DEPTH; ++slot) {
      ts::mbarrier_init(BARRIER(ab_full, slot), 1);
      ts::mbarrier_init(BARRIER(ab_empty, slot), 2 * CLUSTER);
    }
    ts::fence_barrier_init();
  }
  ts::cluster_arrive(); ts::cluster_wait();

  int position = 0;
  if (warp < 4) {
    ts::shrink_registers<40>();
    if (warp == 0 && ts::elect_one()) {
      for (int tile = first_tile; tile < tiles; tile += clusters) {
        for (int step = 0; step < steps; ++step, position = ts::ring_next<DEPTH>(position)) {
          const int slot = ts::ring_slot<DEPTH>(position);
          uint64_t* const full = BARRIER(ab_full, slot);
          ts::wait(BARRIER(ab_empty, slot), ts::ring_phase<DEPTH>(position) ^ 1);
          ts::arrive_expect_bytes(full, 2 * TILE_BYTES);
          ts::tma_load(a_tiles + slot * TILE_BYTES, uint64_t(&a), full, step * 64, (tile / columns * CLUSTER + rank) * 128);
          uchar* const share = b_tiles + slot * TILE_BYTES + rank * TILE_BYTES / CLUSTER;
          const int row = tile % columns * 128 + rank * 128 / CLUSTER;
          if (CLUSTER == 1) ts::tma_load(share, uint64_t(&b), full, step * 64, row);
          else ts::tma_load_multicast(share, uint64_t(&b), full, (1 << CLUSTER) - 1, step * 64, row);
        }
      }
      // Keeps the block alive until its peers have stopped signalling it.
      for (int drained = 0; drained < DEPTH; ++drained, position = ts::ring_next<DEPTH>(position)) {
        ts::wait(BARRIER(ab_empty, ts::ring_slot<DEPTH>(position)), ts::ring_phase<DEPTH>(position) ^ 1);
      }
    }
    return;
  }

  ts::grow_registers<232>();
  const int group = warp / 4 - 1, lane = thread % 32, member = thread % 128;
  const auto release = [&](int slot) {
    if (member < CLUSTER) ts::arrive_remote(BARRIER(ab_empty, slot), member);
  };
  for (int tile = first_tile; tile < tiles; tile += clusters) {
    float d[64];
    int previous = 0;
    for (int step = 0; step < steps; ++step, position = ts::ring_next<DEPTH>(position)) {
      const int slot = ts::ring_slot<DEPTH>(position);
      ts::wait(BARRIER(ab_full, slot), ts::ring_phase<DEPTH>(position));
      const uint64_t a_tile = ts::matrix_descriptor<128, 16>(a_tiles + slot * TILE_BYTES + group * TILE_BYTES / 2);
      const uint64_t b_tile = ts::matrix_descriptor<128, 16>(b_tiles + slot * TILE_BYTES);
      ts::wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; ++k) mma(d, ts::advance(a_tile, 32 * k), ts::advance(b_tile, 32 * k), step || k);
      ts::wgmma_commit();
      ts::wgmma_wait<1>();
      if (step) release(previous);
      previous = slot;
    }
    ts::wgmma_wait<0>();
    ts::pin<64>(d);
    release(previous);

    uchar* const staged = c_tiles + group * TILE_BYTES;
    if (member == 0) ts::tma_store_wait_read<0>();
    ts::NamedBarrier<128>::sync(1 + group);
#pragma unroll
    for (int s = 0; s < 8; ++s) {
      const int row = warp % 4 * 16 + lane % 16, chunk = s % 4 * 2 + lane / 16;
      const float* const x = d + 8 * s;
      ts::stmatrix(staged + s / 4 * TILE_BYTES / 2 + row * 128 + (chunk ^ row % 8) * 16,
                   ts::pack<nv_bfloat16>(x[0], x[1]), ts::pack<nv_bfloat16>(x[2], x[3]),
                   ts::pack<nv_bfloat16>(x[4], x[5]), ts::pack<nv_bfloat16>(x[6], x[7]));
    }
    ts::fence_proxy_async();
    ts::NamedBarrier<128>::sync(3 + group);
    if (member == 0) {
      const int row = (tile / columns * CLUSTER + rank) * 128 + group * 64;
      for (int slab = 0; slab < 2; ++slab) {
        ts::tma_store(staged + slab * TILE_BYTES / 2, uint64_t(&c), tile % columns * 128 + slab * 64, row);
      }
      ts::tma_store_commit();
    }
  }
  if (member == 0) { ts::tma_store_wait_read<0>(); }
}
