// Sorting within groups of SIZE. Arrays are [blocks, SIZE, inner], and a thread takes one group.

// Whether a sorts strictly before b: descending, with NaN first.
__device__ inline bool before(float a, float b) { return a > b || (a != a && b == b); }

extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
permute_groups(const float* x, const float* values, float* out, int blocks, int inner,
               int inverse) {
    const long long group = ((long long)blockIdx.x * THREADS + threadIdx.y) * THREADS + threadIdx.x;
    if (group >= (long long)blocks * inner) return;
    const long long first = group / inner * SIZE * inner + group % inner, step = inner;
    float keys[SIZE];
#pragma unroll
    for (int member = 0; member < SIZE; ++member) keys[member] = x[first + member * step];
#pragma unroll
    for (int member = 0; member < SIZE; ++member) {
        int rank = 0;
#pragma unroll
        for (int other = 0; other < SIZE; ++other)
            rank += other < member ? !before(keys[member], keys[other])
                                   : before(keys[other], keys[member]);
        const int to = inverse ? member : rank, from = inverse ? rank : member;
        out[first + to * step] = values[first + from * step];
    }
}
