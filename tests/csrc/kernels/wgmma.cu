// d = a @ b for one 64 x N x K tile. Threads lay the operands out by hand, so TMA plays no part.

// A tile of `rows` rows is cut into slabs SWIZZLE bytes wide.
TS_DEVICE void place(uchar* tile, int rows, int row, int column, T value) {
  const int plain = 2 * column / SWIZZLE * rows * SWIZZLE + row * SWIZZLE + 2 * column % SWIZZLE;
  *reinterpret_cast<T*>(tile + (plain ^ (plain >> 7 & (SWIZZLE / 16 - 1)) << 4)) = value;
}

template <bool MnMajor> TS_DEVICE uint64_t describe(const uchar* tile, int mn, int k) {
  const uint64_t first = ts::matrix_descriptor<SWIZZLE, MnMajor ? K * SWIZZLE : 16>(tile);
  return ts::advance(first, MnMajor ? k * SWIZZLE : 2 * k / SWIZZLE * mn * SWIZZLE + 2 * k % SWIZZLE);
}

extern "C" __global__ void __launch_bounds__(128, 1) kernel(const T* a, const T* b, float* out) {
  const int thread = ts::thread_index(), row = thread / 32 * 16 + thread % 32 / 4, column = thread % 4 * 2;
  for (int i = thread; i < 64 * K; i += 128) {
    if (TRANS_A) place(a_tile, K, i % K, i / K, a[i]);
    else place(a_tile, 64, i / K, i % K, a[i]);
  }
  for (int i = thread; i < K * N; i += 128) {
    if (TRANS_B) place(b_tile, K, i / N, i % N, b[i]);
    else place(b_tile, N, i % N, i / N, b[i]);
  }
  ts::fence_proxy_async();
  ts::sync_block();

  uint fragment[K / 4];
#pragma unroll
  for (int j = 0; j < K / 4; ++j) {
    const T* const pair = a + (row + j % 2 * 8) * K + j / 2 * 8 + column;
    fragment[j] = pair[0].bits | uint(pair[1].bits) << 16;
  }
  float d[N / 2];
#pragma unroll
  for (int i = 0; i < N / 2; ++i) d[i] = 1;
  ts::pin<K / 4>(fragment);
  ts::pin<N / 2>(d);

  ts::wgmma_fence();
#pragma unroll
  for (int k = 0; k < K; k += 16) mma(d, A_OPERAND, describe<TRANS_B>(b_tile, N, k), ACCUMULATE || k);
  ts::wgmma_commit();
  ts::wgmma_wait<0>();
  ts::pin<N / 2>(d);

#pragma unroll
  for (int i = 0; i < N / 2; ++i) out[(row + i / 2 % 2 * 8) * N + i / 4 * 8 + column + i % 2] = d[i];
}
