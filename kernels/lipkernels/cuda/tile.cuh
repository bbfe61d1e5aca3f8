// A block of 16 x 16 threads computes a tile of outputs, as in a matrix product: DEPTH inputs at a
// time pass through shared memory, and each thread keeps EACH x EACH results in registers.

constexpr int THREADS = 16, DEPTH = 16, SIDE = THREADS * EACH, MASK_ROWS = 32;
constexpr float TINY = 1.17549435e-38f;  // the least normal number; smaller ones count as zero

struct alignas(4 * EACH) Run {  // one wide load from shared memory
    float at[EACH];
};
typedef Run Stage[DEPTH][THREADS + 1];  // the spare column spreads stores over the banks

#define FOR_EACH(r, c)                               \
    _Pragma("unroll") for (int r = 0; r < EACH; ++r) \
    _Pragma("unroll") for (int c = 0; c < EACH; ++c)

// The maximum, but NaN if either is. fmaxf would drop it. CuPy compiles with -ftz=true, so only
// the .ftz form lets the assembler fold an operand's absolute value into this instruction.
__device__ inline float larger(float a, float b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    float result;
    asm("max.ftz.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
    return result;
#else
    return a > b || a != a ? a : b;
#endif
}

// Where this block's tile starts in a [rows, columns] output. The grid has one dimension,
// because only the first may exceed 65,535 blocks.
struct Place {
    int rows, columns, top, left;

    __device__ Place(int rows, int columns) : rows(rows), columns(columns) {
        const int across = (columns + SIDE - 1) / SIDE;
        top = blockIdx.x / across * SIDE;
        left = blockIdx.x % across * SIDE;
    }
    // Whether the kernel that skips pairs has left none of this tile to do. See skip.cuh.
    __device__ bool done(const unsigned char* todo, bool by_rows = false) const {
        return todo && !todo[(by_rows ? top : left) / SIDE];
    }
    __device__ int row(int r) const { return top + threadIdx.y * EACH + r; }
    __device__ int column(int c) const { return left + threadIdx.x * EACH + c; }
    __device__ bool inside(int r, int c) const { return row(r) < rows && column(c) < columns; }
    __device__ long long offset(int r, int c) const {
        return (long long)row(r) * columns + column(c);
    }
};

// stage[i][r] = a[first + r][start + i] for a [rows, length] matrix, and 0 past its edges.
__device__ inline void stage_transposed(Stage stage, const float* a, int rows, int length,
                                        int first, int start) {
    const int i = start + threadIdx.x;
    Run run;
#pragma unroll
    for (int r = 0; r < EACH; ++r) {
        const int row = first + threadIdx.y * EACH + r;
        run.at[r] = row < rows && i < length ? a[(long long)row * length + i] : 0.0f;
    }
    stage[threadIdx.x][threadIdx.y] = run;
}

// Calls visit(i, a, c, w) for each input i, with this thread's rows of a and c and outputs of w.
// Without BOX, c is a.
template <bool BOX, class Visit>
__device__ inline void sweep(const Place& place, const float* a, const float* c, const float* w,
                             int inputs, Visit visit) {
    __shared__ Stage as, cs, ws;
    for (int start = 0; start < inputs; start += DEPTH) {
        stage_transposed(as, a, place.rows, inputs, place.top, start);
        if (BOX) stage_transposed(cs, c, place.rows, inputs, place.top, start);
        stage_transposed(ws, w, place.columns, inputs, place.left, start);
        __syncthreads();
        const int depth = inputs - start < DEPTH ? inputs - start : DEPTH;
#pragma unroll 4
        for (int i = 0; i < depth; ++i) {
            const Run first = as[i][threadIdx.y], weights = ws[i][threadIdx.x];
            visit(start + i, first, BOX ? Run(cs[i][threadIdx.y]) : first, weights);
        }
        __syncthreads();
    }
}
