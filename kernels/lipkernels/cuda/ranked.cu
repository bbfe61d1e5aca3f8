// The RANKS largest gaps between a box and each weight vector. Follows tile.cuh and skip.cuh.

constexpr int FEWEST = RANKS > 8 ? RANKS : 8;  // inputs in a first list

__device__ inline void push(float (&stack)[RANKS], float gap) {
    if (gap <= stack[RANKS - 1]) return;
#pragma unroll
    for (int rank = RANKS - 1; rank > 0; --rank)
        stack[rank] = fmaxf(stack[rank], fminf(stack[rank - 1], gap));
    stack[0] = larger(stack[0], gap);  // the top keeps any NaN for the sum
}

__device__ inline float weighted_sum(const float (&stack)[RANKS], const float* coefficients) {
    float total = 0.0f;
#pragma unroll
    for (int rank = 0; rank < RANKS; ++rank) total += coefficients[rank] * stack[rank];
    return total;
}

// The largest gaps so far and their inputs, the earliest first among equals.
struct Ranking {
    float stack[RANKS];
    int places[RANKS];

    __device__ Ranking() {
#pragma unroll
        for (int rank = 0; rank < RANKS; ++rank) stack[rank] = -1.0f, places[rank] = 0;
    }
    __device__ void push(float gap, int i) {
#pragma unroll
        for (int rank = RANKS - 1; rank >= 0; --rank) {
            const int over = rank ? rank - 1 : 0;
            const bool sinks = rank && stack[over] < gap;
            if (stack[rank] < gap) {
                places[rank] = sinks ? places[over] : i;
                stack[rank] = sinks ? stack[over] : gap;
            }
        }
    }
    __device__ void store(int* index, long long plane) const {
#pragma unroll
        for (int rank = 0; rank < RANKS; ++rank) index[rank * plane] = places[rank];
    }
};

extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
ranked_sum(const float* a, const float* c, const float* w, const float* coefficients, float* y,
           const unsigned char* todo, int batch, int outputs, int inputs) {
    const Place place(batch, outputs);
    if (place.done(todo)) return;
    float stack[EACH][EACH][RANKS] = {};
    sweep<true>(place, a, c, w, inputs, [&](int, Run as, Run cs, Run ws) {
        FOR_EACH(r, j) push(stack[r][j], gap_of(as.at[r], cs.at[r], ws.at[j]));
    });
    FOR_EACH(r, j) if (place.inside(r, j)) y[place.offset(r, j)] = weighted_sum(stack[r][j], coefficients);
}

extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
ranking(const float* a, const float* c, const float* w, int* index, const unsigned char* todo,
        int batch, int outputs, int inputs) {
    const Place place(batch, outputs);
    if (place.done(todo)) return;
    Ranking found[EACH][EACH];
    sweep<true>(place, a, c, w, inputs, [&](int i, Run as, Run cs, Run ws) {
        FOR_EACH(r, j) found[r][j].push(gap_of(as.at[r], cs.at[r], ws.at[j]), i);
    });
    FOR_EACH(r, j) if (place.inside(r, j))
        found[r][j].store(index + place.offset(r, j), (long long)batch * outputs);
}

extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
sparse_ranked_sum(const float* a, const float* c, const float* ends, const float* w,
                  const float* coefficients, float* y, unsigned char* todo, int batch, int outputs,
                  int inputs, int most) {
    w += (long long)blockIdx.x * inputs;
    skipping<false>(ends, w, todo, batch, inputs, most, FEWEST, [&](int b, int* kept, int count, int final) {
        float stack[RANKS] = {};
        for (int n = 0; n < count; ++n) {
            const long long at = (long long)kept[n] * batch + b;
            push(stack, gap_of(a[at], c[at], w[kept[n]]));
        }
        if (final) y[(long long)b * outputs + blockIdx.x] = weighted_sum(stack, coefficients);
        return Floors{stack[RANKS - 1], NO_CUT};
    });
}

// Without a stated number of blocks a multiprocessor, the assembler spills to fit in one more.
extern "C" __global__ void __launch_bounds__(THREADS * THREADS, RANKS > 12 ? 2 : 4)
sparse_ranking(const float* a, const float* c, const float* ends, const float* w, int* index,
               unsigned char* todo, int batch, int outputs, int inputs, int most) {
    w += (long long)blockIdx.x * inputs;
    skipping<false>(ends, w, todo, batch, inputs, most, FEWEST, [&](int b, int* kept, int count, int final) {
        Ranking found;
        for (int n = 0; n < count; ++n) {
            const long long at = (long long)kept[n] * batch + b;
            found.push(gap_of(a[at], c[at], w[kept[n]]), kept[n]);
        }
        if (final) found.store(index + (long long)b * outputs + blockIdx.x, (long long)batch * outputs);
        return Floors{found.stack[RANKS - 1], NO_CUT};
    });
}
