// The lp distance, its gradient and the l-infinity interval. Follows tile.cuh and skip.cuh.
// p = 2^LEVELS, or infinity where LEVELS is 0. A null mask keeps every input.

__device__ inline float add_power(float total, float term) {
#pragma unroll
    for (int level = 1; level < LEVELS; ++level) term *= term;
    return total + term * term;
}

// The norm, from its largest term and the sum of powers in units of that.
__device__ inline float norm_of(float top, float total) {
#pragma unroll
    for (int level = 0; level < LEVELS; ++level) total = sqrtf(total);
    // Past 1 / TINY the scale is flushed to zero, and the largest term stands for the norm.
    return top >= TINY && top <= 1.0f / TINY ? top * total : top;
}

__device__ inline float odd_power(float ratio) {
    const float cube = ratio * ratio * ratio;
    float power = LEVELS % 2 ? ratio : cube;  // then exponent e -> 4e + 3, up to p - 1
#pragma unroll
    for (int level = 2 - LEVELS % 2; level < LEVELS; level += 2) {
        power *= power;
        power = power * power * cube;
    }
    return power;
}

__device__ inline void widen(float& near, float& far, float lower, float upper, float w) {
    const float above = lower - w, below = w - upper;
    near = larger(near, larger(above, below));
    far = larger(far, larger(fabsf(above), fabsf(below)));
}

extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
distance(const float* x, const float* w, const unsigned char* mask, float* y,
         const unsigned char* todo, int batch, int outputs, int inputs) {
    const Place place(batch, outputs);
    if (place.done(todo)) return;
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
            FOR_EACH(r, c) total[r][c] = add_power(total[r][c], (xs.at[r] - ws.at[c]) * scale[r][c]);
        });
        FOR_EACH(r, c) top[r][c] = norm_of(top[r][c], total[r][c]);
    }
    FOR_EACH(r, c) if (place.inside(r, c)) y[place.offset(r, c)] = top[r][c];
}

// da[m][i] = sum over n of grad[m][n] * ((a[m][i] - b[n][i]) * scale[m][n])^(p - 1).
// With a = x this is x's gradient; with a = w, and grad and scale transposed, it is w's.
// Each thread owns its outputs, so there are no atomics and every run gives the same bits.
extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
gradient(const float* a, const float* b, const float* scale, const float* grad,
         const unsigned char* mask, float* da, const unsigned char* todo, int rows, int inputs,
         int others, int a_is_x) {
    __shared__ Stage scales, grads, bs;
    const Place place(rows, inputs);
    if (place.done(todo, !a_is_x)) return;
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
            FOR_EACH(r, c) part[r][c] += odd_power((mine[r][c] - theirs.at[c]) * s.at[r]) * g.at[r];
        }
        FOR_EACH(r, c) if (kept[c]) total[r][c] += part[r][c];
        __syncthreads();
    }
    FOR_EACH(r, c) if (place.inside(r, c)) da[place.offset(r, c)] = total[r][c];
}

extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
interval(const float* lower, const float* upper, const float* w, float* low, float* high,
         const unsigned char* todo, int batch, int outputs, int inputs) {
    const Place place(batch, outputs);
    if (place.done(todo)) return;
    float near[EACH][EACH] = {}, far[EACH][EACH] = {};
    sweep<true>(place, lower, upper, w, inputs, [&](int, Run ls, Run us, Run ws) {
        FOR_EACH(r, c) widen(near[r][c], far[r][c], ls.at[r], us.at[r], ws.at[c]);
    });
    FOR_EACH(r, c) if (place.inside(r, c)) {
        low[place.offset(r, c)] = near[r][c];
        high[place.offset(r, c)] = far[r][c];
    }
}

__device__ inline bool dropped(const unsigned char* mask, int b, int i, int inputs) {
    return LEVELS > 0 && mask && !mask[(long long)(b / MASK_ROWS) * inputs + i];
}

// An input is left out where its gap is under ratio[0] times every sample's distance.
extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
sparse_distance(const float* x, const float*, const float* ends, const float* ratio, const float* w,
                const unsigned char* mask, float* y, unsigned char* todo, int batch, int outputs,
                int inputs, int most) {
    w += (long long)blockIdx.x * inputs;
    skipping<false>(ends, w, todo, batch, inputs, most, 8, [&](int b, int* kept, int count, int final) {
        const auto gap = [&](int i) {
            return dropped(mask, b, i, inputs) ? 0.0f : x[(long long)i * batch + b] - w[i];
        };
        float top = 0.0f, total = 0.0f;
        for (int n = 0; n < count; ++n) top = larger(top, fabsf(gap(kept[n])));
        if (LEVELS > 0 && final) {
            const float scale = 1.0f / larger(top, TINY);
            for (int n = 0; n < count; ++n) total = add_power(total, gap(kept[n]) * scale);
            top = norm_of(top, total);
        }
        if (final) y[(long long)b * outputs + blockIdx.x] = top;
        return Floors{top * ratio[0], NO_CUT};
    });
}

extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
sparse_interval(const float* lower, const float* upper, const float* ends, const float* w, float* low,
                float* high, unsigned char* todo, int batch, int outputs, int inputs, int most) {
    w += (long long)blockIdx.x * inputs;
    skipping<true>(ends, w, todo, batch, inputs, most, 8, [&](int b, int* kept, int count, int final) {
        Floors range = {0.0f, 0.0f};
        for (int n = 0; n < count; ++n) {
            const long long at = (long long)kept[n] * batch + b;
            widen(range.near, range.far, lower[at], upper[at], w[kept[n]]);
        }
        if (final) low[(long long)b * outputs + blockIdx.x] = range.near;
        if (final) high[(long long)b * outputs + blockIdx.x] = range.far;
        return range;
    });
}

// Both gradients keep the pairs whose reach is not under their neuron's cut. x, scale and grad are
// transposed. For x's gradient a block takes one input, and lists the neurons that keep it.
extern "C" __global__ void __launch_bounds__(THREADS * THREADS)
sparse_gradient(const float* x, const float* ends, const float* w, const float* scale,
                const float* grad, const float* cuts, const unsigned char* mask, float* out,
                unsigned char* todo, int batch, int outputs, int inputs, int most, int of_x) {
    __shared__ int kept[CAPACITY];
    __shared__ float parts[THREADS][THREADS];
    const int own = blockIdx.x;
    const int count = list_wanted(kept, of_x ? outputs : inputs, most, [&](int n) {
        const int j = of_x ? n : own, i = of_x ? own : n;
        return !(gap_of(ends[inputs + i], ends[i], w[(long long)j * inputs + i]) < cuts[j]);
    });
    if (gives_up(count, most, todo)) return;
    const auto term = [&](int b, int j, int i) {
        const long long at = (long long)j * batch + b;
        const float gap = x[(long long)i * batch + b] - w[(long long)j * inputs + i];
        return dropped(mask, b, i, inputs) ? 0.0f : odd_power(gap * scale[at]) * grad[at];
    };

    if (of_x) {
        for (int b = own_place(); b < batch; b += BLOCK) {
            float total = 0.0f;
            for (int n = 0; n < count; ++n) total += term(b, kept[n], own);
            out[(long long)b * inputs + own] = total;
        }
        return;
    }
    for (int start = 0; start < count; start += THREADS) {  // a row of threads sums for one weight
        const int n = start + threadIdx.y;
        float total = 0.0f;
        for (int b = threadIdx.x; b < batch && n < count; b += THREADS) total -= term(b, own, kept[n]);
        parts[threadIdx.y][threadIdx.x] = total;
        __syncthreads();
        if (threadIdx.x == 0 && n < count) {
            for (int part = 1; part < THREADS; ++part) total += parts[threadIdx.y][part];
            out[(long long)own * inputs + kept[n]] = total;
        }
        __syncthreads();
    }
}
