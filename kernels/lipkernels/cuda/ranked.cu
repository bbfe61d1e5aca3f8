// The RANKS largest gaps between a box and each weight vector. Follows tile.cuh.

__device__ inline float gap_of(float a, float c, float w) {
    return larger(larger(a - w, w - c), 0.0f);
}

extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
ranked_sum(const float* a, const float* c, const float* w, const float* coefficients, float* y,
           int batch, int outputs, int inputs) {
    const Place place(batch, outputs);
    float stack[EACH][EACH][RANKS] = {};
    sweep<true>(place, a, c, w, inputs, [&](int, Run as, Run cs, Run ws) {
        FOR_EACH(r, j) {
            const float gap = gap_of(as.at[r], cs.at[r], ws.at[j]);
            if (gap <= stack[r][j][RANKS - 1]) continue;
#pragma unroll
            for (int rank = RANKS - 1; rank > 0; --rank)
                stack[r][j][rank] = fmaxf(stack[r][j][rank], fminf(stack[r][j][rank - 1], gap));
            stack[r][j][0] = larger(stack[r][j][0], gap);  // the top keeps any NaN for the sum
        }
    });
    FOR_EACH(r, j) if (place.inside(r, j)) {
        float total = 0.0f;
#pragma unroll
        for (int rank = 0; rank < RANKS; ++rank) total += coefficients[rank] * stack[r][j][rank];
        y[place.offset(r, j)] = total;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
ranking(const float* a, const float* c, const float* w, int* index, int batch, int outputs,
        int inputs) {
    const Place place(batch, outputs);
    float stack[EACH][EACH][RANKS];
    int places[EACH][EACH][RANKS] = {};
    FOR_EACH(r, j) {
#pragma unroll
        for (int rank = 0; rank < RANKS; ++rank) stack[r][j][rank] = -1.0f;
    }
    sweep<true>(place, a, c, w, inputs, [&](int i, Run as, Run cs, Run ws) {
        FOR_EACH(r, j) {
            const float gap = gap_of(as.at[r], cs.at[r], ws.at[j]);
#pragma unroll
            for (int rank = RANKS - 1; rank >= 0; --rank) {
                const int over = rank ? rank - 1 : 0;
                const bool sinks = rank && stack[r][j][over] < gap;
                if (stack[r][j][rank] < gap) {
                    places[r][j][rank] = sinks ? places[r][j][over] : i;
                    stack[r][j][rank] = sinks ? stack[r][j][over] : gap;
                }
            }
        }
    });
    FOR_EACH(r, j) if (place.inside(r, j)) {
#pragma unroll
        for (int rank = 0; rank < RANKS; ++rank)
            index[(long long)rank * batch * outputs + place.offset(r, j)] = places[r][j][rank];
    }
}
