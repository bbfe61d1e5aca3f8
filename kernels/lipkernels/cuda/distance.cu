// The lp distance, its gradient and the l-infinity interval. Follows tile.cuh.
// p = 2^LEVELS, or infinity where LEVELS is 0. A null mask keeps every input.

extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
distance(const float* x, const float* w, const unsigned char* mask, float* y, int batch,
         int outputs, int inputs) {
    const Place place(batch, outputs);
    const bool masked = LEVELS > 0 && mask && place.row(0) < batch;
    const unsigned char* keep = masked ? mask + (long long)(place.row(0) / MASK_ROWS) * inputs : mask;

    float top[EACH][EACH] = {};
    sweep<false>(place, x, x, w, inputs, [&](int i, Run xs, Run, Run ws) {
        if (masked && !keep[i]) return;
        FOR_EACH(r, c) top[r][c] = larger(top[r][c], fabsf(xs.at[r] - ws.at[c]));
    });

    if (LEVELS > 0) {  // dividing by the largest term prevents overflow
        float scale[EACH][EACH], total[EACH][EACH] = {};
        FOR_EACH(r, c) scale[r][c] = 1.0f / larger(top[r][c], TINY);
        sweep<false>(place, x, x, w, inputs, [&](int i, Run xs, Run, Run ws) {
            if (masked && !keep[i]) return;
            FOR_EACH(r, c) {
                float term = (xs.at[r] - ws.at[c]) * scale[r][c];
#pragma unroll
                for (int level = 1; level < LEVELS; ++level) term *= term;
                total[r][c] += term * term;
            }
        });
        FOR_EACH(r, c) {
#pragma unroll
            for (int level = 0; level < LEVELS; ++level) total[r][c] = sqrtf(total[r][c]);
            // Past 1 / TINY the scale is flushed to zero, and the largest term stands for the norm.
            if (top[r][c] >= TINY && top[r][c] <= 1.0f / TINY) top[r][c] *= total[r][c];
        }
    }
    FOR_EACH(r, c) if (place.inside(r, c)) y[place.offset(r, c)] = top[r][c];
}

// da[m][i] = sum over n of grad[m][n] * ((a[m][i] - b[n][i]) * scale[m][n])^(p - 1).
// With a = x this is x's gradient; with a = w, and grad and scale transposed, it is w's.
// Each thread owns its outputs, so there are no atomics and every run gives the same bits.
extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
gradient(const float* a, const float* b, const float* scale, const float* grad,
         const unsigned char* mask, float* da, int rows, int inputs, int others, int a_is_x) {
    __shared__ Stage scales, grads, bs;
    const Place place(rows, inputs);
    float mine[EACH][EACH], total[EACH][EACH] = {};
    FOR_EACH(r, c) mine[r][c] = place.inside(r, c) ? a[place.offset(r, c)] : 0.0f;

    for (int start = 0; start < others; start += DEPTH) {
        stage_transposed(scales, scale, rows, others, place.top, start);
        stage_transposed(grads, grad, rows, others, place.top, start);
        const int other = start + threadIdx.y;
        const long long group = (a_is_x ? place.row(0) : start) / MASK_ROWS;
        bool kept[EACH];
        Run run;
#pragma unroll
        for (int c = 0; c < EACH; ++c) {
            const int i = place.column(c);
            run.at[c] = other < others && i < inputs ? b[(long long)other * inputs + i] : 0.0f;
            kept[c] = !mask || (place.inside(0, c) && mask[group * inputs + i]);
        }
        bs[threadIdx.y][threadIdx.x] = run;
        __syncthreads();

        float part[EACH][EACH] = {};
#pragma unroll 4
        for (int n = 0; n < DEPTH; ++n) {
            const Run s = scales[n][threadIdx.y], g = grads[n][threadIdx.y];
            const Run theirs = bs[n][threadIdx.x];
            FOR_EACH(r, c) {
                const float ratio = (mine[r][c] - theirs.at[c]) * s.at[r];
                const float cube = ratio * ratio * ratio;
                float power = LEVELS % 2 ? ratio : cube;  // then exponent e -> 4e + 3, up to p - 1
#pragma unroll
                for (int level = 2 - LEVELS % 2; level < LEVELS; level += 2) {
                    power *= power;
                    power = power * power * cube;
                }
                part[r][c] += power * g.at[r];
            }
        }
        FOR_EACH(r, c) if (kept[c]) total[r][c] += part[r][c];
        __syncthreads();
    }
    FOR_EACH(r, c) if (place.inside(r, c)) da[place.offset(r, c)] = total[r][c];
}

extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
interval(const float* lower, const float* upper, const float* w, float* low, float* high,
         int batch, int outputs, int inputs) {
    const Place place(batch, outputs);
    float near[EACH][EACH] = {}, far[EACH][EACH] = {};
    sweep<true>(place, lower, upper, w, inputs, [&](int, Run ls, Run us, Run ws) {
        FOR_EACH(r, c) {
            const float above = ls.at[r] - ws.at[c], below = ws.at[c] - us.at[r];
            near[r][c] = larger(near[r][c], larger(above, below));
            far[r][c] = larger(far[r][c], larger(fabsf(above), fabsf(below)));
        }
    });
    FOR_EACH(r, c) if (place.inside(r, c)) {
        low[place.offset(r, c)] = near[r][c];
        high[place.offset(r, c)] = far[r][c];
    }
}
