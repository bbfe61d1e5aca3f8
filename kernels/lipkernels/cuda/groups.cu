// Sorting within groups of SIZE. Arrays are [blocks, SIZE, inner], and a thread takes one group.
// Floats are handled as their bits, because a float comparison would take denormals for zero.

// An integer that orders as the float does, with both zeros equal and NaN above infinity.
template <class Bits, Bits INFINITE>
__device__ inline Bits key_of(Bits bits) {
    const Bits size = bits & (INFINITE | (INFINITE - 1));
    return size > INFINITE ? INFINITE + 1 : bits < 0 ? -size : size;
}

template <class Bits, Bits INFINITE>
__device__ inline void permute(const Bits* x, const Bits* values, Bits* out, int blocks, int inner,
                               int inverse) {
    const long long group = ((long long)blockIdx.x * THREADS + threadIdx.y) * THREADS + threadIdx.x;
    if (group >= (long long)blocks * inner) return;
    const long long first = group / inner * SIZE * inner + group % inner, step = inner;
    Bits keys[SIZE];
#pragma unroll
    for (int member = 0; member < SIZE; ++member)
        keys[member] = key_of<Bits, INFINITE>(x[first + member * step]);
#pragma unroll
    for (int member = 0; member < SIZE; ++member) {
        int rank = 0;
#pragma unroll
        for (int other = 0; other < SIZE; ++other)
            rank += other < member ? keys[other] >= keys[member] : keys[other] > keys[member];
        const int to = inverse ? member : rank, from = inverse ? rank : member;
        out[first + to * step] = values[first + from * step];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
permute_32(const int* x, const int* values, int* out, int blocks, int inner, int inverse) {
    permute<int, 0x7f800000>(x, values, out, blocks, inner, inverse);
}

extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
permute_64(const long long* x, const long long* values, long long* out, int blocks, int inner,
           int inverse) {
    permute<long long, 0x7ff0000000000000>(x, values, out, blocks, inner, inverse);
}
