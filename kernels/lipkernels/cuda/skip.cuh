// Skips the pairs that cannot matter. A block takes one neuron, lists the inputs that it needs, and
// its threads share the samples, which are stored [in, batch]. If the list is longer than `most`,
// the block sets a flag in `todo`, and the dense kernel then computes that tile. The host never waits.

constexpr int BLOCK = THREADS * THREADS, CAPACITY = 1024;
constexpr float NO_CUT = 3.4e38f;

__device__ inline int own_place() { return threadIdx.y * THREADS + threadIdx.x; }

__device__ inline float gap_of(float a, float c, float w) {
    return larger(larger(a - w, w - c), 0.0f);
}

// The least over `groups` groups of threads, of the values combined within each.
template <class Combine>
__device__ inline float least_of_groups(float value, int groups, Combine combine) {
    __shared__ float values[BLOCK];
    const int own = own_place();
    values[own] = value;
    __syncthreads();
    if (own < groups)
        for (int n = own + groups; n < BLOCK; n += groups) values[own] = combine(values[own], values[n]);
    __syncthreads();
    value = values[0];
    for (int n = 1; n < groups; ++n) value = fminf(value, values[n]);
    __syncthreads();
    return value;
}

// Lists, in order, each n < length that is wanted, and returns the count. Past `most` it lists none.
template <class Wanted>
__device__ inline int list_wanted(int* kept, int length, int most, Wanted wanted) {
    __shared__ int counts[THREADS][THREADS], rows[THREADS];
    const int each = (length + BLOCK - 1) / BLOCK, first = own_place() * each;
    const int last = first + each < length ? first + each : length;
    int count = 0, before = 0, total = 0;
    for (int n = first; n < last; ++n) count += wanted(n);
    counts[threadIdx.y][threadIdx.x] = count;
    __syncthreads();
    for (int x = 0; x < (int)threadIdx.x; ++x) before += counts[threadIdx.y][x];
    if (threadIdx.x == THREADS - 1) rows[threadIdx.y] = before + count;
    __syncthreads();
    for (int y = 0; y < THREADS; ++y) {
        before += y < (int)threadIdx.y ? rows[y] : 0;
        total += rows[y];
    }
    if (total <= most)
        for (int n = first; n < last; ++n)
            if (wanted(n)) kept[before++] = n;
    __syncthreads();
    return total;
}

// Whether a list is too long, in which case the dense kernel is asked for this block's tile.
__device__ inline bool gives_up(int count, int most, unsigned char* todo) {
    if (count > most && own_place() == 0) todo[blockIdx.x / SIDE] = 1;
    return count > most;
}

// For the gaps from (a, c), and for those from (c, a): the least gap that a result depends on.
struct Floors {
    float near, far;
};

// Calls compute(b, kept, count, final) for each sample b, first on a short list and then on the final
// one. `ends` holds the least and greatest of each input of a, then of c: [4, in]. No gap exceeds its
// input's reach, and more inputs only raise a floor. So an input whose reach is under the short
// list's floors changes no result. A NaN is never under them.
template <bool BOTH_ENDS, class Compute>
__device__ inline void skipping(const float* ends, const float* w, unsigned char* todo, int batch,
                                int inputs, int most, int fewest, Compute compute) {
    __shared__ int kept[CAPACITY];
    const auto near = [&](int i) { return gap_of(ends[inputs + i], ends[2 * inputs + i], w[i]); };
    const auto far = [&](int i) { return gap_of(ends[3 * inputs + i], ends[i], w[i]); };
    const auto lesser = [](float a, float b) { return fminf(a, b); };

    float top = 0.0f;
    for (int i = own_place(); i < inputs; i += BLOCK) top = larger(top, near(i));
    Floors cut = {least_of_groups(top, fewest, [](float a, float b) { return larger(a, b); }), NO_CUT};
    for (int final = 0; final < 2; ++final) {
        const int count = list_wanted(kept, inputs, most, [&](int i) {
            return !(near(i) < cut.near) || (BOTH_ENDS && !(far(i) < cut.far));
        });
        if (gives_up(count, most, todo)) return;
        Floors least = {NO_CUT, NO_CUT};
        for (int b = own_place(); b < batch; b += BLOCK) {
            const Floors found = compute(b, kept, count, final);
            least = {fminf(least.near, found.near), fminf(least.far, found.far)};
        }
        if (final) return;
        cut.near = least_of_groups(least.near, THREADS, lesser);
        if (BOTH_ENDS) cut.far = least_of_groups(least.far, THREADS, lesser);
    }
}
